"""etcd, through the JSON gateway of its v3 API, which needs no client library."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from msgspec import Struct

from firstfault.cluster.stores.paddle_master import request
from firstfault.host import addresses

T = TypeVar("T")

_TTL = 120  # seconds after its writer's last request, at which etcd removes a key
_MOST_OPERATIONS = 100  # etcd takes 128 in a transaction


class _Lease(Struct):
    ID: str = ""
    TTL: str = "0"


class _Renewal(Struct):
    result: _Lease = msgspec.field(default_factory=_Lease)


class _Pair(Struct):
    value: bytes = b""
    version: str = "0"


class _Range(Struct):
    kvs: list[_Pair] = []


class _Response(Struct):
    response_range: _Range


class _Transaction(Struct):
    responses: list[_Response]


class _Put(Struct):
    prev_kv: _Pair = msgspec.field(default_factory=_Pair)


class EtcdStore:
    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self.place = addresses.endpoint(host, port)
        self._lease, self._renewed_at = "", float("-inf")

    def get(self, keys: Sequence[str]) -> list[str | None]:
        found = []
        for start in range(0, len(keys), _MOST_OPERATIONS):
            reads = [{"request_range": {"key": key.encode()}} for key in keys[start : start + _MOST_OPERATIONS]]
            found += [one.response_range.kvs for one in self._call("kv/txn", _Transaction, success=reads).responses]
        return [pairs[0].value.decode(errors="replace") if pairs else None for pairs in found]

    def put(self, key: str, value: str) -> None:
        self._call("kv/put", dict, key=key.encode(), value=value.encode(), lease=self._live_lease())

    def increment(self, key: str) -> int:
        """etcd counts the versions of each key."""
        put = self._call("kv/put", _Put, key=key.encode(), lease=self._live_lease(), prev_kv=True)
        return int(put.prev_kv.version) + 1

    def _live_lease(self) -> str:
        if time.monotonic() - self._renewed_at > _TTL / 4:
            if not self._lease or self._call("lease/keepalive", _Renewal, ID=self._lease).result.TTL == "0":
                self._lease = self._call("lease/grant", _Lease, TTL=_TTL).ID
            self._renewed_at = time.monotonic()
        return self._lease

    def _call(self, method: str, answer: type[T], **fields: object) -> T:
        path, stranger = f"/v3/{method}", "etcd 3.4 or later with its JSON gateway"
        return request(self._host, self._port, "POST", path, msgspec.json.encode(fields), answer, stranger)
