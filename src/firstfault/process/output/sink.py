"""A destination for output, written on a thread of its own so that no reader or disk can hold up another."""

from __future__ import annotations

import errno
import fcntl
import os
import select
import stat
import termios
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from firstfault.process.output.backlog import Backlog

CONGESTED = 8 << 20  # unwritten bytes, from which on the writers of pipes are held back
_PIECE = 1 << 20
_RETRY = 0.25
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT)


class Sink:
    """Keeps what it is given until that is written, however long the reader takes.

    Bytes are dropped, and counted, only if the descriptor fails or no disk has room for them.
    `failed` hears of the first trouble.
    """

    def __init__(self, descriptor: int, failed: Callable[[OSError], None]) -> None:
        self.descriptor = descriptor
        self.queued = 0  # bytes so far
        self.finished = 0  # how many of those are no longer ours to write
        self.dropped = 0
        self.closed = False
        self._failed: Callable[[OSError], None] | None = failed
        mode = os.fstat(descriptor).st_mode
        self.is_file, self._is_pipe = stat.S_ISREG(mode), stat.S_ISFIFO(mode)
        self._backlog = Backlog()
        self._piece = b""  # taken from the backlog, and being written
        self._piece_done = 0
        self._refused_at: float | None = None  # when the disk last had no space, if it has taken nothing since
        self._line_open = False  # what was last queued ends within a line
        self._gap: bytes | None = None  # the last byte dropped, if nothing was queued since
        self.start()

    def start(self) -> None:
        """Also after a fork, which the thread does not survive."""
        self._changed = threading.Condition()
        self._writing = threading.Lock()
        threading.Thread(target=self._write_forever, name="sink", daemon=True).start()

    @property
    def unwritten(self) -> int:
        return self.queued - self.finished

    @property
    def disk_full(self) -> bool:
        return self._refused_at is not None

    @property
    def congested(self) -> bool:
        """A full disk holds no one back: it may never be cleared."""
        return self.unwritten >= CONGESTED and not self.disk_full

    def write(self, data: bytes, *, ours: bool = False) -> None:
        """Never waits for the reader. There is always room for our own few lines."""
        with self._changed:
            kept, skipped = (data, 0) if self._gap is None else self._bridge_gap(data, ours)
            if self.closed or (kept and not self._backlog.append(kept, spill=not ours)):
                self.dropped += len(data)
                self._gap = data[-1:]
                return
            self.dropped += skipped
            self.queued += len(kept)
            self._gap = data[-1:] if skipped == len(data) else None
            self._line_open = not kept.endswith(b"\n") if kept else self._line_open
            self._changed.notify_all()

    def wait_until_written(self, count: int, timeout: float) -> bool:
        """True once that many of the bytes queued are finished, or a full disk has refused them once more."""
        began = time.monotonic()
        with self._changed:
            self._changed.notify_all()
            return self._changed.wait_for(lambda: self.finished >= count or (self._refused_at or 0) > began, timeout)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two writes. One that hangs, as on a dead file system, is taken not to have happened."""
        between = self._writing.acquire(timeout=1)
        try:
            with self._changed:
                yield
        finally:
            if between:
                self._writing.release()

    def forget(self) -> int:
        """While paused: write no more of what is queued, and return how much that is."""
        unwritten, self.finished, self._piece, self._piece_done = self.unwritten, self.queued, b"", 0
        self._backlog.clear()
        return unwritten

    def descriptors(self) -> list[int]:
        return [self.descriptor, *self._backlog.descriptors()]

    def close(self) -> None:
        """Ends the thread, which closes the descriptor."""
        with self._changed:
            self.closed = True
            self._changed.notify_all()

    def _bridge_gap(self, data: bytes, ours: bool) -> tuple[bytes, int]:
        """The start of one line and the end of another must not pass for a line. Also tells how much it left out."""
        skipped = 0 if ours or self._gap == b"\n" else data.find(b"\n") + 1 or len(data)
        return (b"\n" if self._line_open else b"") + data[skipped:], skipped

    def _write_forever(self) -> None:
        while not self.closed:
            try:
                self._write_some()
            except OSError as error:  # the disk that holds the backlog has failed
                with self._changed:
                    self.dropped += self.forget()
                self._report(error)
        try:
            os.close(self.descriptor)
        except OSError as error:  # NFS tells of a failed write only now
            self._report(error)

    def _write_some(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.unwritten or self.closed)
            if self.closed:
                return
            if self._piece_done == len(self._piece):
                self._piece, self._piece_done = self._backlog.take(_PIECE), 0
        room = self._wait_for_room()
        with self._writing:
            error = self._write_lines(room)
        if error:
            self._report(error)
        if self.disk_full:
            with self._changed:
                self._changed.wait(_RETRY)

    def _wait_for_room(self) -> int:
        """How much can be written without blocking, so that `paused` knows what the reader has got.

        O_NONBLOCK would tell too, but would apply to every process that shares the descriptor.
        """
        if self.is_file:
            return _PIECE
        waiter = select.poll()
        waiter.register(self.descriptor, select.POLLOUT)
        waiter.poll()
        if self._is_pipe and not any(fcntl.ioctl(self.descriptor, termios.FIONREAD, bytes(4))):
            return fcntl.fcntl(self.descriptor, fcntl.F_GETPIPE_SZ)
        return select.PIPE_BUF

    def _write_lines(self, room: int) -> OSError | None:
        """A write ends with a line where it can, since other launchers may write to the same file or pipe."""
        with self._changed:
            piece, start = self._piece, self._piece_done
        end = len(piece) if start + room >= len(piece) else piece.rfind(b"\n", start, start + room) + 1 or start + room
        error = None
        try:
            end = start + os.write(self.descriptor, memoryview(piece)[start:end])
        except BlockingIOError:  # someone who shares the descriptor made it non-blocking
            return None
        except OSError as raised:
            error, end = raised, start if raised.errno in _NO_SPACE else len(piece)
        with self._changed:
            self._refused_at = time.monotonic() if error and error.errno in _NO_SPACE else None
            if piece is self._piece:  # or it has been forgotten meanwhile
                self._piece_done = end
                self.finished += end - start
                if error and not isinstance(error, ConnectionError):  # a reader that left, as `head` does, has enough
                    self.dropped += end - start
            self._changed.notify_all()
        return error

    def _report(self, error: OSError) -> None:
        if failed := self._failed:
            self._failed = None
            failed(error)
