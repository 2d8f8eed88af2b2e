"""Who has arrived, who has not, and whether those present agree."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection

from firstfault.events.cluster import RendezvousFailed
from firstfault.rendezvous.meeting import Plan
from firstfault.rendezvous.messages import Node

MOST_NAMED = 8


def absence(nodes: Collection[Node], plan: Plan, place: str) -> RendezvousFailed:
    taken = {node.rank for node in nodes}
    absent = () if None in taken else tuple(rank for rank in range(plan.min_nodes) if rank not in taken)
    return RendezvousFailed(
        obstacle="absent",
        place=place,
        expected=plan.min_nodes,
        most=plan.max_nodes,
        arrived=len(nodes),
        hosts=tuple(node.host for node in nodes)[:MOST_NAMED],
        absent=absent,
        absent_hosts=tuple(plan.hosts[rank] for rank in absent[:MOST_NAMED] if rank < len(plan.hosts)),
    )


def conflict(node: Node, others: Collection[Node], place: str) -> RendezvousFailed | None:
    """Between a node that arrives and those before it."""
    for other in others:
        pair = (other.host, node.host)
        if other.size != node.size:
            sizes = ", ".join(f"{one.host}: --nnodes {_size(one)}" for one in (other, node))
            return RendezvousFailed(obstacle="size-differs", place=place, hosts=pair, text=sizes)
        if node.rank is not None and other.rank == node.rank:
            return RendezvousFailed(obstacle="rank-taken", place=place, hosts=pair, text=str(node.rank))
    return None


def in_order(nodes: Collection[Node], plan: Plan) -> list[Node]:
    """By the ranks that they ask for; the rest fill the gaps in the order given."""
    if plan.by_address:
        return sorted(nodes, key=_address_order)
    ordered = [node for node in nodes if node.rank is None]
    for node in sorted((node for node in nodes if node.rank is not None), key=lambda node: node.rank or 0):
        ordered.insert(node.rank or 0, node)
    return ordered


def _size(node: Node) -> str:
    return ":".join(map(str, dict.fromkeys(node.size)))


def _address_order(node: Node) -> tuple[int, str]:
    try:
        return int(ipaddress.ip_address(node.address)), ""
    except ValueError:
        return 0, node.address
