"""One `watch` for each task of an `srun` or `mpirun`. They have no link, only the run folder that they share.

The first task to fail leaves a claim there, which tells the others to settle their records. It then judges all of
them and prints the one verdict, while they wait, since `mpirun` kills every task as soon as one exits badly.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from firstfault.agent import ending, shutdown
from firstfault.agent.cluster.views import Announcing
from firstfault.agent.context import Context
from firstfault.agent.monitors.probing import Prober
from firstfault.agent.monitors.stall import StallMonitor
from firstfault.agent.options import Options
from firstfault.agent.worker_group import WorkerGroup
from firstfault.agent.workers.watched import WatchedCommand
from firstfault.diagnose.hang.progress import Tracker
from firstfault.errors import InputError
from firstfault.events.base import Event
from firstfault.events.cluster import Clock
from firstfault.events.stall import ProcessState, Snapshot, packed
from firstfault.record import layout, peers, reading
from firstfault.verdict import Cause, Verdict

_LOOK, _SETTLED = "look.json", "settled"
_HANG = "hang"
_POLL = 0.5
_COLLECTING = 2.0  # seconds between a claim and the first signal, for every task to take its evidence
_SETTLING, _SETTLING_WHEN_TOLD, _SPEAKING = 15.0, 3.0, 60.0
_SKEW = 2.0  # some file systems keep whole seconds
_FEW_TASKS = 64
_MAY_FOLLOW = ("unknown", "killed", "hang", "network", "rendezvous")  # from the failure of another task


class Board:
    """The files through which the tasks of one job talk. A failure to use one only makes a task act alone."""

    def __init__(self, part: Path, job: str) -> None:
        self._part, self._run = part, part.parent
        self._claim, self._said, self._lead = (self._run / f".{job}.{name}" for name in ("claim", "said", "lead"))
        self._leading: int | None = None
        self._others: tuple[float, list[Path]] = float("-inf"), []
        with contextlib.suppress(OSError):
            if (owner := self._read_claim()[0]) and not reading.is_alive(self._run / owner):  # an earlier job's
                self._said.unlink(missing_ok=True)
                self._claim.unlink()

    def claim(self, why: str) -> bool:
        """Whether it falls to this task to speak."""
        with contextlib.suppress(OSError):
            self._claim.symlink_to(f"{self._part.name} {why}")
        return self._read_claim()[0] in ("", self._part.name)

    def claimed_for(self) -> str:
        """Why another task has ended the job, if one has."""
        owner, why = self._read_claim()
        return "" if owner == self._part.name else why

    def mark_said(self, faults: str) -> None:
        with contextlib.suppress(OSError):
            self._said.unlink(missing_ok=True)
            self._said.symlink_to(faults)  # unlike a file, a link appears with its content in one step

    def said(self) -> str:
        """The faults for which a verdict has been printed."""
        with contextlib.suppress(OSError):
            return os.readlink(self._said)
        return ""

    def leads(self, task: str) -> bool:
        """One task watches for a stall of the whole job. When it ends, another takes over."""
        if self._leading is None:
            try:
                descriptor = os.open(self._lead, os.O_RDWR | os.O_CREAT, 0o600)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except OSError:
                    os.close(descriptor)
                    raise
            except OSError as error:
                return task == "0" and not isinstance(error, BlockingIOError)
            self._leading = descriptor
        return True

    def others(self, max_age: float = 0.0) -> list[Path]:
        if time.monotonic() - self._others[0] >= max_age:
            with contextlib.suppress(InputError):
                found = [part for part in reading.parts(self._run) if part.name != self._part.name]
                self._others = time.monotonic(), found
        return self._others[1]

    def clock_ahead(self, started: float) -> float:
        """Of this machine's over the file server's, which all tasks share."""
        with contextlib.suppress(OSError):
            return started - (self._part / layout.HEADER).stat().st_mtime
        return 0.0

    def _read_claim(self) -> tuple[str, str]:
        with contextlib.suppress(OSError):
            owner, _, why = os.readlink(self._claim).rpartition(" ")
            return owner, why
        return "", ""


class WatchedTask(WatchedCommand):
    def __init__(self, context: Context, command: tuple[str, ...], part: Path) -> None:
        super().__init__(context, command)
        self._part = part
        self._board = Board(part, context.recorder.header.job)
        context.echoes = True
        self._stays = False  # it went on after another task had failed

    def verdict(self) -> Verdict | None:
        """Of the whole job, unless another task has given it."""
        context, board = self._context, self._board
        first = board.claim("failure")
        self._settle()
        if not first and context.wait_until(lambda: board.said() or context.hurried, _SPEAKING, _POLL / 5):
            return self._if_untold()
        verdict = self._judge_all()
        causes = (verdict.cause, *verdict.other_failures) if verdict else ()
        faults = " ".join(_mark(cause) for cause in causes if cause) or "none"
        context.parting, context.echoes = partial(board.mark_said, faults), False
        return verdict

    def _if_untold(self) -> Verdict | None:
        """This task's own, if it went its own way and failed of something that the job's verdict does not name."""
        group = self.group
        bound = not self._stays and any(member.joined for member in group.members.values())
        if bound or self._context.told_to_stop or group.reason in ("peer", "hang"):
            return None
        own = super().verdict()
        if (
            not own
            or not own.cause
            or own.cause.family in _MAY_FOLLOW
            or _mark(own.cause) in self._board.said().split()
        ):
            return None
        self._context.echoes = False
        return own

    def _judge_all(self) -> Verdict | None:
        context, board = self._context, self._board
        shutdown.ask_scheduler(self.group)
        timeout = _SETTLING_WHEN_TOLD if context.told_to_stop else _SETTLING
        waiting = board.others()

        def settled() -> bool:
            waiting[:] = [part for part in waiting if not os.path.exists(part / _SETTLED) and reading.is_alive(part)]
            return not waiting or context.hurried

        context.wait_until(settled, timeout, _POLL / 5)
        with ending.judging(context):
            from firstfault.api import conclude

            parts = {part.name: reading.load_part(part) for part in board.others()}
            events = peers.merged(parts | {self._part.name: context.recorder.events()}, ())
            return conclude(events, context.options.lang, context.options.causes)
        return None

    def _under_way(self) -> None:
        group, board = self.group, self._board
        if abs(ahead := board.clock_ahead(self._context.recorder.header.started)) > _SKEW:
            group.record(Clock(ahead=ahead))
        view = _TaskView(group, board)
        group.monitors.add("stall", lambda _: StallMonitor(view, view.look))
        group.monitors.add("tasks", lambda _: _ClaimWatch(board, partial(self._hear_claim_soon, group)))
        super()._under_way()

    def _hear_claim_soon(self, group: WorkerGroup, why: str) -> None:
        self._context.loop.post(partial(self._hear_claim, group, why))

    def _hear_claim(self, group: WorkerGroup, why: str) -> None:
        """Only a rank that has joined the failed task's job is stopped: a launcher may be about to restart its own."""
        members = list(group.members.values())
        tasks = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS")
        one_rank_each = len(members) == 1 and members[0].joined and str(group.world_size) == tasks
        if why == _HANG or (one_rank_each and members[0].pid == self._pid):
            group.monitors.begin("collect")
            self._context.loop.later(_COLLECTING, partial(self._stop_for_peer, group))
        elif not group.reason:
            self._stays = True
            self._settle()

    def _stop_for_peer(self, group: WorkerGroup) -> None:
        self.cut_short |= self.code is None and not group.reason
        group.must_stop("peer")

    def _settle(self) -> None:
        self.group.publish(_SETTLED, b"\n")


