"""One attempt of a job whose workers we start ourselves."""

from __future__ import annotations

import time

from firstfault.agent import shutdown
from firstfault.agent.context import Context, Listener
from firstfault.agent.worker_group import Worker, WorkerGroup, is_fatal
from firstfault.agent.workers.starter import Starter
from firstfault.events.base import Event
from firstfault.events.failure import Crashed
from firstfault.events.job import Ended
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello, Leaving
from firstfault.host.processes import catches, is_alive
from firstfault.launchers.spec import Job, Placement, WorkerSpec
from firstfault.process import children
from firstfault.process.process_tree import ProcessTree

_TAGS = {"run": ("firstfault", "torch"), "paddle": ("firstfault", "paddle")}


class LaunchedAttempt(Listener):
    def __init__(self, context: Context, job: Job, starter: Starter, number: int, placement: Placement) -> None:
        self._starter = starter
        self._context = context
        self._job = job
        self._placement = placement
        self._tree = ProcessTree()
        self._by_pid: dict[int, Worker] = {}
        self._servers: set[Worker] = set()
        self._held: dict[Worker, list[Event]] = {}
        self.group = WorkerGroup(context, number, self._placement.world_size)

    def run(self) -> bool:
        """True if it succeeded. Nothing of it is running afterwards."""
        group, placement, began = self.group, self._placement, time.time()
        self._context.listener = self
        for worker in self._job.workers(placement, group.attempt):
            self._start(worker)
        group.launched(self._job.mode, self._job.command, began, node_rank=placement.node_rank, nodes=placement.nodes)
        group.record(Setting(tags=_TAGS[self._job.mode]))
        for member in group.members.values():
            group.announce(member)
        self._under_way()
        shutdown.await_outcome(group, self._over)
        if group.reason:
            self._stop()
        elif group.alive():
            shutdown.dismiss_servers(group)
        shutdown.finish(group)
        if not group.reason:
            shutdown.clear_up(group)
        self._release_held()
        group.record(Ended(ok=not group.reason))
        return not group.reason

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._tree.meet(pid, event.parent)
        member = self._tree.nearest(pid, self._by_pid)
        if member is None:
            return
        if isinstance(event, Hello):
            if pid != member.main and not self._tree.has_python_above(pid) and not self._main_runs(member):
                member.main = pid
                self._held.pop(member, None)
        elif pid == member.main != member.pid and (is_fatal(event) or isinstance(event, Crashed | Leaving)):
            # The script around it may go on to start another Python, and then this was not the rank's end.
            self._held.setdefault(member, []).append(event)
        else:
            self.group.witnessed(event, member, helper=pid != member.main)
        if member.alive and pid == member.main and is_fatal(event):  # the pid of one that has ended may be used again
            self.group.if_it_lingers(pid, lambda: self.group.must_stop("rank-lingers"))

    def reaped(self, pid: int, code: int) -> None:
        if (member := self._by_pid.get(pid)) and member.alive:
            self.group.exited(member, code)
            if code and not member.stopped:
                self.group.must_stop("rank-failed")

    def pass_on(self, number: int) -> None:
        for member in self.group.alive():
            catchers = [pid for pid in (member.pid, member.main) if catches(pid, number)]
            children.send(catchers[:1], number)

    def _under_way(self) -> None:
        self.group.monitors.start()

    def _over(self) -> bool:
        return self._servers.issuperset(self.group.alive())

    def _stop(self) -> None:
        shutdown.stop(self.group, lambda: [member.pid for member in self.group.alive()])

    def _start(self, worker: WorkerSpec) -> None:
        assert worker.rank is not None
        pid = self._starter.start(worker, self.group.stream(worker.rank).hear)
        member = Worker(worker.rank, worker.local_rank, pid, pid, time.time())
        self._by_pid[pid] = self.group.members[worker.rank] = member
        if worker.serves:
            self._servers.add(member)

    def _main_runs(self, member: Worker) -> bool:
        """A rank that has joined keeps its place when its script starts another Python beside it."""
        return member.joined and member.main != member.pid and is_alive(member.main)

    def _release_held(self) -> None:
        for member, events in self._held.items():
            for event in events:
                self.group.witnessed(event, member, helper=False)
