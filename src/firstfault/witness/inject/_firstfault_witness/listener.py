"""Our one thread: it answers the launcher's questions and looks around a few times a second.

`threading` does not know of it, it receives none of the script's signals, and it
falls asleep for good before Python shuts down.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import sys
from _thread import start_new_thread
from select import POLLIN, poll
from time import sleep

from _firstfault_witness import crashes, endings, groups, link, replays, stacks
from _firstfault_witness.taps import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_TICK = 250  # milliseconds
_THREAD_LIMIT = 48
_SIGNALS = (*range(1, 32), *range(_signal.SIGRTMIN, _signal.SIGRTMAX + 1))


class _State:
    running: _thread.LockType | None = None  # held while the thread works
    stopping = False


class _ForkWarning:
    """Stands as the pattern of a warning filter that removes itself once it has matched."""

    filters: Any = ()

    def match(self, text: str) -> bool:
        matched = "is multi-threaded, use of fork" in text
        if matched:
            self.remove()
        return matched

    def install(self) -> None:
        import warnings

        self.filters = warnings.filters
        self.filters.insert(0, ("ignore", self, DeprecationWarning, None, 0))

    def remove(self) -> None:
        for entry in [entry for entry in self.filters if entry[1] is self]:
            self.filters.remove(entry)


_fork_warning = _ForkWarning()


def start() -> None:
    running = _thread.allocate_lock()
    running.acquire()
    mask = _signal.pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)  # for the new thread to inherit
    try:
        start_new_thread(_serve, (running,))
        _State.running = running
    except RuntimeError:  # no more threads are allowed; exceptions and crashes are still reported
        pass
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


def stop() -> None:
    """A thread that wakes during shutdown is ended by force, which aborts the process if it is inside C++."""
    _State.stopping = True
    if _State.running is not None and not link.is_gone():
        link.stop_receiving()
        _State.running.acquire(timeout=1)


def forget() -> None:
    """In a forked child, which has no such thread."""
    _State.running, _State.stopping = None, False
    _fork_warning.remove()


@quietly
def before_fork() -> None:
    """Since 3.12 Python warns when a process with threads forks. Ours alone must not bring that on."""
    _fork_warning.remove()
    if sys.hexversion >= 0x030C0000 and _State.running is not None and _thread._count() <= 1:
        _fork_warning.install()


def _serve(running: _thread.LockType) -> None:
    try:
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, [crashes.STACK_SIGNAL])
        while not (_State.stopping or link.is_gone()):
            _turn()
    except BaseException:  # nothing of ours may reach the job's stderr
        pass
    _signal.pthread_sigmask(_signal.SIG_BLOCK, [crashes.STACK_SIGNAL])
    running.release()
    while True:  # to end a thread, older Pythons load libgcc_s, and abort the process if no descriptor is free
        sleep(1e6)


def _turn() -> None:
    waiter, number = poll(), link.descriptor()
    if number is not None:
        waiter.register(number, POLLIN)
    question = link.receive() if waiter.poll(_TICK) else None
    if _State.stopping:
        return
    if question:
        _answer(*map(int, question.split()))
    elif question is not None:
        link.hang_up()
        crashes.mute()
        return
    _look()


@quietly
def _look() -> None:
    endings.look()
    crashes.look()


@quietly
def _answer(number: int, entries: int) -> None:
    if entries:
        quietly(endings.report_in_flight)()
    threads, counts = _threads(), groups.read(bool(entries))
    answer = {"threads": threads, "groups": counts, "replays": replays.count}
    if not link.send("reply", {"number": number, "answer": answer}):  # too long
        answer.update(threads=threads[:1], groups=[{**group, "members": [], "recent": []} for group in counts])
        link.send("reply", {"number": number, "answer": answer})


def _threads() -> list[dict[str, Any]]:
    known = getattr(sys.modules.get("threading"), "_active", {})
    frames = stacks.thread_frames()
    del frames[_thread.get_ident()]
    threads = []
    for number in sorted(frames, key=lambda number: number != stacks.main_thread)[:_THREAD_LIMIT]:
        main = number == stacks.main_thread
        name = "MainThread" if main else str(getattr(known.get(number), "_name", f"thread {number:#x}"))[:100]
        described = stacks.describe(stacks.of_frame(frames[number]), 100 if main else 32)
        threads.append({"name": name, "frames": described, "main": main})
    return threads
