"""Carries each worker's output to the console, to its log files and to the record.

A worker gets the kind of descriptor that the stock launcher would give it:

    under the stock launcher              under ours
    a log file of its own                 that file, which we tail
    a file that it shares, or /dev/null   a spool, which we copy from
    a terminal                            a pseudo-terminal
    a pipe or a socket                    a pipe

A reader that stalls holds back the writers of the last two, as it would have. The others' output spills to disk.
"""

from __future__ import annotations

import contextlib
import os
import resource
import select
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from firstfault import log
from firstfault.launchers.spec import Route, WorkerSpec
from firstfault.process.output import sources
from firstfault.process.output.channel import Channel
from firstfault.process.output.channel import Heard as Heard
from firstfault.process.output.console import SETTLE, Console, Screen
from firstfault.process.output.detach import become_detached
from firstfault.process.output.holders import Holders
from firstfault.process.output.sink import Sink
from firstfault.process.output.sources import LogFile, Pipe, Source
from firstfault.process.output.spool import Spool, open_spool

PATIENCE = 2.0  # seconds for which a reader that takes nothing may delay a verdict, or an exit after a signal
_LONGEST_DELAY = 10.0  # and one that is merely slow
_GATHER = 0.002  # unbuffered workers write a few bytes at a time; a short pause turns those into one read
_IDLE_POLL = 0.05  # files are polled: inotify sees neither a spool nor a write from another NFS client
_QUICK_POLLS, _QUICK_POLLS_A_SECOND = 400, 2  # they keep a burst of lines in order, but cost too much to go on for ever
_TICK = 0.1
_NEARLY_FULL = 1 << 30  # bytes free; there a worker gets a spool, since a write to the log file itself might fail


