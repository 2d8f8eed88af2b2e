"""Points faulthandler at a pipe to the launcher, for native crashes and for stacks while the GIL is held."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import faulthandler
import os
import sys
from _signal import pthread_sigmask
from faulthandler import disable, enable, is_enabled, register, unregister
from os import close, pipe2

from _firstfault_witness import link, stacks
from _firstfault_witness.taps import Around, Before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_FATAL = (_signal.SIGSEGV, _signal.SIGBUS, _signal.SIGFPE, _signal.SIGILL, _signal.SIGABRT)
STACK_SIGNAL = _signal.SIGRTMAX - 5
_SIGACTION_SIZE = 256  # more than any C library's


class _State:
    pipe: link.Descriptor | None = None
    theirs = is_enabled()  # the user has a use for faulthandler, and its output goes where they chose
    signal = 0  # STACK_SIGNAL while faulthandler has it on our behalf
    ceded = False


def watch() -> None:
    """Until the script enables faulthandler, it finds it disabled, and disabling it changes no handler."""
    Before(faulthandler, "enable", _give_way)
    Around(faulthandler, "disable", lambda original: _State.theirs and original())
    Around(faulthandler, "is_enabled", lambda original: _State.theirs and original())


def attach() -> None:
    """Give the launcher a new pipe. If it is not there to take one, crashes are written nowhere."""
    try:
        reader, writer = pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
    except OSError:  # out of descriptors
        return
    earlier, pipe = _State.pipe, link.keep(writer)
    if pipe is not None:
        _State.pipe = pipe
        if _State.signal:
            register(_State.signal, pipe.number, all_threads=True)
        if not _State.theirs:
            enable(pipe.number, all_threads=False)  # walking the stacks of running threads can crash again
        if not _announce(reader):
            mute()
        if earlier is not None and earlier.number != pipe.number:
            earlier.close()
    close(reader)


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


def offer_signal() -> int:
    """The signal that makes faulthandler write all stacks, or 0 if the script has a use for it."""
    handled = _signal.getsignal(STACK_SIGNAL) not in (_signal.SIG_DFL, None)
    taken = _State.ceded or handled or STACK_SIGNAL in pthread_sigmask(_signal.SIG_BLOCK, ())
    if _State.pipe is not None and not (_State.signal or taken):
        register(STACK_SIGNAL, _State.pipe.number, all_threads=True)
        _State.signal = STACK_SIGNAL
        _announce(None)
    return _State.signal


def withdraw_signal() -> None:
    if _State.signal:
        _State.signal = 0
        unregister(STACK_SIGNAL)


def cede_signal() -> bool:
    """Leave the signal to the script for good. True if it was ours until now."""
    _State.ceded = True
    if not _State.signal:
        return False
    withdraw_signal()
    _announce(None)
    return True


@quietly
def reclaim() -> None:
    """Get in front of the handlers that a framework has just installed, and still have them run after ours.

    faulthandler installs itself again only after `disable`, which also puts back the handlers that it
    found at first. So the framework's are saved across that call, which only C can do.
    """
    ctypes = sys.modules.get("ctypes")  # both frameworks import it
    if ctypes is None or _State.pipe is None or not is_enabled():
        return
    sigaction = ctypes.CDLL(None).sigaction

    def installed() -> dict[int, Any]:
        actions = {number: ctypes.create_string_buffer(_SIGACTION_SIZE) for number in _FATAL}
        for number, action in actions.items():
            sigaction(number, None, action)
        return actions

    def handler(action: Any) -> object:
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


def _give_way() -> None:
    _State.theirs = True


def _announce(reader: int | None) -> bool:
    return link.send("dumps", {"signal": _State.signal, "main": stacks.main_thread}, reader)
