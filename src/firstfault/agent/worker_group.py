"""One attempt as we see it on this node: its ranks, its record and its monitors."""

from __future__ import annotations

import os
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from firstfault import log, units
from firstfault.agent.context import Context
from firstfault.agent.monitors.api import Rank
from firstfault.agent.monitors.runner import Monitors
from firstfault.agent.options import Options
from firstfault.cluster.api import Coordinator
from firstfault.errors import InputError
from firstfault.events.base import Event
from firstfault.events.checkpoints import CheckpointEvent
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Launched, Notice, RankStarted, Stopping, StopReason, Terminated
from firstfault.events.logged import Setting
from firstfault.events.machine import Sample
from firstfault.events.roles import Connecting, Dismissed, TrainingThread
from firstfault.events.stall import DEFAULT_GROUP
from firstfault.events.training import ClockStopped, Finding, Reading, Steps
from firstfault.events.witnessed import Answer, Group, Joined, Leaving, ProcessGroupDestroyed
from firstfault.host.activity import total_cpu
from firstfault.host.processes import is_alive, state, working_directory
from firstfault.language import tr
from firstfault.process.handle import ProcessHandle
from firstfault.record.tail import OutputTail
from firstfault.version import __version__

if TYPE_CHECKING:
    from firstfault.agent.monitors.probing import Prober

E = TypeVar("E", bound=Event)

_EXITING, _SLOWEST_EXIT = 2.0, 10.0  # seconds
_UNREAD = 4096  # readings, should the training monitor have broken
RANK_OUTPUT = 256 << 10
COMMAND_OUTPUT = 4 << 20  # under `watch`, all ranks share one stream

# The only variables that a run folder holds: they steer the frameworks, and none is a secret.
_RECORDED = (
    r"(CUDA|HIP|ROCR|XPU|ASCEND_RT)_VISIBLE_DEVICES|CUDA_LAUNCH_BLOCKING|OMP_NUM_THREADS|GLOO_SOCKET_IFNAME"
    r"|NCCL_(DEBUG|SOCKET_IFNAME|IB_HCA|(IB|P2P|SHM)_DISABLE)|PYTORCH_(CUDA_)?ALLOC_CONF|TORCH_DISTRIBUTED_DEBUG"
    r"|SLURM_(JOB_ID|STEP_ID|NNODES|NODEID|RESTART_COUNT)"
)


class Worker(Struct, eq=False):
    """A rank on this node. Changed on the main thread only."""

    rank: int
    local_rank: int
    handle: ProcessHandle  # the process whose exit is the rank's
    main: int  # its Python process, which differs where a shell script stands in between
    found_at: float
    thread: int | None = None  # that runs its program, in a process that Ray keeps and kills
    announced: bool = False
    certain: bool = True  # that `main` is a rank; False while only its variables or its parent say so
    alive: bool = True
    code: int | None = None
    joined: bool = False
    leaving: bool = False
    raised: bool = False  # its main thread has, to the top
    stopped: bool = False  # by us
    last_counts: tuple[Group, ...] = ()
    held: list[Event] = []  # how `main` ended, which is recorded only if that turns out to be the rank's end

    @classmethod
    def of(cls, handle: ProcessHandle, rank: int, local_rank: int) -> Worker:
        return cls(rank, local_rank, handle, handle.pid, time.time())

    @property
    def pid(self) -> int:
        return self.handle.pid


class Stream:
    """The end of what a rank, or a watched command, has written."""

    def __init__(self, tail: OutputTail, limit: int) -> None:
        self._tail = tail
        self._limit = limit
        self.heard_at: float | None = None

    def hear(self, data: bytes) -> None:
        self._tail.append(data, self._limit)
        self.heard_at = time.monotonic()

    def last_line(self) -> str:
        lines = self._tail.content(last=1024).strip().splitlines()
        return lines[-1].decode(errors="replace") if lines else ""


