"""Processes as /proc shows them, and who descends from whom. The guard imports this, so it stays light."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection


def read_bytes(path: str) -> bytes:
    """A small file of /proc or /sys in three system calls; `open` makes twice as many. Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        data = chunk = os.read(descriptor, 32768)
        while len(chunk) > 2048:  # a table such as /proc/vmstat comes a page at a time, in whole lines
            data += (chunk := os.read(descriptor, 32768))
        return data
    finally:
        os.close(descriptor)


def stat_fields(pid: int) -> list[bytes] | None:
    """The fields of /proc/PID/stat from the third (the state) on, or None if the process is gone."""
    try:
        # The name before them may hold spaces and brackets.
        return read_bytes(f"/proc/{pid}/stat").rpartition(b")")[2].split() or None
    except OSError:
        return None


def status_mask(pid: int, name: str) -> int:
    """A set of bits from /proc/PID/status, such as `SigBlk` or `CapEff`; none if the process is gone."""
    with contextlib.suppress(OSError, IndexError):
        return int(read_bytes(f"/proc/{pid}/status").partition(f"\n{name}:".encode())[2].split(None, 1)[0], 16)
    return 0


def catches(pid: int, number: int) -> bool:
    return bool(status_mask(pid, "SigCgt") >> (number - 1) & 1)


def state(pid: int) -> str:
    """The kernel's letter for this thread, which for a process is its first; empty if it is gone."""
    return (stat_fields(pid) or [b""])[0].decode()


def descends_from(pid: int, ancestor: int) -> bool:
    while pid not in (0, ancestor):
        pid = int(fields[1]) if (fields := stat_fields(pid)) else 0
    return pid == ancestor


def session_of(pid: int) -> int | None:
    return int(fields[3]) if (fields := stat_fields(pid)) else None


def is_alive(pid: int) -> bool:
    fields = stat_fields(pid)
    return fields is not None and not _has_ended(fields)


def is_stopped(pid: int) -> bool:
    """By a signal, not by a debugger."""
    return state(pid) == "T"


def _has_ended(fields: list[bytes]) -> bool:
    """A process whose first thread has ended shows as a zombie while its other threads run."""
    return fields[0] in (b"Z", b"X") and int(fields[17]) <= 1


def program_name(pid: int) -> str:
    try:
        return read_bytes(f"/proc/{pid}/comm").decode(errors="replace").strip()
    except OSError:
        return ""


def command_line(pid: int) -> str:
    try:
        return read_bytes(f"/proc/{pid}/cmdline").replace(b"\0", b" ").decode(errors="replace").strip()
    except OSError:
        return ""


def working_directory() -> str:
    """Ours. Unlike `os.getcwd`, this still tells where it was after the folder was removed."""
    return os.readlink("/proc/self/cwd")


def has_loaded(pid: int, libraries: tuple[bytes, ...]) -> bool:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            mapped = maps.read()
    except OSError:
        return False
    return any(name in mapped for name in libraries)


def all_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def descendants(pid: int, without: Collection[int] = ()) -> list[int]:
    """Every live descendant, parents before their children. `without` are left out, with theirs.

    /proc/PID/task/*/children would be quicker, but it may skip a child while another one exits.
    """
    children: dict[int, list[int]] = {}
    dead = set()
    for other in all_pids():
        if other not in without and (fields := stat_fields(other)):
            children.setdefault(int(fields[1]), []).append(other)
            if _has_ended(fields):
                dead.add(other)
    found = children.pop(pid, [])
    for parent in found:
        found.extend(children.pop(parent, ()))
    return [other for other in found if other not in dead]
