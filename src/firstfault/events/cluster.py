"""What happens between the nodes of a job, and between a job and its scheduler."""

from __future__ import annotations

from typing import Literal

from firstfault.events.base import Event

Loss = Literal["gone", "unreachable", "isolated", "silent", "closed", "reset"]
Obstacle = Literal[
    "absent", "unreachable", "port-taken", "size-differs", "rank-taken", "other-job", "backend", "cannot-start"
]


class RendezvousFailed(Event, frozen=True, kw_only=True, tag="unassembled"):
    """The launchers have not all met, or one of them could not start its ranks."""

    obstacle: Obstacle
    place: str = ""  # where they meet, as `host:port`
    expected: int = 0  # nodes
    most: int = 0  # that the job can take
    arrived: int = 0
    hosts: tuple[str, ...] = ()  # of the first few that arrived, or of those in conflict
    absent: tuple[int, ...] = ()  # node ranks, where each node has one
    absent_hosts: tuple[str, ...] = ()  # the first few, where a list of hosts was given
    text: str = ""  # the system's own words, or the values in conflict
    waited: float = 0.0
    turned_away: str = ""  # the last launcher that came but did not fit, and why


class NodeLost(Event, frozen=True, kw_only=True):
    """Another node's launcher fell silent. `host` is the one that noticed.

    `gone`: its process has ended, and its machine answers. `unreachable`: its machine does not answer. `isolated`: no
    machine answers, so the node named is the one that noticed. `silent`: we could not tell these apart.
    Older run folders also hold `closed` and `reset`, for the two ways in which a connection to it ended.
    """

    how: Loss
    node: int
    name: str  # its host
    address: str = ""
    ranks: tuple[int, ...] = ()
    silent_for: float = 0.0
    incidental: bool = False  # the job outlived the loss, or was already being stopped


class WrongInterface(Event, frozen=True, kw_only=True):
    """A variable ties this node's ranks to a network interface that the other machines cannot reach."""

    variable: str
    value: str
    right: str  # the interface through which the launchers met
    exists: bool


class SchedulerStop(Event, frozen=True, kw_only=True):
    """Why the scheduler signalled the job."""

    why: Literal["time-limit", "preempted", "cancelled", "node-failure"]
    text: str
    stated: bool = True  # by the scheduler, as opposed to inferred from the time
    job: str = ""


class Clock(Event, frozen=True, kw_only=True):
    """How far this node's clock is from the job's, which is that of the launcher that leads the attempt."""

    ahead: float


class Relayed(Event, frozen=True, kw_only=True):
    """The events that follow are another launcher's, already on the job's clock."""

    part: str
