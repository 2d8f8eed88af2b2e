"""Who has arrived and who has not, whether they fit together, and in what order they stand."""

from __future__ import annotations

import ipaddress
import os
from collections.abc import Collection, Sequence

from msgspec.structs import replace

from firstfault.cluster.messages import Node
from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.rendezvous.api import RendezvousParameters

_MOST_NAMED = 8


def absence(nodes: Collection[Node], parameters: RendezvousParameters) -> RendezvousFailed:
    taken, hosts = {node.rank for node in nodes}, parameters.hosts
    absent = () if None in taken else tuple(rank for rank in range(parameters.min_nodes) if rank not in taken)
    return RendezvousFailed(
        obstacle="absent",
        expected=parameters.min_nodes,
        most=parameters.max_nodes,
        arrived=len(nodes),
        hosts=tuple(node.host for node in nodes)[:_MOST_NAMED],
        absent=absent,
        absent_hosts=tuple(hosts[rank] for rank in absent[:_MOST_NAMED] if rank < len(hosts)),
    )


def conflict(node: Node, other: Node) -> RendezvousFailed | None:
    """Between a node that arrives and one before it."""
    pair = (other.host, node.host)
    if other.size != node.size:
        sizes = ", ".join(f"{one.host}: --nnodes {_size(one)}" for one in (other, node))
        return RendezvousFailed(obstacle="size-differs", hosts=pair, text=sizes)
    if node.rank is not None and other.rank == node.rank:
        return RendezvousFailed(obstacle="rank-taken", hosts=pair, text=str(node.rank))
    return None


def why_turned_away(node: Node, refusal: RendezvousFailed) -> str:
    flag = f"--nnodes {_size(node)}" if refusal.obstacle == "size-differs" else f"--node-rank {node.rank}"
    return f"{node.host} ({flag})"


def related(nodes: Collection[Node], parameters: RendezvousParameters) -> bool:
    """Whether they are known to be one job, and not two that came to one address with the default id."""
    steps, scripts = {node.step for node in nodes}, {node.script for node in nodes}
    named = parameters.job_id or os.environ.get("FIRSTFAULT_TOKEN")
    return bool(named) or len(scripts) == 1 or (len(steps) == 1 and "" not in steps)


def in_order(nodes: Collection[Node], parameters: RendezvousParameters) -> list[Node]:
    """By the ranks that they ask for; the rest fill the gaps in the order given."""
    if parameters.by_address:
        return sorted(nodes, key=_address_order)
    ordered = [node for node in nodes if node.rank is None]
    for node in sorted((node for node in nodes if node.rank is not None), key=lambda node: node.rank or 0):
        ordered.insert(node.rank or 0, node)
    return ordered


def seen_from(node: Node, other: Node) -> Node:
    """A node that reaches the store by loopback takes the address by which it reaches the other."""
    if addresses.is_loopback(node.address) and not addresses.is_loopback(other.address):
        return replace(node, address=addresses.route_to(other.address) or node.address)
    return node


def finish(seated: Sequence[Node], parameters: RendezvousParameters) -> tuple[Node, ...]:
    """The roster, from the chair and those seated after it. Loopback addresses stay only if all are."""
    far = next((node for node in seated if not addresses.is_loopback(node.address)), seated[0])
    job = next((node.job for node in seated if node.job), f"job-{os.urandom(8).hex()}")
    return tuple(in_order([replace(seen_from(node, far), job=job) for node in seated], parameters))


def _size(node: Node) -> str:
    return ":".join(map(str, dict.fromkeys(node.size)))


def _address_order(node: Node) -> tuple[int, str]:
    try:
        return int(ipaddress.ip_address(node.address)), ""
    except ValueError:
        return 0, node.address
