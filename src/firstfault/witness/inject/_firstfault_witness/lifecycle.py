"""What the witness does when its process starts, forks, turns out to be a rank, and ends."""

from __future__ import annotations

import atexit
import os
import sys

from _firstfault_witness import (
    coexistence,
    crashes,
    endings,
    frameworks,
    identity,
    jax_processes,
    limits,
    link,
    listener,
    ray_train,
    role,
    store,
)
from _firstfault_witness.taps import quietly


def begin() -> None:
    store.watch_torch()  # the job depends on this one, whether or not anything is reported
    address = role.read()
    if role.is_sandboxed() or not link.connect(address, _greet):
        return
    role.publish()
    atexit.register(_finish)
    os.register_at_fork(after_in_child=_begin_in_child)
    crashes.watch()
    endings.watch(ray_train.thread_starts)
    coexistence.watch()
    identity.watch(_confirmed_as_rank)
    frameworks.watch(debug=role.has_option("debug"))
    jax_processes.watch()
    if not role.is_helper():
        listener.start()


@quietly
def begin_as_rank() -> None:
    role.promote(certain=False)
    identity.forget(forked=False)
    identity.introduce()
    listener.start()


def _confirmed_as_rank() -> None:
    role.promote(certain=True)
    listener.start()


def _greet() -> None:
    identity.introduce()
    crashes.attach()
    if listener.is_running():
        listener.announce()


@quietly
def _begin_in_child() -> None:
    listener.forget()
    role.demote()
    caller = sys._getframe(1).f_back
    if caller is not None and caller.f_globals.get("__name__") == "subprocess":  # about to exec
        limits.forget()
        return
    endings.forget()
    jax_processes.forget()
    ray_train.forget()
    identity.forget(forked=True)
    crashes.withdraw_signal()
    link.reconnect()


@quietly
def _finish() -> None:
    # Python sets the globals of each module in sys.modules to None, while destructors may still call our stand-ins.
    for name in [name for name in list(sys.modules) if str(name).startswith("_firstfault_witness")]:
        del sys.modules[name]
    endings.finish()
    listener.stop()
