"""Other nodes' events in this node's part, so that any node's folder gives the whole job's verdict."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from firstfault.events.base import Event
from firstfault.events.cluster import Clock, Relayed
from firstfault.events.training import Steps
from firstfault.record import codec

FILE = "peers.jsonl"


def on_job_clock(events: Sequence[Event]) -> list[Event]:
    """One part's events, with times that compare with those of every other part."""
    ahead = {event.attempt: event.ahead for event in events if isinstance(event, Clock)}
    return [_set_back(event, ahead.get(event.attempt, 0.0)) for event in events if not isinstance(event, Clock)]


def _set_back(event: Event, seconds: float) -> Event:
    if not seconds:
        return event
    names = ("time", "began", "latest") if isinstance(event, Steps) else ("time",)
    return replace(event, **{name: when - seconds for name in names if (when := getattr(event, name))})


def block(part: str, attempt: int, lines: bytes) -> bytes:
    """A piece of the file: what one launcher reported of one attempt."""
    return codec.encode(Relayed(part=part, attempt=attempt)) + lines + b"\n"


def merged(present: Mapping[str, Sequence[Event]], files: Iterable[bytes]) -> list[Event]:
    """The parts at hand and the relayed ones, each once, in an order that is the same on every node."""
    relayed: dict[tuple[str, int], list[Event]] = {}
    for content in files:
        current: list[Event] = []
        for event in codec.decode(content):
            if not isinstance(event, Relayed):
                current.append(event)
                continue
            current = []
            if event.part not in present:
                relayed.setdefault((event.part, event.attempt), current)
    pieces = relayed | {(part, 0): on_job_clock(events) for part, events in present.items()}
    return [event for key in sorted(pieces) for event in pieces[key]]
