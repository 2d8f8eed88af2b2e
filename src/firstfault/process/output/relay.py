"""Carries each worker's output to the console, to its log files and to the record."""

from __future__ import annotations

import contextlib
import fcntl
import math
import os
import selectors
import subprocess
import termios
import threading
import time
from collections.abc import Callable
from functools import partial

from firstfault.launchers.spec import Route, WorkerSpec
from firstfault.process.output.console import SETTLE, Console, Screen, Writer
from firstfault.process.output.sink import PATIENCE, Sink

_READ = 1 << 18
_GATHER = 0.002  # unbuffered workers write a few bytes at a time; a short pause turns those into one read
_LONGEST_MATCHED_LINE = 1 << 20
_PATIENCE_IF_HURRIED = 3.0

Heard = Callable[[bytes], None]


class _Channel:
    """The reading end of one stream."""

    def __init__(
        self, descriptor: int, route: Route, screen: Screen | None, files: dict[str | None, Sink], heard: Heard
    ) -> None:
        self.descriptor = descriptor
        self.screen = screen
        self.file = files.get(route.file)
        self._heard = heard
        self._writer = Writer(os.fsencode(route.prefix))
        self._matches = [os.fsencode(text) for text in route.matches]
        self._matches_file = files.get(route.matches_file)
        self.sinks = [sink for sink in (screen and screen.sink, self.file, self._matches_file) if sink]
        self._line = b""

    def carry(self, data: bytes) -> None:
        """Empty data is the end of the stream."""
        if self.screen:
            self.screen.write(self._writer, data)
        if self.file and data:
            self.file.write(data)
        if self._matches_file:
            *lines, self._line = (self._line[:_LONGEST_MATCHED_LINE] + (data or b"\n")).split(b"\n")
            for line in lines:
                if any(text in line for text in self._matches):
                    self._matches_file.write(self._writer.prefix + line + b"\n")
        if data:
            self._heard(data)


