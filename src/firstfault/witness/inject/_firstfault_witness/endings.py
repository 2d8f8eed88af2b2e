"""Learns how the process ends, whatever the script does with hooks and handlers.

`sys.excepthook` is left alone: scripts replace it, and libraries behave differently when it is taken.
Python sets `sys.last_value` before it calls any hook, and that is looked at on each write to stdout or
stderr, at each way out, and a few times a second. An exception that the script catches is seen when
anything is printed or formatted while it is handled, and when it is the context of an exit.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import gc
import os
import sys
from _thread import get_ident
from sys import _getframe
from time import monotonic, sleep

from _firstfault_witness import exceptions, groups, link, printed, role, stacks
from _firstfault_witness.taps import Before, OnLookup, Tap, WithArguments, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

# Functions that catch whatever the script's code raises, and what it means that an exception got there.
_CATCHERS = {
    ("torch.multiprocessing.spawn", "_wrap"): "fatal",
    ("paddle.distributed.spawn", "_func_wrapper"): "fatal",
    ("multiprocessing.process", "_bootstrap"): "fatal",
    ("threading", "_bootstrap_inner"): "thread",
    # These hand it on or print it, and the script may well carry on.
    ("torch.utils.data._utils.worker", "_worker_loop"): "printed",
    ("paddle.io.dataloader.worker", "_worker_loop"): "printed",
    ("paddle.fluid.dataloader.worker", "_worker_loop"): "printed",
    ("multiprocessing.queues", "_feed"): "printed",
}
# What `terminate()` and `kill()` of a child process come to.
_SIGNALLERS = (("subprocess", "send_signal"), ("multiprocessing.popen_fork", "_send_signal"))
_ENDING_SIGNALS = (_signal.SIGTERM, _signal.SIGKILL, _signal.SIGINT)
_SYS = vars(sys)  # a missing key costs far less than a missing attribute
_handled = _SYS.get("exception", lambda: sys.exc_info()[1])  # the faster of the two came with 3.11
_BURST = 10  # reports of exceptions that the process outlives; after these, one in each interval
_INTERVAL = 30.0
_DESCRIBING = 0.5  # seconds for which we wait for another thread to finish its report

last_words: list[Callable[[], None]] = []  # called once, when a rank's main thread has ended


class _Exit:
    """Where the script asked to exit; no frames if that is not known."""

    def __init__(self, code: object, places: stacks.Places) -> None:
        self.code = code
        self.frames = stacks.describe(places)
        self.trace = printed.trace(places)
        self.signalled = code is not None and stacks.in_signal_handler(places)


class _State:
    def __init__(self) -> None:
        self.failed = False
        self.left = False
        self.top = id(_SYS.get("last_value"))
        self.reported: object = None
        self.allowance = float(_BURST)
        self.allowance_at = monotonic()
        self.exit = _Exit(None, [])  # the latest, which the script may have caught
        self.busy: set[int] = set()  # threads that are describing an exception, whose `__str__` may print


class _BeforeWrite(Tap):
    """`print` writes each argument on its own, so this is the one tap whose speed counts.

    A healthy job passes with no further call, and there is no `__getattr__`, which would slow every attribute.
    """

    def __init__(self, stream: Any) -> None:
        super().__init__(stream, "write", _before_write)
        for name in ("__name__", "__qualname__", "__self__", "__text_signature__"):
            setattr(self, name, getattr(self.__wrapped__, name, None))

    @property
    def __call__(self) -> Any:
        if _handled() is not None or "last_value" in _SYS:
            self._notice()
        return self.__wrapped__


_state = _State()
_streams: list[Any] = []


def watch(thread_starts: Callable[[Any], None]) -> None:
    """`thread_starts` is called on each new thread, with its `Thread`."""
    WithArguments(sys, "exit", _before_exit)
    WithArguments(os, "_exit", _before_hard_exit)
    Before(os, "abort", _before_abort)
    Before(os, "kill", _before_kill)
    Before(os, "killpg", _before_kill)
    when_imported("traceback", _watch_formatting)
    when_imported("threading", lambda threading: _watch_threads(threading, thread_starts))
    _watch_system_exit()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "__dict__") and "write" not in vars(stream):
            _streams.append((stream, _BeforeWrite(stream)))


def forget() -> None:
    """In a forked child, or on a thread that takes the place of the main one."""
    global _state
    _state = _State()
    stacks.adopt_main_thread()
    printed.forget()


def finish() -> None:
    """The last call before Python takes itself apart."""
    while _streams:  # a stream is flushed for the last time when it is freed, which the tap would prevent
        stream, tap = _streams.pop()
        if vars(stream).get("write") is tap:
            del stream.write
    main_thread_ended()
    _speak_last_words()  # of a rank that has raised


def _speak_last_words() -> None:
    while last_words and not role.is_helper():
        last_words.pop()()


def look() -> None:
    """Called a few times a second from our own thread."""
    _check_top()
    error = exceptions.behind_exit(stacks.main_exception())
    if error is not None:
        exceptions.stamp(error)
        if _fate(error) == "fatal":
            _report(error, "fatal", formatted=True)
    elif stacks.CAN_SEE_EXCEPTIONS:
        exceptions.forget_stamps()


def stamp_current() -> None:
    error = exceptions.behind_exit(sys.exc_info()[1])
    if error is not None:
        exceptions.stamp(error)


def main_thread_raised(error: BaseException) -> None:
    """For a framework that catches whatever ends the thread, and hands it to another process."""
    if get_ident() != stacks.main_thread:
        return
    if isinstance(error, SystemExit):
        _system_exit(error, error.code)
    else:
        _report(error, "fatal", formatted=True)


def report_in_flight() -> None:
    """A stop may follow our answer at once, and would cut off a report that is still being made."""
    deadline = monotonic() + _DESCRIBING
    while _state.busy and monotonic() < deadline:
        sleep(0.005)
    _check_top()
    error = exceptions.behind_exit(stacks.search_main_exception())
    if error is not None and not _state.failed:
        link.send("raised", {**exceptions.describe(error, printed=False), "fate": "in-flight"})


def _watch_formatting(traceback: Any) -> None:
    OnLookup(traceback.TracebackException, "format", lambda _: _notice(True))


def _watch_threads(threading: Any, thread_starts: Callable[[Any], None]) -> None:
    @quietly
    def watch_thread(thread: Any) -> None:
        if hasattr(thread, "_invoke_excepthook"):
            Before(thread, "_invoke_excepthook", lambda: _notice(False))
        thread_starts(thread)

    Before(threading, "_shutdown", main_thread_ended)  # called before Python waits for the other threads
    if hasattr(threading, "_make_invoke_excepthook"):  # 3.7 formats the exception, which we see
        OnLookup(threading.Thread, "_bootstrap_inner", watch_thread)


def _watch_system_exit() -> None:
    """Python reads `code` from the SystemExit that ends it, and leaves no other trace of that exception.

    A built-in type takes no new attributes, so ours goes straight into the dictionary behind it.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]
    slot = attributes["code"]

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        reader = _getframe().f_back
        if reader is None or stacks.name_of(reader) == ("multiprocessing.process", "_bootstrap"):
            _system_exit(error, code)
        return code

    attributes["code"] = property(read, slot.__set__, slot.__delete__)


