"""What a witness's faulthandler wrote: a crash, or all the stacks on request."""

from __future__ import annotations

import re
import signal

from firstfault.events.base import Frame
from firstfault.events.failure import Crashed
from firstfault.events.witnessed import Thread

_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point exception": signal.SIGFPE,
    "Floating-point exception": signal.SIGFPE,  # since Python 3.13
}
_FATAL = re.compile(f"Fatal Python error: ({'|'.join(_SIGNALS)})")
_THREAD = re.compile(r"^(?:Current thread|Thread) 0x([0-9a-f]+).*$", re.M)
_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}) in (.*)$', re.M)
_ESCAPE = re.compile(r"\\(x[0-9a-f]{2}|u(?!d[89a-f])[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")
_OURS = "/_firstfault_witness/"


def read_crash(text: str) -> Crashed | None:
    fatal = _FATAL.search(text)
    if fatal is None:
        return None
    frames = tuple(frame for frame in _frames(text[fatal.end() :]) if _OURS not in frame.file)
    return Crashed(signal=int(_SIGNALS[fatal[1]]), text=fatal[0], frames=frames)


def read_threads(text: str, main: int, main_running: bool) -> tuple[Thread, ...]:
    """The stacks of a process whose witness could not get the GIL.

    faulthandler does not say who holds it. A thread that waits for it sleeps, so the main thread is
    named if it runs, and so is a thread that has no rival.
    """
    parts = _THREAD.split(text)
    stacks = {int(number, 16): _frames(body) for number, body in zip(parts[1::2], parts[2::2], strict=True)}
    stacks = {number: frames for number, frames in stacks.items() if frames and _OURS not in frames[0].file}
    return tuple(
        Thread(
            name="MainThread" if number == main else f"thread {number:#x}",
            frames=frames,
            main=number == main,
            holds_gil=len(stacks) == 1 or (number == main and main_running),
        )
        for number, frames in sorted(stacks.items(), key=lambda item: item[0] != main)
    )


def _frames(text: str) -> tuple[Frame, ...]:
    found = _FRAME.findall(text)
    return tuple(Frame(_unescape(file), int(line), _unescape(function)) for file, line, function in reversed(found))


def _unescape(text: str) -> str:
    """faulthandler writes ASCII only."""
    return _ESCAPE.sub(lambda escape: chr(int(escape[1][1:], 16)), text)
