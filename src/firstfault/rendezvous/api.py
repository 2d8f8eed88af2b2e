"""What each way of meeting gives the agent."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct

from firstfault.cluster.api import Coordinator, Membership
from firstfault.cluster.messages import Node
from firstfault.events.cluster import RendezvousFailed
from firstfault.launchers.spec import Placement

Tell = Callable[[RendezvousFailed], None]  # hears what we are still waiting for


class Timeouts(Struct, frozen=True):
    """--join-timeout and --node-timeout, if the user gave them."""

    join: float | None
    node: float | None


class RendezvousParameters(Struct, frozen=True, kw_only=True):
    job_id: str = ""  # empty if the user gave none
    min_nodes: int = 1
    max_nodes: int = 1
    timeout: float | None = None  # for the nodes to arrive; None for as long as it takes
    last_call: float = 0.0  # for more of them, once there are enough
    hosts: tuple[str, ...] = ()  # by node rank, where they are known beforehand
    by_address: bool = False  # the order of the nodes
    spares: bool = False  # a node that finds the job full stands by
    elastic: bool = False  # the job goes on when a node leaves, and takes in one that arrives
    failed_node_leaves: bool = False
    node_timeout: float | None = None  # after which a node that does not answer is given up


class RendezvousInfo(Struct, frozen=True):
    coordinator: Coordinator
    placement: Placement | None = None  # None where another launcher places the ranks
    mixed: Membership | None = None  # all nodes, if some run another launcher; this one then acts alone

    @property
    def membership(self) -> Membership:
        return self.mixed or self.coordinator.membership


class RendezvousError(Exception):
    def __init__(self, state: RendezvousFailed) -> None:
        self.state = state


class NotNeeded(Exception):
    """The job finished while this node stood by."""


class RendezvousHandler:
    """As it stands, for a node that has no one to meet."""

    parameters = RendezvousParameters()
    advice = ""  # a command for the user to run on the other nodes

    def next_rendezvous(self, me: Node, tell: Tell) -> RendezvousInfo:
        """On many nodes it blocks, and raises RendezvousError or NotNeeded."""
        return RendezvousInfo(Coordinator())

    def shutdown(self, *, for_all: bool) -> None:
        """This node is done; `for_all` if the whole job is."""
