"""The nodes of one attempt, and what the agent may ask of them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Protocol

from msgspec import Struct

from firstfault.cluster.messages import Activity, Decision, Node, Report
from firstfault.events.base import Event
from firstfault.events.job import StopReason
from firstfault.events.stall import ProcessState
from firstfault.events.status import NodeStatus
from firstfault.events.training import Finding, Reading
from firstfault.language import Lang, tr

if TYPE_CHECKING:
    from firstfault.cluster.peer import Peer

Look = Callable[[bool], Sequence[ProcessState]]  # the states of the ranks; if told to look deeply, of their helpers too


class Membership(Struct, frozen=True):
    nodes: tuple[Node, ...] = (Node(),)  # by node rank
    index: int = 0  # of this one
    related: bool = True  # they are known to be one job, so they may see each other's evidence

    def name(self, index: int, lang: Lang) -> str:
        from firstfault.report.safe import printable

        host = printable(self.nodes[index].host)
        return tr(lang, f"node {index} ({host})", f"节点 {index}（{host}）")

    def ranks(self, index: int) -> range:
        first = sum(node.workers for node in self.nodes[:index])
        return range(first, first + self.nodes[index].workers)

    def node_of(self, rank: int) -> int | None:
        ends = itertools.accumulate(node.workers for node in self.nodes)
        return next((index for index, end in enumerate(ends) if rank < end), None)


class Local(Protocol):
    """This node, as a coordinator needs it. `wait`, `report` and `decide` are for the main thread only."""

    def wait(self, done: Callable[[], object], timeout: float) -> None:
        """Cut short if the launcher has been told to stop."""

    def wake(self) -> None: ...

    def record(self, event: Event) -> None: ...

    def notify(self, text: str) -> None: ...

    def look(self, deep: bool) -> Sequence[ProcessState]: ...

    def report(self, nodes: int) -> Report:
        """This node's evidence, for a job of that many."""

    def decide(self, reports: Sequence[Report], leaving: Collection[int], lost: Collection[int]) -> Decision:
        """From the other nodes' reports. Those `leaving` were told to stop."""


class TrainingLink:
    """How the training monitors of a job work together. This one is of a node that is alone."""

    settling = 0.0  # seconds within which the other nodes will have told what they saw at the same step

    @property
    def follows(self) -> bool:
        """Whether another node decides what has been found."""
        return False

    def expect_readings(self) -> None:
        """A rank here trains, so this node's last readings are worth waiting for."""

    def masked(self, readings: Sequence[Reading]) -> Sequence[Reading]:
        """Without credentials if nodes exchange them: also on the leader, so that they still compare."""
        return readings

    def send(self, readings: Sequence[Reading], findings: Sequence[Finding], *, last: bool) -> None:
        """To the leader: the new readings of the ranks here, or else all that they have shown so far."""

    def receive(self, own: Sequence[Reading], *, last: bool) -> tuple[Sequence[Reading], Sequence[Finding]]:
        """Given our new readings: those of all nodes up to one and the same time, and the followers' findings."""
        return own, ()

    def publish(self, findings: Sequence[Finding], *, last: bool) -> None:
        """All of the job's findings, for the followers."""

    def published(self) -> Sequence[Finding]:
        return ()

    def await_followers(self, *, hurried: bool) -> None:
        """For their last readings, and for a few seconds at most."""

    def await_leader(self) -> None:
        """For its last findings, if it is ending too, and for a few seconds at most."""


class Coordinator:
    """Of a node that is alone. The first methods follow the agent's states, and the rest are for its monitors."""

    def __init__(self, membership: Membership | None = None) -> None:
        self.membership = membership or Membership()
        self.training = TrainingLink()
        self.speaks_for_job = True  # it prints the verdict in full, and sends the alerts
        self.unheard: Sequence[int] = ()  # after a success here, the nodes that have not said how they ended

    def start(self, local: Local) -> None:
        """Once the ranks have been started."""
        self._local = local

    def stop_order(self) -> StopReason | None:
        """Why this node must stop for the sake of others, if it must."""
        return None

    @property
    def hung(self) -> bool:
        """Whether the node that gave the order found the job hung, and has recorded all ranks."""
        return False

    def succeed(self) -> bool:
        """The ranks here have succeeded. True once there is no other node to wait for."""
        return True

    def announce_stop(self, reason: StopReason) -> None: ...

    def await_collected(self, timeout: float) -> None:
        """This node has its evidence. Return when all have seen what the first signal would destroy."""

    def decide(self, timeout: float) -> Decision:
        """What the job does next. Other nodes get that long to stop their ranks."""
        return self._local.decide((), (), ())

    def leave(self, *, after_leader: bool = False) -> None:
        """Take no further part in the attempt."""

    @property
    def watches_job(self) -> bool:
        """Whether it falls to this node to notice a stall."""
        return True

    def survey(self, deep: bool, own: Look) -> Sequence[ProcessState]:
        """The ranks here, and on the leader those of all nodes that answer."""
        return own(deep)

    def announce(self, text: str) -> None:
        """Have the other nodes print it too."""

    def share_status(self, own: NodeStatus) -> Sequence[NodeStatus]:
        """Those of all nodes that are known here, on this node's clock; none if it is alone."""
        return ()

    def share_activity(self, lingering: bool, activity: Activity | None) -> tuple[bool, Activity | None]:
        """The same of the other nodes. Their activity is None until all have told it."""
        return False, "idle"

    def silent_peers(self) -> Sequence[Peer]:
        """Those whose loss would be a fault."""
        return ()

    def give_up(self, peer: Peer) -> None: ...
