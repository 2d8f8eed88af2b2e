"""Which weights learn: those that an optimizer holds, that get a gradient, and that change."""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from math import isfinite

from _firstfault_witness import link
from _firstfault_witness.taps import InClass, OnLookup, keep_from_compiler
from _firstfault_witness.training import clearing, clock, inspection, models, numerics
from _firstfault_witness.training.framework import SAMPLE
from _firstfault_witness.training.inspection import Item

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _firstfault_witness.training.framework import Framework
    from _firstfault_witness.training.inspection import Followed, Inspection

_NAMES = 4
_MOST_OTHERS = 256
_MOST_CLASSES = 16
_FAINT, _ZERO, _TINY = 1.001e-3, 1.001e-4, 1e-9  # the first two are shares of the highest rate so far
_VISIBLE = 1e-5  # of a weight; a hundred times the rounding of float32
_CALLS_NOTED_AT = (4, 16, 64)


class _History:
    """Of one parameter."""

    __slots__ = ("changed", "fed", "first", "pushed", "since")

    def __init__(self, weight: float | None, count: int) -> None:
        self.first, self.since = weight, count
        self.changed = weight is None  # one that cannot be read is never accused
        self.fed = False  # it has had a gradient
        self.pushed = 0  # inspections at which that and its rate should have moved it


class _Notes:
    def __init__(self) -> None:
        self.histories: dict[int, _History] = {}
        self.owners: dict[int, int] = {}  # of the parameters that have had no gradient
        self.called: set[int] = set()  # those of the owners whose `forward` was called, in training mode
        self.backwards = self.latest = 0  # the clock's counts when its latest step ended
        self.count = 0  # and its own
        self.empty = self.empty_since = 0  # inspections in a row at which there was no gradient at all
        self.ever_fed = False
        self.rate = self.peak = 0.0
        self.rated = self.peak_at = self.faint = self.zero = self.faint_since = self.zero_run = 0
        self.fields: dict[str, Any] = {}


_tapped: list[tuple[Any, InClass]] = []  # classes, and what stands for the `forward` of each
_listening: list[tuple[set[int], set[int]]] = []  # the owners to listen for, and where to note them
_latest: dict[int, tuple[Followed, _Notes]] = {}


def start() -> None:
    clearing.start()
    inspection.inspecting.add(_inspecting)
    inspection.step_ends.add(_step_ends)
    inspection.backward_begins.add(_backward)
    clock.at_exit.add(_finish)
    keep_from_compiler(_forward_called, OnLookup.__get__)


def _notes_of(followed: Followed) -> _Notes:
    if "learning" not in followed.notes:
        followed.notes["learning"] = _Notes()
    notes: _Notes = followed.notes["learning"]
    return notes


def _step_ends(framework: Framework, followed: Followed, optimizer: Any) -> None:
    notes, rates = _notes_of(followed), framework.rates(optimizer)
    steps, notes.count = followed.count - notes.count, followed.count  # the rate is taken to have held for them all
    notes.backwards, notes.latest = clock.state.backwards, clock.state.steps + 1
    if not rates or None in rates:
        return
    rate = notes.rate = max([abs(rate or 0) for rate in rates])
    notes.rated += steps
    if rate > notes.peak:
        notes.peak, notes.peak_at = rate, followed.count
    is_zero = rate <= max(notes.peak * _ZERO, _TINY)
    if is_zero or rate <= notes.peak * _FAINT:
        notes.faint += steps
        notes.faint_since = notes.faint_since or clock.state.steps + 1
    else:
        notes.faint_since = 0
    notes.zero += steps * is_zero
    notes.zero_run = notes.zero_run + steps if is_zero else 0


def _backward(framework: Framework, _: object) -> None:
    if _tapped:
        _stop_listening()
    count = clock.state.backwards
    if count >= 4 and not count & (count - 1):  # a loop that never calls `step` has no other moment
        waiting = inspection.optimizers()
        if waiting and not any(followed.count for followed, _ in waiting):
            inspection.inspect(framework, *waiting[-1])


