"""Each node's evidence on its way to the leader, and the part of it that comes back to every node."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from firstfault.cluster.messages import Report
from firstfault.events.base import Event
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Notice, Output
from firstfault.events.logged import Message, Progress
from firstfault.events.machine import Sample
from firstfault.events.stall import Snapshot, packed
from firstfault.record import checkpoints, codec, steps
from firstfault.record.files import thin

_ALL_REPORTS = 256 << 20  # bytes that the leader takes in, and as many that it sends out
_LARGEST = 4 << 20  # once compressed, well inside what each store takes as one value
_LAST_LINES = 12  # of each kind from each rank


def share(nodes: int) -> int:
    """The bytes that may go to or from each node."""
    return min(_ALL_REPORTS // nodes, _LARGEST)


def trimmed(events: Sequence[Event], nodes: int) -> str:
    """Lines of JSON, few enough for two nodes' to fit one share. Printed lines go first, then the largest events."""
    limit = share(nodes) // 2
    events = checkpoints.abridged(steps.abridged(events, nodes))
    kept = [_abridged(event, limit // 4) if isinstance(event, Snapshot) else event for event in _worth_sending(events)]
    lines = dict(enumerate(map(codec.encode, kept)))
    size = sum(map(len, lines.values()))
    for at in sorted(lines, key=lambda at: (kept[at].line is None, -len(lines[at]))):
        if size <= limit:
            break
        size -= len(lines.pop(at))
    return b"".join(lines.values()).decode(errors="replace")


def _abridged(snapshot: Snapshot, limit: int) -> Snapshot:
    """The leader's holds every rank of the job. Those that differ from the crowd are the ones to keep."""
    if (size := len(codec.encode(snapshot))) <= limit:
        return snapshot
    states = snapshot.states()
    marks = [(state.frames, state.state in "RS", *(group.enqueued for group in state.groups)) for state in states]
    counts = Counter(marks)
    rarest = sorted(range(len(states)), key=lambda at: counts[marks[at]])[: max(16, len(states) * limit // size)]
    return replace(snapshot, processes=packed(states[at] for at in sorted(rarest)))


def _worth_sending(events: Sequence[Event]) -> list[Event]:
    failed = any(
        isinstance(event, Raised | Crashed) or (isinstance(event, Exited) and event.code and not event.stopped)
        for event in events
    )
    samples = [event for event in events if isinstance(event, Sample)]
    printed: dict[tuple[object, ...], list[Event]] = {}
    for event in events:
        if isinstance(event, Message | Progress | Raised) and event.line is not None:
            printed.setdefault((type(event), event.rank), []).append(event)
    spare = {id(event) for group in printed.values() for event in group[_LAST_LINES // 4 : -_LAST_LINES]}
    spare |= set(map(id, samples))
    spare -= set(map(id, thin(samples, lambda sample: sample.time or 0.0, 10, 40) if failed else samples[-1:]))
    return [event for event in events if id(event) not in spare and not isinstance(event, Output | Notice)]


def digest(reports: Iterable[Report], limit: int) -> tuple[Report, ...]:
    """As many as fit, from the first."""
    chosen = []
    for report in reports:
        if len(report.events) <= limit:
            chosen.append(report)
            limit -= len(report.events)
    return tuple(chosen)
