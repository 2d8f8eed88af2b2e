"""Readings on their way to the leader, and its findings on their way back.

The first few nodes forward their readings, so that the leader compares ranks across nodes. Every other node examines
its own ranks and sends what it finds, which is rare. That bounds each node's traffic and the leader's work.
"""

from __future__ import annotations

import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from firstfault import redact
from firstfault.cluster.api import Membership, TrainingLink
from firstfault.cluster.exchange import Exchange
from firstfault.cluster.messages import Findings, Observations
from firstfault.cluster.peer import Peer
from firstfault.events.training import Finding, Reading
from firstfault.record import codec

FORWARDING_NODES = 32
_BACKLOG = 2 << 20  # bytes of readings that the leader has not taken; a node with more goes over to sending findings
_MOST_FINDINGS = 32
# Heartbeats.
_SETTLING, _LAST_READINGS, _LAST_FINDINGS, _LONGEST_LAG, _PATIENCE = 4, 3, 5, 10, 30
_POLL = 0.02  # seconds


class StoreTrainingLink(TrainingLink):
    def __init__(self, membership: Membership, exchange: Exchange) -> None:
        self._index, self._exchange = membership.index, exchange
        self.settling = exchange.beat * (_SETTLING if len(membership.nodes) > FORWARDING_NODES else 1)
        # A later leader would lack the readings of the first steps.
        self._forwards_to = exchange.leader if membership.index < FORWARDING_NODES else None
        self._first = 0
        self._backlog: list[str] = []
        self._sent: object = self._forwards_to is not None, []
        self._waiting: defaultdict[int, deque[Reading]] = defaultdict(deque)  # by node
        self._heard: dict[int, float | None] = {}  # the `until` of each node's latest post
        self._published = Findings()
        self._lock = threading.Lock()  # under `watch`, the monitors of two attempts overlap

    @property
    def follows(self) -> bool:
        leader = self._exchange.leader
        return bool(leader and not self._exchange.state.left and leader.silence < _PATIENCE * self._exchange.beat)

    def expect_readings(self) -> None:
        self._exchange.update(trains=True)

    def masked(self, readings: Sequence[Reading]) -> Sequence[Reading]:
        return redact.data(list(readings))

    def send(self, readings: Sequence[Reading], findings: Sequence[Finding], *, last: bool) -> None:
        exchange = self._exchange
        with self._lock:
            forwards = self._forward(readings)
            # A check names the origin of a NaN only once, so it would not correct itself for readings that came late.
            own = tuple(one for one in findings if one.family == "numerics" or not forwards)[:_MOST_FINDINGS]
            gist = forwards, [(finding.id, finding.subject, finding.rank) for finding in own]
            is_news, self._sent = gist != self._sent, gist
            until = time.time() if forwards and not last else None
            post = Observations(first=self._first, readings=tuple(self._backlog), until=until, findings=own, last=last)
        trains = exchange.state.trains or bool(forwards and exchange.leader and exchange.leader.state.trains)
        if is_news or (trains and (forwards or last)):
            exchange.post("observations", post)

    def receive(self, own: Sequence[Reading], *, last: bool) -> tuple[Sequence[Reading], Sequence[Finding]]:
        """A check that heard some ranks far ahead of others would give up comparing them."""
        exchange = self._exchange
        findings: list[Finding] = []
        with self._lock:
            self._waiting[self._index] += own
            taken = dict(exchange.state.taken)
            for peer in exchange.peers:
                if post := _observations(peer):
                    findings += post.findings
                    self._heard[peer.index] = post.until
                    if 0 <= (known := taken.get(peer.index, 0) - post.first) < len(post.readings):
                        self._waiting[peer.index] += _decoded(post.readings[known:], peer.clock_ahead)
                        taken[peer.index] = post.first + len(post.readings)
            if taken:
                exchange.update(taken=taken, trains=True)
            until = math.inf if last else self._heard_until()
            readings = []
            for waiting in self._waiting.values():
                while waiting and (waiting[0].time or 0.0) <= until:
                    readings.append(waiting.popleft())
        return readings, findings

    def publish(self, findings: Sequence[Finding], *, last: bool) -> None:
        awaited = last and any(peer.state.trains for peer in self._exchange.peers)
        post = Findings(tuple(findings[:_MOST_FINDINGS]), last=awaited or (last and self._exchange.state.trains))
        if post != self._published:
            self._published = post
            self._exchange.post("findings", redact.data(post))

    def published(self) -> Sequence[Finding]:
        leaders = (peer for peer in self._exchange.peers if "findings" in peer.posts)
        return next((peer.posts["findings"].findings for peer in reversed(list(leaders))), ())

    def await_followers(self, *, hurried: bool) -> None:
        def owes(peer: Peer) -> bool:
            post = _observations(peer)
            return peer.state.trains and peer.takes_part and not peer.silent and not (post and post.last)

        self._wait(lambda: not any(map(owes, self._exchange.watched())), 1 if hurried else _LAST_READINGS)

    def await_leader(self) -> None:
        leader = self._exchange.leader

        def done() -> bool:
            if not leader or leader.silent or not leader.takes_part or leader.posts.get("findings", Findings()).last:
                return True
            return not (leader.state.succeeded and (leader.state.trains or self._exchange.state.trains))

        self._wait(done, _LAST_FINDINGS)

    def _heard_until(self) -> float:
        times = [math.inf]
        for peer in self._exchange.peers:
            if peer.index < FORWARDING_NODES and peer.takes_part and not peer.silent:
                until = self._heard.get(peer.index, 0.0)
                times += [] if until is None else [until + peer.clock_ahead]
        return max(min(times), time.time() - _LONGEST_LAG * self._exchange.beat)

    def _forward(self, readings: Sequence[Reading]) -> bool:
        leader = self._forwards_to
        if leader and leader is self._exchange.leader:
            taken = max(leader.state.taken.get(self._index, 0), self._first)
            self._backlog = self._backlog[taken - self._first :] + [codec.encode(one).decode() for one in readings]
            self._first = taken
            if sum(map(len, self._backlog)) <= _BACKLOG:
                return True
        self._forwards_to, self._backlog = None, []
        return False

    def _wait(self, done: Callable[[], bool], beats: int) -> None:
        deadline = time.monotonic() + beats * self._exchange.beat
        if not done():
            self._exchange.hurry(beats * self._exchange.beat)
        while not done() and not self._exchange.store_is_down and time.monotonic() < deadline:
            time.sleep(_POLL)


def _decoded(lines: Sequence[str], ahead: float) -> list[Reading]:
    events = codec.decode("".join(lines).encode())
    return [replace(one, time=one.time and one.time + ahead) for one in events if isinstance(one, Reading)]


def _observations(peer: Peer) -> Observations | None:
    post: Observations | None = peer.posts.get("observations")
    return post
