"""The ranks of a `spawn` call, watched from a side process. They are the caller's children, not ours.

The caller's `join` reaps them and stops them after a failure, as the stock one does. We stop them
only when it cannot know that it should: a hang, a rank that lingers, or the caller's own death.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import time
from functools import partial

import msgspec
from msgspec import Struct

from firstfault.agent import ending, shutdown
from firstfault.agent.context import Context, Listener
from firstfault.agent.worker_group import Worker, WorkerGroup, is_fatal
from firstfault.events.base import Event
from firstfault.events.job import Ended
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello
from firstfault.host.processes import descendants, is_alive
from firstfault.launchers.spec import STOP_SIGNALS, WorkerSpec
from firstfault.process import children, exits
from firstfault.process.process_tree import ProcessTree


class Word(Struct, frozen=True, omit_defaults=True):
    """One line of JSON from the caller."""

    pids: tuple[int, ...] = ()  # the ranks have started
    framework: str = ""
    command: tuple[str, ...] = ()
    codes: tuple[int | None, ...] = ()  # as far as it has reaped them
    stopping_in: float | None = None  # it will stop the others in this many seconds; we answer when it may
    over: bool = False  # we answer with the verdict


class SpawnedRanks(Listener):
    def __init__(self, context: Context, channel: socket.socket) -> None:
        self._context = context
        self._channel = channel
        self._unread = b""
        self._word = Word()  # the latest
        self._early: list[Event] = []  # from before we knew the ranks' pids
        self._tree = ProcessTree()
        self._by_pid: dict[int, Worker] = {}
        self.group = WorkerGroup(context, 0, None)

    def serve(self) -> None:
        context, group = self._context, self.group
        for number in (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):  # a scheduler signals every process
            signal.signal(number, lambda *_: None)
        context.listener = self
        context.loop.watch(self._channel.fileno(), self._read)
        exits.when_ended(context.loop, os.getppid(), lambda _: setattr(context, "orphaned", True))
        added = context.witnessed_environment(WorkerSpec(rank=None, command=(), environment=dict(os.environ)))
        self._answer(dict(added.items() - os.environ.items()))
        context.wait_until(lambda: group.reason or context.orphaned or self._word.over)
        if not group.members:
            context.recorder.discard_if_empty()
            return
        if context.orphaned and group.alive():
            group.must_stop("launcher-killed")
        if group.reason:
            self._stop()
        context.wait_until(lambda: self._word.over or context.orphaned)
        shutdown.finish(group)
        group.record(Ended(ok=not group.reason))
        verdict = ending.judge(context) if group.reason else None
        ending.sign_off(context, verdict)
        self._answer(verdict)

    def witnessed(self, event: Event) -> None:
        pid = event.pid or 0
        if isinstance(event, Hello):
            self._tree.meet(pid, event.parent)
        elif not self._by_pid:
            self._early.append(event)
        elif member := self._tree.nearest(pid, self._by_pid):
            self.group.witnessed(event, member, helper=pid != member.pid)
            if pid == member.pid and is_fatal(event):
                self.group.if_it_lingers(pid, partial(self.group.must_stop, "rank-lingers"))

    def _read(self) -> None:
        data = b""
        with contextlib.suppress(ConnectionError):  # it died with an answer unread
            data = self._channel.recv(1 << 16)
        if not data:
            self._context.loop.forget(self._channel.detach())
            self._context.orphaned = True
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            self._word = word = msgspec.json.decode(line, type=Word)
            if word.pids:
                self._begin(word)
            for member, code in zip(self.group.members.values(), word.codes, strict=False):
                self._exited(member, code)

    def _begin(self, word: Word) -> None:
        group = self.group
        group.world_size = len(word.pids)
        group.launched("spawn", word.command, self._context.recorder.header.started)
        group.record(Setting(tags=("firstfault", "spawn", word.framework)))
        for rank, pid in enumerate(word.pids):
            member = self._by_pid[pid] = group.members[rank] = Worker(rank, rank, pid, pid, time.time())
            group.announce(member)
            exits.when_ended(self._context.loop, pid, partial(self._exited, member))
        for event in self._early:
            self.witnessed(event)
        group.monitors.start()

    def _exited(self, member: Worker, code: int | None) -> None:
        if member.alive and code is not None:
            self.group.exited(member, code)
            if code:
                self.group.must_stop("rank-failed")

    def _stop(self) -> None:
        context, group = self._context, self.group
        shutdown.collect(group)
        grace = 0.0
        if group.reason == "rank-failed":
            context.wait_until(lambda: self._word.stopping_in is not None or self._word.over or context.orphaned)
            grace = self._word.stopping_in or 0.0
        helpers = [pid for rank in self._running() for pid in descendants(rank)]
        group.terminating(signal.SIGTERM)
        if group.reason != "rank-failed" or context.orphaned:
            children.ask_to_stop(self._running(), signal.SIGTERM)
        self._answer(None)
        context.wait_until(lambda: not self._running(), grace + context.policy.shutdown_timeout, poll=0.05)
        children.send([*self._running(), *filter(is_alive, helpers)], signal.SIGKILL)

    def _running(self) -> list[int]:
        return [member.pid for member in self.group.alive() if is_alive(member.pid)]

    def _answer(self, answer: object) -> None:
        try:
            self._channel.sendall(msgspec.json.encode(answer) + b"\n")
        except OSError:
            self._context.orphaned = True
