"""Each node knows its rank, and where node 0 is: torch's static backend, Paddle's --ips, or a scheduler's list."""

from __future__ import annotations

import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.api import Membership
from firstfault.cluster.messages import Node
from firstfault.cluster.stores import CountingStore
from firstfault.cluster.stores.paddle_master import Master, MasterStore
from firstfault.cluster.stores.tcp_store import SideError, TcpStore, TorchSide
from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.spec import Placement
from firstfault.launchers.torchrun import TorchSpec
from firstfault.rendezvous import roster
from firstfault.rendezvous.api import RendezvousError, RendezvousHandler, RendezvousParameters, Tell, Timeouts
from firstfault.rendezvous.base import ClusterHandler, first_free, own_address, torch_placement
from firstfault.rendezvous.roll_call import Call

Offer = Callable[[Node], Node]  # adds what this node brings to an attempt
Place = Callable[[Membership, int], Placement]  # given the port at which the nodes met

_DEFAULT_PORT = 29500
_RIVAL_CHECK = 3.0  # seconds between two
_HANDING_OVER = 10.0


def torch_handler(spec: TorchSpec, timeouts: Timeouts, side: TorchSide | None) -> RendezvousHandler:
    given = spec.rendezvous
    host, choices = given.host or "127.0.0.1", (given.port or _DEFAULT_PORT, *given.spare_ports)
    parameters = RendezvousParameters(
        job_id="" if given.run_id == "none" else given.run_id,
        min_nodes=given.max_nodes,
        max_nodes=given.max_nodes,
        timeout=timeouts.join or float(given.settings.get("timeout", 900)),
        hosts=given.hosts,
        node_timeout=timeouts.node,
    )

    def offer(me: Node) -> Node:
        return replace(me, rank=given.node_rank or 0, workers=spec.workers, address=own_address(given.local_addr, host))

    def place(membership: Membership, port: int) -> Placement:
        return torch_placement(membership, host, port, agent_store=side is not None)

    if side:
        return _AtTorchStore(parameters, host, choices, offer, place, side)
    return AtMaster(parameters, host, choices, offer, place, lends_port=True)


class _Static(ClusterHandler):
    def __init__(
        self, parameters: RendezvousParameters, host: str, choices: Sequence[int], offer: Offer, place: Place
    ) -> None:
        """Node 0 opens a store at the first of the `choices` of port that is free."""
        super().__init__(parameters)
        self._host, self._choices, self._offer, self._placement = host, choices, offer, place
        self._rival_checked_at = time.monotonic()
        self._roll_call = self._roll_call_at()

    @abstractmethod
    def _store(self, host: str, port: int) -> CountingStore: ...

    @abstractmethod
    def _serve(self) -> int:
        """Open the store of the next attempt, and return its port."""

    def _meet(self, me: Node, tell: Tell) -> Call:
        me = self._offer(me)
        if me.rank:
            self._roll_call.move_to(*(self._store(self._host, port) for port in self._choices))
            call = self._roll_call.meet(me, tell, may_chair=False)
            self._port = int(self._roll_call.store.place.rpartition(":")[2])
            return call

        def watch(state: RendezvousFailed) -> None:
            tell(state)
            self._look_for_rival(me)

        self._port = self._serve()
        store = self._store("127.0.0.1", self._port)
        store.place = addresses.endpoint(self._host, self._port)
        self._roll_call.move_to(store)
        return self._roll_call.meet(self._as_host(me), tell if addresses.is_own(self._host) else watch, may_chair=True)

    def _as_host(self, me: Node) -> Node:
        return replace(me, hosts_store=True)

    def _place(self, membership: Membership) -> Placement:
        return self._placement(membership, self._port)

    def _look_for_rival(self, me: Node) -> None:
        """A node that is node 0 only because it was given no rank would wait here in vain.

        The address may also be ours after all, behind a proxy or a service.
        """
        if time.monotonic() - self._rival_checked_at > _RIVAL_CHECK:
            call = None
            with log.suppress(OSError, RendezvousError):
                call = self._roll_call_at(self._store(self._host, self._port)).read_call()
            if call and call.chair.part != me.part and (conflict := roster.conflict(me, call.chair)):
                raise RendezvousError(replace(conflict, place=addresses.endpoint(self._host, self._port)))
            self._rival_checked_at = time.monotonic()


class _AtTorchStore(_Static):
    """The nodes meet in the very store that the ranks then use."""

    def __init__(
        self,
        parameters: RendezvousParameters,
        host: str,
        choices: Sequence[int],
        offer: Offer,
        place: Place,
        side: TorchSide,
    ) -> None:
        super().__init__(parameters, host, choices, offer, place)
        self._side = side
        self._reserved: socket.socket | None = None

    def shutdown(self, *, for_all: bool) -> None:
        self._side.close()

    def _meet(self, me: Node, tell: Tell) -> Call:
        try:
            self._side.load()
        except SideError as error:
            raise RendezvousError(RendezvousFailed(obstacle="backend", text=f"{error.kind}: {error}")) from None
        return super()._meet(me, tell)

    def _store(self, host: str, port: int) -> CountingStore:
        return TcpStore(self._side, host, port)

    def _serve(self) -> int:
        self._reserved = self._reserved or first_free(self._host, self._choices)
        port: int = self._reserved.getsockname()[1]
        self._side.serve(port)
        return port


class AtMaster(_Static):
    """Node 0 serves a store of our own. If it `lends_port`, that port is rank 0's, and the store moves on from it."""

    def __init__(
        self,
        parameters: RendezvousParameters,
        host: str,
        choices: Sequence[int],
        offer: Offer,
        place: Place,
        *,
        lends_port: bool,
    ) -> None:
        super().__init__(parameters, host, choices, offer, place)
        self._lends_port = lends_port
        self._master: Master | None = None

    def _store(self, host: str, port: int) -> CountingStore:
        return MasterStore(host, port)

    def _serve(self) -> int:
        if self._master:
            self._master.close()
        self._master = Master()
        return self._master.listen(first_free(self._host, self._choices, ports.listen))

    def _as_host(self, me: Node) -> Node:
        assert self._master
        return replace(me, hosts_store=True, store_port=self._master.listen(ports.listen()) if self._lends_port else 0)

    def _meet(self, me: Node, tell: Tell) -> Call:
        call = super()._meet(me, tell)
        if self._lends_port:
            self._hand_over(call, me.part)
        return call

    def _hand_over(self, call: Call, part: str) -> None:
        """No rank may start before the port is free, and it is not freed before all nodes have read the roster."""
        store, deadline = self._roll_call.store, time.monotonic() + _HANDING_OVER
        seated = [f"{self._prefix}seated/{node.part}" for node in call.roster]
        with log.suppress(OSError):
            store.put(f"{self._prefix}seated/{part}", "yes")
            while time.monotonic() < deadline and not (all(store.get(seated)) and self._master):
                time.sleep(0.02)
        if self._master:
            self._master.stop_listening(self._port)
        self._roll_call.move_to(MasterStore("127.0.0.1" if self._master else self._host, call.chair.store_port))
