"""Which weights each attempt began from: those of a checkpoint, or those that training first began with.

Digests are compared only within one rank, since ranks may hold different shards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from firstfault.events.base import Event
from firstfault.events.checkpoints import CheckpointEvent, Loaded, Restored, Saved, TrainingState

OPENING = 20  # steps in which a script may still resume, as it does after a warm-up
# The share of neighbouring values that are in the same order. For unrelated weights it is a half.
_ALIKE, _UNRELATED = 0.8, 0.68
_LEAST_PAIRS = 8


class Point(Struct, frozen=True, kw_only=True):
    """Weights that an earlier attempt had: those that it began with, or those that it saved."""

    state: TrainingState
    root: TrainingState  # what the training of these weights began with, perhaps several attempts before
    steps: int = 0  # since then
    began: int = 0  # the step of its attempt at which its optimizer took these weights up
    save: Saved | None = None  # if it is known to have been finished

    @property
    def is_root(self) -> bool:
        return self.state is self.root


class Match(Struct, frozen=True):
    point: Point
    how: Literal["same", "reset", "alike", "unrelated"]  # `reset` is the same in most tensors that had been trained


class Lineage:
    """Of one rank."""

    def __init__(self, rank: int | None) -> None:
        self.rank = rank
        self.points: list[Point] = []
        self.saves: list[Saved] = []

    def add_attempt(self, events: Sequence[Event]) -> None:
        """Those of every rank, in order."""
        states = [event for event in events if isinstance(event, TrainingState) and event.rank == self.rank]
        saves = _renamed(event for event in events if isinstance(event, Saved) and event.rank == self.rank)
        matches = [self.match(state, events) for state in states]
        latest: dict[object, Point] = {}  # of each optimizer, and of each layout
        for state, match in zip(states, matches, strict=True):
            if point := self._point(state, match, latest, saves):
                latest[state.pid, state.optimizer] = latest[state.pid, "layout", state.layout] = point
                if point.is_root or state.after == "save" or point.save:
                    self.points.append(point)
        self.saves += saves

    def _point(
        self, state: TrainingState, match: Match | None, latest: dict[object, Point], saves: Sequence[Saved]
    ) -> Point | None:
        if match and not match.point.is_root:
            return Point(state=state, root=match.point.root, steps=match.point.steps, began=state.step)
        before = latest.get((state.pid, state.optimizer)) or latest.get((state.pid, "layout", state.layout))
        if state.after != "save" and not (before and _goes_on(before, state)):
            return Point(state=state, root=state, began=state.step)
        if before is None or _is_same(before.root, state):
            return None
        since = max(before.state.step, state.step - OPENING)
        written = (save for save in saves if save.weights and since < save.step <= state.step)
        return Point(
            state=state,
            root=before.root,
            steps=before.steps + state.step - before.state.step,
            began=before.began if state.after == "save" else state.step,
            save=max(written, key=lambda save: (bool(save.path), save.step, save.optimizer), default=None),
        )

    def match(self, state: TrainingState, events: Sequence[Event]) -> Match | None:
        """What a later attempt's optimizer began from. None if that cannot be told."""
        peers = [point for point in self.points if point.state.layout == state.layout]
        if state.after == "save" or not peers:
            return None
        for point in reversed(peers):
            if _is_same(point.state, state):
                replayed = state.after == "start" and state.step == point.steps > 1  # a seeded job, from scratch
                restored = any(isinstance(event, Restored) and event.step == state.step for event in events)
                return None if replayed and not restored else Match(point, "same")
        latest = peers[-1]
        start = next((point for point in peers if point.state is latest.root), None)
        if start and _is_reset(state, start, [point for point in peers if not point.is_root]):
            return Match(start, "reset")
        shares = [_agreement(point.state, state) for point in peers]
        if start and all(share is not None and share < _UNRELATED for share in shares):
            same_shard = not self.rank or state.world_size == latest.state.world_size
            return Match(start, "unrelated") if same_shard else None
        if (shares[-1] or 0) >= _ALIKE and not latest.is_root and (state.after == "restore" or state.step <= 1):
            return self._loaded(peers, events)
        return None

    def _loaded(self, peers: Sequence[Point], events: Sequence[Event]) -> Match | None:
        """The checkpoint was rounded, or holds an average, or its attempt ended before the next step."""
        latest, last = peers[-1], self.unfollowed_save
        loads = [event for event in events if isinstance(event, Loaded) and event.path]
        if last is None:
            paths = {load.path for load in loads}
            named = (point for point in reversed(peers) if point.save and point.save.path in paths)
            return next((Match(point, "alike") for point in named), None)
        paths_of_it = [load.path for load in loads if load.path == last.path or load.weights]
        if not paths_of_it or last.attempt != latest.state.attempt:
            return None
        save = last if last.path in paths_of_it else replace(last, path=paths_of_it[-1])  # it was renamed unseen
        return Match(replace(latest, steps=latest.steps + save.step - latest.state.step, save=save), "alike")

    @property
    def unfollowed_save(self) -> Saved | None:
        """The last one, if no step is known to have followed it. It may have ended a stage of the script."""
        last = next((save for save in reversed(self.saves) if save.weights), None)
        return None if last is None or any(_when(point.state) >= _when(last) for point in self.points) else last

    @property
    def has_gaps(self) -> bool:
        """Whether some saves are missing, as the middle ones of a long attempt are."""
        counts: dict[object, list[int]] = {}
        for save in self.saves:
            counts.setdefault((save.attempt, save.pid), []).append(save.number)
        return any(max(numbers) > len(numbers) for numbers in counts.values())


