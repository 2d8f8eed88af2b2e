"""Runs inside each Python process of a job and reports what only it can see.

It uses only the standard library of Python 3.7, and of that only what is built in or already loaded,
because every Python that the job starts pays for it. Whatever reports a failure is imported up front:
a process that has run out of descriptors or memory can import nothing.
"""

from __future__ import annotations

import atexit
import os
import sys

from _firstfault_witness import crashes, endings, frameworks, identity, link, listener
from _firstfault_witness.taps import quietly

_started = False


def start() -> None:
    """Report to the hub that FIRSTFAULT_WITNESS names, if it is there."""
    global _started
    address, _, option = os.environ["FIRSTFAULT_WITNESS"].partition(",")
    if _started or not link.connect(address, _greet):
        return
    _started = True
    atexit.register(_finish)
    os.register_at_fork(before=listener.before_fork, after_in_child=_start_in_child)
    crashes.watch()
    endings.watch()
    identity.watch()
    frameworks.watch(debug=option == "debug")
    listener.start()


def introduce() -> None:
    """Say who this process is once more. For a fork server's child, after it has set its rank's variables."""
    identity.forget(forked=False)
    identity.introduce()


def _greet() -> None:
    identity.introduce()
    crashes.attach()


@quietly
def _start_in_child() -> None:
    listener.forget()
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_globals.get("__name__") == "subprocess":
        return  # about to exec, and its preexec_fn may need to be the only thread
    endings.forget()
    identity.forget(forked=True)
    link.reconnect()
    listener.start()


@quietly
def _finish() -> None:
    endings.finish()
    crashes.withdraw_signal()
    listener.stop()
