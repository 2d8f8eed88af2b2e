"""Lines over one TCP connection, without ever blocking, and how that connection ended."""

from __future__ import annotations

import errno
import socket
import struct
from collections import deque
from typing import Literal

# `closed` comes from the other end's own kernel, as its process ends. A reset may come from anything in between.
End = Literal["closed", "reset"]

_LAST_ACK = struct.Struct("56xI")  # tcpi_last_ack_recv in Linux's struct tcp_info, in milliseconds


class Ended(Exception):
    def __init__(self, how: End) -> None:
        self.how = how


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.ended: End | None = None
        self.refused = False  # the reset came from the other side, and not from us or from a timeout
        self.unread = bytearray()  # the start of a line
        self.unsent: deque[memoryview] = deque()
        self._broken = False  # a write failed, and not for an orderly close

    @property
    def unacknowledged_for(self) -> float:
        """Seconds since the other machine's kernel last answered."""
        try:
            info = self.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_ACK.size)
            return float(_LAST_ACK.unpack(info)[0]) / 1000
        except (OSError, struct.error):
            return float("inf")

    def read(self) -> list[bytes] | None:
        """The lines that are now whole, or None if not a byte has come. Raises Ended."""
        try:
            data = self.connection.recv(1 << 18)
        except BlockingIOError:
            return None
        except OSError as error:
            self.refused = isinstance(error, ConnectionResetError)
            raise Ended("reset") from None
        if not data:
            raise Ended("reset" if self._broken else "closed")
        self.unread += data
        if b"\n" not in data:
            return []
        *lines, self.unread = self.unread.split(b"\n")
        return list(map(bytes, lines))

    def flush(self, *, last: bool) -> None:
        """Write as much as the kernel takes. After the last of all, the other end is told so."""
        try:
            while self.unsent:
                if rest := self.unsent[0][self.connection.send(self.unsent[0]) :]:
                    self.unsent[0] = rest
                else:
                    self.unsent.popleft()
            if last:
                self.connection.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError as error:
            # What it said last is still to be read. The kernel reports an error once, so reading will find only an end.
            self.unsent.clear()
            self._broken |= not isinstance(error, BrokenPipeError) and error.errno != errno.ENOTCONN
            self.refused |= isinstance(error, ConnectionResetError)

    def end(self, how: End) -> None:
        self.ended = how
        if how == "reset":  # an orderly close would tell the other end that this node has died
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()
        self.unsent.clear()
        self.unread.clear()