def trace(events: Iterable[Event], ranks: set[int | None]) -> Lineage:
    """Of the first of these ranks that saved weights."""
    attempts: dict[int, list[Event]] = {}
    for event in events:
        if isinstance(event, CheckpointEvent):
            attempts.setdefault(event.attempt, []).append(event)
    ours = [event for attempt in attempts.values() for event in attempt]
    savers = {event.rank for event in ours if isinstance(event, Saved) and event.weights and event.step}
    lineage = Lineage(min(savers & ranks, key=lambda rank: rank or 0, default=-1))
    for attempt in sorted(attempts):
        lineage.add_attempt(attempts[attempt])
    return lineage


def applied(events: Iterable[Event]) -> list[Restored]:
    return [event for event in events if isinstance(event, Restored) and event.part == "weights"]


def _renamed(saves: Iterable[Saved]) -> list[Saved]:
    return list({(save.pid, save.number): save for save in saves}.values())


def _when(event: Saved | TrainingState) -> tuple[int, int]:
    return event.attempt, event.step


def _is_same(one: TrainingState, other: TrainingState) -> bool:
    return (one.layout, one.digests) == (other.layout, other.digests)


def _goes_on(before: Point, state: TrainingState) -> bool:
    """Whether a new or restored optimizer carries on with the weights in training."""
    if before.state.layout != state.layout or _is_same(before.root, state):
        return False
    return _is_same(before.state, state) or (_agreement(before.state, state) or 0) >= _UNRELATED


def _is_reset(state: TrainingState, start: Point, checkpoints: Sequence[Point]) -> bool:
    """A pretrained part and constant biases come back the same, while the rest is drawn anew."""
    descended = [point for point in checkpoints if point.root is start.root]
    if not descended:
        return False
    first, last = start.state.digests, descended[-1].state.digests
    trained = [at for at, (one, other) in enumerate(zip(first, last, strict=False)) if one != other]
    reset = sum(state.digests[at] == first[at] for at in trained)
    restored = any(state.digests[at] == point.state.digests[at] != first[at] for at in trained for point in checkpoints)
    return not restored and 2 * reset >= len(trained) > 0


def _agreement(one: TrainingState, other: TrainingState) -> float | None:
    """Over the tensors that differ. None if they have too few values."""
    pairs = differing = 0
    for digest, other_digest, order, other_order in zip(
        one.digests, other.digests, one.orders, other.orders, strict=False
    ):
        if digest != other_digest:
            pairs += order.bit_length() - 1
            differing += (order ^ other_order).bit_count()
    return 1 - differing / pairs if pairs >= _LEAST_PAIRS else None
