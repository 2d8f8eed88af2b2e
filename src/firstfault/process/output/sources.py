"""Our end of a worker's stream: a pipe, a pseudo-terminal, or a file that we tail."""

from __future__ import annotations

import fcntl
import os
import termios
from abc import ABC, abstractmethod

from firstfault import log

READ = 1 << 20


class Source(ABC):
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    @abstractmethod
    def read(self) -> bytes | None:
        """What has come since the last call, or the first part of it. None if nothing more can come."""

    @abstractmethod
    def unread(self) -> int:
        """How far to read to get all that has been written so far."""

    def written_at(self) -> int:
        """When it was last written to, or 0 if that is not known."""
        return 0

    def descriptors(self) -> list[int]:
        return [self.descriptor]


class Pipe(Source):
    """A pipe or a pseudo-terminal. Its writer waits while we do not read."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        os.set_blocking(descriptor, False)

    def read(self) -> bytes | None:
        try:
            return os.read(self.descriptor, READ // 4) or None
        except BlockingIOError:
            return b""
        except OSError:  # a pseudo-terminal ends with EIO
            return None

    def unread(self) -> int:
        try:
            return fcntl.fcntl(self.descriptor, fcntl.F_GETPIPE_SZ)
        except OSError:  # a pseudo-terminal, which holds less than this
            return 1 << 17


class LogFile(Source):
    """A regular file. Its writer never waits for us, and nothing tells us when it writes or leaves."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._offset = os.fstat(descriptor).st_size

    def read(self) -> bytes | None:
        try:
            size = os.fstat(self.descriptor).st_size
            if size < self._offset:  # it was emptied
                self._offset = 0
            return self._read_on(size)
        except OSError:  # such as a file that another NFS client removed
            return None

    def unread(self) -> int:
        size = status.st_size if (status := self._status()) else 0
        return size if size < self._offset else size - self._offset

    def written_at(self) -> int:
        return status.st_mtime_ns if (status := self._status()) else 0

    def _status(self) -> os.stat_result | None:
        try:
            return os.fstat(self.descriptor)
        except OSError:
            return None

    def _read_on(self, size: int) -> bytes:
        data = os.pread(self.descriptor, min(READ, size - self._offset), self._offset) if size > self._offset else b""
        if len(data) == READ:  # or the screen would take our cut for an unfinished line
            data = data[: data.rfind(b"\n") + 1] or data
        self._offset += len(data)
        return data


def open_pipe() -> tuple[Source, int]:
    """Like the other openers, it returns our end and the worker's."""
    ours, theirs = os.pipe()
    return Pipe(ours), theirs


def open_terminal(real: int) -> tuple[Source, int]:
    """A pseudo-terminal, so that the worker still uses colours and progress bars."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return open_pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal translates newlines
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    copy_size(real, ours)
    return Pipe(ours), theirs


def open_log_file(path: str) -> tuple[LogFile, int]:
    theirs = open_to_append(path)
    try:
        return LogFile(os.open(path, os.O_RDONLY)), theirs
    except OSError:
        os.close(theirs)
        raise


def open_to_append(path: str) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)


def copy_size(source: int, target: int) -> None:
    with log.suppress(OSError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
