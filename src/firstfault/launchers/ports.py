"""Finding ports that are free, and keeping them so."""

from __future__ import annotations

import errno
import os
import socket

from firstfault.errors import UsageError


def reserve(port: int = 0) -> socket.socket:
    """Bind a port without listening on it.

    While the socket is open the kernel gives the port to no one else, yet the framework's store, which
    also sets SO_REUSEADDR, can still listen there. So the port cannot be lost during rank 0's imports.
    """
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        holder = socket.socket(socket.AF_INET)
    try:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", port))
    except OSError:
        holder.close()
        raise
    return holder


def listen(port: int = 0) -> socket.socket:
    listener = reserve(port)
    try:
        listener.listen(socket.SOMAXCONN)
    except OSError:
        listener.close()
        raise
    return listener


def reserve_given(port: int, flag: str) -> socket.socket:
    try:
        return reserve(port)
    except OSError as error:
        why = f"is in use (`ss -ltnp sport = :{port}` shows by what)" if error.errno == errno.EADDRINUSE else None
        problem = why or f"cannot be used: {error.strerror}"
        raise UsageError(f"port {port} {problem}; choose another, or leave out {flag} to get a free one") from None


def is_free(port: int) -> bool:
    try:
        reserve(port).close()
    except OSError:
        return False
    return True


def free_ports(count: int, low: int, high: int) -> list[int]:
    """From a random place in the range, so that jobs that start together seldom choose alike."""
    span = high - low + 1
    start = int.from_bytes(os.urandom(4), "big")
    found: list[int] = []
    for offset in range(span):
        if len(found) < count and is_free(port := low + (start + offset) % span):
            found.append(port)
        if len(found) == count:
            return found
    raise UsageError(f"fewer than {count} ports are free between {low} and {high}; widen PORT_RANGE")


def split_endpoint(endpoint: str, flag: str) -> tuple[str, int | None]:
    """`host`, `host:port` or `[v6]:port`."""
    host, colon, port = endpoint.strip().rpartition(":")
    if not colon or port.endswith("]"):
        return endpoint.strip().strip("[]"), None
    if not port.isdecimal() or int(port) > 65535:
        raise UsageError(f"{flag} {endpoint!r} has no valid port; write it as host:port, with a port up to 65535")
    return host.strip("[]"), int(port)
