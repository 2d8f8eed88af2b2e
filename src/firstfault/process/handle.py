"""A handle on one process. Nothing else in firstfault sends a signal.

A pid may be another process's by the time it is used. A handle holds a pidfd, which cannot be. On a kernel without
them it compares the process's start time first.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import weakref
from collections.abc import Callable

from firstfault import log, units
from firstfault.host.processes import is_alive, stat_fields
from firstfault.process import kernel
from firstfault.process.event_loop import EventLoop

_POLL = 0.1  # on kernels without pidfd
_START_TIME = 19  # among the fields of /proc/PID/stat


class ProcessHandle:
    def __init__(self, pid: int) -> None:
        if pid <= 0:  # to kill(2), these stand for whole groups, and -1 for every process
            raise ValueError(f"{pid} is not a process id")
        self.pid = pid
        self._started = _start_time(pid)
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid)
            weakref.finalize(self, os.close, self._pidfd)

    @property
    def alive(self) -> bool:
        return self._holds_its_pid() and is_alive(self.pid)

    def send(self, number: int, why: str) -> None:
        if self._may_send(number, "process", why):
            with log.suppress(ProcessLookupError, PermissionError):
                if self._pidfd is None:
                    os.kill(self.pid, number)
                else:
                    signal.pidfd_send_signal(self._pidfd, number)

    def send_to_group(self, number: int, why: str) -> None:
        """For a process that leads its group. Once it has been reaped, the number may be another group's."""
        if self.pid > 1 and self._may_send(number, "process group", why):  # group 1 would mean every process
            with log.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def send_to_thread(self, thread: int, number: int, why: str) -> None:
        if os.path.exists(f"/proc/{self.pid}/task/{thread}") and self._may_send(number, f"thread {thread} of", why):
            with log.suppress(ProcessLookupError, PermissionError):
                os.kill(thread, number)

    def terminate(self, number: int, why: str, *, group: bool = False) -> None:
        """SIGCONT follows, since a stopped process acts on nothing else."""
        for one in (number, signal.SIGCONT):
            (self.send_to_group if group else self.send)(one, why)

    @staticmethod
    def kill_group_when_closed(leader: int, pipe: tuple[int, int]) -> None:
        """Have the kernel kill that process group when either end closes, as both do at our death.

        The kernel holds the group itself and not its number, so a pid that is used again is safe.
        """
        for end in pipe:
            fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(end, fcntl.F_SETOWN, -leader)
            fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)

    def group_has_members(self) -> bool:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, 0)
            return True
        return False

    def when_ended(self, loop: EventLoop, ended: Callable[[int | None], None]) -> None:
        """For a process that is not our child. `ended` gets None if its parent took the exit code before we could."""

        def poll() -> None:
            if self.alive:
                loop.later(_POLL, poll)
            else:
                ended(kernel.exit_code_of(self.pid, None))

        def readable(pidfd: int) -> None:
            code = kernel.exit_code_of(self.pid, pidfd)
            loop.forget(pidfd)
            ended(code)

        if self._pidfd is None:
            loop.later(_POLL, poll)
        else:
            own = os.dup(self._pidfd)  # the loop closes it
            loop.watch(own, lambda: readable(own))

    def _holds_its_pid(self) -> bool:
        """Until it has been reaped."""
        if self._pidfd is None:
            return self._started is not None and _start_time(self.pid) == self._started
        try:
            signal.pidfd_send_signal(self._pidfd, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True

    def _may_send(self, number: int, target: str, why: str) -> bool:
        if holds := self._holds_its_pid():
            log.debug("%s to %s %d: %s", units.signal_name(number), target, self.pid, why)
        return holds


def _start_time(pid: int) -> bytes | None:
    return fields[_START_TIME] if (fields := stat_fields(pid)) else None
