"""One launcher's place in a job, as a scheduler gives it."""

from __future__ import annotations

from msgspec import Struct


class Allocation(Struct, frozen=True, kw_only=True):
    node_rank: int
    nodes: int | None = None
    master: str | None = None
    ports: tuple[int, ...] = ()  # to meet at: the first that is free
    hosts: tuple[str, ...] = ()
    name: str | None = None
