"""What a training check is given, and what it gives."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct

from firstfault.events.base import Event
from firstfault.events.training import Finding, Reading, Steps


class Standing(Struct, frozen=True, kw_only=True):
    """How far the attempt has come."""

    clocks: Mapping[int, Steps]  # the latest of each rank that is heard from, which need not be all ranks
    world_size: int | None = None
    ended: bool = False  # no more readings will come
    finished: bool = False  # it has ended, and no rank failed or was stopped
    earlier: Sequence[Event] = ()  # the stored events of earlier attempts


class Check:
    """One family's check of one attempt. It reads nothing but what it is given, and its memory is bounded."""

    def add(self, reading: Reading) -> None:
        """Any reading of any rank, with its `rank` set. Those of one rank come in order."""

    def findings(self, standing: Standing) -> Iterable[Finding]:
        """Those that are certain by now. A finding is printed when it first appears, and is never withdrawn."""
        return ()
