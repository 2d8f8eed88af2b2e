"""A command that starts its own ranks, which we find through their witnesses."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from collections.abc import Iterable, Sequence
from functools import partial
from math import inf

from msgspec.structs import replace

from firstfault.agent.context import Context
from firstfault.agent.worker_group import Worker, WorkerGroup, is_fatal
from firstfault.agent.workers.api import Workers
from firstfault.agent.workers.siblings import Siblings
from firstfault.agent.workers.starter import Starter
from firstfault.agent.workers.unranked import Unranked
from firstfault.cluster.messages import Decision
from firstfault.events.base import Event
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Ended, StopReason, Terminated
from firstfault.events.logged import Setting
from firstfault.events.roles import Connecting, Dismissed, TrainingThread
from firstfault.events.training import Reading
from firstfault.events.witnessed import Hello, Leaving
from firstfault.host.processes import catches, is_alive
from firstfault.launchers.spec import Placement, WorkerSpec
from firstfault.process import children
from firstfault.process.handle import ProcessHandle
from firstfault.process.output.tailer import LogTailer
from firstfault.process.process_tree import ProcessTree
from firstfault.units import shell_code

_MOST_STRAYS = 50
_LAUNCHERS_TURN = 5.0  # seconds after a rank has failed
_RAYS_TURN = 0.5  # seconds; a death that comes sooner after another rank's error may be what caused it


class WatchedWorkers(Workers):
    """When a rank's number is taken again, its launcher has restarted the job, and a new attempt begins.

    A failed rank never makes us stop the command, which may be about to restart it, nor the other ranks, which it
    may mean to leave running.

    A rank's variables in our own environment reach every step of a batch script and every launcher, so
    they make no process a rank. They only say which rank the command is, if it starts no ranks.
    """

    mode = "watch"

    def __init__(self, context: Context, command: tuple[str, ...]) -> None:
        super().__init__(context)
        self.command = command
        self._tree = ProcessTree()
        self._siblings = Siblings()
        self._unranked = Unranked()
        self._by_pid: dict[int, Worker] = {}
        self._strays: deque[Event] = deque(maxlen=_MOST_STRAYS)  # from processes that are not ranks
        self._failure: StopReason | None = None  # of a rank in this attempt
        self._doomed: set[int] = set()  # the pids of ranks whose witness has reported a bad end
        self._erred = False  # one of them by an exception or a crash
        self._troubled_at = inf  # when a rank or the command first went wrong
        self._first_failed = 0  # its pid
        self._first_failed_at = 0.0  # when we learnt of that
        self._dismissed: dict[int, float] = {}  # when each was signalled by its parent, with nothing wrong before
        self._signalled: set[int] = set()  # by their parents, for any reason
        self._inherited: Hello | None = None
        self._pid = 0
        self._code: int | None = None
        self._cut_short = False  # the command's code is our doing
        self._too_late = False  # a signal came after its work was done
        self._tailer = LogTailer(self._hear)

    def start(self, attempt: int, placement: Placement | None) -> None:
        began, spec = time.time(), WorkerSpec(rank=None, command=self.command, environment=dict(os.environ))
        self._handle = Starter(self._context).start(spec, self._hear)
        self._pid = self._handle.pid
        self._begin(began)

    def finished(self) -> bool:
        if self._code is not None and not self.group.reason:
            self._context.hear_witnesses_out()
            if self._code or self._has_failed():
                self.group.must_stop(self._failure or "rank-failed")
        return self._code is not None

    def running(self) -> Sequence[ProcessHandle]:
        return [self._handle] if self._code is None else []

    def processes(self) -> Sequence[int]:
        return children.remaining() if self._stops_ranks else [handle.pid for handle in self.leftovers()]

    def leftovers(self) -> Iterable[ProcessHandle]:
        """A command that has ended by itself would have left its ranks running, and after a success everything."""
        if self._stops_ranks:
            return super().leftovers()
        ranks = [worker.pid for worker in self.group.alive()]
        above = {pid for rank in ranks for pid in self._tree.ancestors(rank)}
        return children.handles([pid for pid in children.remaining(ranks) if pid not in above] if self._code else [])

    def terminate(self, number: int, why: str) -> float:
        self._too_late = self._signal_is_too_late()
        if self._stops_ranks:
            self.group.terminating(number)
        elif not self.group.alive():
            self.group.record(Terminated(signal=number))
        for command in self.running():
            self._cut_short |= not self._context.told_to_stop
            # A terminal signals the whole process group. Another sender meant the command, which may trap it.
            sender = self._context.signalled
            alone = bool(sender and sender.sender_pid and catches(self._pid, number))
            command.terminate(number, why, group=not alone)
            if alone:
                self._context.loop.later(self._context.policy.shutdown_timeout / 2, partial(self._signal_rest, number))
        return 0.0

    def _signal_rest(self, number: int) -> None:
        """A shell runs its trap only once the program that it waits for has ended."""
        for handle in children.in_sessions([self._pid] if self._code is None else []):
            if handle.pid != self._pid:
                handle.terminate(number, "the command has not acted on the signal")

    def stop_lingering(self, worker: Worker) -> None:
        """That rank alone, which its launcher would stop too once the others had timed out. The rest is left to it."""
        if worker.alive and not worker.stopped:
            self._failure = self._failure or "rank-lingers"
            self.group.record_stop(self._failure)
            worker.stopped = True
            self._cut_short |= worker.pid == self._pid
            worker.handle.terminate(signal.SIGTERM, "rank-lingers")
            kill = partial(worker.handle.send, signal.SIGKILL, "the shutdown timeout has passed")
            self._context.loop.later(self._context.policy.shutdown_timeout, kill)

    def end(self, ok: bool) -> bool:
        ok = not self._has_failed() and (ok or (self._too_late and self._code == 0))
        self._end(ok, self._code)
        return ok

    def close(self, failure: Decision | None) -> int:
        code = 1 if self._cut_short or self._code is None else shell_code(self._code)
        return code or int(self.group.reason == "finding")

    @property
    def _stops_ranks(self) -> bool:
        """Only at the user's word: a signal, --hang-timeout or --stop-on."""
        hung = self.group.reason == "hang" or self.group.coordinator.hung
        failed = self._context.options.hang_timeout is not None and bool(self._code)
        return self._context.told_to_stop or hung or failed or self.group.reason == "finding"

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._meet(pid, event)
            return
        if isinstance(event, Dismissed):
            self._dismiss(event.child, event.time or inf)
            return
        if isinstance(event, Connecting):
            self._find_latecomers(pid)
            return
        fatal = is_fatal(event) or isinstance(event, Crashed)
        if fatal or (isinstance(event, Leaving) and event.code):
            self._unranked.failed(pid)
        if fatal and (pid == self._pid or pid in self._by_pid):
            self._troubled_at = min(self._troubled_at, time.monotonic())
        if pid == self._pid and not self.group.members and fatal and not _is_from_ray(event):
            self._adopt_command()
        if worker := self._tree.nearest(pid, self._by_pid):
            self.group.witnessed(event, worker, helper=pid != worker.pid)
            if pid == worker.pid and is_fatal(event):
                self.group.monitors.begin("collect")  # before its launcher stops the others
                self.group.raised(worker)
            if pid == worker.pid and (fatal or (isinstance(event, Leaving) and event.code)):
                self._doomed.add(pid)
                # The peers of a worker that was ended on purpose lose their connections to it.
                self._erred |= (
                    fatal and time.monotonic() > max(self._dismissed.values(), default=-inf) + _LAUNCHERS_TURN
                )
                self._weigh_exit(worker)
        elif isinstance(event, Raised | Crashed):
            is_rank = not self._siblings.of(pid).isdisjoint(one.pid for one in self.group.alive() if not one.joined)
            self._strays.append(replace(event, helper=self._tree.has_python_above(pid) and not is_rank))
        elif isinstance(event, Reading):
            self._unranked.add(event, self.group)
        elif isinstance(event, Setting):
            self.group.record(event)
        elif isinstance(event, TrainingThread):  # of a job that runs beside the one that we follow
            return
        elif not (isinstance(event, Leaving) and (self.group.members or self._tree.has_python_above(pid))):
            self._strays.append(event)

    def reaped(self, pid: int, code: int) -> None:
        if pid == self._pid and self._code is None:
            self._code = code
        if worker := self._by_pid.get(pid):
            self._exited(worker, code)

    def pass_on(self, number: int) -> None:
        """A command that catches the signal does with it what it would without us."""
        ranks = [worker.handle for worker in self.group.alive() if catches(worker.pid, number)]
        for handle in [self._handle] if catches(self._pid, number) else ranks:
            handle.send(number, "it was sent to the launcher")

    def _has_failed(self) -> bool:
        return self._failure is not None and not (self._failure == "rank-failed" and self._ended_its_workers())

    def _ended_its_workers(self) -> bool:
        """A driver may end its workers in any way once the work is done. A shell may just ignore a failure."""
        if self._code != 0 or self._erred or any(isinstance(one, Crashed) or is_fatal(one) for one in self._strays):
            return False
        workers = self.group.members.values()
        if self._first_failed in self._dismissed or all(worker.code == -signal.SIGTERM for worker in workers):
            return True
        return self._tree.is_python(self._pid) and all(one.code != 0 and not is_alive(one.pid) for one in workers)

    def _dismiss(self, child: int, sent: float) -> None:
        """The message is sent before the signal, yet on a busy machine we may learn of the death first."""
        for pid, worker in self._by_pid.items():
            was_alive = worker.alive or (pid == self._first_failed and sent < self._first_failed_at)
            if was_alive and (pid == child or child in self._tree.ancestors(pid)):
                self._signalled.add(pid)
                if pid not in self._doomed:
                    self._dismissed[pid] = time.monotonic()

    def _signal_is_too_late(self) -> bool:
        """The ranks are done, and the command has no handler that could make an early end look like a success."""
        signalled, group = self._context.signalled, self.group
        if not signalled or group.reason != "signal" or not group.members or group.alive():
            return False
        return not any(worker.code for worker in group.members.values()) and not catches(self._pid, signalled.signal)

    def _hear(self, data: bytes) -> None:
        self.group.stream(None).hear(data)

    def _begin(self, began: float) -> None:
        self.group.stand_in = Worker.of(self._handle, 0, 0)
        self.group.launched("watch", self.command, began)
        self.group.record(Setting(tags=("firstfault",)))
        self.under_way(self.group)

    def _end(self, ok: bool, code: int | None) -> None:
        self._tailer.close(1.0)
        group = self.group
        own = self._by_pid.get(self._pid) if len(group.members) == 1 else None
        rank = own.rank if own else None  # of the whole command, if it has started no ranks
        if not group.members and code is not None:
            if self._tree.is_python(self._pid) and not any(map(_is_from_ray, self._strays)):
                group.exited(own := self._adopt_command(), code)
                rank = own.rank
            else:
                rank = self._inherited.claimed_rank if self._inherited else None
                group.record(Exited(rank=rank, code=code, stopped=group.reason not in (None, "rank-failed")))
        for worker in group.members.values():
            group.announce(worker)
        for event in () if ok else self._strays:
            group.record(replace(event, rank=rank))
        group.record(Ended(ok=ok, command_code=code))

    def _next_attempt(self) -> None:
        self.group.reason = self._failure  # so that no monitor takes a failed attempt for a finished one
        self.group.monitors.begin("finish")
        self._end(not self._failure, None)
        self._by_pid, self._doomed, self._failure = {}, set(), None
        self._erred, self._troubled_at, self._first_failed, self._dismissed = False, inf, 0, {}
        self._signalled.clear()
        self._strays.clear()
        self.group = WorkerGroup(self._context, self.group.attempt + 1, None)
        self._tailer = LogTailer(self._hear)
        self._begin(time.time())

    def _meet(self, pid: int, hello: Hello) -> None:
        known = self._tree.is_python(pid)
        self._tree.meet(pid, hello.parent)
        if not known and not self._tree.has_python_above(pid):
            self._strays.clear()  # a script has moved on to its next step, so it survived the last one
            self._unranked.retire(self.group)
        if not known and not self._tree.nearest(pid, self._by_pid):
            self._siblings.meet(pid, hello.parent)
        if hello.claimed_rank is None:
            return
        if not hello.certain and all(os.environ.get(name) == value for name, value in hello.basis.items()):
            self._inherited = hello
            if stand_in := self.group.stand_in:
                stand_in.rank, stand_in.local_rank = hello.claimed_rank, hello.local_rank or 0
        elif self._make_room(pid, hello.claimed_rank, hello):
            rank = self._enrol(pid, hello.claimed_rank, hello.local_rank, certain=hello.certain).rank
            self._tailer.follow(pid, rank, self.group.stream(rank).hear)
            self.group.world_size = hello.world_size or self.group.world_size

    def _find_latecomers(self, pid: int) -> None:
        """Siblings of a rank that waits are ranks too. If just one number is left for just one of them, it has that."""
        failed = {event.pid for event in self._strays if is_fatal(event) or isinstance(event, Crashed)}
        late = [one for one in self._siblings.of(pid) - self._by_pid.keys() if one in failed or is_alive(one)]
        missing = set(range(self.group.world_size or 0)) - self.group.members.keys()
        theirs = [event for event in self._strays if event.pid in late]
        if len(late) == len(missing) == 1:
            rank = self._enrol(late[0], missing.pop(), None, certain=False).rank
            self._tailer.follow(late[0], rank, self.group.stream(rank).hear)
        for event in theirs:
            self._strays.remove(event)
            self.witnessed(replace(event, helper=False) if isinstance(event, Raised | Crashed) else event)

    def _make_room(self, pid: int, rank: int, hello: Hello) -> bool:
        """False if the process is not the rank that it claims to be."""
        worker = self._by_pid.get(pid)
        above = None if worker else self._tree.nearest(pid, self._by_pid)
        resized = hello.world_size not in (None, self.group.world_size)
        if above and not above.certain and (hello.certain or rank != above.rank or resized):
            self._drop(above)  # it has an outer launcher's variables, and is in fact a launcher itself
            above = None
        holder = self.group.members.get(rank)
        if holder is None or holder is worker:
            return not (above and above.joined)  # a rank's own pool of helpers
        outranked = (worker and not holder.announced) or pid in self._tree.ancestors(holder.pid)
        if hello.certain and not holder.certain and outranked:
            self._drop(holder)
            return True
        if above or self.group.reason:
            return False
        if worker or (is_alive(holder.pid) and not (holder.thread and holder.leaving)):
            return False  # there are several jobs side by side
        self._exited(holder, None)
        self._next_attempt()
        return True

    def _enrol(self, pid: int, rank: int, local_rank: int | None, *, certain: bool) -> Worker:
        members = self.group.members
        if (worker := self._by_pid.get(pid)) is None:
            local_rank = len(members) if local_rank is None else local_rank
            worker = self._by_pid[pid] = Worker.of(ProcessHandle(pid), rank, local_rank)
            worker.certain = False
            if pid != self._pid:  # which we reap ourselves
                worker.handle.when_ended(self._context.loop, partial(self._exited, worker))
        elif worker.rank != rank:  # `spawn`'s index gives way to the process group's rank
            del members[worker.rank]
            worker.rank, worker.announced = rank, False
        worker.certain |= certain
        members[rank] = worker
        self._unranked.hand_over(pid, rank, self.group)
        return worker

    def _adopt_command(self) -> Worker:
        """A plain script is a job of one rank."""
        own = self._inherited or Hello(parent=0)
        return self._enrol(self._pid, own.claimed_rank or 0, own.local_rank or 0, certain=False)

    def _drop(self, worker: Worker) -> None:
        del self._by_pid[worker.pid], self.group.members[worker.rank]

    def _exited(self, worker: Worker, code: int | None) -> None:
        if worker.alive and self._by_pid.get(worker.pid) is worker:
            if self._killed_by_ray(worker, code):
                worker.stopped, code = True, None
            elif self._failure and code == -signal.SIGKILL and worker.pid in self._signalled:
                worker.stopped = True  # by its launcher, after another rank had failed
            self.group.exited(worker, code)
            self._weigh_exit(worker)

    def _killed_by_ray(self, worker: Worker, code: int | None) -> bool:
        """Ray kills all its workers after the last has returned, or one has failed. Their codes then say nothing.

        Train V2 first destroys the process group, if there is one. A worker that obeys `ray.kill` exits 1.
        """
        if not worker.thread or worker.stopped:
            return False
        after_failure = time.monotonic() > self._troubled_at + (0.0 if code == 1 else _RAYS_TURN)
        return worker.leaving or bool(worker.last_counts) or after_failure

    def _weigh_exit(self, worker: Worker) -> None:
        """Before Linux 6.15 a rank's exit code is gone once its parent has it, and then its last words decide."""
        group = self.group
        vanished = bool(worker.thread) and not worker.stopped
        failed = worker.pid in self._doomed or vanished if worker.code is None else worker.code
        # With no sign of a job around it, it may be any step of a batch script, which is free to fail.
        in_a_job = worker.certain or len(group.members) > 1 or (group.world_size or 0) > 1
        if failed and in_a_job and not (worker.alive or self._failure):
            self._failure, self._first_failed = "rank-failed", worker.pid
            self._first_failed_at = time.time()
            self._troubled_at = min(self._troubled_at, time.monotonic())
            group.monitors.begin("collect")
            if worker.pid not in self._dismissed:
                self._context.loop.later(_LAUNCHERS_TURN, partial(self._report_if_left_running, group))

    def _report_if_left_running(self, group: WorkerGroup) -> None:
        """The command has neither ended nor started its ranks again, and may never."""
        if group is self.group and group.alive() and not group.reason:
            group.report_early()


def _is_from_ray(event: Event) -> bool:
    """The command passes on the error of a worker that we cannot see, so it must not be taken for rank 0."""
    return isinstance(event, Raised) and is_fatal(event) and event.error.kind.startswith("ray.")
