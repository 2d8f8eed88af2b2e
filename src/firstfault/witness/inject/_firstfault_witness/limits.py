"""Keeps the memory that our thread reserves from counting against the script's RLIMIT_AS and RLIMIT_DATA.

glibc reserves a stack and a malloc arena for each thread, 72 MiB as a rule. It never returns the arena, and a
forked child inherits both. So a limit that the script sets is raised by as much, and reads back as it was set.
"""

from __future__ import annotations

import os
from os import getpid
from resource import RLIMIT_AS, RLIMIT_DATA, getrlimit, setrlimit

from _firstfault_witness.taps import Around, Before, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_AMPLE = {RLIMIT_AS: 8 << 30, RLIMIT_DATA: 1 << 30}  # of which a thread takes less than 1%
_LARGEST = 1 << 62

_reserved = dict.fromkeys(_AMPLE, 0)
_raised: dict[int, tuple[Any, Any]] = {}  # each limit as the script set it, and as the kernel has it


def watch() -> None:
    when_imported("resource", _watch_resource)
    Before(os, "execv", _restore)
    Before(os, "execve", _restore)


def allow_a_thread() -> bool:
    """A limit that is already in force is often a hard one, which we could not raise."""
    return not any(0 <= getrlimit(kind)[0] < ample for kind, ample in _AMPLE.items())


def reserve(before: list[int], after: list[int]) -> None:
    """From `procfs.memory`, around the start of our thread."""
    for kind, earlier, later in zip(_AMPLE, before, after):
        _reserved[kind] += max(0, later - earlier)


def forget() -> None:
    """In a child that is about to exec, which frees what we reserved."""
    _reserved.update(dict.fromkeys(_AMPLE, 0))
    _restore()


@quietly
def _restore() -> None:
    """The next program gets the limits that the script meant."""
    for kind, (asked, given) in _raised.items():
        if getrlimit(kind) == given:
            setrlimit(kind, asked)


def _watch_resource(resource: Any) -> None:
    if hasattr(resource, "prlimit"):  # or else it is the script's own module of that name
        Around(resource, "getrlimit", _get)
        Around(resource, "setrlimit", _set)
        Around(resource, "prlimit", _get_and_set)


def _get(original: Callable[..., Any], *arguments: Any) -> Any:
    found = original(*arguments)
    asked, given = _raised.get(arguments[0], (None, None))
    return asked if found == given else found


def _set(original: Callable[..., Any], *arguments: Any) -> Any:
    kind, asked = arguments[-2:] if len(arguments) > 1 else (0, ())
    if not (isinstance(kind, int) and _reserved.get(kind) and _is_limit(asked)):
        return original(*arguments)
    result = original(*arguments[:-1], tuple(_with_reserve(kind, limit) for limit in asked))
    _raised[kind] = tuple(asked), getrlimit(kind)
    return result


def _get_and_set(original: Callable[..., Any], *arguments: Any) -> Any:
    if len(arguments) < 2 or arguments[0] not in (0, getpid()) or arguments[1] not in _reserved:
        return original(*arguments)
    before = _get(getrlimit, arguments[1])
    _set(original, *arguments)
    return before


def _is_limit(value: Any) -> bool:
    return isinstance(value, (tuple, list)) and all(isinstance(item, int) for item in value)


def _with_reserve(kind: int, limit: int) -> int:
    """Never past the hard limit in force, which only root may raise."""
    if not 0 <= limit < _LARGEST:
        return limit
    wanted, ceiling = limit + _reserved[kind], getrlimit(kind)[1]
    return wanted if ceiling < 0 else max(limit, min(wanted, ceiling))
