"""Finds out which files are still open in other processes, since a file has no end as a pipe has.

A lock on the worker's descriptor would tell at less cost, but would block a script that locks its stdout.
Files go by what their links in /proc say, because `stat` of a stranger's file may hang on a dead file system.
"""

from __future__ import annotations

import os
from collections.abc import Collection

from firstfault.host.processes import all_pids, descendants


class Holders:
    def __init__(self) -> None:
        self._links: dict[str, str] = {}  # for each name, a /proc/PID/fd/N where it was last seen

    def still_open(self, descriptors: Collection[int], *, detached: bool) -> set[int]:
        """Those of our descriptors whose file another process has too. Until we detach, that is a descendant."""
        names = {descriptor: os.readlink(f"/proc/self/fd/{descriptor}") for descriptor in descriptors}
        wanted = set(names.values())
        self._links = {name: link for name, link in self._links.items() if _target(link) in (name, None)}
        for _ in range(2):  # a daemon may fork and exit while we look
            if missing := wanted - set(self._links):
                for pid in set(all_pids()) - {os.getpid()} if detached else descendants(os.getpid()):
                    self._search(pid, missing, of_the_job=not detached)
        return {descriptor for descriptor, name in names.items() if name in self._links}

    def _search(self, pid: int, names: set[str], *, of_the_job: bool) -> None:
        try:
            numbers = os.listdir(f"/proc/{pid}/fd")
        except PermissionError:
            numbers = ["1"]
        except OSError:
            return
        for link in (f"/proc/{pid}/fd/{number}" for number in numbers):
            if (target := _target(link)) is None and of_the_job:  # as under `sudo`: it may hold any of them
                self._links = dict.fromkeys(names, link) | self._links
            elif target and target in names:
                self._links[target] = link


def _target(link: str) -> str | None:
    """Empty if the descriptor or its process is gone. None if we may not look."""
    try:
        return os.readlink(link)
    except PermissionError:
        return None
    except OSError:
        return ""
