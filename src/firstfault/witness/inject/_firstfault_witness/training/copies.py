"""Digests of the weights that data-parallel ranks should hold alike. The launcher compares them."""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from binascii import crc32
from collections import deque
from math import isfinite

from _firstfault_witness import link
from _firstfault_witness.training import inspection, models, numerics, readback, traffic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _firstfault_witness.training.framework import Framework
    from _firstfault_witness.training.inspection import Followed, Inspection, Item
    from _firstfault_witness.training.readback import Values

_NAMED = 3  # the first inspections of a model carry its names
_TRAIL = 520  # more steps than lie between two inspections
_LONGEST_NAME = 120
_UNWRAPPED_STEPS = 2048  # for which ranks without a wrapper are followed closely


class _Notes:
    def __init__(self) -> None:
        self.trail: deque[tuple[int, int]] = deque(maxlen=_TRAIL)  # the sentinel's digest before each step
        self.inspected: tuple[Inspection, list[tuple[dict[str, Any], list[Item]]]] | None = None  # in this step
        self.compared = self.unwrapped = False
        self.left: float | None = None  # the sentinel's digest after the latest step
        self.touched = False  # the script has changed it between two steps
        self.marks: dict[int, object] = {}  # of each wrapper, when the latest step ended
        self.models: dict[str, tuple[int, int]] = {}  # the turn of each, and how often it has been sent


_keys: dict[str, int] = {}  # how many optimizers have trained a model with these names


def start() -> None:
    inspection.inspecting.add(_inspecting)
    inspection.step_begins.add(_step_begins)
    inspection.step_ends.add(_step_ends)
    inspection.backward_begins.add(_backward)


def _backward(framework: Framework, _: object) -> None:
    for wrapper, known in models.wrappers():
        known.unsynced = framework.sync_is_off(wrapper)


def _step_begins(framework: Framework, followed: Followed, optimizer: Any) -> None:
    """Local SGD averages between two steps, so only here can its copies be seen to meet."""
    notes = followed.notes.get("copies")
    if notes is not None and notes.compared and followed.closely:
        readback.read(framework, [followed.sentinel_of(framework, optimizer)], partial(_found, notes, followed.count))


def _found(notes: _Notes, count: int, values: Values) -> None:
    digest = inspection.digest(values[0])
    if digest is not None and isfinite(digest):
        notes.trail.append((count, crc32(digest.hex().encode())))
        notes.touched |= notes.left not in (None, digest)
    notes.left = None


def _step_ends(framework: Framework, followed: Followed, optimizer: Any) -> None:
    notes = followed.notes.get("copies")
    if notes is None or not notes.compared:
        return
    if notes.inspected is not None:
        (seen, readings), notes.inspected = notes.inspected, None
        present = {id(parameter): parameter for parameter in framework.parameters(optimizer)}
        tensors = [present.get(item.key) for _, items in readings for item in items]
        readback.read(framework, tensors, partial(_send, seen, notes, readings))
    if followed.is_due(followed.count + 1):
        notes.marks = {known.number: framework.pass_mark(wrapper) for wrapper, known in models.wrappers()}
    if notes.unwrapped and followed.closely and not notes.touched:
        readback.read(framework, [followed.sentinel_of(framework, optimizer)], partial(_left, notes))


def _left(notes: _Notes, values: Values) -> None:
    notes.left = inspection.digest(values[0])


def _inspecting(framework: Framework, seen: Inspection) -> None:
    if framework.world_size() < 2 or not seen.count:
        return
    notes = seen.followed.notes.setdefault("copies", _Notes())
    parts: dict[int, list[Item]] = {}
    has_wrapped = any(item.member is not None and item.member.wrapper is not None for item in seen.held)
    for item in seen.held:
        # Alone, a parameter that is in no model is a master copy or a shard.
        if (item.member is not None or has_wrapped) and item.trainable and item.size:
            parts.setdefault(id(_wrapper_of(item)), []).append(item)
    readings = [_describe(framework, seen, notes, items, has_wrapped) for items in parts.values()]
    notes.compared = any(readings)
    notes.unwrapped = notes.compared and not has_wrapped
    unsynced = seen.count > 1 and any(reading and not reading[0].get("synced", True) for reading in readings)
    may_be_local_sgd = unsynced or (notes.unwrapped and seen.count < _UNWRAPPED_STEPS)
    (seen.followed.needed.add if may_be_local_sgd else seen.followed.needed.discard)("replicas")
    if notes.compared:
        notes.inspected = seen, [reading for reading in readings if reading]


