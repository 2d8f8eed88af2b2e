"""Our one thread: it answers the launcher's questions and looks around a few times a second.

Only a rank and a DataLoader's worker have it. It receives none of the script's signals, runs none of its
finalizers, and falls asleep for good before Python shuts down.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import sys
from _signal import pthread_sigmask
from _thread import allocate_lock, get_ident, start_new_thread
from gc import get_threshold, set_threshold
from itertools import cycle
from select import POLLIN, poll
from time import monotonic, sleep

from _firstfault_witness import (
    crashes,
    endings,
    groups,
    jax_processes,
    limits,
    link,
    procfs,
    ray_train,
    replays,
    stacks,
    text,
)
from _firstfault_witness.taps import quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from _thread import LockType
    from typing import Any, Callable

# Milliseconds. They are uneven, or the looks could fall on the same part of every training step.
_TICKS = cycle((250, 223, 241, 211, 233, 247, 227))
_QUICK_TICKS = cycle((250, 131, 223, 163, 241, 109, 197, 149, 233, 179, 127))
_PATIENCE = 1.0  # seconds for which the script waits for our thread to start or stop
_THREAD_LIMIT = 48
_SIGNALS = (*range(1, 32), *range(_signal.SIGRTMIN, _signal.SIGRTMAX + 1))

glances: list[Callable[[], None]] = []  # called at each look around
hurried = False  # they are wanted more often for now


class _Thread:
    def __init__(self) -> None:
        self.ident = 0
        self.native_id = 0
        self.started = _held_lock()
        self.finished = _held_lock()
        # Seldom released: to end a thread, older Pythons load libgcc_s, and abort if no descriptor is free.
        self.dismissed = _held_lock()
        self.stopping = False


class _State:
    thread: _Thread | None = None


def start() -> None:
    """Without the thread, exceptions and crashes are still reported, and py-spy reads the stacks."""
    if _State.thread is not None or link.is_gone() or not limits.allow_a_thread():
        return
    thread, before = _Thread(), procfs.memory()
    signal = crashes.offer_signal()
    mask = pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)  # for the new thread to inherit
    try:
        thread.ident = start_new_thread(_serve, (thread, signal))
        _State.thread = thread
    except RuntimeError:  # no more threads are allowed
        return
    finally:
        pthread_sigmask(_signal.SIG_SETMASK, mask)
    thread.started.acquire(timeout=_PATIENCE)
    limits.reserve(before, procfs.memory())
    announce()


def announce() -> None:
    link.send("listening", {"on": _State.thread is not None and not _State.thread.stopping})


def stop() -> None:
    """A thread that wakes during shutdown is ended by force, which aborts the process if it is inside C++."""
    thread = _State.thread
    if thread is not None and not thread.stopping:
        thread.stopping = True
        announce()
        link.stop_receiving()
        thread.finished.acquire(timeout=_PATIENCE)


def leave() -> None:
    """End the thread, and return once the kernel no longer counts it."""
    thread = _State.thread
    if thread is None or thread.stopping:
        return
    thread.stopping = True
    thread.dismissed.release()
    announce()
    if thread.finished.acquire(timeout=_PATIENCE):
        deadline = monotonic() + _PATIENCE
        while procfs.has_thread(thread.native_id) and monotonic() < deadline:
            sleep(0.001)
        _State.thread = None


def restart() -> None:
    if _State.thread is not None:
        leave()
        start()


def forget() -> None:
    """In a forked child, which has no such thread."""
    _State.thread = None


def is_running() -> bool:
    return _State.thread is not None


def ident() -> int:
    return 0 if _State.thread is None else _State.thread.ident


def native_id() -> int:
    return 0 if _State.thread is None else _State.thread.native_id


def _held_lock() -> LockType:
    lock = allocate_lock()
    lock.acquire()
    return lock


def _serve(thread: _Thread, signal: int) -> None:
    try:
        link.trust_this_thread()
        thread.native_id = procfs.thread_id()
        pthread_sigmask(_signal.SIG_UNBLOCK, [signal] if signal else [])
        thread.started.release()
        _take_turns(thread)
    except BaseException:  # nothing of ours may reach the job's stderr
        pass
    stacks.resume_collection()
    pthread_sigmask(_signal.SIG_BLOCK, _SIGNALS)
    thread.finished.release()
    thread.dismissed.acquire()


def _take_turns(thread: _Thread) -> None:
    """A collection runs finalizers on whichever thread set it off, and those of Tk or SQLite fail on any but theirs.

    So collection is paused while we are awake. Even a call of a Python function allocates, hence none is made here.
    """
    asked: object = None
    while not thread.stopping:
        threshold = get_threshold()[0]
        if 0 < threshold < stacks.USUAL_THRESHOLD:
            set_threshold(threshold + stacks.PAUSED_THRESHOLD)
        if asked is not None:
            _turn(bool(asked))
        wait, gone = _waiter().poll, link.is_gone()
        threshold = get_threshold()[0] - stacks.PAUSED_THRESHOLD
        if 0 < threshold < stacks.USUAL_THRESHOLD:
            set_threshold(threshold)
        if gone:
            return
        asked = wait(next(_QUICK_TICKS if hurried else _TICKS))


def _waiter() -> Any:
    waiter, number = poll(), link.descriptor()
    if number is not None:
        waiter.register(number, POLLIN)
    return waiter


def _turn(asked: bool) -> None:
    question = link.receive() if asked else None
    if question:
        _answer(*map(int, question.split()))
    elif question is not None and _State.thread is not None and not _State.thread.stopping:
        link.hang_up()
        crashes.mute()
        return
    _look()


@quietly
def _look() -> None:
    endings.look()
    crashes.look()
    for glance in glances:
        glance()


@quietly
def _answer(number: int, entries: int) -> None:
    if entries:
        quietly(endings.report_in_flight)()
    threads, counts = _threads(), groups.read(bool(entries)) + ray_train.reports(bool(entries))
    answer = {"threads": threads, "groups": counts, "replays": replays.count, **jax_processes.read()}
    if not link.send("reply", {"number": number, "answer": answer}):  # too long
        answer.update(
            threads=threads[:1], groups=[{**group, "members": [], "recent": [], "transfers": []} for group in counts]
        )
        link.send("reply", {"number": number, "answer": answer})


def _threads() -> list[dict[str, Any]]:
    known = getattr(sys.modules.get("threading"), "_active", {})
    frames = stacks.thread_frames()
    del frames[get_ident()]
    threads = []
    for number in sorted(frames, key=lambda number: number != stacks.main_thread)[:_THREAD_LIMIT]:
        main = number == stacks.main_thread
        name = "MainThread" if main else str(getattr(known.get(number), "_name", f"thread {number:#x}"))
        described = stacks.describe(stacks.of_frame(frames[number]), 100 if main else 32)
        threads.append({"name": text.head(name, 100), "frames": described, "main": main})
    return threads
