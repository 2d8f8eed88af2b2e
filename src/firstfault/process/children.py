"""Our descendants: starting them, reaping them, and finding those that are left."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Collection, Iterable, Iterator

from firstfault import log
from firstfault.errors import UsageError
from firstfault.host.processes import descendants, descends_from, session_of
from firstfault.launchers.spec import WorkerSpec
from firstfault.process import kernel
from firstfault.process.handle import ProcessHandle

_OWN_THREAD_ONLY = 0x20000000  # __WNOTHREAD
_KILL_TIMEOUT = 10.0  # a process in uninterruptible sleep outlasts even SIGKILL
_OPEN_FILES_WANTED = 1 << 16

_open_files_given = resource.getrlimit(resource.RLIMIT_NOFILE)
_ignored_signals = [one for one in (signal.SIGUSR1, signal.SIGUSR2) if signal.getsignal(one) == signal.SIG_IGN]
# Like descriptors, these belong to the whole process.
_ties: dict[ProcessHandle, tuple[int, int]] = {}  # by the leader of each process group
side_processes: set[ProcessHandle] = set()  # ours and not the job's, so they outlive an attempt


def raise_open_files() -> None:
    """We hold several descriptors for each rank and loader worker. The workers get the limit that we were given."""
    soft, hard = _open_files_given
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES_WANTED)), hard))


def start(worker: WorkerSpec, stdout: int, stderr: int, keep: int | None = None) -> ProcessHandle:
    """Call it on the main thread, which the worker dies with and is reaped by."""
    pipe = _open_tie()

    def prepare() -> None:
        kernel.signal_at_parents_death(signal.SIGKILL)
        if pipe:  # here, since we may be killed at any moment after the fork
            ProcessHandle.kill_group_when_closed(os.getpid(), pipe)
        resource.setrlimit(resource.RLIMIT_NOFILE, _open_files_given)
        for number in _ignored_signals:  # as they would inherit it, if we did not catch these to pass them on
            signal.signal(number, signal.SIG_IGN)
        if worker.cpus:
            os.sched_setaffinity(0, worker.cpus)

    process = None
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
        if pipe and not process:
            _close_quietly(pipe)
    process.returncode = 0  # or Popen would reap it behind our back
    leader = ProcessHandle(process.pid)
    if pipe:
        _ties[leader] = pipe
    return leader


def tie(leader: ProcessHandle) -> ProcessHandle:
    """Its process group dies with us, even if the launcher is killed at the same moment."""
    if pipe := _open_tie():
        _ties[leader] = pipe
        ProcessHandle.kill_group_when_closed(leader.pid, pipe)
    return leader


def _open_tie() -> tuple[int, int] | None:
    for gone in [known for known in _ties if not known.group_has_members()]:
        _close_quietly(_ties.pop(gone))
    with log.suppress(OSError):
        pipe = os.pipe()
        if pipe[1] <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4:  # or the job's output needs them more
            return pipe
        _close_quietly(pipe)
    return None


def untie_all() -> None:
    while _ties:
        _close_quietly(_ties.popitem()[1])


def _close_quietly(pipe: tuple[int, int]) -> None:
    for end in pipe:
        fcntl.fcntl(end, fcntl.F_SETFL, 0)
    for end in pipe:
        os.close(end)


def reap() -> Iterator[tuple[int, int]]:
    """The pid and code of each worker or adopted orphan that has ended. Children of other threads are left to them."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG | _OWN_THREAD_ONLY))[0]:
            yield ended[0], os.waitstatus_to_exitcode(ended[1])


def remaining(spared: Collection[int] = ()) -> list[int]:
    """Our live descendants, less our side processes, those spared, and theirs."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # which saves reading all of /proc
        return []
    if os.readlink("/proc/self") != str(os.getpid()):  # another PID namespace's, whose numbers are not ours
        return []
    roots = (*spared, *(side.pid for side in set(side_processes) if side.alive))
    return descendants(os.getpid(), without=roots)


def handles(pids: Collection[int], ancestor: int | None = None) -> Iterator[ProcessHandle]:
    """Of those that, now that they are held, still descend from that process, or from us."""
    return (handle for handle in map(ProcessHandle, pids) if descends_from(handle.pid, ancestor or os.getpid()))


def in_sessions(sessions: Collection[int]) -> Iterator[ProcessHandle]:
    return handles([pid for pid in remaining() if session_of(pid) in sessions])


def kill(find: Callable[[], Iterable[ProcessHandle]], why: str) -> list[int]:
    """Again and again, because a process may fork as we kill. Returns the pids of those that would not die."""
    deadline = time.monotonic() + _KILL_TIMEOUT
    while True:
        pids = []
        for handle in find():
            handle.send(signal.SIGKILL, why)
            pids.append(handle.pid)
        if not pids or time.monotonic() > deadline:
            return pids
        time.sleep(0.01)


def kill_all(why: str, spared: Collection[int] = ()) -> None:
    side_processes.clear()
    kill(lambda: handles(remaining(spared)), why)