def _before_write() -> None:
    if _handled() is not None or id(_SYS.get("last_value")) != _state.top:
        _notice(False)


@quietly
def _notice(formatted: bool) -> None:
    """Something is being printed or formatted, perhaps about an exception."""
    thread = get_ident()
    if _state.failed or thread in _state.busy:
        return
    _state.busy.add(thread)
    try:
        _check_top()
        error = sys.exc_info()[1]
        if error is None or isinstance(error, (SystemExit, GeneratorExit)) or error.__traceback__ is None:
            return
        fate = _fate(error)
        if fate is not None:
            _report(error, fate, formatted=formatted or fate == "thread")
        elif thread == stacks.main_thread and not _state.failed:
            printed.remember(error, error.__traceback__.tb_frame, formatted)
    finally:
        _state.busy.discard(thread)


def _fate(error: BaseException) -> str | None:
    if error.__traceback__ is None or isinstance(error, KeyboardInterrupt):
        return None
    return _CATCHERS.get(stacks.name_of(error.__traceback__.tb_frame))


def _check_top() -> None:
    error = _SYS.get("last_value")
    if id(error) != _state.top:
        _state.top = id(error)
        if isinstance(error, BaseException) and _ended_main_thread(error):
            _report(error, "fatal", formatted=True)


def _ended_main_thread(error: BaseException) -> bool:
    """Consoles, debuggers and test runners set `sys.last_value` too, and carry on."""
    if sys.flags.inspect or hasattr(sys, "ps1"):
        return False
    running = stacks.of_frame(stacks.thread_frames().get(stacks.main_thread))
    if error.__traceback__ is None:  # the script did not compile
        return isinstance(error, SyntaxError) and all(stacks.name_of(frame)[0] != "__main__" for frame, _ in running)
    outermost = error.__traceback__.tb_frame
    return (
        outermost.f_back is None
        and outermost.f_code.co_name in ("<module>", "_run_module_as_main")
        and all(frame is not outermost for frame, _ in running)
    )


