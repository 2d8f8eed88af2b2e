"""What our own launcher did and saw."""

from __future__ import annotations

from typing import Literal

from firstfault.events.base import Event

StopReason = Literal[
    "rank-failed", "rank-lingers", "signal", "launcher-killed", "hang", "peer", "membership", "finding"
]


class Launched(Event, frozen=True, kw_only=True):
    """An attempt began on one node."""

    mode: str  # run, paddle, watch or spawn
    command: tuple[str, ...]  # its words, with credentials masked
    cwd: str
    world_size: int | None = None  # unknown under `watch`
    node_rank: int = 0
    nodes: int = 1
    version: str = ""
    environment: dict[str, str] = {}  # an allow-list; msgspec copies the default


class RankStarted(Event, frozen=True, kw_only=True):
    """A rank was started, or under `watch` was found."""

    local_rank: int | None = None


class Signalled(Event, frozen=True, kw_only=True):
    """The launcher was sent a signal that ends the job."""

    signal: int
    sender_pid: int | None = None  # 0 for the kernel (a terminal), or for a sender outside the container
    sender_uid: int | None = None
    sender: str = ""  # its program name


class Stopping(Event, frozen=True, kw_only=True):
    """We decided to end the attempt. Evidence is collected next, and only then are ranks signalled."""

    reason: StopReason
    finding: str = ""  # its id, on the node whose --stop-on named it


class Terminated(Event, frozen=True, kw_only=True):
    """We signalled the ranks. Errors after this are our doing."""

    signal: int


class Ended(Event, frozen=True, kw_only=True):
    """The attempt is over on this node and nothing of it runs. Without this, it is running or was cut off."""

    ok: bool
    command_code: int | None = None  # of the command under `watch`, -N for signal N


class Output(Event, frozen=True, kw_only=True):
    """The end of what a rank wrote; with no rank, of what the command under `watch` wrote."""

    text: str


class Notice(Event, frozen=True, kw_only=True):
    """A line that we printed while the job ran."""

    text: str
