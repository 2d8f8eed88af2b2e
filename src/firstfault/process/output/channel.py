"""One stream of one worker, from its source to every place where it is wanted."""

from __future__ import annotations

import os
from collections.abc import Callable

from firstfault.launchers.spec import Route
from firstfault.process.output.console import Screen, Writer
from firstfault.process.output.sink import Sink
from firstfault.process.output.sources import Pipe, Source

Heard = Callable[[bytes], None]

_LONGEST_MATCHED_LINE = 1 << 20


class Channel:
    def __init__(
        self,
        source: Source,
        route: Route,
        heard: Heard,
        *,
        screen: Screen | None,
        file: Sink | None,
        matches_file: Sink | None,
    ) -> None:
        self.source = source
        self.route = route
        self.heard: Heard | None = heard
        self.screen = screen
        self.sinks = [sink for sink in (screen and screen.sink, file, matches_file) if sink]
        self.ended = False
        self._file = file
        self._matches_file = matches_file
        self._matches = [os.fsencode(text) for text in route.matches]
        self._writer = Writer(os.fsencode(route.prefix))
        self._line = b""

    @property
    def held_back(self) -> bool:
        """To be left unread for now. That makes the writer of a pipe wait; a file's backlog is better off on disk."""
        congested = isinstance(self.source, Pipe) and any(sink.congested for sink in self.sinks)
        return congested or self._writer.is_full

    def carry_some(self) -> int:
        """Returns how many bytes that was."""
        data = None if self.ended else self.source.read()
        if data is None:
            self.close()
        elif data:
            self._carry(data)
        return len(data or b"")

    def carry_all(self) -> None:
        """What has been written so far. A writer that goes on cannot keep us here."""
        left = -1 if self.ended else self.source.unread()
        while left >= 0 and (count := self.carry_some()):
            left -= count

    def close(self) -> None:
        if not self.ended:
            self.abandon()
            self._carry(b"")

    def abandon(self) -> None:
        """Let go of the source, and leave an unfinished line to whoever reads on."""
        self.ended = True
        for descriptor in self.source.descriptors():
            os.close(descriptor)

    def _carry(self, data: bytes) -> None:
        """Empty data is the end of the stream."""
        if self.screen:
            self.screen.write(self._writer, data)
        if self._file and data:
            self._file.write(data)
        if self._matches_file:
            *lines, self._line = (self._line[:_LONGEST_MATCHED_LINE] + (data or b"\n")).split(b"\n")
            for line in lines:
                if any(text in line for text in self._matches):
                    self._matches_file.write(self._writer.prefix + line + b"\n")
        if self.heard and data:
            self.heard(data)
