"""What the roll call showed: other nodes' faults, versions that differ, and links that fail or lag."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault import redact, units
from firstfault.checklist import Item, Values
from firstfault.language import Lang, tr

_SLOWER = 5  # times, than the job's good links
_FAST_ENOUGH = 300 << 20  # bytes a second; above this, one TCP stream from Python measures the CPU
_MOST_SHOWN = 4
_MOST_PROBLEMS = 8

Pair = tuple[int, int]  # from one node to another


class Card(Struct, frozen=True, kw_only=True):
    """What a node tells the others about itself."""

    host: str
    address: str | None  # None for the one by which it reaches rank 0
    fit: bool  # to try the all-reduce
    versions: dict[str, str]
    problems: tuple[Item, ...]


class Link(Struct, frozen=True):
    to: int
    speed: float
    error: str


class Node(Card, frozen=True, kw_only=True):
    rank: int  # its first
    ranks: int
    links: tuple[Link, ...]

    def holds(self, rank: int) -> bool:
        return self.rank <= rank < self.rank + self.ranks


def shareable(items: Sequence[Item]) -> tuple[Item, ...]:
    """Failures first, and few enough for one bounded message."""
    problems = sorted((item for item in items if item.is_problem), key=lambda item: item.status != "fail")
    masked = redact.data(problems[:_MOST_PROBLEMS])
    return tuple(replace(item, summary=item.summary[:400], evidence=()) for item in masked)


def read(path: Path) -> list[Node]:
    """Empty if the roll call did not end."""
    try:
        roll = msgspec.json.decode(path.read_bytes(), type=list[Node])
    except (OSError, msgspec.DecodeError):
        return []
    names = Counter(node.host for node in roll)  # containers may all have one name
    return [replace(it, host=f"{it.host}#{n}") if names[it.host] > 1 else it for n, it in enumerate(roll)]


def items(roll: Sequence[Node], own_ranks: Collection[int], framework: str, lang: Lang) -> Iterator[Item]:
    yield from _others_problems([node for node in roll if node.rank not in own_ranks], lang)
    if len(roll) > 1:
        yield from _versions(roll, framework, lang)
        yield from _links(roll, lang)


def _others_problems(others: Sequence[Node], lang: Lang) -> Iterator[Item]:
    """One item for each kind, however many nodes have it."""
    kinds: dict[tuple[str, str, str | None], list[tuple[str, Item]]] = {}
    for node in others:
        for item in node.problems:
            kinds.setdefault((item.name, item.status, item.id), []).append((node.host, item))
    for found in kinds.values():
        hosts, item = tuple(dict.fromkeys(host for host, _ in found)), found[0][1]
        summary = tr(lang, f"on {_listed(hosts)}: ", f"{_listed(hosts)} 上：") + item.summary
        yield replace(item, summary=summary, hosts=hosts)


def _versions(roll: Sequence[Node], framework: str, lang: Lang) -> Iterator[Item]:
    same = {}
    differing = False
    for what in dict.fromkeys(what for node in roll for what in node.versions):
        groups: dict[str, list[str]] = {}
        for node in roll:
            if version := node.versions.get(what):  # a node that could not tell has already said why
                groups.setdefault(version, []).append(node.host)
        if len(groups) == 1:
            same[what] = next(iter(groups))
        elif groups:
            differing = True
            ordered = sorted(groups.items(), key=lambda group: -len(group[1]))
            parts = [tr(lang, f"{it} on {_listed(hosts)}", f"{_listed(hosts)} 为 {it}") for it, hosts in ordered[:3]]
            summary = tr(lang, f"{what} differs: {'; '.join(parts)}", f"{what} 不一致：{'；'.join(parts)}")
            odd = tuple(host for _, hosts in ordered[1:] for host in hosts)
            yield Item("versions", "warn", summary, "install.nodes-differ", framework=framework, hosts=odd)
    if not differing:
        listed = ", ".join(f"{what} {version}" for what, version in same.items())
        summary = tr(lang, f"the same on {len(roll)} nodes: {listed}", f"{len(roll)} 个节点一致：{listed}")
        yield Item("versions", "pass", summary, framework=framework)


def _links(roll: Sequence[Node], lang: Lang) -> Iterator[Item]:
    links = {(n, link.to): link for n, node in enumerate(roll) for link in node.links if 0 <= link.to < len(roll)}
    if broken := [pair for pair, link in links.items() if link.error]:
        for culprit, pairs in _blame(broken, links)[:_MOST_SHOWN]:
            source, goal = (roll[end] for end in pairs[0])
            why = links[pairs[0]].error
            en = f"{source.host} cannot reach {goal.host} at {goal.address} ({why})"
            summary = tr(lang, en, f"{source.host} 无法连接 {goal.host}（{goal.address}）：{why}")
            hosts = _hosts(roll, culprit, pairs[0])
            if culprit is not None:
                summary = tr(lang, f"{hosts[0]} is cut off from the rest: ", f"{hosts[0]} 与其他节点不通：") + summary
            values: Values = {"address": goal.address or ""}
            yield Item("links", "fail", summary, "network.peer-unreachable", hosts=hosts, values=values)
    else:
        yield from _speeds(roll, links, lang)


def _speeds(roll: Sequence[Node], links: dict[Pair, Link], lang: Lang) -> Iterator[Item]:
    speeds = sorted(link.speed for link in links.values()) or [0.0]
    good = speeds[len(speeds) * 3 // 4]
    slow = [pair for pair, link in links.items() if link.speed < min(good / _SLOWER, _FAST_ENOUGH)]
    for culprit, pairs in _blame(slow, links)[:_MOST_SHOWN]:
        hosts = _hosts(roll, culprit, pairs[0])
        own, usual = _rate(max(links[pair].speed for pair in pairs)), _rate(good)
        if culprit is None:
            en, zh = f"the link from {hosts[0]} to {hosts[1]} carries", f"{hosts[0]} 到 {hosts[1]} 的链路"
        else:
            en, zh = f"the links of {hosts[0]} carry", f"{hosts[0]} 的链路"
        summary = tr(lang, f"{en} only {own}, and others {usual}", f"{zh}只有 {own}，其他链路为 {usual}")
        yield Item("links", "warn", summary, "network.slow-link", hosts=hosts)
    if not slow:
        rates = _rate(speeds[0]), _rate(speeds[-1])
        en = f"all {len(links)} that were tried work over TCP, at {rates[0]} to {rates[1]}"
        yield Item("links", "pass", tr(lang, en, f"测试的 {len(links)} 条 TCP 链路均正常，{rates[0]} 至 {rates[1]}"))


def _blame(bad: Sequence[Pair], tried: Collection[Pair]) -> list[tuple[int | None, list[Pair]]]:
    """A node, where its links in or its links out are all bad and others are not; else each pair by itself."""
    found: list[tuple[int | None, list[Pair]]] = []
    left = list(bad)
    for end in (0, 1) if len(bad) < len(tried) else ():
        tries, faults = Counter(pair[end] for pair in tried), Counter(pair[end] for pair in left)
        for node in (node for node, count in faults.items() if count == tries[node] > 1):
            if own := [pair for pair in left if pair[end] == node]:
                found.append((node, own))
                left = [pair for pair in left if node not in pair]
    pairs: dict[frozenset[int], list[Pair]] = {}
    for pair in left:
        pairs.setdefault(frozenset(pair), []).append(pair)
    return found + [(None, both) for both in pairs.values()]


def _hosts(roll: Sequence[Node], culprit: int | None, pair: Pair) -> tuple[str, ...]:
    return tuple(roll[end].host for end in (pair if culprit is None else (culprit,)))


def _rate(speed: float) -> str:
    return f"{units.size(speed)}/s"


def _listed(hosts: Sequence[str]) -> str:
    return ", ".join(hosts[:_MOST_SHOWN]) + (f" (+{len(hosts) - _MOST_SHOWN})" if hosts[_MOST_SHOWN:] else "")
