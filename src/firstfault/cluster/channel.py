"""Typed and signed values in a store that anyone who reaches it can write to."""

from __future__ import annotations

import base64
import hashlib
import hmac
import os
import zlib
from collections.abc import Sequence
from typing import TypeVar

import msgspec

from firstfault import log
from firstfault.cluster.stores import Store
from firstfault.record.codec import json_line

T = TypeVar("T")

_PROTOCOL = 3  # launchers of another are taken for another job
_LONGEST_MESSAGE = 32 << 20
_STRETCHING = 50_000  # rounds, so that a signature does not make a short token cheap to guess


def job_secret(job_id: str) -> bytes:
    """Signing with it proves the job's id and FIRSTFAULT_TOKEN, which itself is never sent."""
    token = os.fsencode(os.environ.get("FIRSTFAULT_TOKEN", ""))
    return hashlib.pbkdf2_hmac("sha256", token, os.fsencode(f"{_PROTOCOL} {job_id}"), _STRETCHING if token else 1)


class Channel:
    def __init__(self, store: Store, prefix: str, secret: bytes) -> None:
        self._store, self._prefix, self._secret = store, prefix, secret

    def put(self, name: str, message: object) -> None:
        self._store.put(self._prefix + name, self.seal(name, message))

    def get(self, names: Sequence[str], kind: type[T]) -> list[T | None]:
        """None for one that is missing, is not of this job, or is not of that kind."""
        return [self.unseal(name, value, kind) for name, value in zip(names, self.sealed(names), strict=False)]

    def sealed(self, names: Sequence[str]) -> list[str | None]:
        return self._store.get([self._prefix + name for name in names]) if names else []

    def seal(self, name: str, message: object) -> str:
        body = base64.b64encode(zlib.compress(json_line(message), 1))
        return (self._signature(name, body) + b" " + body).decode()

    def unseal(self, name: str, value: str | None, kind: type[T]) -> T | None:
        signature, _, body = (value or "").encode(errors="replace").partition(b" ")
        if hmac.compare_digest(signature, self._signature(name, body)):
            with log.suppress(ValueError, zlib.error, msgspec.DecodeError, RecursionError):
                content = zlib.decompressobj().decompress(base64.b64decode(body), _LONGEST_MESSAGE)
                return msgspec.json.decode(content, type=kind)
        return None

    def _signature(self, name: str, body: bytes) -> bytes:
        return hmac.new(self._secret, os.fsencode(name) + b"\0" + body, "sha256").hexdigest().encode()
