"""What each dialect's way of meeting gives the session."""

from __future__ import annotations

import hashlib
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec import Struct

from firstfault.events.cluster import RendezvousFailed
from firstfault.launchers.spec import Placement
from firstfault.rendezvous.link import Link
from firstfault.rendezvous.messages import Node
from firstfault.rendezvous.peer import Peer

Tell = Callable[[RendezvousFailed], None]  # hears what we are still waiting for


class Plan(Struct, frozen=True, kw_only=True):
    name: str  # the job's, which keeps two jobs at one address apart
    min_nodes: int
    max_nodes: int
    timeout: float  # for the nodes to arrive
    last_call: float = 0.0  # for more of them, once there are enough
    hosts: tuple[str, ...] = ()  # by node rank, where they are known beforehand
    by_address: bool = False  # the order of the nodes
    elastic: bool = False  # the job goes on when a node leaves, and takes in one that arrives
    failed_node_leaves: bool = False

    @property
    def token(self) -> str:
        return hashlib.sha256(f"{self.name}\0{os.environ.get('FIRSTFAULT_TOKEN', '')}".encode()).hexdigest()

    @property
    def beat(self) -> float:
        """Seconds between heartbeats, so that the leader hears a few hundred a second at most."""
        return min(max(1.0, self.max_nodes / 256), 5.0)


@dataclass(frozen=True)
class Assembly:
    """The nodes of one attempt."""

    nodes: tuple[Node, ...]
    index: int  # of this one
    leader: int
    link: Link
    peers: dict[int, Peer] = field(default_factory=dict)  # the leader has all the others, and they have the leader
    port: int = 0  # that they gathered at
    mixed: bool = False  # some nodes run another launcher, so there is no link

    def first_rank(self, index: int) -> int:
        return sum(node.workers for node in self.nodes[:index])

    def ranks(self, index: int) -> range:
        return range(first := self.first_rank(index), first + self.nodes[index].workers)

    def node_of(self, rank: int) -> int | None:
        ends = itertools.accumulate(node.workers for node in self.nodes)
        return next((index for index, end in enumerate(ends) if rank < end), None)

    def placement(self, master_addr: str, master_port: int) -> Placement:
        return Placement(
            node_rank=self.index,
            nodes=len(self.nodes),
            first_rank=self.first_rank(self.index),
            world_size=sum(node.workers + node.servers for node in self.nodes),
            master_addr=master_addr,
            master_port=master_port,
        )


class NotAssembled(Exception):
    def __init__(self, state: RendezvousFailed) -> None:
        self.state = state


class NotNeeded(Exception):
    """The job finished while this node stood by."""


class Meeting(ABC):
    plan: Plan
    side_process: int | None = None  # its pid
    advice: str = ""  # a command for the user to run on the other nodes

    @abstractmethod
    def offer(self) -> Node:
        """What this node brings to the next attempt."""

    @abstractmethod
    def assemble(self, me: Node, tell: Tell) -> Assembly:
        """Blocks until the nodes have gathered. Raises NotAssembled or NotNeeded."""

    @abstractmethod
    def place(self, assembly: Assembly) -> Placement: ...

    def has_newcomers(self) -> bool:
        """Whether nodes wait somewhere other than at the leader's door. Never blocks."""
        return False

    def close(self, *, for_all: bool) -> None:  # noqa: B027
        """This node is done; `for_all` if the whole job is."""
