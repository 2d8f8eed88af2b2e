"""The saves and loads of a part. A job may save at every step for months, so those in the middle are dropped."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from firstfault.events.base import Event
from firstfault.events.checkpoints import CheckpointEvent, Saved
from firstfault.record import codec, layout
from firstfault.record.files import MirroredFile

FIRST, LATEST = 16, 48  # of each kind, for each process
_LEAST_APPENDED = 256  # events, before the file is worth rewriting


class CheckpointLog:
    """Its owner holds the lock."""

    def __init__(self) -> None:
        self.file = MirroredFile(layout.CHECKPOINTS)
        self.events: list[Event] = []
        self._room = _LEAST_APPENDED

    def add(self, event: Event) -> None:
        self.events.append(event)
        self._room -= 1
        if self._room >= 0:
            self.file.append(codec.encode(event))
            return
        self.events = _thinned(self.events, FIRST, LATEST)
        self.file.replace(b"".join(map(codec.encode, self.events)))
        self._room = max(_LEAST_APPENDED, len(self.events))


def abridged(events: Sequence[Event]) -> list[Event]:
    """For the other nodes: only those of the first rank that saved, or else of the first rank."""
    ours = [event for event in events if isinstance(event, CheckpointEvent)]
    first = min(ours, key=lambda event: (not isinstance(event, Saved), event.rank or 0), default=None)
    kept = _thinned([event for event in ours if first and event.rank == first.rank], FIRST // 2, LATEST // 4)
    return [*(event for event in events if not isinstance(event, CheckpointEvent)), *kept]


def _thinned(events: Sequence[Event], first: int, latest: int) -> list[Event]:
    """The start of a later stage of training is not crowded out by the saves that follow it."""
    kinds = [(type(event), event.attempt, event.rank, event.pid, getattr(event, "after", "")) for event in events]
    totals, seen = Counter(kinds), Counter[object]()
    kept = []
    for kind, event in zip(kinds, events, strict=True):
        seen[kind] += 1
        if not first < seen[kind] <= totals[kind] - latest:
            kept.append(event)
    return kept
