"""A node's presence in etcd, through the JSON gateway of its v3 API, which needs no client library."""

from __future__ import annotations

import contextlib
import threading
from typing import TypeVar

import msgspec
from msgspec import Struct

from firstfault.rendezvous.paddle_master import request

T = TypeVar("T")

_TTL = 10  # seconds, as in Paddle's launcher


class _Lease(Struct):
    ID: str = ""
    TTL: str = "0"


class _Renewal(Struct):
    result: _Lease = msgspec.field(default_factory=_Lease)


class _Pair(Struct):
    value: bytes = b""


class _Range(Struct):
    kvs: list[_Pair] = []


class Presence:
    """A key that lives as long as this launcher does."""

    def __init__(self, host: str, port: int, prefix: str, name: str) -> None:
        self._host, self._port = host, port
        self._prefix, self._key = prefix.encode(), f"{prefix}{name}".encode()
        self._value = b""
        self._lease = ""
        self._lock = threading.Lock()
        self._closed = threading.Event()
        threading.Thread(target=self._renew_forever, name="etcd", daemon=True).start()

    def enter(self, value: bytes) -> None:
        """Raises OSError."""
        with self._lock:
            self._value = value
            if not self._lease or self._call("lease/keepalive", _Renewal, ID=self._lease).result.TTL == "0":
                lease = self._call("lease/grant", _Lease, TTL=_TTL).ID
                self._call("kv/put", dict, key=self._key, value=value, lease=lease)
                self._lease = lease

    def eldest(self) -> bytes:
        """The value of whoever has been present for longest. Raises OSError."""
        end = self._prefix[:-1] + bytes([self._prefix[-1] + 1])
        order = {"sort_target": "CREATE", "sort_order": "ASCEND", "limit": 1}
        found = self._call("kv/range", _Range, key=self._prefix, range_end=end, **order)
        return found.kvs[0].value if found.kvs else b""

    def leave(self) -> None:
        self._closed.set()
        if self._lease:
            with contextlib.suppress(OSError):
                self._call("lease/revoke", dict, ID=self._lease)

    def _renew_forever(self) -> None:
        while not self._closed.wait(_TTL / 4):
            if self._value:
                with contextlib.suppress(OSError):  # a job that runs does not need etcd
                    self.enter(self._value)

    def _call(self, method: str, answer: type[T], **fields: object) -> T:
        content = request(self._host, self._port, "POST", f"/v3/{method}", msgspec.json.encode(fields))
        try:
            return msgspec.json.decode(content or b"", type=answer)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ConnectionError("what listens there is not etcd 3.4 or later with its JSON gateway") from None
