"""Launchers gather around their leader, who checks that they agree and tells each its place."""

from __future__ import annotations

import contextlib
import hmac
import os
import resource
import socket
import time
from collections.abc import Iterator
from queue import Empty

from msgspec.structs import replace

from firstfault.events.cluster import RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.rendezvous import attendance
from firstfault.rendezvous.link import Link
from firstfault.rendezvous.meeting import Assembly, NotAssembled, NotNeeded, Plan, Tell
from firstfault.rendezvous.messages import (
    PROTOCOL,
    Door,
    Greeting,
    Join,
    Message,
    Node,
    Over,
    Roster,
    Standby,
    Waiting,
)
from firstfault.rendezvous.peer import Peer

_POLL = 0.25
_DIAL_TIMEOUT = 3.0
_GREETING_TIMEOUT = 5.0
_DEAD = 30.0  # seconds of silence from a machine that had arrived
_LINGER = 5.0  # after a conflict, for the nodes still on their way to hear of it
_SPARE_FILES = 512


def admits(plan: Plan, link: Link, peer: Peer, message: Message | None) -> Node | None:
    """The node, if this is a launcher of our job introducing itself. Any other stranger is sent away."""
    if peer.trusted or message is None:
        return None
    if not isinstance(message, Join):
        link.drop(peer)
    elif not hmac.compare_digest(message.token.encode(), plan.token.encode()):
        link.send([peer], Waiting(RendezvousFailed(obstacle="other-job"), final=True))
    else:
        peer.trusted = True
        return message.node
    return None


def lead(door: Door, me: Node, plan: Plan, tell: Tell, *, stay_open: bool = False) -> Assembly:
    """Listen at the first free port of the door. Unless it is to stay open, the port is free again on return."""
    _allow_files(plan.max_nodes + _SPARE_FILES)
    listener = _listener(door)
    port = listener.getsockname()[1]
    with _link(plan) as link:
        link.listen(listener)
        guests = _Reception(link, door.addresses[0], port, me, plan).wait(tell)
        link.open_back_door(guests)  # while the front one is open, so that it gets another port
        if not stay_open:
            link.stop_listening()
        nodes = attendance.in_order(_with_addresses(me, guests), plan)
        indices = {node.part: index for index, node in enumerate(nodes)}
        link.send(guests, Roster(tuple(nodes), indices[me.part]))
        peers = {indices[node.part]: peer for peer, node in guests.items()}
        return Assembly(tuple(nodes), indices[me.part], indices[me.part], link, peers, port)


def follow(door: Door, me: Node, plan: Plan, tell: Tell) -> Assembly:
    """Try until the leader lets us in, or the time is up."""
    deadline, pause = time.monotonic() + plan.timeout, 0.05
    while isinstance(outcome := knock(door, me, plan, tell), RendezvousFailed):
        tell(outcome)
        if time.monotonic() > deadline:
            raise NotAssembled(outcome)
        time.sleep(pause := min(pause * 1.3, plan.beat))
    return outcome


def knock(door: Door, me: Node, plan: Plan, tell: Tell) -> Assembly | RendezvousFailed:
    """Try each address once. If a leader answers, wait with it for as long as it does."""
    failures = []
    for host, port in ((host, port) for host in door.addresses for port in door.ports):
        place = addresses.endpoint(host, port)
        try:
            with _link(plan) as link:
                return _visit(link, link.dial(host, port, _DIAL_TIMEOUT), port, me, plan, tell)
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or str(error)
            failures.append(RendezvousFailed(obstacle="unreachable", place=place, text=why))
        except NotAssembled as refusal:
            if refusal.state.obstacle != "other-job":
                raise
            failures.insert(0, replace(refusal.state, place=place))
    if failures[0].obstacle == "other-job" and len(failures) == 1:
        raise NotAssembled(failures[0])
    return failures[0]


def _visit(link: Link, leader: Peer, port: int, me: Node, plan: Plan, tell: Tell) -> Assembly:
    while leader.unreachable_for < _DEAD:
        try:
            _, message = link.mail.get(timeout=_POLL)
        except Empty:
            if not leader.trusted and leader.age > _GREETING_TIMEOUT:
                raise ConnectionError("what listens there is not a firstfault launcher") from None
            continue
        match message:
            case Greeting(protocol) if protocol == PROTOCOL:
                leader.trusted = True
                link.send([leader], Join(plan.token, me))
            case Greeting():
                raise ConnectionError("the launcher there is of another version of firstfault")
            case Waiting(state, final=True):
                raise NotAssembled(state)
            case Waiting(state):
                tell(state)
            case Standby():
                tell(
                    RendezvousFailed(
                        obstacle="absent", expected=plan.min_nodes, most=plan.max_nodes, arrived=plan.max_nodes
                    )
                )
            case Over():
                raise NotNeeded
            case Roster(nodes, at) if at < len(nodes) and me.part in (parts := [node.part for node in nodes]):
                return Assembly(nodes, parts.index(me.part), at, link, {at: leader}, port)
            case None:
                raise ConnectionError("the connection was closed")
    raise TimeoutError("it has stopped answering")


