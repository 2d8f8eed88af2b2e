"""Another launcher as the link knows it, which outlasts any one connection to it."""

from __future__ import annotations

import socket
from collections import deque

from firstfault.host import addresses
from firstfault.rendezvous.messages import WayBack
from firstfault.rendezvous.wire import End, Wire


class Backlog:
    """The messages that the other end has not confirmed, which a new connection must carry again."""

    def __init__(self) -> None:
        self.messages: deque[bytes] = deque()
        self.size = 0
        self._confirmed = 0

    def add(self, data: bytes) -> None:
        self.messages.append(data)
        self.size += len(data)

    def confirm(self, count: int) -> None:
        """The other end has heard this many since the first."""
        while self.messages and self._confirmed < count:
            self.size -= len(self.messages.popleft())
            self._confirmed += 1


class Peer:
    """Only the link's thread changes it, `trusted` aside."""

    def __init__(self, connection: socket.socket, host: str, beat: float, *, dialled: bool) -> None:
        self.wire = Wire(connection)
        self.host = host  # as the socket's family writes it
        self.address = addresses.plain(host)
        self.own_address = addresses.plain(connection.getsockname()[0])
        self.dialled = dialled
        self.trusted = False  # it is a launcher of this job
        self.returning = False  # it is only a new connection for another peer, and the link's own affair
        self.way_back: WayBack | None = None
        self.backlog = Backlog()
        self.heard = 0  # messages, heartbeats aside
        self.silence = 0.0  # seconds, not counting any for which we were suspended ourselves
        self.age = 0.0
        self.tried_at = float("-inf")  # its age when we last pinged it
        self.clock_readings: deque[tuple[float, float]] = deque(maxlen=16)  # round trip, and how far ahead we are
        self._beat = beat

    @property
    def ended(self) -> End | None:
        """After a reset, None again once the connection has been made anew."""
        return self.wire.ended

    @property
    def gone(self) -> bool:
        """Its connection has ended, and has had the time to be made anew."""
        return self.ended is not None and (self.way_back is None or self.quiet)

    @property
    def quiet(self) -> bool:
        """It has missed several heartbeats."""
        return self.silence > 3 * self._beat

    @property
    def unreachable_for(self) -> float:
        """A frozen launcher is silent too, but its machine still acknowledges what we send."""
        return min(self.silence, self.wire.unacknowledged_for)

    @property
    def unreachable(self) -> bool:
        return self.unreachable_for > 2.5 * self._beat

    @property
    def clock_ahead(self) -> float:
        """Of ours over theirs, by the quickest recent round trip."""
        return min(list(self.clock_readings), default=(0.0, 0.0))[1]
