"""What all ways of meeting on many nodes share: a roll call in some store, and a coordinator on the same."""

from __future__ import annotations

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from firstfault.cluster.api import Membership
from firstfault.cluster.channel import Channel, job_secret
from firstfault.cluster.coordinator import StoreCoordinator
from firstfault.cluster.messages import Node
from firstfault.cluster.presence import Presence
from firstfault.cluster.stores import CountingStore
from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.spec import Placement
from firstfault.rendezvous import roster
from firstfault.rendezvous.api import RendezvousError, RendezvousHandler, RendezvousInfo, RendezvousParameters, Tell
from firstfault.rendezvous.roll_call import Call, RollCall

_EXIT_BARRIER = 300.0  # seconds, as under torchrun


class ClusterHandler(RendezvousHandler, ABC):
    _roll_call: RollCall

    def __init__(self, parameters: RendezvousParameters, prefix: str = "firstfault/") -> None:
        self.parameters = parameters
        self._prefix, self._secret = prefix, job_secret(parameters.job_id)

    def next_rendezvous(self, me: Node, tell: Tell) -> RendezvousInfo:
        parameters, presence = self.parameters, Presence()
        call = self._meet(replace(me, presence=presence.port, size=(parameters.min_nodes, parameters.max_nodes)), tell)
        index = [node.part for node in call.roster].index(me.part)
        membership = Membership(call.roster, index, roster.related(call.roster, parameters))
        # Each attempt signs otherwise, so it can use the keys of the last one again.
        channel = Channel(self._roll_call.store, self._prefix, self._secret + call.round.encode())
        coordinator = StoreCoordinator(
            membership,
            channel,
            presence,
            elastic=parameters.elastic,
            exit_barrier=2 * parameters.node_timeout + 5 if parameters.node_timeout else _EXIT_BARRIER,
            has_newcomers=self._has_newcomers,
        )
        return RendezvousInfo(coordinator, self._place(membership))

    @abstractmethod
    def _meet(self, me: Node, tell: Tell) -> Call:
        """Through `_roll_call`."""

    @abstractmethod
    def _place(self, membership: Membership) -> Placement: ...

    def _has_newcomers(self) -> bool:
        return self._roll_call.keep_open() and self.parameters.elastic

    def _roll_call_at(self, *stores: CountingStore) -> RollCall:
        return RollCall(stores, self._prefix, self._secret, self.parameters)


def own_address(given: str | None, meeting_host: str) -> str:
    """Unless the user gave one, that by which this node reaches the place where the nodes meet."""
    return given or addresses.route_to(meeting_host) or addresses.candidates(None)[0]


def first_free(
    host: str, choices: Sequence[int], take: Callable[[int], socket.socket] = ports.reserve
) -> socket.socket:
    for port in choices:
        try:
            return take(port)
        except OSError as error:
            why = error.strerror or ""
    raise RendezvousError(RendezvousFailed(obstacle="port-taken", place=addresses.endpoint(host, choices[0]), text=why))


def torch_placement(membership: Membership, address: str, port: int, *, agent_store: bool) -> Placement:
    return Placement(
        node_rank=membership.index,
        nodes=len(membership.nodes),
        first_rank=membership.ranks(membership.index).start,
        world_size=sum(node.workers for node in membership.nodes),
        master_addr=address,
        master_port=port,
        agent_store=agent_store,
    )
