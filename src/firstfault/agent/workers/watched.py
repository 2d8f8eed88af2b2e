"""A command that starts its own ranks, which we find through their witnesses."""

from __future__ import annotations

import os
import signal
import time
from collections import deque
from functools import partial

from msgspec.structs import replace

from firstfault.agent import ending, shutdown
from firstfault.agent.context import Context, Listener
from firstfault.agent.worker_group import Worker, WorkerGroup, is_fatal
from firstfault.agent.workers.starter import Starter
from firstfault.events.base import Event
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.job import Ended, StopReason
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello, Leaving
from firstfault.host.processes import catches, is_alive
from firstfault.launchers.spec import WorkerSpec
from firstfault.process import children, exits
from firstfault.process.output.tailer import LogTailer
from firstfault.process.process_tree import ProcessTree
from firstfault.verdict import Verdict

_MOST_STRAYS = 50


class WatchedCommand(Listener):
    """When a rank's number is taken again, its launcher has restarted the job, and a new attempt begins.

    A failed rank never makes us stop the command itself, which may be about to restart it. We stop
    only the ranks that its launcher leaves running.

    A rank's variables in our own environment reach every step of a batch script and every launcher, so
    they make no process a rank. They only say which rank the command is, if it starts no ranks.
    """

    def __init__(self, context: Context, command: tuple[str, ...]) -> None:
        self._context = context
        self._command = command
        self._tree = ProcessTree()
        self._by_pid: dict[int, Worker] = {}
        self._strays: deque[Event] = deque(maxlen=_MOST_STRAYS)  # from processes that are not ranks
        self._failure: StopReason | None = None  # of a rank in this attempt
        self._doomed: set[int] = set()  # the pids of ranks whose witness has reported a bad end
        self._side_by_side = False  # two live processes have claimed one rank, so there are several jobs
        self._inherited: Hello | None = None
        self._pid = 0
        self.code: int | None = None
        self.cut_short = False  # the command was itself a rank that we stopped, so its code is our doing
        self.group = WorkerGroup(context, 0, None)
        self._tailer = LogTailer(self._hear)

    def run(self) -> bool:
        """True if the command and its ranks succeeded. Nothing of it is running afterwards."""
        context, began = self._context, time.time()
        context.listener = self
        worker = WorkerSpec(rank=None, command=self._command, environment=dict(os.environ))
        self._pid = Starter(context).start(worker, self._hear)
        self._begin(began)
        context.wait_until(lambda: self.code is not None or self.group.reason or context.told_to_stop)
        context.hear_witnesses_out()
        group = self.group
        shutdown.await_outcome(group, lambda: True)
        if self.code or self._failure:
            group.must_stop(self._failure or "rank-failed")
        too_late = self._signal_is_too_late()
        if group.reason:
            shutdown.stop(group, lambda: [self._pid] if self.code is None else [])
        else:
            shutdown.clear_up(group)
        shutdown.finish(group)
        ok = not self._failure and (not group.reason or (too_late and self.code == 0))
        self._end(ok, self.code)
        return ok

    def verdict(self) -> Verdict | None:
        """After a failure."""
        return ending.judge(self._context)

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._meet(pid, event)
            return
        fatal = is_fatal(event) or isinstance(event, Crashed)
        if pid == self._pid and not self.group.members and fatal:
            self._adopt_command()
        if member := self._tree.nearest(pid, self._by_pid):
            self.group.witnessed(event, member, helper=pid != member.pid)
            if pid == member.pid and is_fatal(event):
                self.group.monitors.begin("collect")  # before its launcher stops the others
                self.group.if_it_lingers(pid, partial(self._stop_ranks, self.group, "rank-lingers"))
            if pid == member.pid and (fatal or (isinstance(event, Leaving) and event.code)):
                self._doomed.add(pid)
                self._weigh_exit(member)
        elif isinstance(event, Raised | Crashed):
            self._strays.append(replace(event, helper=self._tree.has_python_above(pid)))
        elif isinstance(event, Setting):
            self.group.record(event)
        elif not (isinstance(event, Leaving) and (self.group.members or self._tree.has_python_above(pid))):
            self._strays.append(event)

    def reaped(self, pid: int, code: int) -> None:
        if pid == self._pid and self.code is None:
            self.code = code
        if member := self._by_pid.get(pid):
            self._exited(member, code)

    def pass_on(self, number: int) -> None:
        """A command that catches the signal does with it what it would without us."""
        ranks = [member.pid for member in self.group.alive() if catches(member.pid, number)]
        children.send([self._pid] if catches(self._pid, number) else ranks, number)

    def _signal_is_too_late(self) -> bool:
        """The ranks are done, and the command has no handler that could make an early end look like a success."""
        signalled, group = self._context.signalled, self.group
        if not signalled or group.reason != "signal" or not group.members or group.alive():
            return False
        return not any(member.code for member in group.members.values()) and not catches(self._pid, signalled.signal)

    def _hear(self, data: bytes) -> None:
        self.group.stream(None).hear(data)

    def _begin(self, began: float) -> None:
        self.group.stand_in = Worker(0, 0, self._pid, self._pid, began)
        self.group.launched("watch", self._command, began)
        self.group.record(Setting(tags=("firstfault",)))
        self._under_way()

    def _under_way(self) -> None:
        self.group.monitors.start()

    def _end(self, ok: bool, code: int | None) -> None:
        self._tailer.close(1.0)
        group = self.group
        own = self._by_pid.get(self._pid) if len(group.members) == 1 else None
        rank = own.rank if own else None  # of the whole command, if it has started no ranks
        if not group.members and code is not None:
            if self._tree.is_python(self._pid):
                group.exited(own := self._adopt_command(), code)
                rank = own.rank
            else:
                rank = self._inherited.claimed_rank if self._inherited else None
                group.record(Exited(rank=rank, code=code, stopped=group.reason not in (None, "rank-failed")))
        for member in group.members.values():
            group.announce(member)
        for event in () if ok else self._strays:
            group.record(replace(event, rank=rank))
        group.record(Ended(ok=ok, command_code=code))

    def _next_attempt(self) -> None:
        self.group.monitors.begin("finish")
        self._end(not self._failure, None)
        self._by_pid, self._doomed, self._failure, self._side_by_side = {}, set(), None, False
        self._strays.clear()
        self.group = WorkerGroup(self._context, self.group.attempt + 1, None)
        self._tailer = LogTailer(self._hear)
        self._begin(time.time())

    def _meet(self, pid: int, hello: Hello) -> None:
        known = self._tree.is_python(pid)
        self._tree.meet(pid, hello.parent)
        if not known and not self._tree.has_python_above(pid):
            self._strays.clear()  # a script has moved on to its next step, so it survived the last one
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

    def _make_room(self, pid: int, rank: int, hello: Hello) -> bool:
        """False if the process is not the rank that it claims to be."""
        member = self._by_pid.get(pid)
        above = None if member else self._tree.nearest(pid, self._by_pid)
        resized = hello.world_size not in (None, self.group.world_size)
        if above and not above.certain and (hello.certain or rank != above.rank or resized):
            self._drop(above)  # it has an outer launcher's variables, and is in fact a launcher itself
            above = None
        holder = self.group.members.get(rank)
        if holder is None or holder is member:
            return not (above and above.joined)  # a rank's own pool of helpers
        outranked = (member and not holder.announced) or pid in self._tree.ancestors(holder.pid)
        if hello.certain and not holder.certain and outranked:
            self._drop(holder)
            return True
        if above or self.group.reason:
            return False
        if member or is_alive(holder.pid):
            self._side_by_side = True
            return False
        self._exited(holder, None)
        self._next_attempt()
        return True

    def _enrol(self, pid: int, rank: int, local_rank: int | None, *, certain: bool) -> Worker:
        members = self.group.members
        if (member := self._by_pid.get(pid)) is None:
            local_rank = len(members) if local_rank is None else local_rank
            member = self._by_pid[pid] = Worker(rank, local_rank, pid, pid, time.time(), certain=False)
            if pid != self._pid:  # which we reap ourselves
                exits.when_ended(self._context.loop, pid, partial(self._exited, member))
        elif member.rank != rank:  # `spawn`'s index gives way to the process group's rank
            del members[member.rank]
            member.rank, member.announced = rank, False
        member.certain |= certain
        members[rank] = member
        return member

    def _adopt_command(self) -> Worker:
        """A plain script is a job of one rank."""
        own = self._inherited or Hello(parent=0)
        return self._enrol(self._pid, own.claimed_rank or 0, own.local_rank or 0, certain=False)

    def _drop(self, member: Worker) -> None:
        del self._by_pid[member.pid], self.group.members[member.rank]

    def _exited(self, member: Worker, code: int | None) -> None:
        if member.alive and self._by_pid.get(member.pid) is member:
            self.group.exited(member, code)
            self._weigh_exit(member)

    def _weigh_exit(self, member: Worker) -> None:
        """Before Linux 6.15 a rank's exit code is gone once its parent has it, and then its last words decide."""
        group = self.group
        failed = member.pid in self._doomed if member.code is None else member.code
        # With no sign of a job around it, it may be any step of a batch script, which is free to fail.
        in_a_job = member.certain or len(group.members) > 1 or (group.world_size or 0) > 1
        if failed and in_a_job and not (member.alive or self._failure):
            self._failure = "rank-failed"
            group.monitors.begin("collect")
            self._context.loop.later(group.options.linger_timeout, partial(self._stop_ranks, group, "rank-failed"))

    def _stop_ranks(self, group: WorkerGroup, reason: StopReason) -> None:
        """Their launcher has had its time and has not stopped them. Those that may not need the others are spared."""
        one_job = (group.world_size or 0) > 1 and not self._side_by_side
        running = [member for member in group.alive() if not member.stopped]
        ranks = [member for member in running if one_job or member.pid in self._doomed]
        if group is not self.group or group.reason or not ranks:
            return
        self._failure = self._failure or reason
        group.stopping(self._failure)
        if ranks == running:
            group.terminating(signal.SIGTERM)
        for member in ranks:
            member.stopped = True
            self.cut_short |= member.pid == self._pid
        children.ask_to_stop([member.pid for member in ranks], signal.SIGTERM)
        self._context.loop.later(
            self._context.policy.shutdown_timeout,
            lambda: children.send([member.pid for member in ranks if member.alive], signal.SIGKILL),
        )
