"""Each node's evidence on its way to the leader, and the part of it that comes back to every node."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from firstfault.agent import ending
from firstfault.agent.context import Context
from firstfault.events.base import Event
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Notice, Output
from firstfault.events.logged import Message, Progress
from firstfault.events.machine import Sample
from firstfault.events.stall import Snapshot, packed
from firstfault.record import codec, peers
from firstfault.record.files import thin
from firstfault.rendezvous.messages import Decision, Report
from firstfault.units import shell_code
from firstfault.verdict import Verdict

_ALL_REPORTS = 256 << 20  # bytes that the leader takes in, and as many that it sends out
_LARGEST = 8 << 20
_KEPT = 16 << 20
_LAST_LINES = 12  # of each kind from each rank


def share(nodes: int) -> int:
    """The bytes that may go to or from each node."""
    return min(_ALL_REPORTS // nodes, _LARGEST)


def trimmed(events: Sequence[Event], nodes: int) -> str:
    """Lines of JSON, few enough for two nodes' to fit one share. Printed lines go first, then the largest events."""
    limit = share(nodes) // 2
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


def digest(reports: Sequence[Report], first: Iterable[int], limit: int) -> tuple[Report, ...]:
    """As many reports as fit, beginning with those that the verdict rests on."""
    chosen = []
    for index in dict.fromkeys([*first, *range(len(reports))]):
        if (size := len(reports[index].events)) <= limit:
            chosen.append(reports[index])
            limit -= size
    return tuple(chosen)


def decided(verdict: Verdict | None, events: Iterable[Event], context: Context) -> Decision:
    """The end of the job. Without a verdict, the exit code is that of a rank that failed by itself."""
    codes = (
        [verdict.cause.exit_code]
        if verdict and verdict.cause
        else [
            shell_code(event.code) for event in events if isinstance(event, Exited) and event.code and not event.stopped
        ]
    )
    return Decision(
        sequel="end", verdict=verdict, lang=context.options.lang, code=next(filter(None, codes), 1) % 256 or 1
    )


class Ledger:
    """The job's events as far as this node knows them, which is what `explain` finds in its part of the run folder."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._blocks: list[bytes] = []
        self.part = part.name if (part := context.recorder.part) else os.urandom(8).hex()

    def report(self, attempt: int, nodes: int) -> Report:
        """Each node reads its own ranks' output, which the leader could not do in time for thousands."""
        context = self._context
        events = context.recorder.events(attempt)
        with ending.judging(context):
            from firstfault.api import with_output_read
            from firstfault.diagnose import catalogue

            events = list(with_output_read(events, catalogue.load(context.options.causes).triggers))
        return Report(self.part, trimmed(peers.on_job_clock(events), nodes), context.told_to_stop)

    def keep(self, attempt: int, reports: Iterable[Report]) -> None:
        self._blocks.append(_blocks(attempt, (report for report in reports if report.part != self.part)))
        while sum(map(len, self._blocks)) > _KEPT and len(self._blocks) > 1:
            del self._blocks[0]
        self._context.recorder.publish(peers.FILE, b"".join(self._blocks))

    def events(self, attempt: int = 0, fresh: Iterable[Report] = (), *, earlier: bool = True) -> list[Event]:
        """With reports of that attempt that have not been kept."""
        own = self._context.recorder.events(0 if earlier else attempt)
        return peers.merged({self.part: own}, [_blocks(attempt, fresh), *(self._blocks if earlier else ())])

    def conclude(self, attempt: int = 0, fresh: Iterable[Report] = ()) -> Decision:
        context, events, verdict = self._context, self.events(attempt, fresh), None
        with ending.judging(context):
            from firstfault.api import conclude

            verdict = conclude(events, context.options.lang, context.options.causes)
        return decided(verdict, events, context)


def _blocks(attempt: int, reports: Iterable[Report]) -> bytes:
    return b"".join(peers.block(report.part, attempt, report.events.encode()) for report in reports)
