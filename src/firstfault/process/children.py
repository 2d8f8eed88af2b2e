"""Starting, signalling and reaping the job's processes."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import signal
import subprocess
import time
from collections.abc import Collection, Iterable, Iterator

from firstfault.errors import UsageError
from firstfault.host.processes import descendants
from firstfault.launchers.spec import WorkerSpec
from firstfault.process import kernel

_OWN_THREAD_ONLY = 0x20000000  # __WNOTHREAD
_KILL_TIMEOUT = 10.0  # a process in uninterruptible sleep outlasts even SIGKILL
_OPEN_FILES_WANTED = 1 << 16

_open_files_given = resource.getrlimit(resource.RLIMIT_NOFILE)
_ties: dict[int, tuple[int, int]] = {}  # by process group; like descriptors, they belong to the whole process


def raise_open_files() -> None:
    """We hold several descriptors for each rank and loader worker. The workers get the limit that we were given."""
    soft, hard = _open_files_given
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES_WANTED)), hard))


def start(worker: WorkerSpec, stdout: int, stderr: int, keep: int | None = None) -> int:
    """Returns its pid. Call it on the main thread, which the worker dies with and is reaped by."""

    def prepare() -> None:
        kernel.signal_at_parents_death(signal.SIGKILL)
        resource.setrlimit(resource.RLIMIT_NOFILE, _open_files_given)
        if worker.cpus:
            os.sched_setaffinity(0, worker.cpus)

    try:
        process = subprocess.Popen(
            worker.command,
            env=worker.environment,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=prepare,
            # Ours are all close-on-exec. Under `watch`, those we inherited may be the command's, such as PMI's.
            close_fds=worker.rank is not None,
            pass_fds=() if keep is None else (keep,),
        )
    except OSError as error:
        way_out = "give it a `#!` line" if error.errno == errno.ENOEXEC else "check it, and the limits in `ulimit -a`"
        raise UsageError(f"cannot start {worker.command[0]!r}: {error.strerror}; {way_out}") from None
    except subprocess.SubprocessError:
        raise UsageError(f"cannot bind rank {worker.rank} to its CPUs; leave out --numa-binding") from None
    finally:
        os.close(stdout)
        os.close(stderr)
    process.returncode = 0  # or Popen would reap it behind our back
    tie(process.pid)
    return process.pid


def tie(group: int) -> None:
    """That process group dies with us, even if the launcher is killed at the same moment."""
    for gone in [known for known in _ties if known == group or not _has_members(known)]:
        kernel.close_quietly(_ties.pop(gone))
    with contextlib.suppress(OSError):
        pipe = os.pipe()
        if pipe[1] > resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:  # the job's output needs them more
            kernel.close_quietly(pipe)
        else:
            _ties[group] = pipe
            kernel.kill_when_closed(pipe, group)


def untie_all() -> None:
    while _ties:
        kernel.close_quietly(_ties.popitem()[1])


def _has_members(group: int) -> bool:
    try:
        os.killpg(group, 0)
    except OSError:
        return False
    return True


def reap() -> Iterator[tuple[int, int]]:
    """The pid and code of each worker or adopted orphan that has ended. Children of other threads are left to them."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG | _OWN_THREAD_ONLY))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def ask_to_stop(pids: Collection[int], number: int) -> None:
    """A negative pid is a process group. SIGCONT follows, since a stopped process acts on nothing else."""
    send(pids, number)
    send(pids, signal.SIGCONT)


def remaining(spared: Collection[int] = ()) -> list[int]:
    """Our live descendants, less those spared and theirs."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # which saves reading all of /proc
        return []
    left_out = {other for pid in spared for other in (pid, *descendants(pid))}
    return [pid for pid in descendants(os.getpid()) if pid not in left_out]


def kill_all(spared: Collection[int] = ()) -> list[int]:
    """Again and again, because a process may fork as we kill. Returns those that would not die."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while (pids := remaining(spared)) and time.monotonic() < deadline:
        send(pids, signal.SIGKILL)
        time.sleep(0.01)
    return pids
