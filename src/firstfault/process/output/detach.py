"""The process that writes what is left of the output after the launcher has exited."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Collection

from firstfault.process import kernel

_NAME = b"ff-output"


def become_detached(kept: Collection[int]) -> None:
    """In the forked child: keep only these descriptors, so that no lock, port or pipe of the job outlives it."""
    gc.disable()  # a finalizer would close its descriptor's number, which may be another file's by then
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.setsid()
    kernel.rename(_NAME)
    start = 0
    for descriptor in (*sorted(kept), max(map(int, os.listdir("/proc/self/fd"))) + 1):
        if start < descriptor:
            os.closerange(start, descriptor)
        start = descriptor + 1