class WorkerGroup:
    """The `Live` of one attempt."""

    def __init__(self, context: Context, attempt: int, world_size: int | None) -> None:
        self.context = context
        self.attempt = attempt
        self.world_size = world_size
        self.members: dict[int, Worker] = {}
        self.stand_in: Worker | None = None  # shown to monitors while there is no worker
        self.reason: StopReason | None = None  # why the attempt must stop, once it must
        self.stopped_on: str | None = None  # the id of the first finding that --stop-on covers
        self.stranded = False  # another node has failed for good, and the ranks here go on
        self.monitors = Monitors(self, context.notices, context.wake)
        # The agent sets these five once the ranks run.
        self.coordinator = Coordinator()
        self.report_early: Callable[[], None] = lambda: None
        self.end_lingering: Callable[[Worker], None] = lambda _: None
        self.job_events: Callable[[], Sequence[Event]] = context.recorder.events
        self.end_on_finding: Callable[[Finding], None] = lambda _: None
        self._stop_is_recorded = self._lingering_is_reported = False
        self._streams: dict[int | None, Stream] = {}
        self._readings: deque[Reading] = deque(maxlen=_UNREAD)
        self._readers: dict[int | None, int | None] = {}  # the pid that each rank's latest reading came from

    @property
    def options(self) -> Options:
        return self.context.options

    @property
    def folder(self) -> str | None:
        return str(part) if (part := self.context.recorder.part) else None

    @property
    def stopping(self) -> bool:
        return self.reason is not None

    @cached_property
    def prober(self) -> Prober:
        from firstfault.agent.monitors.probing import Prober

        return Prober(self)

    def ranks(self, *, with_output: bool = False) -> Sequence[Rank]:
        members = list(self.members.values()) or ([self.stand_in] if self.stand_in else [])
        return [self._view(worker, with_output) for worker in sorted(members, key=lambda worker: worker.rank)]

    def samples(self) -> Sequence[Sample]:
        return self.context.recorder.samples(self.attempt)

    def clocks(self) -> Mapping[int, Steps]:
        return self.context.recorder.clocks(self.attempt)

    def history(self) -> Sequence[Event]:
        return self.context.recorder.history()

    def take_readings(self) -> Sequence[Reading]:
        return [self._readings.popleft() for _ in range(len(self._readings))]

    def earlier_events(self) -> Sequence[Event]:
        earlier = [event for event in self.job_events() if event.attempt < self.attempt] if self.attempt else []
        return [*self._before_requeue(), *earlier]

    def _before_requeue(self) -> Sequence[Event]:
        part = self.context.recorder.part
        if part and "SLURM_RESTART_COUNT" in os.environ and "resume" in self.options.training_checks:
            from firstfault.record.requeues import earlier_runs

            with log.suppress(OSError, InputError, StopIteration):
                return earlier_runs(part, next(one for one in self.history() if isinstance(one, Launched)))
        return ()

    def probe(self, pids: Collection[int], timeout: float, *, entries: bool = False) -> dict[int, Answer]:
        return self.context.witnesses.probe(pids, timeout, entries)

    def record(self, event: Event) -> None:
        if isinstance(event, Finding):
            self.context.has_findings = True
        with self.context.notices.harmless("record"):
            self.context.recorder.add(self.stamped(event))

    def stamped(self, event: E) -> E:
        host, when = event.host or self.context.recorder.header.host, event.time or time.time()
        return replace(event, host=host, time=when, attempt=self.attempt)

    def publish(self, name: str, content: bytes) -> None:
        self.context.recorder.publish(name, content)

    def notify(self, text: str) -> None:
        self.record(Notice(text=text))
        self.context.notices.say(text)

    def show_finding(self, finding: Finding, *, relayed: bool) -> None:
        if relayed and self.context.shares_console:
            return
        with self.context.notices.harmless("report"):
            from firstfault.api import finding_in
            from firstfault.report.plain import announcement

            lang, events = self.options.lang, self.context.recorder.events(self.attempt)
            first, *rest = announcement(finding_in(events, finding, lang, self.options.causes), lang)
            self.record(Notice(text=first))
            self.context.notices.say(first, *rest)

    def stop_on(self, finding: Finding) -> None:
        self.context.loop.post(lambda: self.end_on_finding(finding))

    def stop(self, reason: StopReason) -> None:
        self.context.loop.post(lambda: self.must_stop(reason))

    def stop_lingering(self, rank: int) -> None:
        self.context.loop.post(lambda: self.end_lingering(self.members[rank]))

    # All that follows is for the main thread.

    def launched(
        self, mode: str, command: tuple[str, ...], began: float, *, node_rank: int = 0, nodes: int = 1
    ) -> None:
        self.record(
            Launched(
                mode=mode,
                time=began,
                command=command,
                cwd=working_directory(),
                world_size=self.world_size,
                node_rank=node_rank,
                nodes=nodes,
                version=__version__,
                environment={name: value for name, value in os.environ.items() if re.fullmatch(_RECORDED, name)},
            )
        )

    def stream(self, rank: int | None) -> Stream:
        if rank not in self._streams:
            tail = self.context.recorder.tail(self.attempt, rank)
            self._streams[rank] = Stream(tail, COMMAND_OUTPUT if rank is None else RANK_OUTPUT)
        return self._streams[rank]

    def announce(self, worker: Worker) -> None:
        if not worker.announced:
            worker.announced = True
            self.record(
                RankStarted(rank=worker.rank, local_rank=worker.local_rank, pid=worker.pid, time=worker.found_at)
            )

    def alive(self) -> list[Worker]:
        return [worker for worker in self.members.values() if worker.alive]

    def witnessed(self, event: Event, worker: Worker, *, helper: bool) -> None:
        """Record a witness's report as that rank's."""
        if isinstance(event, Reading):
            if not helper:
                self.read(event, worker.rank)
            return
        if isinstance(event, TrainingThread) and not helper:
            worker.thread = event.thread
        if isinstance(event, TrainingThread | Dismissed | Connecting) or (
            helper and isinstance(event, Leaving | Setting)
        ):
            return
        if not isinstance(event, Setting):
            self.announce(worker)
        if isinstance(event, Joined):
            worker.joined, worker.last_counts = True, ()
            self.world_size = self.world_size or event.world_size
        if isinstance(event, Raised | Crashed):
            event = replace(event, helper=helper or event.helper)
        if isinstance(event, ProcessGroupDestroyed):
            worker.last_counts = worker.last_counts if helper else event.groups
            # From every rank, the list of all ranks would grow as their square.
            groups = (replace(group, members=()) if group.name == DEFAULT_GROUP else group for group in event.groups)
            event = replace(event, groups=tuple(groups))
        if not helper and (isinstance(event, Leaving) or is_fatal(event)):
            worker.leaving = True
        self.record(replace(event, rank=worker.rank))

    def read(self, reading: Reading, rank: int) -> None:
        if not self._readers and self.options.training_checks:
            self.coordinator.training.expect_readings()
        self._readers[rank] = reading.pid
        self._read(self.stamped(replace(reading, rank=rank)))

    def stop_clock(self, rank: int, pid: int, *, failed: bool) -> None:
        """The rank's script has gone on from that Python to another."""
        if self._readers.get(rank) == pid:
            self.read(stopped := ClockStopped(pid=pid, failed=failed), rank)
            self.record(replace(stopped, rank=rank))

    def exited(self, worker: Worker, code: int | None) -> None:
        self.announce(worker)
        worker.alive, worker.code = False, code
        rank, local_rank = worker.rank, worker.local_rank
        self.record(Exited(rank=rank, local_rank=local_rank, pid=worker.pid, code=code, stopped=worker.stopped))

    def raised(self, worker: Worker) -> None:
        """Its main thread has raised to the top. Most such ranks have exited a moment later."""
        if worker.thread:  # the process is meant to live on, and hand the exception to its driver
            return
        worker.raised = True
        began, cpu = time.monotonic(), total_cpu([worker.main])

        def look(before: float) -> None:
            # An ordinary exit keeps the process busy for a moment, and for longer on a machine that is busy too.
            used, waited = total_cpu([worker.main]) - cpu, time.monotonic() - began
            busy = used > before or state(worker.main) in ("R", "D")
            if waited < _EXITING or (busy and used < _EXITING and waited < _SLOWEST_EXIT):
                self.context.loop.later(0.5, lambda: look(used))
            else:
                self._report_lingering(worker)

        look(0.0)

    def must_stop(self, reason: StopReason) -> None:
        if self.reason is None:
            self.reason = reason
            self.record_stop(reason)

    def must_stop_on(self, finding: Finding) -> None:
        """A fault that has ended the attempt already stays its cause."""
        is_first, self.stopped_on = self.stopped_on is None, self.stopped_on or finding.id
        if is_first and self.reason in (None, "finding", "membership"):
            self.reason, self._stop_is_recorded = "finding", True
            self.record(Stopping(reason="finding", finding=finding.id))
            if self.coordinator.speaks_for_job or not self.context.shares_console:
                ending = tr(self.options.lang, ": the job ends here, because of ", "：任务到此终止，原因是 ")
                self.notify(f"--stop-on {finding.family}{ending}{finding.id}")

    def record_stop(self, reason: StopReason) -> None:
        if not self._stop_is_recorded:
            self._stop_is_recorded = True
            self.record(Stopping(reason=reason))

    def resume(self, *, stranded: bool) -> None:
        """The ranks are not stopped after all. One that has failed meanwhile is a reason of its own."""
        failed = stranded and any(worker.code for worker in self.members.values())
        self.reason, self.stranded, self._stop_is_recorded = "rank-failed" if failed else None, stranded, False
        self.monitors.resume()

    def terminating(self, number: int) -> None:
        """From here on, what befalls the ranks is our doing."""
        self.record(Terminated(signal=number))
        for worker in self.alive():
            worker.stopped = True

    def _read(self, reading: Reading) -> None:
        self._readings.append(reading)
        if isinstance(reading, Steps | CheckpointEvent):
            self.record(reading)

    def _report_lingering(self, worker: Worker) -> None:
        lingers = worker.raised and worker.alive and is_alive(worker.main)
        if lingers and not (self.reason or self._lingering_is_reported):
            self._lingering_is_reported, lang = True, self.options.lang
            limit = units.duration(self.options.linger_timeout, lang)
            en = (
                f"rank {worker.rank} has raised, but has not exited; "
                f"it is stopped only if other ranks wait for it and it does no work for {limit}"
            )
            zh = (
                f"rank {worker.rank} 已抛出异常，但进程尚未退出；"
                f"只有其他 rank 在等它，且它连续 {limit}没有任何动作，才会被终止"
            )
            self.notify(tr(lang, en, zh))
            self.report_early()

    def _view(self, worker: Worker, with_output: bool) -> Rank:
        streams = (self._streams.get(worker.rank), self._streams.get(None))
        stream = next((stream for stream in streams if stream and stream.heard_at), None)
        return Rank(
            rank=worker.rank,
            local_rank=worker.local_rank,
            pid=worker.main if worker.main == worker.pid or is_alive(worker.main) else worker.pid,
            thread=worker.thread,
            alive=worker.alive,
            code=worker.code,
            joined=worker.joined,
            leaving=worker.leaving,
            raised=worker.raised and is_alive(worker.main),
            last_counts=worker.last_counts,
            output_at=stream.heard_at if stream else None,
            last_output=stream.last_line() if stream and with_output else "",
        )


def is_fatal(event: Event) -> bool:
    return isinstance(event, Raised) and event.fate == "fatal"
