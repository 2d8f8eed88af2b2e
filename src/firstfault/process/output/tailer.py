"""Reads what a rank writes to a file, where another launcher has sent its output there and not to us."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from queue import Empty, SimpleQueue

from firstfault import log
from firstfault.host.activity import is_log_file
from firstfault.process.output.channel import Heard

_PERIOD = 1.0
_MOST = 256 << 10  # at one look; only the end of a flood is kept anyway


@dataclass
class _File:
    descriptor: int
    offset: int
    rank: int | None  # None once several ranks write to it
    heard: Heard


class LogTailer:
    """Works on its own thread, since the files may be on a file system that hangs."""

    def __init__(self, shared: Heard) -> None:
        self._shared = shared
        self._files: dict[tuple[int, int], _File] = {}
        self._requests: SimpleQueue[tuple[int, int, Heard] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._follow_forever, name="follower", daemon=True)
        self._thread.start()

    def follow(self, pid: int, rank: int, heard: Heard) -> None:
        """From now on: what is in the file already may be an earlier job's."""
        self._requests.put((pid, rank, heard))

    def close(self, timeout: float) -> None:
        """Read to the end."""
        self._requests.put(None)
        self._thread.join(timeout)

    def _follow_forever(self) -> None:
        due = time.monotonic()
        while True:
            with contextlib.suppress(Empty):
                if (request := self._requests.get(timeout=max(0, due - time.monotonic()))) is None:
                    break
                self._open(*request)
            if time.monotonic() >= due:
                self._read()
                due = time.monotonic() + _PERIOD
        self._read()
        for file in self._files.values():
            os.close(file.descriptor)

    def _open(self, pid: int, rank: int, heard: Heard) -> None:
        for link in (f"/proc/{pid}/fd/1", f"/proc/{pid}/fd/2"):
            with log.suppress(OSError):
                status = os.stat(link)
                if known := self._files.get(key := (status.st_dev, status.st_ino)):
                    if known.rank != rank:
                        known.rank, known.heard = None, self._shared
                elif is_log_file(link):
                    self._files[key] = _File(os.open(link, os.O_RDONLY), status.st_size, rank, heard)

    def _read(self) -> None:
        for file in self._files.values():
            with log.suppress(OSError):
                size = os.fstat(file.descriptor).st_size
                start = max(min(file.offset, size), size - _MOST)
                if data := os.pread(file.descriptor, size - start, start):
                    file.heard(data)
                file.offset = start + len(data)
