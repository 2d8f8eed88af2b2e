"""What the kernel says about this process. Each answer is empty where /proc cannot be read."""

from __future__ import annotations

from os import O_RDONLY, close, read, readlink
from os import open as open_descriptor

from _firstfault_witness import stacks


def seccomp_filters() -> str:
    """Changes when the calling thread gains a filter. Before Linux 5.9 only the first one shows."""
    fields = _status("thread-self", (b"Seccomp", b"Seccomp_filters"))
    return ".".join(field.decode() for field in fields)


def memory() -> list[int]:
    """The bytes that RLIMIT_AS and RLIMIT_DATA count."""
    return [int(size) << 10 for size in _status("self", (b"VmSize", b"VmData"))]


def thread_count() -> int:
    return sum(int(count) for count in _status("self", (b"Threads",)))


def thread_id() -> int:
    try:
        return int(readlink("/proc/thread-self").rpartition("/")[2])
    except OSError:
        return 0


def has_thread(number: int) -> bool:
    return bool(_status(f"self/task/{number}", (b"Pid",)))


def thread_state(number: int) -> bytes:
    """`R` if it runs or could, `S` if it sleeps, `D` if it waits for a disk."""
    return b"".join(_status(f"self/task/{number}", (b"State",)))


def _status(whose: str, names: tuple[bytes, ...]) -> list[bytes]:
    try:
        descriptor = open_descriptor(f"/proc/{whose}/status", O_RDONLY)
        try:
            text = read(descriptor, 16384)
        finally:
            close(descriptor)
    except OSError as error:
        stacks.reraise_if_theirs(error)
        return []
    return [word for name in names for word in text.partition(b"\n" + name + b":")[2].split(None, 1)[:1]]