def _wrapper_of(item: Item) -> Any:
    return None if item.member is None else item.member.wrapper


def _works_alone(framework: Framework) -> bool:
    """Experts, or a classifier that is split by rank, would need the other ranks' samples in the forward pass."""
    wrappers = [wrapper for wrapper, _ in models.wrappers()]
    if any(len(framework.members(wrapper) or ()) != framework.world_size() for wrapper in wrappers):
        return False
    return traffic.state.in_forward == sum(map(framework.broadcasts, wrappers))


def _describe(
    framework: Framework, seen: Inspection, notes: _Notes, items: list[Item], has_wrapped: bool
) -> tuple[dict[str, Any], list[Item]] | None:
    wrapper = _wrapper_of(items[0])
    fields: dict[str, Any]
    if wrapper is None:
        is_apart = models.wrappers() and not has_wrapped  # as a probe that each rank trains for itself
        if is_apart or not seen.complete or any(framework.is_sharded(item.tensor) for item in items):
            return None
        divides = models.has_distributed_sampler() and numerics.latest_loss() is not None
        fields = {
            "wrapped": False,
            "beside": has_wrapped,
            "size": framework.world_size(),
            "sharded_data": divides and (not has_wrapped or _works_alone(framework)),
        }
        group = "world"
    else:
        members, known = framework.members(wrapper) or [], models.known_of(wrapper)
        items = [item for item in items if not framework.is_exempt(wrapper, item.member.within, item.tensor)]
        if len(members) < 2 or not items or not framework.keeps_copies_equal(wrapper):
            return None
        fields = {
            "wrapped": True,
            "size": len(members),
            "synced": framework.pass_mark(wrapper) != notes.marks.get(known.number, ()),
            "no_sync": known.unsynced,
            "outside": [at for at, item in enumerate(items) if item.key not in known.trainable],
        }
        group = f"{crc32(repr(members).encode()):x}"
    names = [item.name[-_LONGEST_NAME:] for item in items]
    signature = "{}-{:x}".format(group, crc32("\n".join(names).encode("utf-8", "replace")))
    twin = signature if wrapper is None else f"{signature}/{models.known_of(wrapper).number}"
    if twin not in notes.models:
        _keys[signature] = _keys.get(signature, 0) + 1
        notes.models[twin] = _keys[signature], 0
    turn, sent = notes.models[twin]
    notes.models[twin] = turn, sent + 1
    return {**fields, "model": signature, "turn": turn, "names": names if sent < _NAMED else []}, items


def _send(seen: Inspection, notes: _Notes, readings: list[tuple[dict[str, Any], list[Item]]], values: Values) -> None:
    stepped = iter([inspection.digest(one) or 0.0 for one in values])
    trail, sentinel = list(notes.trail), seen.followed.sentinel
    notes.trail.clear()
    for fields, items in readings:
        weights, gradient = [item.weight or 0.0 for item in items], sum([item.gradient or 0.0 for item in items])
        fields["stepped"] = [next(stepped) for _ in items]
        if not isfinite(sum(weights) + sum(fields["stepped"])) or all(item.weight is None for item in items):
            continue
        place = next((at for at, item in enumerate(items) if sentinel and item.key == sentinel[2]), None)
        fields.update(count=seen.count, step=seen.step, frames=seen.frames, weights=weights, touched=notes.touched)
        fields.update(
            gradient=gradient if isfinite(gradient) else None, sentinel=place, trail=[] if place is None else trail
        )
        link.send("copies", {**fields, "rates": sorted({item.rate for item in items if item.rate is not None})[-8:]})
