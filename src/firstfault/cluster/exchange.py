"""Keeps this node's keys in the store, and its peers' keys here. Its own threads do so, since a store can block."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.api import Membership
from firstfault.cluster.channel import Channel
from firstfault.cluster.messages import Decision, Findings, NodeState, Observations, Report, StackReply
from firstfault.cluster.peer import Peer
from firstfault.cluster.presence import Presence, Reach, knock
from firstfault.events.status import NodeStatus

_POSTS: dict[str, Any] = {
    "notices": tuple[tuple[int, str], ...],
    "status": tuple[NodeStatus, ...],
    "stacks": StackReply,
    "observations": Observations,
    "findings": Findings,
    "report": Report,
    "decision": Decision,
}
_MISSED_BEATS = 3
_KNOCKS_AT_ONCE = 64


class Exchange:
    def __init__(self, membership: Membership, channel: Channel, presence: Presence | None) -> None:
        nodes = membership.nodes
        self._own, self._channel, self._presence = nodes[membership.index], channel, presence
        self.beat = min(max(1.0, len(nodes) / 256), 5.0)  # so that the store takes a few hundred a second at most
        self._hurried_pause = min(max(0.03, len(nodes) / 500), self.beat / 2)
        # The host of the store leads, since the others could not go on talking without it anyway.
        order = sorted(range(len(nodes)), key=lambda index: not nodes[index].hosts_store)
        self.peers = [Peer(index, nodes[index]) for index in order if index != membership.index]
        self._seniors = self.peers[: order.index(membership.index)]
        self.state = NodeState()
        self._written: NodeState | None = None
        self._outbox: dict[str, object] = {}
        self._lock, self._wake, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._hurry_until = 0.0
        self._written_at = self._answered_at = time.monotonic()
        self._watched: set[Peer] = set()
        self._knocks_get_through = False

    def start(self, changed: Callable[[], None]) -> None:
        """`changed` is called after each read, and twice a beat whether or not the store answers."""
        for name, target in (("exchange", self._exchange_forever), ("presence", self._knock_forever)):
            threading.Thread(target=target, args=(changed,), name=name, daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        if self._presence:
            self._presence.close()

    @property
    def leader(self) -> Peer | None:
        """The first node that still takes part, or that has decided. None if this one leads, or is left alone."""
        seniors = self._seniors[:1] if self.store_is_gone else self._seniors
        return next((peer for peer in seniors if peer.takes_part or peer.state.over or "decision" in peer.posts), None)

    @property
    def is_first(self) -> bool:
        """Of the nodes that are left, whether or not they can still talk."""
        return not any(peer.takes_part for peer in self._seniors)

    @property
    def store_silence(self) -> float:
        return time.monotonic() - self._answered_at

    @property
    def store_is_down(self) -> bool:
        return self.store_silence > 2 * self.beat

    @property
    def store_is_gone(self) -> bool:
        return any(peer.node.hosts_store and not peer.takes_part for peer in self.peers[:1])

    @property
    def all_written(self) -> bool:
        return self._written is self.state and not self._outbox

    def watched(self) -> list[Peer]:
        """A leader reads all. The others read as far as the first node that could lead and is heard from."""
        if self.store_is_gone:
            return []
        peers = self._seniors if self.leader else self.peers
        last = next((at for at, peer in enumerate(self._seniors) if peer.takes_part and not peer.silent), len(peers))
        return peers[: last + 1]

    def update(self, **fields: Any) -> None:
        with self._lock:
            if (state := replace(self.state, **fields)) != self.state:
                self.state = state
                self._wake.set()

    def post(self, name: str, value: object) -> None:
        with self._lock:
            self._outbox[name] = value
        self._wake.set()

    def hurry(self, seconds: float) -> None:
        self._hurry_until = max(self._hurry_until, time.monotonic() + seconds)
        self._wake.set()

    def _exchange_forever(self, changed: Callable[[], None]) -> None:
        while not self._closed.is_set():
            self._wake.clear()
            hurried = time.monotonic() < self._hurry_until or self.state.stop is not None
            try:
                self._write(hurried)
                self._read()
                self._answered_at = time.monotonic()
            except Exception as error:  # if this thread ended, the node would look dead
                log.swallowed(error)
                self._closed.wait(self.beat / 4)
            changed()
            self._wake.wait(self._hurried_pause if hurried else self.beat / 2)

    def _write(self, hurried: bool) -> None:
        """A post comes before the state that names it. Hurried heartbeats let the others measure our clock."""
        for name, value in list(self._outbox.items()):
            with log.suppress(OSError):  # one that the store refuses must not stop the heartbeat
                self._channel.put(f"{self._own.part}/{name}", value)
                self.update(posts=self.state.posts | {name: time.time_ns()})
                with self._lock:
                    if self._outbox[name] is value:
                        del self._outbox[name]
        state = replace(self.state, left=False) if self._outbox and self.state.left else self.state
        if state is not self._written or hurried or time.monotonic() - self._written_at >= 0.9 * self.beat:
            self._channel.put(f"{self._own.part}/state", replace(state, time=time.time()))
            self._written, self._written_at = state, time.monotonic()

    def _read(self) -> None:
        peers = [peer for peer in self.watched() if not (peer.state.left or peer.given_up)]
        for peer in set(peers) - self._watched:  # it was not silent before we listened
            peer.heard_at = time.monotonic()
        self._watched, asked_at = set(peers), time.time()
        states = self._channel.get([f"{peer.node.part}/state" for peer in peers], NodeState)
        for name, kind in _POSTS.items():  # first, so that no state is seen without the posts that it names
            new = {
                peer: state.posts[name]
                for peer, state in zip(peers, states, strict=True)
                if state and name in state.posts and state.posts[name] != peer.versions.get(name)
                if peer.state.time or peer.node.address or not state.left
            }
            for peer, value in zip(
                new, self._channel.get([f"{one.node.part}/{name}" for one in new], kind), strict=True
            ):
                if value is not None:
                    peer.posts[name], peer.versions[name] = value, new[peer]
        for peer, state in zip(peers, states, strict=True):
            peer.hear(state, asked_at)

    def _knock_forever(self, changed: Callable[[], None]) -> None:
        if self._presence:
            far = sorted(self.watched(), key=lambda peer: peer.node.address == self._own.address)
            self._knocks_get_through = any(_knock(peer) == "alive" for peer in far[:2])
        with ThreadPoolExecutor(_KNOCKS_AT_ONCE, "knock") as pool:
            while not self._closed.wait(self.beat / 2):
                if self._presence:
                    self._presence.clear_backlog()
                quiet = [peer for peer in self.watched() if peer.takes_part and peer.silence > 1.5 * self.beat]
                with log.suppress(RuntimeError):  # the job has used up the limit on processes
                    self._examine(quiet, pool)
                changed()

    def _examine(self, quiet: Sequence[Peer], pool: ThreadPoolExecutor) -> None:
        heard = [peer.heard_at for peer in quiet]
        reaches = pool.map(_knock, quiet) if self._knocks_get_through else [None] * len(quiet)
        for peer, heard_at, reach in zip(quiet, heard, reaches, strict=True):
            if reach == "gone" and not self._would_have_told(peer):
                reach = "alive"
            if peer.heard_at == heard_at and (reach == "gone" or peer.silence > _MISSED_BEATS * self.beat):
                since = peer.unreachable_since or time.monotonic() - min(peer.silence, 2 * _MISSED_BEATS * self.beat)
                peer.vanished = reach == "gone" and (peer.vanished or not peer.silent)
                peer.silent, peer.reach = True, reach
                peer.unreachable_since = None if reach == "alive" else since

    def _would_have_told(self, peer: Peer) -> bool:
        """A launcher that ends in order says so first, but only a store that answers lets us hear it."""
        return peer.node.hosts_store or self.store_silence < self.beat


def _knock(peer: Peer) -> Reach:
    return knock(peer.node.address, peer.node.presence)
