"""Time limits on our own calls and on children, so that a hang is a finding."""

from __future__ import annotations

import contextlib
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from firstfault import redact
from firstfault.errors import UsageError
from firstfault.process.handle import ProcessHandle

T = TypeVar("T")

_GRACE = 15.0  # for a launcher to collect its evidence and stop its ranks
_TAIL = 1 << 18


def within(seconds: float, call: Callable[[], T]) -> T | None:
    """None if it has not returned by then. A call that is stuck in the kernel can only be left behind."""
    outcome: queue.SimpleQueue[T | Exception] = queue.SimpleQueue()

    def run() -> None:
        try:
            outcome.put(call())
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
        result = outcome.get(timeout=seconds)
    except queue.Empty:
        return None
    if isinstance(result, Exception):
        raise result
    return result


class Child:
    """A command in a session of its own, with all its output in one file."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        self._stopped = False
        self.started = time.monotonic()
        try:
            with log.open("wb") as file:
                self._process = subprocess.Popen(
                    command, env=environment, stdin=subprocess.DEVNULL, stdout=file, stderr=file, start_new_session=True
                )
        except OSError as error:
            raise UsageError(f"{command[0]} cannot be run ({error.strerror}); give a Python with --python") from None
        self._handle = ProcessHandle(self._process.pid)

    def wait(self, until: float) -> int | None:
        """Its exit code, or None if it still runs at that time of the monotonic clock."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(max(0.0, until - time.monotonic()))
        return None

    def stop(self, grace: float = _GRACE) -> None:
        if self._stopped:
            return
        self._handle.send(signal.SIGTERM, "the check is out of time")
        deadline = time.monotonic() + grace
        while self._handle.alive and time.monotonic() < deadline:  # unreaped, so that its group is still its own
            time.sleep(0.02)
        self._handle.send_to_group(signal.SIGKILL, "the check is out of time")
        self._stopped = True
        self.wait(time.monotonic() + 1)

    def output(self) -> str:
        with self._log.open("rb") as file:
            start = max(0, self._log.stat().st_size - _TAIL)
            before = file.read(start - file.seek(max(0, start - _TAIL)))
            return redact.text(file.read().decode(errors="replace"), before=before.decode(errors="replace"))


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """So that being told to stop unwinds the stack, which ends the children and removes their files."""

    def leave(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    for number in numbers:
        signal.signal(number, leave)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
