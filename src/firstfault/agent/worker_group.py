"""One attempt as we see it on this node: its ranks, its record and its monitors."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace

from firstfault.agent.context import Context
from firstfault.agent.monitors.api import Rank
from firstfault.agent.monitors.runner import Monitors
from firstfault.agent.options import Options
from firstfault.events.base import Event
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Launched, Notice, RankStarted, Stopping, StopReason, Terminated
from firstfault.events.logged import Setting
from firstfault.events.machine import Sample
from firstfault.events.stall import DEFAULT_GROUP
from firstfault.events.witnessed import Answer, Joined, Leaving, ProcessGroupDestroyed
from firstfault.host.processes import is_alive, working_directory
from firstfault.record.files import MirroredFile
from firstfault.version import __version__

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
    pid: int  # the process whose exit is the rank's
    main: int  # its Python process, which differs where a shell script stands in between
    found_at: float
    announced: bool = False
    certain: bool = True  # under `watch`, False while only its variables say that it is a rank
    alive: bool = True
    code: int | None = None
    joined: bool = False
    leaving: bool = False
    stopped: bool = False  # by us


class Stream:
    """The end of what a rank, or a watched command, has written."""

    def __init__(self, tail: MirroredFile, limit: int) -> None:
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
        self.stand_in: Worker | None = None  # shown to monitors while there is no member
        self.reason: StopReason | None = None  # why the attempt must stop, once it must
        self.monitors = Monitors(self, context.notices, lambda: context.loop.post(lambda: None))
        self.published: dict[str, bytes] = {}
        self._stopping = False
        self._streams: dict[int | None, Stream] = {}

    @property
    def options(self) -> Options:
        return self.context.options

    @property
    def folder(self) -> str | None:
        return str(part) if (part := self.context.recorder.part) else None

    def ranks(self) -> Sequence[Rank]:
        members = list(self.members.values()) or ([self.stand_in] if self.stand_in else [])
        return [self._view(member) for member in sorted(members, key=lambda member: member.rank)]

    def samples(self) -> Sequence[Sample]:
        return self.context.recorder.samples(self.attempt)

    def probe(self, pids: Collection[int], timeout: float, *, entries: bool = False) -> dict[int, Answer]:
        return self.context.hub.probe(pids, timeout, entries)

    def record(self, event: Event) -> None:
        with self.context.notices.harmless("record"):
            recorder = self.context.recorder
            host, when = event.host or recorder.header.host, event.time or time.time()
            recorder.add(replace(event, host=host, time=when, attempt=self.attempt))

    def publish(self, name: str, content: bytes) -> None:
        self.published[name] = content
        self.context.recorder.publish(name, content)

    def notify(self, text: str) -> None:
        self.record(Notice(text=text))
        self.context.notices.say(text)

    def stop_hung(self) -> None:
        self.context.loop.post(lambda: self.must_stop("hang"))

    # All that follows is for the main thread.

    def launched(
        self, mode: str, command: tuple[str, ...], began: float, *, node_rank: int = 0, nodes: int = 1
    ) -> None:
        """Called once the workers run, so that they do not wait for this import."""
        from firstfault.report.safe import without_credentials

        self.record(
            Launched(
                mode=mode,
                time=began,
                command=tuple(without_credentials(" ".join(command)).split(" ")),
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

    def announce(self, member: Worker) -> None:
        if not member.announced:
            member.announced = True
            self.record(
                RankStarted(rank=member.rank, local_rank=member.local_rank, pid=member.pid, time=member.found_at)
            )

    def alive(self) -> list[Worker]:
        return [member for member in self.members.values() if member.alive]

    def witnessed(self, event: Event, member: Worker, *, helper: bool) -> None:
        """Record a witness's report as that rank's."""
        if helper and isinstance(event, Leaving | Setting):
            return
        if not isinstance(event, Setting):
            self.announce(member)
        if isinstance(event, Joined):
            member.joined = True
            self.world_size = self.world_size or event.world_size
        if isinstance(event, Raised | Crashed):
            event = replace(event, helper=helper or event.helper)
        if isinstance(
            event, ProcessGroupDestroyed
        ):  # from every rank, the list of all ranks would grow as their square
            groups = (replace(group, members=()) if group.name == DEFAULT_GROUP else group for group in event.groups)
            event = replace(event, groups=tuple(groups))
        if not helper and (isinstance(event, Leaving) or is_fatal(event)):
            member.leaving = True
        self.record(replace(event, rank=member.rank))

    def exited(self, member: Worker, code: int | None) -> None:
        self.announce(member)
        member.alive, member.code = False, code
        rank, local_rank = member.rank, member.local_rank
        self.record(Exited(rank=rank, local_rank=local_rank, pid=member.pid, code=code, stopped=member.stopped))

    def if_it_lingers(self, pid: int, action: Callable[[], None]) -> None:
        """For a process whose main thread has raised to the top."""
        self.context.loop.later(self.options.linger_timeout, lambda: action() if is_alive(pid) else None)

    def must_stop(self, reason: StopReason) -> None:
        if self.reason is None:
            self.reason = reason
            self.stopping(reason)

    def stopping(self, reason: StopReason) -> None:
        if not self._stopping:
            self._stopping = True
            self.record(Stopping(reason=reason))

    def terminating(self, number: int) -> None:
        """From here on, what befalls the ranks is our doing."""
        self.record(Terminated(signal=number))
        for member in self.alive():
            member.stopped = True

    def _view(self, member: Worker) -> Rank:
        streams = (self._streams.get(member.rank), self._streams.get(None))
        stream = next((stream for stream in streams if stream and stream.heard_at), None)
        return Rank(
            rank=member.rank,
            local_rank=member.local_rank,
            pid=member.main if member.main == member.pid or is_alive(member.main) else member.pid,
            alive=member.alive,
            code=member.code,
            joined=member.joined,
            leaving=member.leaving,
            output_at=stream.heard_at if stream else None,
            last_output=stream.last_line() if stream else "",
        )


def is_fatal(event: Event) -> bool:
    return isinstance(event, Raised) and event.fate == "fatal"
