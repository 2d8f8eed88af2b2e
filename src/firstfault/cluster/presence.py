"""Why a node is silent. A store cannot say, so each launcher listens at a port, and others may knock.

Nothing is ever sent or read there, and a job does without it where a firewall is in the way.
"""

from __future__ import annotations

import contextlib
import socket
from typing import Literal

from firstfault.launchers import ports

# `alive`: the launcher is there. `gone`: its machine is, but it is not. `unreachable`: neither answers.
Reach = Literal["alive", "gone", "unreachable"]

_TIMEOUT = 2.0
_RECEIVE_ERRORS = {socket.AF_INET: (socket.IPPROTO_IP, 11), socket.AF_INET6: (socket.IPPROTO_IPV6, 25)}


class Presence:
    def __init__(self) -> None:
        self._listener = ports.listen()
        self._listener.setblocking(False)
        self.port: int = self._listener.getsockname()[1]

    def clear_backlog(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                self._listener.accept()[0].close()

    def close(self) -> None:
        self._listener.close()


def knock(address: str, port: int) -> Reach:
    with contextlib.suppress(OSError, UnicodeError):
        family, kind, _, _, place = socket.getaddrinfo(address, port, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.setsockopt(*_RECEIVE_ERRORS[family], 1)
            probe.settimeout(_TIMEOUT)
            try:
                probe.connect(place)
            except ConnectionRefusedError:
                return "unreachable" if _was_rejected(probe) else "gone"
            return "alive"
    return "unreachable"


def _was_rejected(probe: socket.socket) -> bool:
    """By a firewall, which answers with an ICMP message. A machine at whose port nobody listens sends a reset."""
    with contextlib.suppress(OSError):
        probe.setblocking(False)
        return bool(probe.recvmsg(0, 256, socket.MSG_ERRQUEUE)[1])
    return False