def _report(error: BaseException, fate: str, *, formatted: bool) -> None:
    identity = exceptions.key(error), fate
    if _state.failed or (fate != "fatal" and (identity == _state.reported or not _allowed())):
        return
    _state.reported = identity
    _state.failed = fate == "fatal"
    fields = {**exceptions.describe(error, printed=formatted), "fate": fate}
    if not link.send("raised", fields):  # perhaps too long for the room that is left
        link.send("raised", {**fields, "chain": []})
    if fate == "fatal":
        groups.part()


def _allowed() -> bool:
    now = monotonic()
    _state.allowance = min(_BURST, _state.allowance + (now - _state.allowance_at) / _INTERVAL)
    _state.allowance_at = now
    if _state.allowance < 1:
        return False
    _state.allowance -= 1
    return True


@quietly
def _before_exit(code: object = None, *_: object) -> None:
    """Nothing is reported yet, because the script may catch the SystemExit."""
    if get_ident() == stacks.main_thread:
        stamp_current()
        _note_exit(code)


@quietly
def _before_hard_exit(code: object = None, *_: object) -> None:
    if isinstance(code, int):
        _check_top()
        _note_exit(code)
        _leave(code, exceptions.behind_exit(sys.exc_info()[1]))


@quietly
def _before_abort() -> None:
    _check_top()
    error = exceptions.behind_exit(sys.exc_info()[1])
    if error is not None:
        _report(error, "fatal", formatted=printed.was_formatted(error))


@quietly
def _before_kill() -> None:
    """Some handlers end the job by signalling it. The arguments cannot be seen, so the handler's names must do."""
    error, caller = sys.exc_info()[1], stacks.caller()
    if caller is None:
        return
    if stacks.name_of(caller) in _SIGNALLERS and caller.f_locals.get("sig") in _ENDING_SIGNALS:
        link.send("dismissed", {"child": int(caller.f_locals["self"].pid)})
    if error is None or error.__traceback__ is None:
        return
    if caller is error.__traceback__.tb_frame and {"getpid", "killpg"}.intersection(caller.f_code.co_names):
        _report(error, "in-flight", formatted=printed.was_formatted(error))


@quietly
def _system_exit(error: SystemExit, code: object) -> None:
    _check_top()
    if code is not _state.exit.code:  # raised directly, not by `sys.exit`
        _state.exit = _Exit(code, stacks.of_traceback(error.__traceback__))
    _leave(int(code) if isinstance(code, int) else int(code is not None), exceptions.behind_exit(error))


@quietly
def main_thread_ended() -> None:
    _check_top()
    if not (_state.failed or _state.left):
        _state.left = True
        _say_goodbye({})


def _note_exit(code: object) -> None:
    _state.exit = _Exit(code, stacks.of_frame(_getframe()))


def _leave(code: int, error: BaseException | None) -> None:
    """The process is certain to exit with this code."""
    site = _state.exit
    # A signal may arrive while any harmless exception is being handled, and its handler may exit.
    blameless = code & 0xFF == 0 or site.signalled
    if error is not None and not blameless:
        doubtful = not site.frames and callable(_signal.getsignal(_signal.SIGTERM))
        _report(error, "in-flight" if doubtful else "fatal", formatted=printed.was_formatted(error))
    if _state.failed or _state.left:
        return
    _state.left = True
    earlier = None if blameless or error is not None else printed.explains_exit(site.trace)
    if earlier is not None:
        link.send("raised", {**earlier, "fate": "in-flight"})
    _say_goodbye({"code": code & 0xFF, "frames": site.frames})


def _say_goodbye(fields: dict[str, Any]) -> None:
    """A helper that succeeds has nothing to say, and so makes no system call that a sandbox could forbid."""
    if fields.get("code") or not role.is_helper():
        _speak_last_words()
        groups.part()
        link.send("leaving", fields)
