"""How the nodes of a Paddle job meet: at a known address, at an HTTP master, or through etcd."""

from __future__ import annotations

import contextlib
import errno
import os
import shlex
import sys
import time
from abc import abstractmethod

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.paddle import PaddleJob, Share
from firstfault.launchers.spec import Placement
from firstfault.rendezvous import attendance, gathering, paddle_master
from firstfault.rendezvous.etcd import Presence
from firstfault.rendezvous.link import Link
from firstfault.rendezvous.meeting import Assembly, Meeting, NotAssembled, Plan, Tell
from firstfault.rendezvous.messages import Count, Door, Node

_TIMEOUT = 900.0  # Paddle's own launcher waits for ever
_GATHERING_TIMEOUT = 60.0
_STRANGER_TIMEOUT = 3.0


def meeting(job: PaddleJob, timeout: float | None) -> Meeting:
    given = job.spec.meeting
    if given.by_etcd:
        return _Etcd(job, timeout)
    return (_Fixed if given.ports else _Http)(job, timeout)


class _PaddleMeeting(Meeting):
    def __init__(self, job: PaddleJob, timeout: float | None) -> None:
        self._job = job
        given = self._given = job.spec.meeting
        self.plan = Plan(
            name=f"paddle {given.job_id}",
            min_nodes=given.max_nodes,
            max_nodes=given.max_nodes,
            timeout=timeout or _TIMEOUT,
            hosts=given.hosts,
            by_address=given.sort_ip,
        )

    def offer(self) -> Node:
        given, share = self._given, self._job.offer()
        return Node(
            rank=given.node_rank,
            address=given.host or "",
            workers=share.workers,
            servers=share.servers,
            ports=share.ports,
        )

    def place(self, assembly: Assembly) -> Placement:
        shares = [Share(node.address, node.workers, node.servers, node.ports) for node in assembly.nodes]
        return self._job.place_among(shares, assembly.index)


class _Fixed(_PaddleMeeting):
    """--ips, lists of servers and trainers, or a scheduler: each node knows its rank, and where node 0 is."""

    def assemble(self, me: Node, tell: Tell) -> Assembly:
        given = self._given
        door = Door((given.master or given.hosts[0],), given.ports)
        return (gathering.follow if me.rank else gathering.lead)(door, me, self.plan, tell)


class _Discovering(_PaddleMeeting):
    """The nodes find their leader through a store."""

    def __init__(self, job: PaddleJob, timeout: float | None) -> None:
        super().__init__(job, timeout)
        self._listening = ports.reserve()
        self._host, self._port = "", 0

    def assemble(self, me: Node, tell: Tell) -> Assembly:
        stood_by = False

        def hear(state: RendezvousFailed) -> None:
            nonlocal stood_by
            stood_by = state.arrived >= state.most > 0
            tell(state)

        deadline = time.monotonic() + self.plan.timeout
        while True:
            try:
                outcome = self._try(me, hear)
            except OSError as error:
                why = error.strerror or str(error)
                outcome = RendezvousFailed(obstacle="unreachable", place=self._place, text=why)
            if isinstance(outcome, Assembly):
                return outcome
            if stood_by:  # perhaps for days, and now that the job regroups its wait begins
                deadline, stood_by = time.monotonic() + self.plan.timeout, False
            tell(outcome)
            if time.monotonic() > deadline:
                raise NotAssembled(outcome)
            time.sleep(self._pause)

    @abstractmethod
    def _try(self, me: Node, tell: Tell) -> Assembly | RendezvousFailed: ...

    @property
    def _pause(self) -> float:
        return max(0.2, self.plan.max_nodes / 200)

    @property
    def _place(self) -> str:
        return addresses.endpoint(self._host, self._port)

    def _door(self) -> Door:
        own = (self._given.host,) if self._given.host else addresses.candidates(self._host)
        return Door(own, (self._listening.getsockname()[1],))


class _Ours(Struct, frozen=True):
    node: Node
    door: Door


class _Card(Struct, frozen=True, kw_only=True):
    """A node as Paddle's launcher posts it, and one field that only we read."""

    name: str = ""
    rank: int = -1
    dtype: str = ""
    replicas: Count = 0
    candidate: str = ""
    endpoints: str = ""
    servers: tuple[str, ...] = ()
    trainers: tuple[str, ...] = ()
    gloo_port: int = 0
    firstfault: _Ours | None = None

    def node(self) -> Node:
        if self.firstfault:
            return self.firstfault.node
        own = self.trainers or tuple(filter(None, self.endpoints.split(",")))
        first = self.candidate or f":{self.gloo_port}"
        address = (*own, *self.servers, first)[0].rpartition(":")[0]
        fields = {
            "host": address,
            "address": address,
            "rank": self.rank if self.rank >= 0 else None,
            "workers": len(own),
            "servers": len(self.servers),
            "ports": [endpoint.rpartition(":")[2] for endpoint in (first, *own, *self.servers)],
        }
        return msgspec.convert(fields, Node, strict=False)