def _inspecting(framework: Framework, seen: Inspection) -> None:
    notes, optimizer = _notes_of(seen.followed), seen.followed.optimizer()
    kinds = _add_others(framework, seen) if seen.count else {}
    homeless = [item for item in seen.held if item.member is None]
    modes = {item.key: bool(getattr(item.member.owner, "training", True)) for item in seen.held if item.member}
    facts = {
        "backward": clock.state.backwards > notes.backwards,
        "orphans": sum(item.trainable and not item.has_gradient for item in homeless) if seen.census else 0,
        "training": any(modes.values()),
        "coarse": {item.key for item in seen.held if framework.rounds_updates(optimizer, item.tensor)},
    }
    if seen.count in _CALLS_NOTED_AT:
        _listen(framework, seen, notes)
    seen.when_read.add(partial(_inspected, seen, notes, kinds, facts))


def _add_others(framework: Framework, seen: Inspection) -> dict[int, str]:
    """The parameters that have a gradient, although no optimizer that steps holds them. Returns the kind of each."""
    held = {item.key for item in seen.held}
    if held.issuperset(seen.census):
        return {}
    waiting: set[int] = set()
    for followed, optimizer in inspection.optimizers():
        (held if followed.count else waiting).update(map(id, framework.parameters(optimizer)))
    members = [item.member for item in seen.held if item.member is not None]
    trained, all_in_eval = {member.model for member in members}, not any(member.owner.training for member in members)
    kinds, others = {}, []
    for key, member in seen.census.items():
        facts = None if key in held else framework.describe(member.parameter)
        # A teacher or a feature extractor that gradients only pass through is put in evaluation mode.
        if (
            facts
            and facts[0]
            and framework.gradient(member.parameter) is not None
            and (member.owner.training or (members and all_in_eval))
        ):
            within = (
                member.model in trained
                or member.wrapper is not None
                or not any(item.has_gradient for item in seen.held)
            )
            kinds[key] = "unstepped" if key in waiting else "unheld" if within else "beside"
            others.append(Item(member.parameter, facts, member, member.name, None))
    listed = models.kept_in_plain_containers(framework, trained) if "beside" in kinds.values() else {}
    for item in others:
        if item.member.model in listed and kinds[item.key] == "beside":
            kinds[item.key], item.name = "unheld", listed[item.member.model] + item.name
    # An optimizer of master copies, as in mixed precision, holds none of the model's own weights.
    masters = sum(item.size for item in seen.held if item.member is None and item.has_gradient)
    if 2 * masters * framework.world_size() >= sum(item.size for item in others):
        return {}
    seen.others = inspection.spread(others, _MOST_OTHERS)
    return kinds


def _listen(framework: Framework, seen: Inspection, notes: _Notes) -> None:
    """Until the next backward pass. A layer that runs and gets no gradient is cut off; one that never runs is spare."""
    unfed = [item for item in seen.held if item.trainable and not item.has_gradient and item.member is not None]
    if not unfed or _tapped or framework.has_compiled():
        return
    notes.owners = {item.key: id(item.member.owner) for item in unfed}
    _listening[:] = [(set(notes.owners.values()), notes.called)]
    # On the class, since a hook on the module would be pickled with it.
    for kind in list({type(item.member.owner): None for item in unfed})[:_MOST_CLASSES]:
        home = next((base for base in kind.__mro__ if "forward" in vars(base)), object)
        if type(vars(home).get("forward")).__name__ == "function":
            _tapped.append((home, InClass(home, "forward", _forward_called)))


def _forward_called(module: Any) -> None:
    for owners, called in _listening:
        if id(module) in owners and module.training:
            called.add(id(module))


def _stop_listening() -> None:
    while _tapped:
        kind, tap = _tapped.pop()
        if vars(kind).get("forward") is tap:
            kind.forward = tap.__wrapped__


