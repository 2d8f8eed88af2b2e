"""The one place where the supervisor's main thread waits: for signals, exits and word from other threads."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from functools import partial

import msgspec

from firstfault.events.job import Signalled

_ECHO = 0.5  # a scheduler signals every process, so we may hear of one signal twice
_WAIT_FOR_SENDER = 0.05
_LONGEST_WAIT = 86400.0  # epoll refuses one of a month


class EventLoop:
    """Every callback runs on the thread that calls `wait`, and inside `harmless`, so that none can end the job."""

    def __init__(self, harmless: Callable[[], AbstractContextManager[None]]) -> None:
        self._harmless = harmless
        self._selector = selectors.DefaultSelector()
        self._posted: deque[Callable[[], None]] = deque()
        self._timers: list[tuple[float, Callable[[], None]]] = []
        self._bell, self.ringer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._bell, lambda: os.read(self._bell, 4096))

    def post(self, action: Callable[[], None]) -> None:
        """From any thread."""
        self._posted.append(action)
        with contextlib.suppress(BlockingIOError):
            os.write(self.ringer, b"\0")

    def later(self, seconds: float, action: Callable[[], None]) -> None:
        self._timers.append((time.monotonic() + seconds, action))

    def watch(self, descriptor: int, readable: Callable[[], object]) -> None:
        self._selector.register(descriptor, selectors.EVENT_READ, readable)

    def forget(self, descriptor: int) -> None:
        self._selector.unregister(descriptor)
        os.close(descriptor)

    def wait(self, timeout: float | None) -> None:
        """Wait for something to happen, and act on it."""
        waits = [due - time.monotonic() for due, _ in self._timers] + ([] if timeout is None else [timeout])
        ready = self._selector.select(0 if self._posted else max(0, min([_LONGEST_WAIT, *waits])))
        for _ in range(len(self._posted)):  # and no more, or a talkative thread would keep signals from being heard
            self._run(self._posted.popleft())
        for key, _ in ready:
            if self._selector.get_map().get(key.fd) is key:
                self._run(key.data)
        now = time.monotonic()
        for timer in [timer for timer in self._timers if timer[0] <= now]:
            self._timers.remove(timer)
            self._run(timer[1])

    def _run(self, action: Callable[[], object]) -> None:
        with self._harmless():
            action()


class Signals:
    """Hears each signal once, whether it went to the launcher, to the supervisor or to both."""

    def __init__(
        self,
        loop: EventLoop,
        lifeline: int,
        handled: Collection[int],
        signalled: Callable[[Signalled], None],
        orphaned: Callable[[], None],
    ) -> None:
        self._loop = loop
        self._lifeline = lifeline
        self._signalled = signalled
        self._orphaned = orphaned
        self._passed_on_at: dict[int, float] = {}
        self._unread = b""
        loop.watch(lifeline, self._read_lifeline)
        signal.set_wakeup_fd(loop.ringer, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)  # it only has to end the wait
        for number in handled:
            signal.signal(number, lambda number, _: loop.post(partial(self._hear_directly, number)))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {*handled, signal.SIGCHLD})

    def _read_lifeline(self) -> None:
        if not (data := os.read(self._lifeline, 1 << 16)):
            self._loop.forget(self._lifeline)
            self._orphaned()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            event = msgspec.json.decode(line, type=Signalled)
            self._passed_on_at[event.signal] = time.monotonic()
            self._signalled(event)

    def _hear_directly(self, number: int) -> None:
        def unless_passed_on() -> None:
            if time.monotonic() - self._passed_on_at.get(number, float("-inf")) > _ECHO:
                self._signalled(Signalled(signal=number))

        self._loop.later(_WAIT_FOR_SENDER, unless_passed_on)
