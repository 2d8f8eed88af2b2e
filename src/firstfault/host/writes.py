"""What processes are writing, as /proc shows it."""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Collection, Iterator

from msgspec import Struct

from firstfault.host.processes import read_bytes, state


class OpenFile(Struct, frozen=True):
    path: str
    flags: int
    status: os.stat_result


def files_open_for_writing(pid: int) -> Iterator[OpenFile]:
    """Regular files that have a name. It may block on a file system that hangs."""
    with contextlib.suppress(OSError):
        for descriptor in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError, IndexError):
                path = os.readlink(link := f"/proc/{pid}/fd/{descriptor}")
                flags = int(read_bytes(f"/proc/{pid}/fdinfo/{descriptor}").split()[3], 8) if path[0] == "/" else 0
                if flags & os.O_ACCMODE and stat.S_ISREG((status := os.stat(link)).st_mode) and status.st_nlink:
                    yield OpenFile(path, flags, status)


def transferred(pids: Collection[int]) -> tuple[int, int]:
    """The bytes that they have read and written so far."""
    read = written = 0
    for pid in pids:
        with contextlib.suppress(OSError, IndexError):
            words = read_bytes(f"/proc/{pid}/io").split()
            read, written = read + int(words[1]), written + int(words[3])
    return read, written


def waits_for_storage(pid: int) -> bool:
    """Whether any of its threads does, as in a long `fsync`."""
    with contextlib.suppress(OSError):
        return any(state(int(thread)) == "D" for thread in os.listdir(f"/proc/{pid}/task"))
    return False
