"""Paddle's own way of meeting at a master, for a job in which some nodes run its launcher."""

from __future__ import annotations

import math
import time

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.api import Membership
from firstfault.cluster.messages import Count, Node
from firstfault.cluster.stores.paddle_master import MasterStore
from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers.paddle import PaddleJob
from firstfault.rendezvous import roster
from firstfault.rendezvous.api import RendezvousError, RendezvousParameters, Tell

_POLL = 0.5  # as Paddle's


class _Card(Struct, frozen=True, kw_only=True):
    name: str = ""
    rank: int = -1
    dtype: str = ""
    replicas: Count = 0
    candidate: str = ""
    endpoints: str = ""
    servers: tuple[str, ...] = ()
    trainers: tuple[str, ...] = ()
    gloo_port: int = 0


def prefix(job: PaddleJob) -> str:
    return f"/{job.spec.meeting.job_id}/info"


def meet(
    store: MasterStore, job: PaddleJob, me: Node, parameters: RendezvousParameters, tell: Tell, hosting: bool
) -> Membership:
    """Each node posts itself, and reads all until there are enough."""
    rank = -1 if me.rank is None else me.rank
    name = "aaaaaa" if hosting and rank < 0 else job.pod  # Paddle gives the host the first name there is
    if addresses.is_loopback(me.address):
        me = replace(me, address=addresses.candidates(None)[0])
    deadline = time.monotonic() + (parameters.timeout or math.inf)
    while True:
        try:
            store.post_card(f"{prefix(job)}/{name}/{rank}", msgspec.json.encode(_card(job, me, rank)))
            nodes = [node for _, text in sorted(store.cards(prefix(job)).items()) if (node := _node(text))]
        except OSError as error:
            state = RendezvousFailed(obstacle="unreachable", text=error.strerror or str(error))
        else:
            parts = [node.part for node in roster.in_order(nodes, parameters)]
            if len(nodes) == parameters.max_nodes and job.pod in parts:
                time.sleep(2 * _POLL if hosting else 0)  # a short job must not end before the others have read it too
                return Membership(tuple(roster.in_order(nodes, parameters)), parts.index(job.pod))
            state = roster.absence(nodes, parameters)
        tell(state := replace(state, place=store.place))
        if time.monotonic() > deadline:
            raise RendezvousError(state)
        time.sleep(_POLL)


def _card(job: PaddleJob, me: Node, rank: int) -> _Card:
    first, *own = (f"{me.address}:{port}" for port in me.ports)
    return _Card(
        name=job.pod,
        rank=rank,
        dtype=job.spec.devices.kind or "cpu",
        replicas=me.workers,
        candidate=first,
        endpoints=",".join(own[: me.workers]),
        trainers=tuple(own[: me.workers]),
        servers=tuple(own[me.workers :]),
        gloo_port=me.ports[0],
    )


def _node(text: str) -> Node | None:
    with log.suppress(msgspec.DecodeError, RecursionError):
        card = msgspec.json.decode(text, type=_Card)
        own = card.trainers or tuple(filter(None, card.endpoints.split(",")))
        first = card.candidate or f":{card.gloo_port}"
        address = (*own, *card.servers, first)[0].rpartition(":")[0]
        fields = {
            "part": card.name,
            "host": address,
            "address": address,
            "rank": card.rank if card.rank >= 0 else None,
            "workers": len(own),
            "servers": len(card.servers),
            "ports": [endpoint.rpartition(":")[2] for endpoint in (first, *own, *card.servers)],
        }
        return msgspec.convert(fields, Node, strict=False) if own or card.servers else None
    return None