class _ClaimWatch:
    """A monitor, since the folder may be slow."""

    def __init__(self, board: Board, hear: Callable[[str], None]) -> None:
        self._board, self._hear = board, hear

    def start(self) -> None:
        pass

    def tick(self) -> float:
        if why := self._board.claimed_for():
            self._hear(why)
        return 3600.0 if why else _POLL

    def collect(self) -> None:
        pass

    def finish(self) -> None:
        pass


class _TaskView(Announcing):
    """For the stall watch: every task shows its ranks to the others, and only the one that leads speaks and acts."""

    def __init__(self, group: WorkerGroup, board: Board) -> None:
        super().__init__(group, lambda text: group.notify(text) if self._leading else None)
        self._observer, self._board = group, board
        self._prober, self._progress = Prober(group), Tracker()
        self._leading = False

    @property
    def options(self) -> Options:
        """The watch sets its pace by them before its first look."""
        follows = self._progress.states and not self._leading
        return replace(super().options, hang_timeout=None) if follows else super().options

    def look(self, deep: bool) -> Sequence[ProcessState]:
        header = self._observer.context.recorder.header
        own = [replace(state, host=header.host) for state in self._prober.look(deep)]
        self.publish(_LOOK, msgspec.json.encode(Snapshot(processes=packed(own))))
        moved = self._progress.update(own, 1.0).moved
        self._leading = self._board.leads(header.task)
        others = self._board.others(max_age=5.0) if self._leading else []
        if moved and len(others) > _FEW_TASKS:
            return own
        return [*own, *(state for part in others for state in _shown(part))]

    def record(self, event: Event) -> None:
        """Each task records its own ranks, which it has seen more closely."""
        if isinstance(event, Snapshot):
            own = packed(state for state in event.states() if state.dump or state.rank in self._progress.states)
            if not self._leading and not self._observer.monitors.has_begun("collect"):
                return
            event = replace(event, processes=own, stalled_for=event.stalled_for if self._leading else None)
        super().record(event)

    def stop_hung(self) -> None:
        self._board.claim(_HANG)
        time.sleep(_COLLECTING)
        super().stop_hung()


def _mark(cause: Cause) -> str:
    """The same for one fault on any rank."""
    return f"{cause.id}:{cause.location.line if cause.location else 0}"


def _shown(part: Path) -> list[ProcessState]:
    try:
        states = msgspec.json.decode((part / _LOOK).read_bytes(), type=Snapshot).states()
    except (OSError, msgspec.DecodeError, UnicodeDecodeError):
        return []
    return states if reading.is_alive(part) else [replace(state, state="X", leaving=True) for state in states]
