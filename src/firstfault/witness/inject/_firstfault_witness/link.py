"""The connection to the launcher. Nothing here waits, and what cannot be sent at once is dropped."""

from __future__ import annotations

import _socket
import sys
from _thread import allocate_lock, get_ident
from fcntl import F_DUPFD_CLOEXEC, fcntl
from os import close, fstat, geteuid, getpid, getuid
from resource import RLIMIT_NOFILE, getrlimit, setrlimit
from time import time

from _firstfault_witness import role, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_HIGH = 240  # far from the numbers that a script is given next, or expects
_LOW_LIMIT = 1024  # on descriptors; a script may well need every one of so few
_ROOM = 16
_ESCAPES = {code: f"\\u{code:04x}" for code in (*range(32), ord('"'), ord("\\"))}


class Descriptor:
    """A descriptor that the script may close, and whose number it may then get for a file of its own."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = self._identify()

    def _identify(self) -> tuple[int, int]:
        status = fstat(self.number)
        return status.st_dev, status.st_ino

    def is_ours(self) -> bool:
        try:
            return self._identify() == self._identity
        except OSError as error:
            stacks.reraise_if_theirs(error)
            return False

    def close(self) -> None:
        if self.is_ours():
            close(self.number)


def keep(number: int) -> Descriptor | None:
    """Takes the descriptor over, or closes it if there is no room for it out of the script's way."""
    try:
        return Descriptor(_moved(number))
    except (OSError, ValueError) as error:
        stacks.reraise_if_theirs(error)
        return None
    finally:
        close(number)


def _moved(number: int) -> int:
    """A descriptor above the soft limit works like any other, and leaves the script all that it would have had."""
    soft, hard = getrlimit(RLIMIT_NOFILE)
    if soft > _LOW_LIMIT or soft + _ROOM > hard:
        return fcntl(number, F_DUPFD_CLOEXEC, _HIGH)
    lowest = min(max(soft, _HIGH), hard - _ROOM)
    try:
        setrlimit(RLIMIT_NOFILE, (lowest + _ROOM, hard))
        return fcntl(number, F_DUPFD_CLOEXEC, lowest)
    finally:
        setrlimit(RLIMIT_NOFILE, (soft, hard))


class _State:
    address = ""
    greet: Callable[[], None]
    socket: Descriptor | None = None
    pid = 0
    unfiltered = 0
    gone = False  # the launcher has ended, or will not have us
    connecting = allocate_lock()


def connect(address: str, greet: Callable[[], None]) -> bool:
    """`greet` is called on each new connection. False if there is no launcher to connect to."""
    _State.address, _State.greet = address, greet
    reconnect()
    return not _State.gone


def reconnect() -> None:
    """Take a connection for this process, in place of any that it inherited."""
    _State.pid = getpid()
    _State.connecting = allocate_lock()
    _State.unfiltered = 0
    hang_up()
    _State.gone = False
    descriptor()


def trust_this_thread() -> None:
    """For our own, on which the script installs no seccomp filter."""
    _State.unfiltered = get_ident()


def hang_up() -> None:
    socket, _State.socket, _State.gone = _State.socket, None, True
    if socket is not None:
        socket.close()


def is_gone() -> bool:
    return _State.gone


def descriptor() -> int | None:
    """The socket's number, after connecting again if the script has closed it."""
    if _State.gone or (get_ident() != _State.unfiltered and role.has_new_filter()):
        return None
    if _State.pid != getpid():  # native code forks without telling Python
        return None
    if (_State.socket is None or not _State.socket.is_ours()) and _State.connecting.acquire(False):
        try:
            _State.socket = None
            _State.socket = _dial()
            if _State.socket is not None:
                _State.greet()
        finally:
            _State.connecting.release()
    return None if _State.socket is None else _State.socket.number


def send(kind: str, fields: dict[str, Any], passing: int | None = None) -> bool:
    """Send one message, shaped like the launcher's event of that kind, and perhaps a descriptor with it."""
    data = _encode({"type": kind, "time": time(), **fields}).encode("utf-8", "replace")
    rights = [] if passing is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, passing.to_bytes(4, sys.byteorder))]
    return _call("sendmsg", [data], rights, _socket.MSG_NOSIGNAL | _socket.MSG_DONTWAIT) is not None


def receive() -> bytes | None:
    """The launcher's next question; empty if it will ask no more."""
    question: bytes | None = _call("recv", 64, _socket.MSG_DONTWAIT)
    return question


def stop_receiving() -> None:
    _call("shutdown", _socket.SHUT_RD)


def _call(method: str, *arguments: object) -> Any:
    """A socket object lives for one call only, because it closes its number when collected, whoever has it then."""
    number = descriptor()
    if number is None:
        return None
    socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET, 0, number)
    try:
        socket.setblocking(False)  # the script's default timeout would make it wait
        return getattr(socket, method)(*arguments)
    except OSError as error:
        stacks.reraise_if_theirs(error)
        return None
    finally:
        socket.detach()


def _dial() -> Descriptor | None:
    try:
        socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    except OSError:  # out of descriptors, for now
        return None
    try:
        socket.setblocking(False)
        socket.connect("\0" + _State.address)
        credentials = socket.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        # Anyone may take over the name of a launcher that has ended.
        if int.from_bytes(credentials[4:8], sys.byteorder) in (0, getuid(), geteuid()):
            return keep(socket.detach())
    except BlockingIOError:  # the launcher is stopped or busy
        return None
    except OSError as error:
        stacks.reraise_if_theirs(error)
    finally:
        socket.close()
    _State.gone = True
    return None


def _encode(value: object) -> str:
    """JSON. Importing the `json` module would take longer than all the rest of our start."""
    if isinstance(value, str):
        return '"' + str.translate(value, _ESCAPES) + '"'
    if isinstance(value, dict):
        return "{" + ",".join([_encode(key) + ":" + _encode(item) for key, item in value.items()]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join([_encode(item) for item in value]) + "]"
    return "null" if value is None else repr(value).lower()