class Relay:
    def __init__(self, console: Console, failed: Callable[[str, Exception], None]) -> None:
        self._console = console
        self._failed = failed
        self._files: dict[str, Sink] = {}
        self._channels: list[Channel] = []
        self._holders = Holders()
        self._untold = 0  # plus what the sinks have dropped: the bytes lost that `flush` has not told of
        self._start()
        console.catch_up = self._catch_up

    def connect(self, worker: WorkerSpec, heard: Heard) -> tuple[int, int]:
        """The worker's stdout and stderr, for the caller to close. Streams bound for one place keep their order."""
        plain = all(route.console and not route.file for route in (worker.stdout, worker.stderr))
        with self._reading:
            self._close_idle_files()
            stdout = self._open(worker.stdout, heard)
            merged = worker.stdout == worker.stderr or (plain and self._console.merged)
            stderr = os.dup(stdout) if merged else self._open(worker.stderr, heard)
        os.write(self._wake[1], b".")
        return stdout, stderr

    def resize(self) -> None:
        """The terminal's size has changed."""
        with self._reading:
            for channel in self._live():
                if channel.screen and os.isatty(channel.source.descriptor):
                    sources.copy_size(channel.screen.sink.descriptor, channel.source.descriptor)

    def drain(self) -> None:
        """Take in all that has been written, and close the streams that no one can write to any more."""
        with self._reading:
            self._drain(detached=False)

    def close(self) -> None:
        """The job is over. What it has left running may write on, though no longer into the record."""
        with self._reading:
            self._drain(detached=False)
            for channel in self._live():
                channel.heard = None
                if type(channel.source) is LogFile:  # which needs no one to copy it
                    channel.close()

    def flush(self, hurried: Callable[[], bool], *, last: bool) -> int:
        """Wait for the output to be taken, and return how many bytes were dropped since the last call.

        The last call waits for as long as the readers take, unless it is hurried: a container or a batch job
        may end with the launcher. It leaves the rest, and the streams that are still open, to a detached process.
        """
        began = time.monotonic()
        for sink, count in [(sink, sink.queued) for sink in self._sinks()]:
            finished, moved_at = sink.finished, time.monotonic()
            while not sink.wait_until_written(count, _TICK):
                now = time.monotonic()
                if sink.finished != finished:
                    finished, moved_at = sink.finished, now
                if (hurried() or not last) and (now - moved_at > PATIENCE or now - began > _LONGEST_DELAY):
                    break
            if sink.disk_full:
                with sink.paused():
                    self._untold += sink.forget()
        if last:
            self._detach()
        lost = self._untold + sum(sink.dropped for sink in self._sinks())
        self._untold -= lost
        return lost

    def _start(self) -> None:
        self._reading = threading.Lock()
        self._wake = os.pipe()
        threading.Thread(target=self._carry_forever, name="relay", daemon=True).start()

    def _live(self) -> list[Channel]:
        self._channels = [channel for channel in self._channels if not channel.ended]
        return self._channels

    def _flowing(self) -> list[Channel]:
        return [channel for channel in self._live() if not channel.held_back]

    def _sinks(self) -> list[Sink]:
        return [*self._files.values(), *(screen.sink for screen in self._console.distinct())]

    def _open(self, route: Route, heard: Heard) -> int:
        screen = self._console.screens[route.console] if route.console else None
        file = None
        if not (ends := self._open_own_file(route)):
            ends, file = _open_stand_in(route, screen), self._file(route.file)
        matches_file = self._file(route.matches_file)
        self._channels.append(Channel(ends[0], route, heard, screen=screen, file=file, matches_file=matches_file))
        return ends[1]

    def _open_own_file(self, route: Route) -> tuple[Source, int] | None:
        if not (route.file and route.own_file):
            return None
        for channel in self._live():
            if channel.route.file == route.file:  # the fork server's, which has the first worker's routes
                channel.carry_all()
                channel.close()
        try:
            disk = os.statvfs(os.path.dirname(route.file))
            return sources.open_log_file(route.file) if disk.f_bavail * disk.f_frsize >= _NEARLY_FULL else None
        except OSError as error:
            self._failed(route.file, error)
            return None

    def _file(self, path: str | None) -> Sink | None:
        if path and path not in self._files:
            try:
                self._files[path] = Sink(sources.open_to_append(path), partial(self._failed, path))
            except OSError as error:
                self._failed(path, error)
        return self._files.get(path or "")

    def _close_idle_files(self) -> None:
        """Those of earlier attempts, each of which holds a descriptor and a thread."""
        used = {sink for channel in self._live() for sink in channel.sinks}
        for path, sink in list(self._files.items()):
            if sink not in used and not sink.unwritten:
                sink.close()
                self._untold += self._files.pop(path).dropped

    def _carry_forever(self) -> None:
        heard_at, timeout = time.monotonic(), None
        quick_polls, polled_at = float(_QUICK_POLLS), heard_at
        while True:
            try:
                ready = self._wait_for_pipes(timeout)
                with self._reading:
                    due = [c for c in self._flowing() if isinstance(c.source, LogFile) or c.source.descriptor in ready]
                    most = max(map(Channel.carry_some, _in_order(due)), default=0)
                    held = self._advance()
                    polled = any(not _can_be_awaited(channel) for channel in self._live())
            except Exception as error:  # if this thread ended, the workers would block on full pipes
                self._failed("output", error)
                most, held, polled = 1, False, True
            if most:
                heard_at = time.monotonic()
            if 0 < most < 4096:
                time.sleep(_GATHER)
            timeout = None
            if held or polled:  # soon after a write, seldom after a silence
                timeout = min((time.monotonic() - heard_at) / 2, SETTLE / 2 if held else _IDLE_POLL)
            if polled and not held and timeout is not None and timeout < _IDLE_POLL and most < 4096:
                earned, polled_at = (time.monotonic() - polled_at) * _QUICK_POLLS_A_SECOND, time.monotonic()
                quick_polls = min(quick_polls + earned, _QUICK_POLLS)
                quick_polls, timeout = (quick_polls - 1, timeout) if quick_polls >= 1 else (quick_polls, _IDLE_POLL)

    def _wait_for_pipes(self, timeout: float | None) -> set[int]:
        waiter = select.poll()
        waiter.register(self._wake[0], select.POLLIN)
        for channel in self._channels:
            if not channel.ended and _can_be_awaited(channel):
                waiter.register(channel.source.descriptor, select.POLLIN)
            else:
                timeout = _IDLE_POLL if timeout is None else timeout
        ready = {descriptor for descriptor, _ in waiter.poll(None if timeout is None else timeout * 1000)}
        if self._wake[0] in ready:
            os.read(self._wake[0], 4096)
        return ready

    def _advance(self) -> bool:
        """True if a screen still holds something."""
        held = False
        for screen in self._console.distinct():
            screen.stop_clock(screen.sink.congested)
            held |= screen.advance() and not screen.sink.congested
        return held

    def _catch_up(self) -> None:
        """For any thread, the relay's own included, so it waits neither for a log file's disk nor long for the lock."""
        if self._reading.acquire(timeout=_IDLE_POLL):
            try:
                at_hand = [channel for channel in self._flowing() if isinstance(channel.source, Pipe | Spool)]
                for channel in _in_order(at_hand):
                    channel.carry_some()
            finally:
                self._reading.release()

    def _drain(self, *, detached: bool) -> None:
        files = {channel.source.descriptor for channel in self._live() if isinstance(channel.source, LogFile)}
        ended = files - self._holders.still_open(files, detached=detached)  # first, or a last write could be missed
        for channel in _in_order(self._live()):
            if channel.source.descriptor in ended or not detached:
                channel.carry_all()
            if channel.source.descriptor in ended:
                channel.close()
        self._advance()

    def _detach(self) -> None:
        """A fork goes on from exactly where we stop, with the backlogs and the unfinished lines."""
        screens, sinks = self._console.distinct(), self._sinks()
        with contextlib.ExitStack() as stopped:
            stopped.enter_context(self._reading)
            if not (self._live() or self._advance() or any(sink.unwritten for sink in sinks)):
                return
            for screen in screens:
                stopped.enter_context(screen.lock)
            for sink in sinks:
                stopped.enter_context(sink.paused())
            try:
                child = os.fork()
            except OSError as error:
                log.swallowed(error)
                child = None
            if child != 0:
                unwritten = sum(sink.forget() for sink in sinks)
                self._untold += 0 if child else unwritten
                for screen in screens:
                    screen.forget()
                for channel in self._live():
                    channel.abandon()
                return
        self._finish_detached()

    def _finish_detached(self) -> NoReturn:
        try:
            sinks = self._sinks()
            owners: list[Sink | Source] = [*sinks, *(channel.source for channel in self._live())]
            become_detached([descriptor for owner in owners for descriptor in owner.descriptors()])
            for sink in sinks:
                sink.start()
            self._start()
            while self._live() or not all(sink.closed for sink in sinks):
                time.sleep(2 * _TICK)
                with self._reading:
                    self._drain(detached=True)
                    used = {sink for channel in self._live() for sink in channel.sinks}
                    used |= {screen.sink for screen in self._console.distinct() if screen.advance()}
                    for sink in set(sinks) - used:
                        if not sink.unwritten or sink.disk_full:
                            sink.close()  # its reader may be waiting for the end
        finally:
            os._exit(0)


def _in_order(channels: list[Channel]) -> list[Channel]:
    """Of their last writes, where that is known, so that ranks that take turns are shown in turn."""
    return sorted(channels, key=lambda channel: channel.source.written_at())


def _can_be_awaited(channel: Channel) -> bool:
    return isinstance(channel.source, Pipe) and not channel.held_back


def _open_stand_in(route: Route, screen: Screen | None) -> tuple[Source, int]:
    if screen and not route.file and not screen.is_seekable:
        return sources.open_terminal(screen.sink.descriptor) if screen.is_terminal else sources.open_pipe()
    to_file = route.file or (screen and screen.sink.is_file)
    if not to_file and resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY:
        return sources.open_pipe()  # `ulimit -f` would apply to a spool, as it does not to /dev/null
    try:
        return open_spool()
    except OSError as error:
        log.swallowed(error)
        return sources.open_pipe()
