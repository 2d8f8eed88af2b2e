"""A regular file for one worker alone, in place of a file that it would share with others.

A pipe would break `fsync`, `lseek` and `tell`. The shared file itself would not tell us which rank wrote
what, and would let ranks cut into each other's lines. A file on disk would fail the job when that disk
fills up. So the spool is in memory, and what we have read is punched out of it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import mmap
import os
import signal
import time

from firstfault import log
from firstfault.host.activity import SPOOL_NAME
from firstfault.process.output.sources import READ, LogFile

_CLOSE_ON_EXEC = 0x01  # MFD_CLOEXEC
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_REOPENED_FOR = 0.02  # seconds; a shell's `echo` has closed the file again by then

_libc = ctypes.CDLL(None, use_errno=True)


class Spool(LogFile):
    """`echo x > /dev/stdout` opens the spool again, empties it, and writes from its start.

    Our read lease makes such an `open` wait until we have read what it would destroy. The worker's own
    descriptor does not count against the lease, because it comes from `memfd_create` and not from `open`.
    Since all that we have read is zero, whatever else we find before our offset is new.
    """

    def __init__(self, descriptor: int, writable: int) -> None:
        """The kernel gives a read lease only on a read-only descriptor, and punches only through a writable one."""
        super().__init__(descriptor)
        self._writable = writable
        self._leased = self._take_lease()
        self._reopened = not self._leased  # perhaps, since we last looked before the offset

    def read(self) -> bytes:
        self._leased = self._leased or self._take_lease()
        awaited = self._leased and fcntl.fcntl(self.descriptor, fcntl.F_GETLEASE) != fcntl.F_RDLCK
        size = os.fstat(self.descriptor).st_size
        if size == self._offset and not (awaited or self._reopened):
            return b""
        start = self._offset = min(self._offset, size)
        rewritten = self._take_rewritten()
        if data := self._read_on(size):
            # With the rest of its first page, or that would never be freed.
            _punch(self._writable, start if self._reopened else start - start % mmap.PAGESIZE, self._offset)
        self._reopened = not self._leased
        if awaited and self._offset == size:
            self._let_reopen()
        return rewritten + data

    def descriptors(self) -> list[int]:
        return [self.descriptor, self._writable]

    def _take_rewritten(self) -> bytes:
        found, end = b"", 0
        while (start := self._next_data(end)) < self._offset:
            end = min(os.lseek(self.descriptor, start, os.SEEK_HOLE), self._offset, start + READ)
            data = os.pread(self.descriptor, end - start, start).replace(b"\0", b"")
            if data or end - start >= mmap.PAGESIZE:
                _punch(self._writable, start, end)
            found += data
        return found

    def _next_data(self, start: int) -> int:
        try:
            return os.lseek(self.descriptor, start, os.SEEK_DATA)
        except OSError:  # there is none
            return self._offset

    def _let_reopen(self) -> None:
        """No lease can be had until the opener has closed the file, and its next `open` may follow at once."""
        fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._leased, self._reopened = False, True
        deadline = time.monotonic() + _REOPENED_FOR
        while not self._leased and time.monotonic() < deadline:
            time.sleep(1e-5)  # to spin would keep the opener off this CPU
            self._leased = self._take_lease()

    def _take_lease(self) -> bool:
        try:
            # The kernel tells of an opener by SIGIO, which would kill us. This signal is ignored.
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            log.swallowed(error)
            return False
        return True


def open_spool() -> tuple[Spool, int]:
    """Our end and the worker's. Raises OSError where the kernel cannot do it, as in some sandboxes."""
    # Through libc, since conda's Pythons may be built without `os.memfd_create`.
    if not hasattr(_libc, "memfd_create"):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))
    name = f"{SPOOL_NAME}-{os.urandom(8).hex()}"  # `Holders` knows it by this
    opened = [_checked(_libc.memfd_create(name.encode(), _CLOSE_ON_EXEC))]
    try:
        fcntl.fcntl(opened[0], fcntl.F_SETFL, os.O_APPEND)
        _punch(opened[0], 0, 1)
        opened.append(os.dup(opened[0]))
        return Spool(os.open(f"/proc/self/fd/{opened[0]}", os.O_RDONLY), opened[0]), opened[1]
    except OSError as error:
        log.swallowed(error)
        for descriptor in opened:
            os.close(descriptor)
        raise


def _punch(descriptor: int, start: int, end: int) -> None:
    _checked(_libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(start), ctypes.c_int64(end - start)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
