"""Ranks that we start ourselves."""

from __future__ import annotations

import time
from collections.abc import Sequence

from firstfault.agent.context import Context
from firstfault.agent.worker_group import Worker, WorkerGroup, is_fatal
from firstfault.agent.workers.api import Workers
from firstfault.agent.workers.starter import Starter
from firstfault.cluster.messages import Decision
from firstfault.errors import UsageError
from firstfault.events.base import Event
from firstfault.events.cluster import RendezvousFailed
from firstfault.events.failure import Crashed
from firstfault.events.job import Ended
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello, Joined, Leaving
from firstfault.host.processes import catches, is_alive
from firstfault.launchers.spec import Job, Placement, Preload, WorkerSpec
from firstfault.process import children
from firstfault.process.handle import ProcessHandle
from firstfault.process.process_tree import ProcessTree

_TAGS = {"run": ("firstfault", "torch"), "paddle": ("firstfault", "paddle")}


class LaunchedWorkers(Workers):
    ours_to_stop = True

    def __init__(self, context: Context, job: Job, preload: Preload | None) -> None:
        super().__init__(context)
        self.mode, self.command = job.mode, job.command
        self._job = job
        self._starter = Starter(context, preload)
        self._tree = ProcessTree()
        self._by_pid: dict[int, Worker] = {}
        self._servers: set[Worker] = set()

    def start(self, attempt: int, placement: Placement | None) -> None:
        assert placement
        self._tree, self._by_pid, self._servers = ProcessTree(), {}, set()
        group, began, refusal = WorkerGroup(self._context, attempt, placement.world_size), time.time(), None
        self.group = group
        try:
            for spec in self._job.workers(placement, attempt):
                self._start(spec)
        except UsageError as error:
            if placement.nodes == 1:
                raise
            refusal = error  # a node that simply left would look to the others as if it had vanished
        group.launched(self.mode, self.command, began, node_rank=placement.node_rank, nodes=placement.nodes)
        group.record(Setting(tags=_TAGS[self.mode]))
        for worker in group.members.values():
            group.announce(worker)
        if refusal:
            group.record(RendezvousFailed(obstacle="cannot-start", text=str(refusal)))
            group.must_stop("rank-failed")
        self.under_way(group)

    def finished(self) -> bool:
        return self._servers.issuperset(self.group.alive())

    def running(self) -> Sequence[ProcessHandle]:
        return [worker.handle for worker in self.group.alive()]

    def terminate(self, number: int, why: str) -> float:
        self.group.terminating(number)
        for worker in self.group.alive():
            # The rank's process group holds its children too, unless a script stands between us and the rank.
            alone = self._context.options.keep_children and self._tree.is_python(worker.pid)
            worker.handle.terminate(number, why, group=not alone)
        return 0.0

    def end(self, ok: bool) -> bool:
        for worker in self.group.members.values():
            for event in worker.held:
                self.group.witnessed(event, worker, helper=False)
        self.group.record(Ended(ok=ok))
        return ok

    def close(self, failure: Decision | None) -> int:
        self._starter.close()
        cause = failure.verdict.cause if failure and failure.verdict else None
        self._job.close(cause.rank if cause else None, code := super().close(failure))
        return code

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._tree.meet(pid, event.parent)
        worker = self._tree.nearest(pid, self._by_pid)
        if worker is None:
            return
        if isinstance(event, Hello | Joined):
            self._choose_main(worker, pid)
        if pid == worker.main != worker.pid and (is_fatal(event) or isinstance(event, Crashed | Leaving)):
            # The script around it may go on to start another Python, and then this was not the rank's end.
            worker.held.append(event)
        elif not isinstance(event, Hello):
            self.group.witnessed(event, worker, helper=pid != worker.main)
        if isinstance(event, Joined) and pid == worker.main:
            worker.certain = True
        if pid == worker.main and worker.certain and is_fatal(event):
            self.group.raised(worker)

    def reaped(self, pid: int, code: int) -> None:
        if (worker := self._by_pid.get(pid)) and worker.alive:
            self.group.exited(worker, code)
            if code and not worker.stopped:
                self.group.must_stop("rank-failed")

    def pass_on(self, number: int) -> None:
        for worker in self.group.alive():
            catchers = [pid for pid in (worker.pid, worker.main) if catches(pid, number)]
            for handle in children.handles(catchers[:1]):
                handle.send(number, "it was sent to the launcher")

    def _start(self, spec: WorkerSpec) -> None:
        assert spec.rank is not None
        worker = Worker.of(self._starter.start(spec, self.group.stream(spec.rank).hear), spec.rank, spec.local_rank)
        self._by_pid[worker.pid] = self.group.members[spec.rank] = worker
        if spec.serves:
            self._servers.add(worker)

    def _choose_main(self, worker: Worker, pid: int) -> None:
        """Of the Pythons that a script starts, the rank is the one that joins the job, and until then the latest."""
        settled = worker.certain and worker.main != worker.pid and is_alive(worker.main)
        if pid != worker.main and not self._tree.has_python_above(pid) and not settled:
            failed = any(not isinstance(event, Leaving) or event.code for event in worker.held)
            self.group.stop_clock(worker.rank, worker.main, failed=failed)
            worker.main, worker.certain, worker.raised, worker.held = pid, False, False, []
