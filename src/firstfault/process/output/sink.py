"""A destination for output that cannot hurt the job, whatever its reader or its disk does."""

from __future__ import annotations

import errno
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable

BUFFER = 16 << 20
PATIENCE = 20.0  # seconds for which a reader may take nothing before we stop waiting for it
_PIECE = 1 << 16
_RETRY = 0.25
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Stalled(OSError):
    """Nothing has been taken for a long time."""


class Sink:
    """Buffers, and writes on its own thread.

    A reader that is merely slow holds the job back, as it would with no launcher in between, and loses
    nothing. One that has stopped altogether, or a full disk, loses what does not fit the buffer, and that
    is counted. `failed` hears of the first trouble.
    """

    def __init__(self, descriptor: int, failed: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        self.dropped = 0  # bytes
        self._failed: Callable[[OSError], None] | None = failed
        self._queue: deque[bytes] = deque()
        self._pending = 0  # the queue, and the piece that is being written
        self._moved_at = time.monotonic()
        self._refused_at: float | None = None  # when the disk last had no space, if it has taken nothing since
        self._line_open = False  # what was last queued ends within a line
        self._gap: bytes | None = None  # the last byte dropped, if nothing was queued since
        self._written_off = False  # the piece that is being written has been counted as dropped
        self._closed = False
        self._changed = threading.Condition()
        threading.Thread(target=self._write_forever, name="sink", daemon=True).start()

    def write(self, data: bytes, *, ours: bool = False) -> None:
        """Never waits. Our own few lines have room of their own."""
        with self._changed:
            if self._pending >= (2 * BUFFER if ours else BUFFER) and self._stuck():
                self.dropped += len(data)
                self._gap = data[-1:]
                return
            if self._gap is not None:
                data = self._bridge_gap(data, ours)
            if not self._pending:
                self._moved_at = time.monotonic()
            self._queue.append(data)
            self._pending += len(data)
            self._line_open = data[-1:] not in (b"", b"\n")
            self._changed.notify_all()

    def wait_for_room(self) -> None:
        """Whoever writes much calls this, while it holds no lock."""
        if self._pending >= BUFFER:
            with self._changed:
                while self._pending >= BUFFER and not self._stuck():
                    self._changed.wait(_RETRY)
                stuck = self._pending >= BUFFER
            if stuck:
                self._report(Stalled())

    def flush(self, patience: Callable[[], float]) -> None:
        """Wait for the buffer to empty, while the disk has space and the reader pauses for no longer than that."""
        began = time.monotonic()
        while True:
            with self._changed:
                self._changed.notify_all()  # a full disk is tried once more
                if self._changed.wait_for(lambda: not self._pending or (self._refused_at or 0) > began, _RETRY):
                    return
            if time.monotonic() - self._moved_at > patience():
                return

    def give_up(self) -> None:
        """Count what is still in the buffer as dropped, so that our last words come next."""
        with self._changed:
            queued = sum(map(len, self._queue))
            lost = queued if self._written_off else self._pending
            self._queue.clear()
            self._pending -= queued
            self._written_off = bool(self._pending)
            self.dropped += lost
        if lost:
            self._report(Stalled())

    def close_if_idle(self) -> bool:
        """Ends the thread and closes the descriptor."""
        with self._changed:
            self._closed = not self._pending
            self._changed.notify_all()
            return self._closed

    def _stuck(self) -> bool:
        return self._refused_at is not None or time.monotonic() - self._moved_at > PATIENCE

    def _bridge_gap(self, data: bytes, ours: bool) -> bytes:
        """The start of one line and the end of another must not pass for a line."""
        rest = 0 if ours or self._gap == b"\n" else data.find(b"\n") + 1
        self.dropped += rest
        self._gap = None
        return (b"\n" if self._line_open else b"") + data[rest:]

    def _write_forever(self) -> None:
        while (piece := self._next_piece()) is not None:
            while piece:
                done = self._write_some(piece)
                piece = piece[done:]
                with self._changed:
                    self._pending -= done
                    if done:
                        self._moved_at, self._refused_at = time.monotonic(), None
                    self._changed.notify_all()
                    if self._refused_at is not None:
                        self._changed.wait(_RETRY)
        try:
            os.close(self.descriptor)
        except OSError as error:  # NFS tells of a failed write only now
            self._report(error)

    def _next_piece(self) -> bytes | None:
        """It ends with a line where it can, since other launchers may append to the same file."""
        with self._changed:
            self._written_off = False
            self._changed.wait_for(lambda: self._queue or self._closed)
            if self._closed:
                return None
            first = self._queue.popleft()
            if len(first) > _PIECE:
                end = first.rfind(b"\n", 0, _PIECE) + 1 or _PIECE
                self._queue.appendleft(first[end:])
                return first[:end]
            parts, room = [first], _PIECE - len(first)
            while self._queue and (room := room - len(self._queue[0])) >= 0:
                parts.append(self._queue.popleft())
            return b"".join(parts)

    def _write_some(self, data: bytes) -> int:
        try:
            return os.write(self.descriptor, data)
        except BlockingIOError:  # someone who shares the descriptor made it non-blocking
            waiter = select.poll()
            waiter.register(self.descriptor, select.POLLOUT)
            waiter.poll()
            return 0
        except OSError as error:
            self._report(error)
            with self._changed:
                if error.errno in _NO_SPACE:  # it may be cleared
                    self._refused_at = time.monotonic()
                    return 0
                if not isinstance(error, ConnectionError):  # a reader that left, as `head` does, wants no more
                    self.dropped += len(data)
            return len(data)

    def _report(self, error: OSError) -> None:
        if failed := self._failed:
            self._failed = None
            failed(error)
