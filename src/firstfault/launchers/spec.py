"""The description of a job that every launcher dialect is turned into."""

from __future__ import annotations

import signal
from typing import Protocol

from msgspec import Struct

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
STDOUT, STDERR = 1, 2


class Route(Struct, frozen=True, kw_only=True):
    """Where one output stream of a worker goes."""

    console: int | None = None  # STDOUT or STDERR
    prefix: str = ""  # for each line on the console
    file: str | None = None  # appended to
    own_file: bool = False  # no other worker, node or job writes to `file`
    matches_file: str | None = None  # takes the prefixed lines that hold one of `matches`
    matches: tuple[str, ...] = ()


class WorkerSpec(Struct, frozen=True, kw_only=True):
    rank: int | None  # None for the command under `watch`
    local_rank: int = 0
    command: tuple[str, ...]
    environment: dict[str, str]  # the whole of it
    stdout: Route = Route(console=STDOUT)
    stderr: Route = Route(console=STDERR)
    cpus: frozenset[int] | None = None
    serves: bool = False  # a parameter server, without whose end the job can succeed


class Placement(Struct, frozen=True, kw_only=True):
    """This node's place in one attempt."""

    node_rank: int = 0
    nodes: int = 1
    first_rank: int = 0
    world_size: int
    master_addr: str
    master_port: int
    agent_store: bool = False  # torch: we serve the store at that port, and not rank 0
    restarts: int = 0  # spent so far; a change of membership begins an attempt but spends none
    endpoints: tuple[str, ...] = ()  # Paddle: `ip:port` of every trainer
    servers: tuple[str, ...] = ()  # and of every parameter server
    first_server: int = 0


class Preload(Struct, frozen=True, kw_only=True):
    modules: tuple[str, ...]
    program: tuple[str, ...]  # `python -u SCRIPT` or `python -u -m MODULE`, with which each worker's command begins
    rank_variables: tuple[str, ...] = ()  # that differ between the workers, beyond the usual ones


class Policy(Struct, frozen=True, kw_only=True):
    """How the dialect's flags ask for the job to be stopped and restarted."""

    stop_signals: tuple[int, ...] = STOP_SIGNALS
    workers_signal: int | None = None  # that stops the ranks, whichever signal the launcher got
    shutdown_timeout: float = 30.0
    max_restarts: int = 0


class Job(Protocol):
    @property
    def mode(self) -> str: ...

    @property
    def command(self) -> tuple[str, ...]:
        """As the user gave it, for the record."""

    @property
    def policy(self) -> Policy: ...

    def place(self) -> Placement:
        """On one node, choose addresses for an attempt. Raises UsageError if one that was asked for is taken."""

    def workers(self, placement: Placement, attempt: int) -> list[WorkerSpec]:
        """Also makes the folders that their logs go to."""

    def close(self, culprit: int | None, code: int) -> None:
        """The job is over, with this rank at fault and this exit code."""
