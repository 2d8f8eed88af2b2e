"""Digests of the weights that an optimizer steps from: at its first step, and at the first after a save or a restore.

A right resume begins from just what followed the save, whatever the script does in between, such as building the
optimizer again.
"""

from __future__ import annotations

import sys
from itertools import islice

from _firstfault_witness import link
from _firstfault_witness.taps import PerObject
from _firstfault_witness.training import checkpoints, clock, contents, inspection, readback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

    from _firstfault_witness.training.framework import Framework

_PARAMETERS = 16  # that are read
_MOMENTS = 8
_READS = 8  # until the next save or restore, since some scripts have an optimizer for each parameter or each step
_PRIME = (1 << 31) - 1


class _State:
    optimizers = PerObject()
    count = 0
    saves = restores = 0
    reads = 0


def start() -> None:
    checkpoints.at_checkpoint.add(_saved)
    checkpoints.at_restore.add(_restored)
    clock.at_optimizer.add(_await_steps)


def _await_steps() -> None:
    clock.before_step.add(_before_step)


def _saved() -> None:
    _State.saves, _State.reads = _State.saves + 1, 0
    _await_steps()


def _restored() -> None:
    _State.restores, _State.reads = _State.restores + 1, 0
    _await_steps()


def _before_step(framework: Framework, optimizer: Any, _: bool) -> None:
    known, now = _State.optimizers.setdefault(optimizer), (_State.saves, _State.restores)
    before = known.get("seen")
    if before == now:
        return
    if before is None:
        _State.count += 1
        known["number"] = _State.count
    known["seen"] = now
    clock.before_step.remove(_before_step)  # first, since another thread may save meanwhile
    latest = _State.saves, _State.restores
    if any(_State.optimizers.get(other).get("seen") != latest for _, other in inspection.optimizers()):
        _await_steps()
    _State.reads += 1
    if _State.reads <= _READS:
        after = "start" if before is None else "save" if before[0] != now[0] else "restore"
        _read(framework, optimizer, {"after": after, "optimizer": known["number"], "step": clock.state.steps})


def _read(framework: Framework, optimizer: Any, fields: dict[str, Any]) -> None:
    inner = vars(optimizer).get("optim")  # ZeroRedundancyOptimizer's own, which has this rank's share of the state
    optimizer = inner if hasattr(inner, "param_groups") else optimizer
    described = [(each, framework.describe(each) or (False, 0, 0)) for each in framework.parameters(optimizer)]
    sized = [(each, learns) for each, (learns, size, _) in described if size]
    learning = [each for each, learns in sized if learns] or [each for each, _ in sized]  # master copies need no grad
    shapes = [contents.shape_of(each) for each in learning]
    if shapes not in checkpoints.models:
        checkpoints.models.append(shapes)
    count, world_size = min(len(learning), _PARAMETERS), framework.world_size()
    chosen = [learning[(2 * at + 1) * len(learning) // (2 * count)] for at in range(count)]
    shards = world_size if any(map(framework.is_sharded, chosen)) else 1
    layout = _digest([shards, *(length for shape in shapes for length in (*shape, -3))])
    fields.update(layout=layout, world_size=world_size, optimizer_type=type(optimizer).__name__[:100])
    if fields["after"] != "save":
        fields["arguments"] = _digest(" ".join(map(str, sys.argv)).encode(errors="replace")[:4096])
        fields["frames"] = checkpoints.own_frames()
    pending = bool(vars(optimizer).get("_accumulators_holder")) and not vars(optimizer).get("_accumulators")  # Paddle

    def report(values: list[Any]) -> None:
        weights, moments = values[:count], values[count:]
        if count and all(each is not None for each in weights):
            has_state = pending or any(each is None or any(each) for each in moments)
            digests = {"digests": list(map(_digest, weights)), "orders": list(map(_order, weights))}
            link.send("trainingstate", {**fields, **digests, "has_state": has_state})

    readback.read(framework, chosen + _moments(optimizer), report)


def _moments(optimizer: Any) -> list[Any]:
    """A few tensors of its state. Counts of steps are left out: a resume that restores nothing may have made those."""
    tables = getattr(optimizer, "state", None) or getattr(optimizer, "_accumulators", None) or {}
    rows = [row for row in islice(tables.values(), _MOMENTS) if isinstance(row, dict)]
    found = [value for row in rows for value in islice(row.values(), _MOMENTS) if hasattr(value, "data_ptr")]
    return [value for value in found if any(length > 1 for length in contents.shape_of(value))][:_MOMENTS]


def _digest(numbers: Iterable[float]) -> int:
    """The same in every process and every Python, which the `hash` of a tuple or of a NaN is not."""
    digest = 1
    for number in numbers:
        digest = (digest * 1_000_003 + (hash(number) if number == number else 1)) % _PRIME
    return digest


def _order(values: list[float]) -> int:
    """A bit for each pair of neighbours, below a leading 1."""
    bits = 1
    for left, right in zip(values, values[1:33]):
        bits = bits << 1 | (left < right)
    return bits
