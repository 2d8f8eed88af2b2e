"""A reading that may block or be costly, taken on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from firstfault import log

T = TypeVar("T")


class CpuThrottle:
    """Spaces out a piece of work so that it takes no more than a share of one core."""

    def __init__(self, share: float, *, least: float = 0.0, most: float = 60.0) -> None:
        self._share, self._least, self._most = share, least, most
        self._next = 0.0

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._next

    def spend(self, work: Callable[[], T]) -> T:
        began = time.thread_time()
        try:
            return work()
        finally:
            pause = (time.thread_time() - began) / self._share
            self._next = time.monotonic() + min(self._most, max(self._least, pause))


class BackgroundPoller(Generic[T]):
    """A dead NFS server or a broken GPU holds up only this thread, and the caller keeps the last result."""

    def __init__(
        self, work: Callable[[], T], first: T, throttle: CpuThrottle, failed: Callable[[Exception], None]
    ) -> None:
        self._work, self._result, self._throttle, self._failed = work, first, throttle, failed
        self._thread: threading.Thread | None = None
        self._broken = False

    def latest(self) -> T:
        """Take a new reading if one is due, but hardly wait for it."""
        if self._throttle.due and self._begin() and self._thread:
            self._thread.join(0.05)
        return self._result

    def fresh(self, timeout: float) -> T:
        self._begin()
        if self._thread:
            self._thread.join(timeout)
        return self._result

    def _begin(self) -> bool:
        if self._broken or (self._thread and self._thread.is_alive()):
            return False
        thread = threading.Thread(target=self._run, name="firstfault-errand", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the job has used up the limit on processes, for now
            return False
        self._thread = thread
        return True

    def _run(self) -> None:
        try:
            self._result = self._throttle.spend(self._work)
        except Exception as error:
            log.swallowed(error)
            self._broken = True
            self._failed(error)
