"""Hearing of the exit of a process that is not our child."""

from __future__ import annotations

import os
from collections.abc import Callable

from firstfault.host.processes import is_alive
from firstfault.process import kernel
from firstfault.process.event_loop import EventLoop

_POLL = 0.1  # on kernels without pidfd


def when_ended(loop: EventLoop, pid: int, ended: Callable[[int | None], None]) -> None:
    """`ended` gets the exit code, or None if its parent reaped it before we could read that."""

    def poll() -> None:
        if is_alive(pid):
            loop.later(_POLL, poll)
        else:
            ended(kernel.exit_code_of(pid, None))

    def readable() -> None:
        code = kernel.exit_code_of(pid, pidfd)
        loop.forget(pidfd)
        ended(code)

    try:
        pidfd = os.pidfd_open(pid)
    except (OSError, AttributeError):
        loop.later(_POLL, poll)
    else:
        loop.watch(pidfd, readable)
