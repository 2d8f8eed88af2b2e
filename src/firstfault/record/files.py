"""The contents of a part, held in memory and mirrored to disk.

Memory is the master copy, so a full, slow or vanished disk costs neither the job nor its verdict.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class MirroredFile:
    """Grows by appending; when it is cut back, the file is replaced in one step."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._content = bytearray()
        self._on_disk: int | None = None  # how much of the content the file holds; None if it must be rewritten
        self._version = 0
        self._lock = threading.Lock()

    def content(self) -> bytes:
        with self._lock:
            return bytes(self._content)

    def append(self, data: bytes) -> None:
        with self._lock:
            self._content += data

    def replace_from(self, offset: int, data: bytes) -> None:
        """On disk this is an append, if `data` begins with what it replaces."""
        with self._lock:
            if not data.startswith(self._content[offset:]):
                self._on_disk = None
                self._version += 1
            self._content[offset:] = data

    def replace(self, content: bytes) -> None:
        with self._lock:
            self._content = bytearray(content)
            self._on_disk = None
            self._version += 1

    def mirror(self, folder: Path, *, afresh: bool = False) -> None:
        """Bring the file up to date. After an OSError, calling again goes on where it stopped."""
        with self._lock:
            version, start = self._version, None if afresh else self._on_disk
            if start == len(self._content):
                return
            data = bytes(self._content[start:])
        path = folder / self.name
        if start is None:
            _replace(path, data)
        else:
            _write(path, data, start, 0)
        with self._lock:
            if version == self._version:
                self._on_disk = (start or 0) + len(data)


def _replace(path: Path, data: bytes) -> None:
    draft = path.with_name(f".{path.name}.new")
    try:
        _write(draft, data, 0, os.O_CREAT | os.O_TRUNC)
    except OSError:
        draft.unlink(missing_ok=True)  # or half a file would hold the last of a full disk
        raise
    draft.replace(path)


def _write(path: Path, data: bytes, offset: int, flags: int) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_NOFOLLOW | flags, 0o600)
    try:
        done = 0
        while done < len(data):
            done += os.pwrite(descriptor, data[done:], offset + done)
    finally:
        os.close(descriptor)


def thin(items: Sequence[T], time_of: Callable[[T], float], recent: int, older: int) -> list[T]:
    """Keep the last `recent` items, and about `older` of the rest, evenly spaced in time."""
    old, new = items[:-recent], items[-recent:]
    if len(old) <= older:
        return list(items)
    first = time_of(old[0])
    step = (time_of(old[-1]) - first) / older or 1.0
    # Steps that double keep to one grid, so thinning again and again does not wear the early items away.
    grid = 2.0 ** int(step).bit_length()
    cells: dict[int, T] = {}
    for item in old:
        cells.setdefault(int((time_of(item) - first) // grid), item)
    return [*cells.values(), *new]
