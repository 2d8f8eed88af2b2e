"""How the nodes of a Paddle job meet: at a known address, at an HTTP master, or through etcd."""

from __future__ import annotations

import errno
import hashlib
import os
import shlex
import sys
import time

from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.api import Coordinator, Membership
from firstfault.cluster.messages import Node
from firstfault.cluster.stores.etcd import EtcdStore
from firstfault.cluster.stores.paddle_master import Master, MasterStore
from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.paddle import PaddleJob, Share
from firstfault.launchers.spec import Placement
from firstfault.rendezvous import paddle_cards
from firstfault.rendezvous.api import (
    RendezvousError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    Tell,
    Timeouts,
)
from firstfault.rendezvous.base import ClusterHandler, own_address
from firstfault.rendezvous.roll_call import Call
from firstfault.rendezvous.static import AtMaster

_STRANGER_TIMEOUT = 3.0
_LEASE = 10.0  # seconds of silence after which Paddle's launcher regroups


def paddle_handler(job: PaddleJob, timeouts: Timeouts) -> RendezvousHandler:
    given = job.spec.meeting
    parameters = RendezvousParameters(
        job_id="" if given.job_id == "default" else given.job_id,
        min_nodes=given.max_nodes,
        max_nodes=given.max_nodes,
        timeout=timeouts.join or None,
        hosts=given.hosts,
        by_address=given.sort_ip,
        node_timeout=timeouts.node,
    )
    if given.by_etcd:
        return _Etcd(job, parameters)
    if not given.ports:
        return _Http(job, parameters)
    host = given.master or given.hosts[0]
    return AtMaster(
        parameters,
        host,
        given.ports,
        lambda me: _offer(job, me, host),
        lambda membership, _: _place(job, membership),
        lends_port=not given.master,  # with lists of hosts, every port that the user named is a worker's
    )


def _offer(job: PaddleJob, me: Node, meeting_host: str) -> Node:
    given, share = job.spec.meeting, job.offer()
    address = own_address(given.host, meeting_host)
    return replace(
        me, rank=given.node_rank, address=address, workers=share.workers, servers=share.servers, ports=share.ports
    )


def _place(job: PaddleJob, membership: Membership) -> Placement:
    shares = [Share(node.address, node.workers, node.servers, node.ports) for node in membership.nodes]
    return job.place_among(shares, membership.index)


class _StockNodeArrived(Exception):
    """A node at the master runs Paddle's own launcher."""


class _Http(ClusterHandler):
    def __init__(self, job: PaddleJob, parameters: RendezvousParameters) -> None:
        given = job.spec.meeting
        super().__init__(parameters, f"firstfault/{given.job_id}/")  # several jobs may share one master
        self._job = job
        self._master: Master | None = None
        self._taken_since: float | None = None
        if given.master:
            host, port = ports.split_endpoint(given.master, "--master")
            self._host, self._port = host, port or 0
        else:
            self._host, self._port = given.host or addresses.candidates(None)[0], 0
            self._serve()
        self._store = MasterStore(self._host, self._port)
        self._roll_call = self._roll_call_at(self._store)
        if not given.master:
            self.advice = shlex.join(["firstfault", "paddle", "--master", self._store.place, *sys.argv[2:]])

    def next_rendezvous(self, me: Node, tell: Tell) -> RendezvousInfo:
        me = _offer(self._job, me, self._host)
        try:
            return super().next_rendezvous(me, tell)
        except _StockNodeArrived:
            membership = paddle_cards.meet(self._store, self._job, me, self.parameters, tell, bool(self._master))
            return RendezvousInfo(Coordinator(), _place(self._job, membership), mixed=membership)

    def _meet(self, me: Node, tell: Tell) -> Call:
        wants_port = not self._master and (me.rank == 0 or addresses.is_own(self._host))
        taken = wants_port and not self._serve()

        def watch(state: RendezvousFailed) -> None:
            with log.suppress(OSError):
                if self._store.cards(paddle_cards.prefix(self._job)):
                    raise _StockNodeArrived
                self._taken_since = time.monotonic()
            self._taken_since = self._taken_since or time.monotonic()
            if taken and time.monotonic() - self._taken_since > _STRANGER_TIMEOUT:
                why = os.strerror(errno.EADDRINUSE)
                raise RendezvousError(RendezvousFailed(obstacle="port-taken", place=self._store.place, text=why))
            tell(state)

        return self._roll_call.meet(replace(me, hosts_store=bool(self._master)), watch, may_chair=True)

    def _place(self, membership: Membership) -> Placement:
        return _place(self._job, membership)

    def _serve(self) -> bool:
        """False if the port is taken, perhaps by another launcher on this machine."""
        with log.suppress(OSError):
            self._port = (master := Master()).listen(ports.listen(self._port))
            self._master = master
        return self._master is not None


class _Etcd(ClusterHandler):
    def __init__(self, job: PaddleJob, parameters: RendezvousParameters) -> None:
        given, self._job = job.spec.meeting, job
        elastic = given.elastic_level >= 0
        patience = max(given.elastic_timeout, 3) * 10
        super().__init__(
            replace(
                parameters,
                min_nodes=given.min_nodes,
                timeout=parameters.timeout or patience,
                last_call=given.elastic_timeout,
                spares=True,
                elastic=elastic,
                failed_node_leaves=given.elastic_level == 0,
                node_timeout=_LEASE if elastic and parameters.node_timeout is None else parameters.node_timeout,
            )
        )
        # Keys outlast their job for a while, so those of a job with another token must not be in our way.
        self._prefix = f"/paddle/{given.job_id}/firstfault/{hashlib.sha256(self._secret).hexdigest()[:8]}/"
        self._host, port = ports.split_endpoint((given.master or "").removeprefix("etcd://"), "--master")
        self._roll_call = self._roll_call_at(EtcdStore(self._host, port or 2379))

    def shutdown(self, *, for_all: bool) -> None:
        if for_all:
            self._roll_call.close()

    def _meet(self, me: Node, tell: Tell) -> Call:
        return self._roll_call.meet(_offer(self._job, me, self._host), tell, may_chair=True)

    def _place(self, membership: Membership) -> Placement:
        return _place(self._job, membership)
