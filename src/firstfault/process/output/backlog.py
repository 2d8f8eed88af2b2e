"""Output that waits for its reader: in memory at first, then on disk."""

from __future__ import annotations

import os
from collections import deque
from dataclasses import dataclass

from firstfault import log

MOST_IN_MEMORY = 16 << 20
_SPILL_FILE = 256 << 20  # a file's space comes back only when all of it has been read
_LEFT_FREE = 1 << 30  # or a tenth of a small file system: the job may need it


@dataclass
class _SpillFile:
    descriptor: int
    start: int = 0
    end: int = 0

    def append(self, data: bytes) -> bool:
        """All of it or nothing."""
        try:
            disk = os.fstatvfs(self.descriptor)
            if disk.f_bavail * disk.f_frsize < min(_LEFT_FREE, disk.f_blocks * disk.f_frsize // 10):
                return False
            if self.end >= _SPILL_FILE or os.pwrite(self.descriptor, data, self.end) < len(data):
                return False
        except OSError as error:
            log.swallowed(error)
            return False
        self.end += len(data)
        return True


class Backlog:
    """A queue of bytes. Its owner locks it."""

    def __init__(self) -> None:
        self._parts: deque[bytes | _SpillFile] = deque()
        self._in_memory = 0

    def __bool__(self) -> bool:
        return bool(self._parts)

    def append(self, data: bytes, *, spill: bool = True) -> bool:
        """False if neither memory nor any disk has room."""
        last = self._parts[-1] if self._parts else None
        if not spill or self._in_memory < MOST_IN_MEMORY:
            self._parts.append(data)
            self._in_memory += len(data)
        elif not (isinstance(last, _SpillFile) and last.append(data)):
            if not (file := _spill(data)):
                return False
            self._parts.append(file)
        return True

    def take(self, size: int) -> bytes:
        """The oldest bytes, about that many."""
        if isinstance(file := self._parts[0], _SpillFile):
            data = os.pread(file.descriptor, min(size, file.end - file.start), file.start)
            if file.start + len(data) < file.end:
                data = data[: data.rfind(b"\n") + 1] or data
            file.start += len(data)
            if file.start == file.end:
                self._parts.popleft()
                os.close(file.descriptor)
            return data
        taken = []
        while size > 0 and self._parts and isinstance(part := self._parts[0], bytes):
            self._parts.popleft()
            taken.append(part)
            size -= len(part)
            self._in_memory -= len(part)
        return b"".join(taken)

    def descriptors(self) -> list[int]:
        return [part.descriptor for part in self._parts if isinstance(part, _SpillFile)]

    def clear(self) -> None:
        for descriptor in self.descriptors():
            os.close(descriptor)
        self._parts.clear()
        self._in_memory = 0


def _spill(data: bytes) -> _SpillFile | None:
    """Into a file with no name, so that nothing is left behind. /tmp comes late because it is often in memory."""
    for folder in filter(None, (os.environ.get("TMPDIR"), "/var/tmp", "/tmp", os.curdir)):
        path = os.path.join(folder, f".firstfault-output-{os.urandom(8).hex()}")
        try:
            file = _SpillFile(os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600))
            os.unlink(path)  # O_TMPFILE would do, but NFS lacks it
        except OSError as error:
            log.swallowed(error)
            continue
        if file.append(data):
            return file
        os.close(file.descriptor)
    return None
