"""Two processes that guard each other, so that no `kill -9` leaves the job's processes behind.

The *launcher* is the process that the user started. It only passes on signals and the exit code.
Its child, the *supervisor*, does all the work and is the parent of the workers. Both adopt orphans,
so whichever outlives the other can still find every descendant.

The job's output goes through the supervisor, so the launcher wakes one that was stopped. A supervisor
that was told to end and does not, such as one that waits for a dead file system, is killed with the job.
"""

from __future__ import annotations

import errno
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection
from typing import NoReturn

import msgspec

from firstfault import log
from firstfault.events.job import Signalled
from firstfault.host.processes import is_stopped, program_name
from firstfault.language import Lang, tr
from firstfault.launchers.spec import STDERR, STOP_SIGNALS
from firstfault.process import children, kernel
from firstfault.process.handle import ProcessHandle
from firstfault.process.output.console import open_standard_descriptors

PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)

# `pkill -9 python`, `pkill -9 -f train.py` and `pkill -9 firstfault` must each spare one of the two.
_SUPERVISOR_NAME = b"ff-supervisor"
_PATIENCE_IF_HURRIED = 20  # seconds, after a second Ctrl-C
_SHORTAGES = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def handled_signals(stop_signals: Collection[int]) -> set[int]:
    handled = {*STOP_SIGNALS, *stop_signals, *PASSED_ON}
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # nohup
        handled.remove(signal.SIGHUP)
    return handled


def guarded(supervise: Callable[[int], int], handled: Collection[int], patience: float, lang: Lang) -> int:
    """Run `supervise` in a child and return its exit code.

    It is given a descriptor with a line of JSON for each signal that the launcher gets, which ends
    when the launcher dies. The signals are blocked until it unblocks them. From the first one that
    stops the job, or from the launcher's death, it has `patience` seconds.
    """
    open_standard_descriptors()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it was ignored, no child could be waited for
    signal.pthread_sigmask(signal.SIG_BLOCK, {*handled, signal.SIGCHLD})
    inherited = children.remaining()  # such as the `tee` of a shell that ran us with `exec`
    kernel.adopt_orphans()
    try:
        reading, writing = os.pipe()
        supervisor = os.fork()
    except OSError as error:
        return _give_up(error, lang)
    if supervisor == 0:
        os.close(writing)
        _become_supervisor(supervise, reading, patience, lang)
    os.close(reading)
    code = _pass_signals_on(ProcessHandle(supervisor), writing, handled, patience)
    if code is not None and code >= 0:
        return code
    children.kill_all("our supervisor is gone, or does not end", inherited)
    if code is None:
        en = "our supervisor did not end when told to, so it was killed with the job; a file system may hang"
        _say(tr(lang, en, "监管进程收到信号后迟迟未退出，已连同作业一起强制终止；可能有文件系统卡住"))
    else:
        name = {int(known): known.name for known in signal.Signals}.get(-code, f"signal {-code}")
        en = f"our supervisor was killed by {name}, so the job was stopped"
        _say(tr(lang, en, f"监管进程被 {name} 杀死，作业已随之终止"))
    return 1


def _become_supervisor(supervise: Callable[[int], int], lifeline: int, patience: float, lang: Lang) -> NoReturn:
    code = 1
    try:
        os.setsid()  # out of reach of a signal to the launcher's process group
        kernel.signal_at_parents_death(signal.SIGCONT)
        kernel.adopt_orphans()
        kernel.rename(_SUPERVISOR_NAME)
        children.raise_open_files()
        threading.Thread(target=_end_after_launcher, args=(os.dup(lifeline), patience), daemon=True).start()
        code = supervise(lifeline)
        children.untie_all()
    except BaseException as error:
        with log.suppress(OSError):
            children.kill_all("our supervisor has failed")
        code = _give_up(error, lang)
    finally:
        os._exit(code)


def _end_after_launcher(lifeline: int, patience: float) -> None:
    waiter = select.poll()
    waiter.register(lifeline, select.POLLHUP)
    waiter.poll()
    time.sleep(min(patience, threading.TIMEOUT_MAX / 2))
    children.kill_all("the launcher is gone, and our supervisor does not end")
    os._exit(1)


def _pass_signals_on(supervisor: ProcessHandle, lifeline: int, handled: Collection[int], patience: float) -> int | None:
    """The supervisor's code, or None if it has outstayed our patience."""
    os.set_blocking(lifeline, False)
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGALRM})
    # Ticks are counted, not the clock, so that the time for which a scheduler suspends us all does not count.
    ticks_left, told = math.inf, False
    while ticks_left > 0:
        info = signal.sigwaitinfo({*handled, signal.SIGCHLD, signal.SIGALRM})
        if info.si_signo == signal.SIGCHLD:
            if (code := dict(children.reap()).get(supervisor.pid)) is not None:
                return code
        elif info.si_signo == signal.SIGALRM and not info.si_pid:
            ticks_left -= 1
            supervisor.send(signal.SIGCONT, "the job would wait for a stopped supervisor")
        else:
            _tell(lifeline, info)
            if info.si_signo not in PASSED_ON:
                hurried = told and info.si_signo == signal.SIGINT
                ticks_left, told = min(ticks_left, _PATIENCE_IF_HURRIED if hurried else patience), True
                supervisor.send(signal.SIGCONT, "the job would wait for a stopped supervisor")
        if (told or is_stopped(supervisor.pid)) and not signal.getitimer(signal.ITIMER_REAL)[0]:
            signal.alarm(1)
    return None


def _tell(lifeline: int, info: signal.struct_siginfo) -> None:
    sender = program_name(info.si_pid)
    sent = Signalled(signal=info.si_signo, sender_pid=info.si_pid, sender_uid=info.si_uid, sender=sender)
    with log.suppress(OSError):
        os.write(lifeline, msgspec.json.encode(sent) + b"\n")


def _give_up(error: BaseException, lang: Lang) -> int:
    """A limit of the machine gets a clear line. Anything else is a bug of ours, and its traceback is wanted."""
    no_thread = isinstance(error, RuntimeError) and "new thread" in str(error)
    if not (no_thread or (isinstance(error, OSError) and error.errno in _SHORTAGES)):
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    why = getattr(error, "strerror", None) or error
    en = f"cannot run the job ({why}); raise the limits in `ulimit -a`, or the container's limit on pids"
    _say(tr(lang, en, f"无法运行作业（{why}）；请调高 `ulimit -a` 中的限制或容器的 pids 上限"))
    return 2


def _say(text: str) -> None:
    """Our signals are blocked, so a reader that has stalled must not be waited for."""
    with log.suppress(OSError):
        if select.select([], [STDERR], [], 3)[1]:
            os.write(STDERR, f"firstfault: {text}\n".encode(sys.stderr.encoding if sys.stderr else "utf-8", "replace"))
