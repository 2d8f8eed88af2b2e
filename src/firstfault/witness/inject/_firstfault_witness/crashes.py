"""Points faulthandler at a pipe to the launcher, for native crashes and for stacks while the GIL is held."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from faulthandler import disable, enable, is_enabled

from _firstfault_witness import link, stacks
from _firstfault_witness.taps import Before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FATAL = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL, _signal.SIGABRT)
STACK_SIGNAL = _signal.SIGRTMAX - 5
_SIGACTION_SIZE = 256  # more than any C library's


class _State:
    pipe: link.Descriptor | None = None
    theirs = is_enabled()  # the user has a use for faulthandler, and its output goes where they chose
    signal = STACK_SIGNAL


def watch() -> None:
    Before(faulthandler, "enable", _give_way)
    Before(faulthandler, "disable", _give_way)
    Before(_signal, "signal", _before_new_handler)
    faulthandler.is_enabled = lambda: _State.theirs and is_enabled()  # some enable it only if no one has


def attach() -> None:
    """Give the launcher a new pipe. If it is not there to take one, crashes are written nowhere."""
    earlier = _State.pipe
    try:
        reader, writer = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError:  # out of descriptors
        return
    _State.pipe = pipe = link.Descriptor(writer)
    if _State.signal and _signal.getsignal(_State.signal) not in (_signal.SIG_DFL, None):
        _State.signal = 0
    if _State.signal:
        faulthandler.register(_State.signal, pipe.number, all_threads=True)
    if not _State.theirs:
        enable(pipe.number, all_threads=False)  # walking the stacks of running threads can crash again
    if not _announce(reader):
        mute()
    os.close(reader)
    if earlier is not None:
        earlier.close()


def mute() -> None:
    """Writing to a pipe with no reader would end a crash with SIGPIPE, in a script that does not ignore that."""
    if _State.pipe is not None and _State.pipe.is_ours():
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, _State.pipe.number, inheritable=False)
        os.close(nowhere)


def look() -> None:
    """Called a few times a second: has the script closed our pipe?"""
    if _State.pipe is None or not _State.pipe.is_ours():
        attach()


def withdraw_signal() -> None:
    _State.signal = 0
    _announce(None)


@quietly
def reclaim() -> None:
    """Get in front of the handlers that a framework has just installed, and still have them run after ours.

    faulthandler installs itself again only after `disable`, which also puts back the handlers that it
    found at first. So the framework's are saved across that call, which only C can do.
    """
    if _State.pipe is None or not is_enabled():
        return
    import ctypes

    sigaction = ctypes.CDLL(None).sigaction

    def installed() -> dict[int, Any]:
        actions = {number: ctypes.create_string_buffer(_SIGACTION_SIZE) for number in _FATAL}
        for number, action in actions.items():
            sigaction(number, None, action)
        return actions

    def handler(action: Any) -> int | None:
        return ctypes.c_void_p.from_buffer(action).value

    found = installed()
    disable()
    enable(_State.pipe.number, all_threads=False)
    ours = installed()
    disable()
    for number, action in found.items():
        if handler(action) != handler(ours[number]):
            sigaction(number, action, None)
    enable(_State.pipe.number, all_threads=False)
    _State.theirs = False  # the framework had silenced theirs


def reclaim_from_worker() -> None:
    """A DataLoader worker takes only some of the signals, so the user's own faulthandler is still of use."""
    if not _State.theirs:
        reclaim()


def _before_new_handler() -> None:
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_code.co_name == "signal" and caller.f_locals.get("signalnum") == STACK_SIGNAL:
        quietly(withdraw_signal)()


def _give_way() -> None:
    _State.theirs = True


def _announce(reader: int | None) -> bool:
    return link.send("dumps", {"signal": _State.signal, "main": stacks.main_thread}, reader)
