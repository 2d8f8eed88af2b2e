"""Our stdout and stderr, shared by all ranks one line at a time."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable

from firstfault.launchers.spec import STDERR, STDOUT
from firstfault.process.output.sink import Sink

SETTLE = 0.03  # an unfinished line is shown after this long: it may be a prompt or a progress bar
TURN = 1.0  # how long its writer may then keep others waiting
_MOST_HELD = 4 << 20


class Writer:
    """What one stream has written and the screen has not shown yet."""

    def __init__(self, prefix: bytes = b"") -> None:
        self.prefix = prefix
        self.held = bytearray()
        self.since = 0.0  # when the oldest held byte came
        self.closed = False

    @property
    def is_full(self) -> bool:
        """It waits for its turn, and should be given no more until then."""
        return len(self.held) > _MOST_HELD


class Screen:
    """Interleaves writers so that lines stay whole, and unfinished lines still show."""

    def __init__(self, sink: Sink) -> None:
        self.sink = sink
        self.is_terminal = os.isatty(sink.descriptor)
        self.is_seekable = not self.is_terminal and _is_seekable(sink.descriptor)  # a file, or /dev/null
        self.lock = threading.Lock()
        self._waiting: dict[Writer, None] = {}  # in the order they came
        self._owner: Writer | None = None  # of the unfinished line on the screen
        self._opened_at = 0.0
        self._redrawn = False  # that line is a progress bar
        self._stopped_at: float | None = None
        self._stopped_for = 0.0

    def write(self, writer: Writer, data: bytes) -> None:
        """Empty data closes the writer."""
        with self.lock:
            if not writer.held:
                writer.since = self._now()
            writer.held += data
            writer.closed = not data
            self._waiting[writer] = None
        self.advance()

    def advance(self) -> bool:
        """Show what is due. True if something is still held, so that this must be called again soon."""
        with self.lock:
            now = self._now()
            shown = [self._take(self._owner, now)] if self._owner in self._waiting and self._owner else []
            # Whole lines go before any unfinished one, which would hold them up.
            for writer in sorted(self._waiting, key=lambda waiting: not waiting.held.endswith(b"\n")):
                shown.append(self._take(writer, now))
            if data := b"".join(shown):
                self.sink.write(data)
            return bool(self._waiting)

    def say(self, text: bytes) -> None:
        """Our own lines, from any thread."""
        with self.lock:
            self.sink.write((b"\n" if self._owner else b"") + text, ours=True)
            self._owner = None

    def stop_clock(self, stopped: bool) -> None:
        """While we hold the writers back they cannot finish their lines, so that time does not count against them."""
        with self.lock:
            now = self._now()
            self._stopped_at, self._stopped_for = now if stopped else None, time.monotonic() - now

    def forget(self) -> None:
        """Under the lock: what is held is no longer ours to show."""
        self._waiting.clear()

    def _now(self) -> float:
        return time.monotonic() - self._stopped_for if self._stopped_at is None else self._stopped_at

    def _take(self, writer: Writer, now: float) -> bytes:
        if not (due := self._due(writer, now)) and writer.held:
            return b""
        data, writer.held = writer.held, writer.held[due:]
        del data[due:]  # in place, since a flood's cost is in its copies
        if not writer.held:
            del self._waiting[writer]
        if not data:
            return b""
        writer.since = now
        return self._place(writer, data, now)

    def _due(self, writer: Writer, now: float) -> int:
        """How many of the held bytes may be shown."""
        held = writer.held
        whole = held.rfind(b"\n") + 1
        if writer is self._owner:
            return whole or len(held)
        taken = self._owner is not None and not self._owner.closed and not self._redrawn
        turn_never_ends = self._stopped_at is not None and writer.is_full
        if taken and now - self._opened_at < TURN and not turn_never_ends:
            return 0
        if writer.is_full:
            return len(held) if writer.closed else whole or len(held)
        if writer.closed:
            return len(held)
        # In a file no one waits at a prompt, so there an unfinished line never cuts another.
        if whole or now - writer.since < SETTLE or (taken and not self.is_terminal and b"\r" not in held):
            return whole
        return len(held)

    def _place(self, writer: Writer, data: bytearray, now: float) -> bytes:
        continues = writer is self._owner
        overdraws = self._redrawn and data.startswith(b"\r")  # bars replace each other, as with no launcher
        lead = b"" if continues else (b"\n" if self._owner and not overdraws else b"") + writer.prefix
        whole = data.rfind(b"\n") + 1
        unfinished = data[whole:]
        if whole or not continues:
            self._opened_at, self._redrawn = now, False
        self._redrawn = self._redrawn or b"\r" in unfinished
        self._owner = writer if unfinished else None
        if writer.prefix:
            data = data[:-1].replace(b"\n", b"\n" + writer.prefix) + data[-1:]
        return lead + data


class Console:
    def __init__(self, failed: Callable[[str, OSError], None]) -> None:
        self.screens = {STDOUT: Screen(Sink(STDOUT, lambda error: failed("stdout", error)))}
        self.merged = os.path.samestat(os.fstat(STDOUT), os.fstat(STDERR))
        self.catch_up: Callable[[], None] = lambda: None  # takes in what the job has written so far
        self.screens[STDERR] = (
            self.screens[STDOUT] if self.merged else Screen(Sink(STDERR, lambda error: failed("stderr", error)))
        )

    def say(self, text: bytes) -> None:
        self.catch_up()
        self.screens[STDERR].say(text)

    def distinct(self) -> list[Screen]:
        return list(dict.fromkeys(self.screens.values()))


def open_standard_descriptors() -> None:
    """If we were started with one closed, the next file opened would take its number and get the job's output."""
    for descriptor in (0, STDOUT, STDERR):
        try:
            os.fstat(descriptor)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)


def _is_seekable(descriptor: int) -> bool:
    try:
        os.lseek(descriptor, 0, os.SEEK_CUR)
    except OSError:
        return False
    return True