class Relay:
    def __init__(self, console: Console, failed: Callable[[str, Exception], None]) -> None:
        self._console = console
        self._failed = failed
        self._files: dict[str | None, Sink] = {}
        self._channels: dict[int, _Channel] = {}
        self._untold = 0  # plus what the sinks have dropped: the bytes lost that `flush` has not told of
        self._selector = selectors.EpollSelector()  # takes new descriptors while it waits
        self._reading = threading.Lock()
        threading.Thread(target=self._carry_forever, name="relay", daemon=True).start()

    def connect(self, worker: WorkerSpec, heard: Heard) -> tuple[int, int]:
        """The worker's stdout and stderr, for the caller to close. Streams bound for one place keep their order."""
        self._close_idle_files()
        plain = all(route.console and not route.file for route in (worker.stdout, worker.stderr))
        stdout = self._open(worker.stdout, heard)
        if worker.stdout == worker.stderr or (plain and self._console.merged):
            return stdout, os.dup(stdout)
        return stdout, self._open(worker.stderr, heard)

    def resize(self) -> None:
        """The terminal's size has changed."""
        with self._reading:
            for channel in self._channels.values():
                if channel.screen and os.isatty(channel.descriptor):
                    _copy_size(channel.screen.sink.descriptor, channel.descriptor)

    def drain(self) -> None:
        """Take in all that has been written."""
        with self._reading:
            for channel in list(self._channels.values()):
                # Only a process that outlives the job could still be writing, so the rounds are bounded.
                for _ in range(64):
                    if not self._read(channel):
                        break

    def close(self, *, kept_children: bool) -> None:
        self.drain()
        with self._reading:
            for channel in list(self._channels.values()):
                if kept_children:
                    self._hand_over(channel)
                self._close(channel)

    def flush(self, hurried: Callable[[], bool], *, last: bool) -> int:
        """Wait for the output to be taken, and return how many bytes were dropped since the last call.

        What a person has paused is kept, and the last call waits for it as any program would.
        """
        attended = self._console.attended()
        sinks = [*self._files.values(), *(screen.sink for screen in self._console.distinct())]

        def patience(sink: Sink) -> float:
            return _PATIENCE_IF_HURRIED if hurried() else math.inf if last and sink in attended else PATIENCE

        for sink in sinks:
            sink.flush(partial(patience, sink))
            if last or sink not in attended or hurried():
                sink.give_up()
        lost = self._untold + sum(sink.dropped for sink in sinks)
        self._untold -= lost
        return lost

    def _close_idle_files(self) -> None:
        """Those of earlier attempts, each of which holds a descriptor and a thread."""
        with self._reading:
            used = {sink for channel in self._channels.values() for sink in channel.sinks}
            for path, sink in list(self._files.items()):
                if sink not in used and sink.close_if_idle():
                    self._untold += self._files.pop(path).dropped

    def _open(self, route: Route, heard: Heard) -> int:
        screen = self._console.screens[route.console] if route.console else None
        for path in (route.file, route.matches_file):
            if path and path not in self._files:
                self._open_file(path)
        ours, theirs = _terminal_like(screen) if screen and screen.is_terminal and not route.file else os.pipe()
        os.set_blocking(ours, False)
        with self._reading:
            self._channels[ours] = _Channel(ours, route, screen, self._files, heard)
            self._selector.register(ours, selectors.EVENT_READ)
        return theirs

    def _open_file(self, path: str) -> None:
        try:
            descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        except OSError as error:
            self._failed(path, error)
        else:
            self._files[path] = Sink(descriptor, lambda error: self._failed(path, error))

    def _carry_forever(self) -> None:
        held = False
        while True:
            ready = self._selector.select(SETTLE / 2 if held else None)
            try:
                with self._reading:
                    channels = [self._channels[key.fd] for key, _ in ready if key.fd in self._channels]
                    sizes = [self._read(channel) for channel in channels]
                    held = any([screen.advance() for screen in self._console.distinct()])  # noqa: C419  # all advance
                for sink in {sink for channel in channels for sink in channel.sinks}:
                    sink.wait_for_room()
            except Exception as error:  # if this thread ended, the workers would block on full pipes
                self._failed("output", error)
                sizes = [0]
            if sizes and max(sizes) < 4096:
                time.sleep(_GATHER)

    def _read(self, channel: _Channel) -> int:
        try:
            data = os.read(channel.descriptor, _READ)
        except BlockingIOError:
            return 0
        except OSError:  # a pseudo-terminal ends with EIO
            data = b""
        if data:
            channel.carry(data)
        else:
            self._close(channel)
        return len(data)

    def _close(self, channel: _Channel) -> None:
        self._selector.unregister(channel.descriptor)
        del self._channels[channel.descriptor]
        os.close(channel.descriptor)
        channel.carry(b"")

    def _hand_over(self, channel: _Channel) -> None:
        """A child that is kept would die of a broken pipe once we are gone, so `cat` reads in our place."""
        sink = channel.file or (channel.screen.sink if channel.screen else None)
        os.set_blocking(channel.descriptor, True)
        with contextlib.suppress(OSError):
            subprocess.Popen(
                ["cat"],
                stdin=channel.descriptor,
                stdout=sink.descriptor if sink else subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )


def _terminal_like(screen: Screen) -> tuple[int, int]:
    """A pseudo-terminal, so that the worker still uses colours and progress bars."""
    try:
        ours, theirs = os.openpty()
    except OSError:
        return os.pipe()
    modes = termios.tcgetattr(theirs)
    modes[1] &= ~termios.OPOST  # the real terminal translates newlines
    termios.tcsetattr(theirs, termios.TCSANOW, modes)
    _copy_size(screen.sink.descriptor, ours)
    return ours, theirs


def _copy_size(source: int, target: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.ioctl(target, termios.TIOCSWINSZ, fcntl.ioctl(source, termios.TIOCGWINSZ, bytes(8)))
