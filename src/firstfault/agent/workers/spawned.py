"""The ranks of a `spawn` call, watched from a side process. They are the caller's children, not ours.

The caller's `join` reaps them and stops them after a failure, as the stock one does. We stop them
only when it cannot know that it should: a hang, a finding, a rank that lingers, or the caller's own death.
"""

from __future__ import annotations

import os
import signal
import socket
from collections.abc import Iterable, Sequence
from functools import partial

import msgspec
from msgspec import Struct

from firstfault import log
from firstfault.agent.context import Context
from firstfault.agent.worker_group import Worker, is_fatal
from firstfault.agent.workers.api import Workers
from firstfault.cluster.messages import Decision
from firstfault.events.base import Event
from firstfault.events.job import Ended
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello
from firstfault.host.processes import descendants
from firstfault.launchers.spec import STOP_SIGNALS, Placement, WorkerSpec
from firstfault.process import children
from firstfault.process.handle import ProcessHandle
from firstfault.process.process_tree import ProcessTree


class Message(Struct, frozen=True, omit_defaults=True):
    """One line of JSON from the caller."""

    pids: tuple[int, ...] = ()  # the ranks have started
    framework: str = ""
    command: tuple[str, ...] = ()
    codes: tuple[int | None, ...] = ()  # as far as it has reaped them
    stopping_in: float | None = None  # it will stop the others in this many seconds; we answer when it may
    over: bool = False  # we answer with the verdict


class SpawnedWorkers(Workers):
    mode = "spawn"

    def __init__(self, context: Context, channel: socket.socket) -> None:
        super().__init__(context)
        self._channel = channel
        self._unread = b""
        self._latest = Message()
        self._caller_is_gone = False
        self._early: list[Event] = []  # from before we knew the ranks' pids
        self._tree = ProcessTree()
        self._by_pid: dict[int, Worker] = {}
        self._helpers: list[ProcessHandle] = []  # the ranks' descendants, when they were stopped

    def await_ranks(self) -> bool:
        """Tell the caller how to have its ranks witnessed. False if it then starts none."""
        context = self._context
        for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):  # a scheduler signals every process
            signal.signal(number, lambda *_: None)
        context.listener = self
        context.loop.watch(self._channel.fileno(), self._read)
        ProcessHandle(os.getppid()).when_ended(context.loop, lambda _: self._lose_caller())
        added = context.witnessed_environment(WorkerSpec(rank=None, command=(), environment=dict(os.environ)))
        variables = dict(added.items() - os.environ.items())
        self._answer({"variables": variables, "shutdown_timeout": context.policy.shutdown_timeout})
        context.wait_until(lambda: self._by_pid or self._caller_is_gone)
        return bool(self._by_pid)

    def start(self, attempt: int, placement: Placement | None) -> None:
        self.under_way(self.group)

    def finished(self) -> bool:
        return self._latest.over or self._caller_is_gone

    def running(self) -> Sequence[ProcessHandle]:
        return [worker.handle for worker in self.group.alive() if worker.handle.alive]

    def processes(self) -> Sequence[int]:
        return [pid for rank in self.running() for pid in (rank.pid, *descendants(rank.pid))]

    def leftovers(self) -> Iterable[ProcessHandle]:
        return [helper for helper in self._helpers if helper.alive]

    def terminate(self, number: int, why: str) -> float:
        by_caller = self.group.reason == "rank-failed"
        if by_caller:
            self._context.wait_until(lambda: self._latest.stopping_in is not None or self.finished())
        self._helpers = [one for rank in self.running() for one in children.handles(descendants(rank.pid), rank.pid)]
        self.group.terminating(number)
        for rank in self.running() if self._caller_is_gone or not by_caller else ():
            rank.terminate(number, why)
        self._answer(None)
        return self._latest.stopping_in or 0.0

    def end(self, ok: bool) -> bool:
        self._context.wait_until(self.finished)
        self.group.record(Ended(ok=ok))
        return ok

    def part(self, failure: Decision | None) -> None:
        self._answer((failure and failure.verdict) or {})

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._tree.meet(pid, event.parent)
        elif not self._by_pid:
            self._early.append(event)
        elif worker := self._tree.nearest(pid, self._by_pid):
            self.group.witnessed(event, worker, helper=pid != worker.pid)
            if pid == worker.pid and is_fatal(event):
                self.group.raised(worker)

    def _read(self) -> None:
        data = b""
        with log.suppress(ConnectionError):  # it died with an answer unread
            data = self._channel.recv(1 << 16)
        if not data:
            self._context.loop.forget(self._channel.detach())
            self._lose_caller()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._latest = message = msgspec.json.decode(line, type=Message)
            if message.pids:
                self._begin(message)
            for worker, code in zip(self.group.members.values(), message.codes, strict=False):
                self._exited(worker, code)

    def _begin(self, message: Message) -> None:
        group, self.command = self.group, message.command
        group.world_size = len(message.pids)
        group.launched(self.mode, self.command, self._context.recorder.header.started)
        group.record(Setting(tags=("firstfault", "spawn", message.framework)))
        for rank, pid in enumerate(message.pids):
            worker = self._by_pid[pid] = group.members[rank] = Worker.of(ProcessHandle(pid), rank, rank)
            group.announce(worker)
            worker.handle.when_ended(self._context.loop, partial(self._exited, worker))
        for event in self._early:
            self.witnessed(event)

    def _exited(self, worker: Worker, code: int | None) -> None:
        if worker.alive and code is not None:
            self.group.exited(worker, code)
            if code:
                self.group.must_stop("rank-failed")

    def _lose_caller(self) -> None:
        self._caller_is_gone = True
        self._context.orphaned = bool(self.running())

    def _answer(self, answer: object) -> None:
        try:
            self._channel.sendall(msgspec.json.encode(answer) + b"\n")
        except OSError as error:
            log.swallowed(error)
            self._lose_caller()