def _inspected(seen: Inspection, notes: _Notes, kinds: dict[int, str], facts: dict[str, Any]) -> None:
    held = [item for item in seen.held if item.trainable and item.size]
    if not all(isfinite(item.weight or 0) and isfinite(item.gradient or 0) for item in held):
        return
    before, histories, moved = notes.histories, {}, False
    progress = seen.count or clock.state.backwards
    for item in held + seen.others:
        history = histories[item.key] = before.get(item.key) or _History(item.weight, progress)
        if item.weight != history.first:
            history.changed, history.first, moved = True, item.weight, True
        history.fed |= item.has_gradient
        history.pushed += _should_move(item, item.key in facts["coarse"])
    notes.histories = histories
    if seen.count:
        _note_emptiness(seen, notes, held, moved, facts["backward"])
    still = [item for item in held if not histories[item.key].changed]
    sets = {
        "still": still,
        "unfed": [item for item in still if not histories[item.key].fed and notes.owners.get(item.key) in notes.called],
        "stuck": [item for item in still if histories[item.key].pushed >= 3],
    }
    sets["rounded"] = [item for item in sets["stuck"] if item.key in facts["coarse"]]
    # If any of them changes, something else updates them: the optimizer of another rank, or the script by hand.
    if not any(histories[item.key].changed for item in seen.others):
        for item in seen.others:
            sets.setdefault(kinds[item.key], []).append(item)
    fields = {name: _described(items, histories, progress) for name, items in sets.items() if items}
    notes.fields = {
        **fields,
        "size": sum(item.size for item in held),
        "step": seen.step,
        "frames": seen.frames,
        "orphans": facts["orphans"],
        "training": facts["training"],
    }
    _latest[seen.followed.number] = seen.followed, notes
    for number in list(_latest)[:-8]:
        del _latest[number]
    _send(seen.followed, notes)


def _should_move(item: Item, coarse: bool) -> bool:
    """In 32 bits, an update that is too small to show belongs to a model that has converged."""
    update = abs((item.gradient or 0) * (1 if item.rate is None else item.rate))
    return update > (0 if coarse else _VISIBLE * abs(item.weight or 0))


def _note_emptiness(seen: Inspection, notes: _Notes, held: list[Item], moved: bool, backward: bool) -> None:
    present = [item for item in held if item.has_gradient]
    if any(item.gradient != 0 for item in present) or not seen.complete:
        notes.ever_fed, notes.empty = True, 0
    elif present:
        # Zeros prove nothing in a large table whose rows are seldom used, nor when the loss itself is zero.
        dense = any(item.dimensions < 2 or item.size <= 4 * SAMPLE for item in present)
        notes.empty = notes.empty + 1 if backward and dense and numerics.latest_loss() and not notes.ever_fed else 0
    else:
        notes.empty = notes.empty + 1 if backward and held and not (moved and notes.empty) else 0
    notes.empty_since = seen.step if notes.empty == 1 else notes.empty_since


def _described(items: list[Item], histories: dict[int, _History], progress: int) -> dict[str, Any]:
    return {
        "names": [item.name[-120:] for item in items[:_NAMES]],
        "count": len(items),
        "size": sum(item.size for item in items),
        "steps": progress - min(histories[item.key].since for item in items),
    }


def _send(followed: Followed, notes: _Notes) -> None:
    rates = {
        name: getattr(notes, name)
        for name in ("rate", "peak", "peak_at", "rated", "faint", "zero", "faint_since", "zero_run")
    }
    link.send(
        "learning",
        {
            **notes.fields,
            "optimizer": followed.number,
            "kind": followed.kind,
            "count": followed.count,
            "backwards": clock.state.backwards,
            "batches": clock.state.batches,
            "latest": notes.latest,
            "empty": notes.empty,
            "empty_since": notes.empty_since,
            "rates": rates if isfinite(notes.peak + notes.rate) else {},
            "clearing": clearing.tally_of(followed).fields(),
        },
    )


def _finish() -> None:
    _stop_listening()
    for followed, notes in _latest.values():
        _send(followed, notes)
