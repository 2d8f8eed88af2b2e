"""The monitor that publishes each rank's state for `top`, and prints it with --status-every."""

from __future__ import annotations

import os
import time
from collections import deque
from collections.abc import Sequence
from typing import get_args

import msgspec

from firstfault import redact
from firstfault.agent.monitors.api import Live, Monitor, Rank
from firstfault.agent.monitors.poller import CpuThrottle
from firstfault.catalogue.frames import user_location
from firstfault.diagnose.detectors.trend import Series, by_rank, sparkline
from firstfault.diagnose.goodput import goodput
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.pace import latest_findings, pace
from firstfault.events.base import Event, Frame
from firstfault.events.machine import RankUsage, Sample
from firstfault.events.status import JOB_STATUS_FILE, STATUS_FILE, FindingStatus, NodeStatus, RankStatus
from firstfault.events.training import Finding, Steps
from firstfault.events.witnessed import Answer
from firstfault.host.processes import stat_fields
from firstfault.language import Lang

_INTERVAL = 2.0
_PROBE_TIMEOUT = 0.3
_CURVE_SPAN = 600.0
_RATE_SPAN = 30.0
_LONGEST_OUTPUT = 200
_KERNEL_STATES = {b"T": "stopped", b"t": "stopped", b"D": "io"}


class Status(Monitor):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._started = time.time()
        self._throttle = CpuThrottle(0.003, least=_INTERVAL - 0.1, most=10)
        self._every = live.options.status_every
        self._print_at = time.monotonic() + self._every if self._every else float("inf")
        self._counts: dict[int, deque[tuple[float, int]]] = {}  # of completed collectives, by rank

    def tick(self) -> float:
        printing = time.monotonic() >= self._print_at
        if printing or self._throttle.due:
            status = self._throttle.spend(lambda: self._publish(probe=True))
            if printing and self._every:
                self._print(status)
                self._print_at = time.monotonic() + self._every
        return max(0.05, min(_INTERVAL, self._print_at - time.monotonic()))

    def finish(self) -> None:
        self._publish(probe=False)

    def _print(self, status: NodeStatus) -> None:
        from firstfault.report import table  # most jobs never print it

        for line in table.compact(status, self._live.options.lang) if status.ranks else ():
            self._live.notify(line)

    def _publish(self, *, probe: bool) -> NodeStatus:
        ranks, samples = self._live.ranks(with_output=True), self._live.samples()
        pids = [rank.pid for rank in ranks if rank.alive and probe]
        answers = self._live.probe(pids, _PROBE_TIMEOUT) if pids else {}
        now = time.time()
        recent = [sample for sample in samples[-1200:] if (sample.time or 0) >= now - _CURVE_SPAN]
        memory = by_rank(recent[:: -max(1, len(recent) // 40)][::-1], lambda usage: usage.total_memory)
        last = recent[-1] if recent else Sample()
        usages = {usage.rank: usage for usage in last.ranks}
        clocks, history = self._live.clocks(), self._live.history()
        statuses = (self._rank(r, usages.get(r.rank), memory.get(r.rank), answers.get(r.pid)) for r in ranks)
        status = NodeStatus(
            host=os.uname().nodename,
            time=now,
            started=self._started,
            world_size=self._live.world_size,
            memory_used=last.memory_used,
            memory_limit=last.memory_limit,
            ranks=tuple(_with_pace(rank, clocks.get(rank.rank)) for rank in statuses),
            on_device=any(clock.on_device for clock in clocks.values()),
            findings=_findings(history),
            goodput=goodput(history, now),
        )
        self._live.publish(STATUS_FILE, msgspec.json.encode(status))
        if nodes := self._live.coordinator.share_status(status):
            self._live.publish(JOB_STATUS_FILE, msgspec.json.encode(nodes))
        return status

    def _rank(self, rank: Rank, usage: RankUsage | None, memory: Series | None, answer: Answer | None) -> RankStatus:
        rate = self._collective_rate(rank, answer)
        status = RankStatus(
            rank=rank.rank,
            pid=rank.pid,
            state=_state(rank, waiting=self._waiting(rank, answer)),
            exit_code=rank.code,
            collectives_per_second=rate,
            location=_location(answer),
            last_output=_text(redact.text(rank.last_output)[:_LONGEST_OUTPUT]),
            last_output_age=None if rank.output_at is None else round(time.monotonic() - rank.output_at, 1),
        )
        if not (rank.alive and usage and memory):
            return status
        return msgspec.structs.replace(
            status,
            cpu=usage.cpu,
            memory=usage.total_memory,
            memory_rate=_rate(memory.since(memory.times[-1] - _RATE_SPAN)),
            memory_curve=sparkline(memory),
            gpu=usage.gpu,
            gpu_use=usage.gpu_use,
            gpu_memory=usage.gpu_memory,
        )

    def _collective_rate(self, rank: Rank, answer: Answer | None) -> float | None:
        if not answer or answer.collectives is None:
            return None
        counts = self._counts.setdefault(rank.rank, deque(maxlen=5))
        counts.append((time.monotonic(), answer.collectives))
        (then, first), (now, last) = counts[0], counts[-1]
        return round(max(0, last - first) / (now - then), 2) if now > then else None

    def _waiting(self, rank: Rank, answer: Answer | None) -> bool:
        """In a collective, with none completed since the last look. A healthy rank is in one much of the time."""
        counts = self._counts.get(rank.rank, deque())
        still = len(counts) > 1 and counts[-1][1] == counts[-2][1]
        return still and bool(answer and any(group.enqueued > group.completed for group in answer.groups))


def _with_pace(status: RankStatus, clock: Steps | None) -> RankStatus:
    return msgspec.structs.replace(status, **msgspec.structs.asdict(pace(clock))) if clock else status


def _findings(history: Sequence[Event]) -> tuple[FindingStatus, ...]:
    """In both languages, since whoever runs `top` chooses one."""
    if not (found := latest_findings(history)):
        return ()
    from firstfault import catalogue
    from firstfault.diagnose.findings import worded

    scene = Scene(history)

    def status(finding: Finding) -> FindingStatus:
        en, zh = (_text(worded(finding, scene, catalogue.load(), lang).summary) for lang in get_args(Lang))
        return FindingStatus(id=finding.id, rank=finding.rank, step=finding.step, summary=en, summary_zh=zh)

    return tuple(map(status, found))


def _state(rank: Rank, *, waiting: bool) -> str:
    if not rank.alive:
        return "ended" if rank.code is None else "failed" if rank.code else "done"
    if (stat := stat_fields(rank.pid)) and stat[0] in _KERNEL_STATES:
        return _KERNEL_STATES[stat[0]]
    if rank.leaving:
        return "leaving"
    return "waiting" if waiting else "running" if rank.joined or rank.output_at else "starting"


def _location(answer: Answer | None) -> Frame | None:
    main = next((thread for thread in answer.threads if thread.main), None) if answer else None
    found = user_location(main.frames) if main else None
    return Frame(_text(found.file), found.line, _text(found.function)) if found else None


def _text(text: str) -> str:
    """JSON cannot hold the lone surrogates that stand for bytes which were not UTF-8."""
    return text.encode(errors="replace").decode()


def _rate(memory: Series) -> float | None:
    return round((memory.values[-1] - memory.values[0]) / memory.span) if memory.span >= 1 else None
