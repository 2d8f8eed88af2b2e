"""Keeps our thread out of the script's way: it is in no list of threads, and leaves when the script must be alone.

`threading` never hears of it, so a script that joins or counts its threads does not wait for ours. Every other
list must then leave it out too, since scripts look up in one list what they found in another.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import _warnings
import faulthandler
import os
import sys
from _thread import _count, get_ident
from os import getpid

from _firstfault_witness import crashes, limits, listener, procfs, stacks
from _firstfault_witness.taps import Around, Before, WithArguments, around_method, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

# The kernel refuses the first two to a process with threads, and the last can put a filter on every thread.
_FOR_ONE_THREAD = ("unshare", "setns", "seccomp_load")


def watch() -> None:
    Around(sys, "_current_frames", _frames)
    if stacks.CAN_SEE_EXCEPTIONS:
        Around(sys, "_current_exceptions", _without_ours)
    Around(_thread, "_count", lambda count: count() - listener.is_running())
    when_imported("psutil._pslinux", _watch_psutil)

    for name in _FOR_ONE_THREAD:
        if hasattr(os, name):
            Before(os, name, _leave)
    when_imported("ctypes", lambda ctypes: around_method(ctypes.CDLL, "__getitem__", _look_up_symbol))
    when_imported("seccomp", lambda _: _leave())

    Before(_signal, "signal", _before_new_handler)
    Before(_signal, "pthread_sigmask", _before_new_mask)
    WithArguments(faulthandler, "register", _before_new_dump)

    if sys.hexversion >= 0x030C0000:
        os.register_at_fork(before=_before_fork, after_in_child=_fork_warning.remove)
    limits.watch()


def _without_ours(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    found = read()
    found.pop(listener.ident(), None)
    return found


def _frames(read: Callable[[], dict[int, Any]]) -> dict[int, Any]:
    frames = _without_ours(read)
    caller = stacks.caller()
    if caller is not None and get_ident() in frames:
        frames[get_ident()] = caller
    return frames


def _watch_psutil(linux: Any) -> None:
    def ours(process: Any) -> int:
        return listener.native_id() if process.pid == getpid() else 0

    def threads(read: Callable[[Any], list[Any]], process: Any) -> list[Any]:
        return [thread for thread in read(process) if thread[0] != ours(process)]

    around_method(linux.Process, "threads", threads)
    around_method(linux.Process, "num_threads", lambda read, process: read(process) - bool(ours(process)))


@quietly
def _leave() -> None:
    """With threads of its own, the script can only mean the call for a child, which has no thread of ours."""
    if procfs.thread_count() <= 2:
        listener.leave()


def _look_up_symbol(look_up: Callable[..., Any], library: object, name: object) -> Any:
    if name in _FOR_ONE_THREAD:
        _leave()
    return look_up(library, name)


@quietly
def _before_new_handler() -> None:
    if _argument(stacks.caller(), "signal", "signalnum") == crashes.STACK_SIGNAL:
        _give_up_signal()


@quietly
def _before_new_mask() -> None:
    """A script that blocks the signal means to wait for it, and our thread would take it first."""
    caller = stacks.caller()
    mask = _argument(caller, "pthread_sigmask", "mask")
    blocking = _argument(caller, "pthread_sigmask", "how") != _signal.SIG_UNBLOCK
    if blocking and isinstance(mask, (set, frozenset, list, tuple, range)) and crashes.STACK_SIGNAL in mask:
        _give_up_signal()


@quietly
def _before_new_dump(*arguments: object) -> None:
    if crashes.STACK_SIGNAL in arguments[:1]:
        _give_up_signal()


def _argument(frame: FrameType | None, function: str, name: str) -> object:
    return frame.f_locals.get(name) if frame is not None and stacks.name_of(frame) == ("signal", function) else None


def _give_up_signal() -> None:
    if crashes.cede_signal():
        listener.restart()  # only a thread itself can change its mask


class _ForkWarning:
    """Stands as the pattern of a warning filter that removes itself once it has matched."""

    pattern = ".*is multi-threaded, use of fork"  # scikit-learn reads this of every filter

    def match(self, text: str) -> bool:
        matched = self.pattern[2:] in text
        if matched:
            self.remove()
        return matched

    def install(self) -> None:
        self._filters().insert(0, ("ignore", self, DeprecationWarning, None, 0))

    def remove(self) -> None:
        filters = self._filters()
        for entry in [entry for entry in filters if entry[1] is self]:
            filters.remove(entry)

    def _filters(self) -> Any:
        return getattr(sys.modules.get("warnings"), "filters", _warnings.filters)


_fork_warning = _ForkWarning()


@quietly
def _before_fork() -> None:
    """Since 3.12 `os.fork` warns when the process has threads. Ours alone must not bring that on."""
    _fork_warning.remove()
    caller = stacks.caller()
    warns = caller is not None and {"fork", "forkpty"}.intersection(caller.f_code.co_names)
    if warns and listener.is_running() and _count() <= 1:
        _fork_warning.install()