class _Reception:
    def __init__(self, link: Link, host: str, port: int, me: Node, plan: Plan) -> None:
        self._link, self._me, self._plan = link, me, plan
        self._host, self._port = host, port
        self._place = addresses.endpoint(host, port)
        self._guests: dict[Peer, Node] = {}
        self._changed_at = time.monotonic()
        self._refusal: RendezvousFailed | None = None
        # A node that leads only because it was given no node rank would wait here for ever, as would the real leader.
        self._doubtful = not addresses.is_own(host)

    def wait(self, tell: Tell) -> dict[Peer, Node]:
        deadline, reviewed_at = time.monotonic() + self._plan.timeout, time.monotonic() - 0.5
        while not (self._refusal or self._complete()):
            if (now := time.monotonic()) > deadline:
                if self._count >= self._plan.min_nodes:
                    break
                self._give_up(self._absence())
            if now - reviewed_at > self._plan.beat:
                reviewed_at = now
                self._review(tell)
            self._take_mail()
        if self._refusal:
            self._linger(self._refusal)
        return self._guests

    @property
    def _count(self) -> int:
        return len(self._guests) + 1

    def _complete(self) -> bool:
        quiet = time.monotonic() - self._changed_at >= self._plan.last_call
        return self._count >= self._plan.max_nodes or (self._count >= self._plan.min_nodes and quiet)

    def _absence(self) -> RendezvousFailed:
        return attendance.absence([self._me, *self._guests.values()], self._plan, self._place)

    def _review(self, tell: Tell) -> None:
        for peer in self._guests:
            if peer.unreachable_for > _DEAD:
                self._link.drop(peer)
        tell(state := self._absence())
        self._link.send(self._guests, Waiting(state))
        if self._doubtful:
            with contextlib.suppress(OSError, UnicodeError):
                self._link.dial(self._host, self._port, _POLL)

    def _take_mail(self) -> None:
        try:
            peer, message = self._link.mail.get(timeout=_POLL)
        except Empty:
            return
        if peer.dialled:
            self._hear_rival(peer, message)
        elif message is None:
            self._guests.pop(peer, None)
        elif node := admits(self._plan, self._link, peer, message):
            self._seat(peer, node)

    def _hear_rival(self, peer: Peer, message: Message | None) -> None:
        self._doubtful = False
        if isinstance(message, Greeting):
            self._link.send([peer], Join(self._plan.token, self._me))
        elif isinstance(message, Waiting) and message.final and message.state.obstacle != "other-job":
            self._refusal = message.state

    def _seat(self, peer: Peer, node: Node) -> None:
        if node.part == self._me.part:  # the address is ours after all, behind a proxy or a service
            self._link.drop(peer)
            return
        for other, earlier in list(self._guests.items()):
            replaced = node.rank is not None and earlier.rank == node.rank and other.quiet
            if earlier.part == node.part or replaced:
                self._link.drop(other)
                del self._guests[other]
        self._refusal = self._refusal or attendance.conflict(node, [self._me, *self._guests.values()], self._place)
        self._guests[peer] = node
        self._changed_at = time.monotonic()

    def _linger(self, refusal: RendezvousFailed) -> None:
        deadline = time.monotonic() + _LINGER
        expected = max(node.size[1] for node in (self._me, *self._guests.values()))
        while self._count < expected and time.monotonic() < deadline:
            self._take_mail()
        self._give_up(refusal)

    def _give_up(self, state: RendezvousFailed) -> None:
        self._link.send(self._guests, Waiting(state, final=True))
        raise NotAssembled(state)


def _with_addresses(me: Node, guests: dict[Peer, Node]) -> list[Node]:
    """Each node is known by an address that has just carried a connection, and by loopback only if all are."""
    seen_as = [peer.own_address for peer in guests]
    own = next((address for address in seen_as if not addresses.is_loopback(address)), "127.0.0.1")
    spread = not addresses.is_loopback(own)

    def located(node: Node, seen: str) -> Node:
        usable = (one for one in (node.address, seen) if one and not (spread and addresses.is_loopback(one)))
        return replace(node, address=next(usable, own))

    job = next((node.job for node in (me, *guests.values()) if node.job), f"job-{os.urandom(8).hex()}")
    return [located(replace(me, job=job), own), *(located(node, peer.address) for peer, node in guests.items())]


def _listener(door: Door) -> socket.socket:
    for port in door.ports:
        try:
            return ports.listen(port)
        except OSError as error:
            why = error.strerror or ""
    place = addresses.endpoint(door.addresses[0], door.ports[0])
    raise NotAssembled(RendezvousFailed(obstacle="port-taken", place=place, text=why))


@contextlib.contextmanager
def _link(plan: Plan) -> Iterator[Link]:
    """Closed only if the gathering fails."""
    link = Link(plan.beat)
    try:
        yield link
    except BaseException:
        link.close()
        raise


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (count if hard < 0 else min(count, hard), hard))
