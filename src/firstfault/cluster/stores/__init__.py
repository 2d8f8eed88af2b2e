"""The key-value stores that a job may have: torch's, Paddle's master, etcd, or a shared folder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

TIMEOUT = 5.0  # seconds for one request


class Store(Protocol):
    """Each call may block for a few seconds, and raises OSError. The next call connects again."""

    def get(self, keys: Sequence[str]) -> list[str | None]: ...

    def put(self, key: str, value: str) -> None: ...


class CountingStore(Store, Protocol):
    """One at which nodes can meet that do not know of each other."""

    place: str  # as `host:port`

    def increment(self, key: str) -> int:
        """Each caller gets another number, from 1."""