class _Http(_Discovering):
    """Paddle's own protocol, so nodes that run its launcher can take part, though they tell us nothing afterwards."""

    def __init__(self, job: PaddleJob, timeout: float | None) -> None:
        super().__init__(job, timeout)
        self._master: paddle_master.Master | None = None
        self._taken_since: float | None = None
        self._refused = False
        if self._given.master:
            host, port = ports.split_endpoint(self._given.master, "--master")
            self._host, self._port = host, port or 0
        else:
            self._host = self._given.host or addresses.candidates(None)[0]
            self._serve()
            self.advice = shlex.join(["firstfault", "paddle", "--master", self._place, *sys.argv[2:]])

    def close(self, *, for_all: bool) -> None:
        if self._master and self._refused:
            time.sleep(1 + 2 * self._pause)  # for the others to read of the conflict too

    def _try(self, me: Node, tell: Tell) -> Assembly | RendezvousFailed:
        door = self._door()
        cards = self._exchange(me, door)
        nodes = [card.node() for card in cards]
        ours = [node for node in nodes if node.part]
        for node in (me, *ours[:1]):
            if refusal := attendance.conflict(node, [other for other in ours if other.part != node.part], self._place):
                self._refused = True
                raise NotAssembled(refusal)
        if len(nodes) != self.plan.max_nodes:
            return attendance.absence(nodes, self.plan, self._place)
        order = attendance.in_order(nodes, self.plan)
        index = [node.part for node in order].index(me.part)
        if len(ours) < len(nodes):
            return Assembly(tuple(order), index, index, Link(self.plan.beat), mixed=True)
        leader = cards[nodes.index(order[0])].firstfault
        assert leader
        plan = replace(self.plan, timeout=_GATHERING_TIMEOUT, by_address=False)
        assembly = (gathering.follow if index else gathering.lead)(leader.door, replace(me, rank=index), plan, tell)
        if self._master:
            self._master.clear()  # all have read it, and the next attempt must find nothing of this one
        return assembly

    def _exchange(self, me: Node, door: Door) -> list[_Card]:
        """Post this node, and read all of them in the order of their keys."""
        hosting = self._master is None and (me.rank == 0 or addresses.is_own(self._host))
        taken = hosting and not self._serve()
        prefix = f"/{self._given.job_id}/info"
        # A ranked node that is started again takes its own place, and Paddle gives the host the first name there is.
        name = me.host if me.rank is not None else "aaaaaa" if self._master else self._job.pod
        key = f"{prefix}/{name}/{-1 if me.rank is None else me.rank}"
        try:
            paddle_master.request(self._host, self._port, "POST", key, msgspec.json.encode(self._card(me, door)))
            content = paddle_master.request(self._host, self._port, "GET", prefix)
            posted = msgspec.json.decode(content or b"", type=dict[str, str])
        except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
            if taken:
                self._give_up_on_port()
            raise error if isinstance(error, OSError) else ConnectionError("it is not a Paddle master") from None
        cards = [card for key in sorted(posted) if (card := _read_card(posted[key]))]
        return cards if any(card.firstfault and card.firstfault.node.part == me.part for card in cards) else []

    def _card(self, me: Node, door: Door) -> _Card:
        first, *own = (f"{door.addresses[0]}:{port}" for port in me.ports)
        return _Card(
            name=self._job.pod,
            rank=-1 if me.rank is None else me.rank,
            dtype=self._job.spec.devices.kind or "cpu",
            replicas=me.workers,
            candidate=first,
            endpoints=",".join(own[: me.workers]),
            trainers=tuple(own[: me.workers]),
            servers=tuple(own[me.workers :]),
            gloo_port=me.ports[0],
            firstfault=_Ours(replace(me, address=door.addresses[0]), door),
        )

    def _serve(self) -> bool:
        """False if the port is taken, perhaps by another launcher on this machine."""
        with contextlib.suppress(OSError):
            listener = ports.listen(self._port)
            self._port = listener.getsockname()[1]
            self._master = paddle_master.Master(listener, memory=10 + 2 * self._pause)
        return self._master is not None

    def _give_up_on_port(self) -> None:
        self._taken_since = self._taken_since or time.monotonic()
        if time.monotonic() - self._taken_since > _STRANGER_TIMEOUT:
            raise NotAssembled(
                RendezvousFailed(obstacle="port-taken", place=self._place, text=os.strerror(errno.EADDRINUSE))
            )


def _read_card(text: str) -> _Card | None:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        card = msgspec.json.decode(text, type=_Card)
        if card.node().workers or card.node().servers:
            return card
    return None


class _Etcd(_Discovering):
    """The node that has been present for longest leads, and keeps its door open for those that come later."""

    def __init__(self, job: PaddleJob, timeout: float | None) -> None:
        super().__init__(job, timeout)
        given = self._given
        host, port = ports.split_endpoint((given.master or "").removeprefix("etcd://"), "--master")
        self._host, self._port = host, port or 2379
        self.plan = replace(
            self.plan,
            min_nodes=given.min_nodes,
            timeout=timeout or 10 * max(given.elastic_timeout, 3),
            last_call=given.elastic_timeout,
            elastic=given.elastic_level >= 0,
            failed_node_leaves=given.elastic_level == 0,
        )
        self._presence = Presence(self._host, self._port, f"/paddle/{given.job_id}/firstfault/", job.pod)

    def close(self, *, for_all: bool) -> None:
        self._presence.leave()

    def _try(self, me: Node, tell: Tell) -> Assembly | RendezvousFailed:
        self._presence.enter(msgspec.json.encode(_Ours(Node(part=me.part), self._door())))
        try:
            eldest = msgspec.json.decode(self._presence.eldest(), type=_Ours)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise ConnectionError("the keys of this --job_id there are not firstfault's") from None
        if eldest.node.part == me.part:
            return gathering.lead(eldest.door, me, self.plan, tell, stay_open=True)
        return gathering.knock(eldest.door, me, self.plan, tell)
