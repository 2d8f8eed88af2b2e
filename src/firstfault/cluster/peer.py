"""Another node, as far as this one has read of it."""

from __future__ import annotations

import time
from collections import deque
from typing import Any

from firstfault.cluster.messages import Node, NodeState
from firstfault.cluster.presence import Reach

_FIRST_WORD = 3.0  # seconds, after which a task that has never written is taken not to run under us
_LATENCY = 0.1  # seconds from the writing of a state to its reading, at the best of times on a busy machine


class Peer:
    def __init__(self, index: int, node: Node) -> None:
        self.index, self.node = index, node
        self.state = NodeState()
        self.posts: dict[str, Any] = {}
        self.versions: dict[str, int] = {}  # of those posts
        self.heard_at = time.monotonic()
        self.silent = False  # it has missed several heartbeats
        self.reach: Reach | None = None  # while it is silent; None if knocking tells nothing
        self.unreachable_since: float | None = None
        self.vanished = False  # it was gone as soon as it fell silent, and not only after it had been cut off
        self.outlived = False  # the job went on long after it fell silent
        self.given_up = False
        self._read_at = 0.0
        self._offsets: deque[tuple[float, float]] = deque(maxlen=64)  # the least and the most that we are ahead

    @property
    def silence(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def takes_part(self) -> bool:
        never_came = not (self.node.address or self.state.time) and self.silence > _FIRST_WORD
        drained = self.reach == "gone" and not self.needed
        return not (self.given_up or self.state.left or never_came or drained)

    @property
    def needed(self) -> bool:
        """Whether its loss would be a fault."""
        finished = self.state.succeeded and not self.node.servers
        return not (finished or self.state.left or self.given_up or "report" in self.posts)

    @property
    def clock_ahead(self) -> float:
        """Of ours over its. Clocks that may agree are taken to, since NTP does better than polling can."""
        offsets = list(self._offsets) or [(0.0, 0.0)]
        least, most = max(low for low, _ in offsets), min(high for _, high in offsets)
        return 0.0 if 0 <= most <= _LATENCY or least <= 0 <= most else most

    def hear(self, state: NodeState | None, asked_at: float) -> None:
        """What a read that began at that time found. A new state was written since the read before it."""
        before, self._read_at = self._read_at, asked_at
        # The tasks of a step share a folder, in which an earlier command of that step may have left its last state.
        leftover = state and state.left and not (self.node.address or self.state.time)
        if state and state != self.state and not leftover:
            self._offsets.append((before - state.time, time.time() - state.time))
            self.state, self.heard_at = state, time.monotonic()
            self.silent, self.reach, self.unreachable_since, self.outlived = False, None, None, False
