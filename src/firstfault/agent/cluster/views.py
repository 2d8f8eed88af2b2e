"""This node as the stall watch sees it, when only one node may speak of a stall."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from firstfault.agent.monitors.api import Live, Rank
from firstfault.agent.options import Options
from firstfault.events.base import Event
from firstfault.events.machine import Sample
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.witnessed import Answer


class Announcing:
    """Its notices go to `announce`."""

    def __init__(self, live: Live, announce: Callable[[str], None]) -> None:
        self._live = live
        self._announce = announce

    @property
    def options(self) -> Options:
        return self._live.options

    @property
    def folder(self) -> str | None:
        return self._live.folder

    @property
    def world_size(self) -> int | None:
        return self._live.world_size

    def ranks(self) -> Sequence[Rank]:
        return self._live.ranks()

    def samples(self) -> Sequence[Sample]:
        return self._live.samples()

    def probe(self, pids: Collection[int], timeout: float, *, entries: bool = False) -> dict[int, Answer]:
        return self._live.probe(pids, timeout, entries=entries)

    def record(self, event: Event) -> None:
        self._live.record(event)

    def publish(self, name: str, content: bytes) -> None:
        self._live.publish(name, content)

    def notify(self, text: str) -> None:
        self._announce(text)

    def stop_hung(self) -> None:
        self._live.stop_hung()


class Muted(Announcing):
    """Ranks that stand still here may be waiting for work elsewhere, so this watch only takes evidence at the end."""

    def __init__(self, live: Live, wants_snapshot: Callable[[], bool]) -> None:
        super().__init__(live, lambda _: None)
        self._wants_snapshot = wants_snapshot

    @property
    def options(self) -> Options:
        return replace(super().options, hang_timeout=None)

    def record(self, event: Event) -> None:
        if isinstance(event, Snapshot):
            if self._wants_snapshot():
                super().record(replace(event, stalled_for=None))
        elif not isinstance(event, Resumed):
            super().record(event)
