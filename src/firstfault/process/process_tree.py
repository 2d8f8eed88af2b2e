"""Which Python process descends from which, remembered after they are gone."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TypeVar

from firstfault.host.processes import is_alive, stat_fields

T = TypeVar("T")

_MOST = 4096  # DataLoader workers come and go for weeks


class ProcessTree:
    def __init__(self) -> None:
        self._ancestors: dict[int, tuple[int, ...]] = {}

    def meet(self, pid: int, parent: int) -> None:
        if len(self._ancestors) > _MOST:
            self._ancestors = {known: line for known, line in self._ancestors.items() if is_alive(known)}
        if self._ancestors.get(pid, (None,))[:1] != (parent,):
            self._ancestors[pid] = tuple(self._climb(parent))

    def ancestors(self, pid: int) -> tuple[int, ...]:
        """Nearest first, up to our own process."""
        return self._ancestors.get(pid, ())

    def nearest(self, pid: int, among: Mapping[int, T]) -> T | None:
        """What `among` holds for this process, or else for its nearest ancestor."""
        return next((among[other] for other in (pid, *self.ancestors(pid)) if other in among), None)

    def is_python(self, pid: int) -> bool:
        return pid in self._ancestors

    def has_python_above(self, pid: int) -> bool:
        return any(map(self.is_python, self.ancestors(pid)))

    def _climb(self, pid: int) -> Iterator[int]:
        while pid not in (0, os.getpid()):
            yield pid
            if not (fields := stat_fields(pid)):
                yield from self.ancestors(pid)
                return
            pid = int(fields[1])
