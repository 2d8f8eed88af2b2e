"""Torch's own rendezvous: c10d, etcd or a plug-in. It chooses the nodes, and a roll call then introduces them."""

from __future__ import annotations

import hashlib
import os
import socket
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault import log, redact
from firstfault.cluster.api import Membership
from firstfault.cluster.messages import Address, Name, Node, Port
from firstfault.cluster.stores.tcp_store import SideError, TcpStore, TorchSide
from firstfault.events.cluster import Obstacle, RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.spec import Placement
from firstfault.launchers.torchrun import TorchSpec
from firstfault.rendezvous import roster
from firstfault.rendezvous.api import NotNeeded, RendezvousError, RendezvousParameters, Tell, Timeouts
from firstfault.rendezvous.base import ClusterHandler, own_address, torch_placement
from firstfault.rendezvous.roll_call import Call, RollCall

_DEFAULT_PORTS = {"c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_CLOSED = ("RendezvousClosedError", "RendezvousGracefulExitError")
_ROLL_CALL_TIMEOUT = 60.0  # for nodes that have just met
_POLL = 0.5


class _Door(Struct, frozen=True):
    """What node 0 tells the others through torch: where it serves the ranks' store."""

    round: Name
    addresses: tuple[Address, ...]
    port: Port


class DynamicHandler(ClusterHandler):
    def __init__(self, spec: TorchSpec, timeouts: Timeouts, side: TorchSide) -> None:
        given = self._given = spec.rendezvous
        key = "timeout" if given.backend == "etcd" else "join_timeout"
        self._timeout = timeouts.join or float(given.settings.get(key, 600))
        elastic = given.min_nodes < given.max_nodes
        interval, attempts = (
            given.settings.get("keep_alive_interval", 5),
            given.settings.get("keep_alive_max_attempt", 3),
        )
        heartbeat_limit = float(interval) * float(attempts) if elastic else None
        super().__init__(
            RendezvousParameters(
                job_id="" if given.run_id == "none" else given.run_id,
                min_nodes=given.min_nodes,
                max_nodes=given.max_nodes,
                timeout=self._timeout,
                elastic=elastic,
                node_timeout=heartbeat_limit if timeouts.node is None else timeouts.node,
            )
        )
        self._side, self._workers, self._agent_store = side, spec.workers, spec.agent_store
        self._host = None if given.settings.get("store_type") == "file" else given.host or "localhost"
        self._port = given.port or _DEFAULT_PORTS.get(given.backend)
        self._endpoint = addresses.endpoint(self._host, self._port) if self._host and self._port else given.host or ""
        self._settings = given.settings | {key: str(max(1, round(self._timeout)))}
        self._hosts_endpoint = False
        self._reserved: socket.socket | None = None
        self._rank_0s: socket.socket | None = None  # the port of the store, if rank 0 opens that

    def shutdown(self, *, for_all: bool) -> None:
        with log.suppress(OSError):
            spares = self._side.call("shutdown", for_all, timeout=5.0) if for_all or self._hosts_endpoint else False
            # They poll once a second, and must see the rendezvous closed before its store goes.
            time.sleep(2.5 if spares and self._hosts_endpoint else 0)
        self._side.close()

    def _has_newcomers(self) -> bool:
        room = self.parameters.elastic and self._nodes < self.parameters.max_nodes
        return room and self._side.call("nodes_waiting") > 0

    def _meet(self, me: Node, tell: Tell) -> Call:
        while True:
            try:
                return self._call_roll(me, *self._torchs_round(tell), tell)
            except RendezvousError as failure:
                if not (self.parameters.elastic and self._nodes and failure.state.obstacle == "absent"):
                    raise  # else one left just as they met

    def _call_roll(self, me: Node, rank: int, door: _Door, tell: Tell) -> Call:
        self._rank_0s = None if self._agent_store else ports.reserve()
        if rank == 0:
            self._side.serve(door.port)
        at_endpoint = self._given.backend == "c10d" and self._host and self._port
        host, port = (self._host or "", self._port or 0) if at_endpoint else (self._find(door), door.port)
        me = replace(
            me,
            rank=rank,
            workers=self._workers,
            address=own_address(self._given.local_addr, self._host or host),
            ports=(self._rank_0s.getsockname()[1] if self._rank_0s else door.port,),
            hosts_store=self._hosts_endpoint if at_endpoint else rank == 0,
        )
        parameters = replace(self.parameters, min_nodes=self._nodes, max_nodes=self._nodes, timeout=_ROLL_CALL_TIMEOUT)
        store = TcpStore(self._side, host, port)
        self._roll_call = RollCall([store], f"{self._prefix}{door.round}/", self._secret, parameters)
        return self._roll_call.meet(replace(me, size=(self._nodes, self._nodes)), tell, may_chair=rank == 0)

    def _find(self, door: _Door) -> str:
        """Which of node 0's addresses leads to it."""
        deadline = time.monotonic() + _ROLL_CALL_TIMEOUT
        while len(door.addresses) > 1 and time.monotonic() < deadline:
            if found := next((one for one in door.addresses if addresses.accepts(one, door.port, 2.0)), None):
                return found
            time.sleep(0.1)
        return door.addresses[0]

    def _place(self, membership: Membership) -> Placement:
        first = membership.nodes[0]
        return torch_placement(membership, first.address, first.ports[0], agent_store=self._agent_store)

    def _torchs_round(self, tell: Tell) -> tuple[int, _Door]:
        self._nodes, self._reserved = 0, ports.reserve()  # a new port for each attempt
        own = (self._given.local_addr,) if self._given.local_addr else addresses.candidates(self._host)
        door = _Door(os.urandom(8).hex(), own, self._reserved.getsockname()[1])
        state = self._placed(roster.absence([], self.parameters))
        try:
            self._connect(own[0], tell)
            result = self._side.begin("next_rendezvous", msgspec.json.encode(door).decode())
            while True:  # torch keeps the time itself
                try:
                    rank, self._nodes, first_door = result(_POLL)
                    return rank, msgspec.json.decode(first_door, type=_Door)
                except TimeoutError:
                    with log.suppress(TimeoutError):
                        arrived = [Node(host=host) for host in self._side.call("arrived")]
                        tell(state := self._placed(roster.absence(arrived, self.parameters)))
        except msgspec.DecodeError:
            raise RendezvousError(self._failure("other-job", "")) from None
        except SideError as error:
            if error.kind in _CLOSED and state.arrived:
                raise NotNeeded from None
            if error.kind == "RendezvousTimeoutError":
                raise RendezvousError(state) from None
            lost = error.kind == "RendezvousConnectionError"
            failure = (
                self._failure("unreachable", error) if lost else self._failure("backend", f"{error.kind}: {error}")
            )
            raise RendezvousError(failure) from None

    def _connect(self, address: str, tell: Tell) -> None:
        """Torch would give up after a minute, though the node that hosts the store may only be late."""
        self._side.load()
        given, deadline = self._given, time.monotonic() + self._timeout
        # A stray launcher with another token or size must not take a place in our round, so it gets a round of its own.
        mark = f"-{given.max_nodes}-{hashlib.sha256(self._secret).hexdigest()[:8]}" * (given.backend in _DEFAULT_PORTS)
        where = [given.backend, self._endpoint, given.run_id + mark, given.min_nodes, given.max_nodes]
        settings = self._settings | {"local_addr": address}
        # Torch hosts the store only if the host name resolves to the endpoint; if not, all nodes wait in vain.
        if given.backend == "c10d" and self._host and "is_host" not in settings and addresses.is_own(self._host):
            self._hosts_endpoint |= ports.is_free(self._port or 0)
            state = self._failure("port-taken", "Address already in use")  # unless by another launcher of the job
            settings["is_host"] = str(int(self._hosts_endpoint))
        else:
            self._hosts_endpoint = settings.get("is_host", "").lower() in ("1", "true", "t", "yes", "y")
            state = self._failure("unreachable", "")
        while (left := deadline - time.monotonic()) > 0:
            tell(state)
            try:
                self._side.call("connect", where, settings, timeout=max(left, 5.0))
                return
            except TimeoutError:
                break
            except SideError as error:
                if error.kind != "RendezvousConnectionError":
                    raise
                if self._hosts_endpoint:  # another launcher on this machine was quicker
                    self._hosts_endpoint, settings["is_host"] = False, "0"
            time.sleep(_POLL)
        raise RendezvousError(state)

    def _failure(self, obstacle: Obstacle, text: object) -> RendezvousFailed:
        return self._placed(RendezvousFailed(obstacle=obstacle, text=redact.text(str(text))[:300].removesuffix(": ")))

    def _placed(self, state: RendezvousFailed) -> RendezvousFailed:
        return replace(state, place=self._endpoint)
