"""A node that reports to the leader, and decides for itself only once the leader is gone."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from firstfault.agent import shutdown
from firstfault.agent.cluster.attempt import COLLECTING, NodeAttempt
from firstfault.agent.cluster.node import Node
from firstfault.agent.cluster.views import Muted
from firstfault.agent.monitors.stall import StallMonitor
from firstfault.events.cluster import Clock
from firstfault.events.stall import packed
from firstfault.events.status import NodeStatus
from firstfault.host import addresses
from firstfault.rendezvous.meeting import Assembly
from firstfault.rendezvous.messages import (
    Collected,
    Decision,
    Idle,
    Look,
    Message,
    Over,
    Say,
    Seen,
    Statuses,
    Stop,
)
from firstfault.rendezvous.peer import Peer
from firstfault.report.safe import printable

_DECIDING = 180.0  # beyond the shutdown timeout
_WITNESSES = 4
_PROBE_TIMEOUT = 2.0
_LAST_WORDS = 45.0


class Follower(NodeAttempt):
    def __init__(self, node: Node, assembly: Assembly) -> None:
        super().__init__(node, assembly)
        self._leader = assembly.peers[assembly.leader]
        self._idle = self._all_collected = self._seen_by_leader = False
        self._decision: Decision | None = None
        self._looking = threading.Lock()

    def settle(self) -> Decision:
        node, context, leader = self._node, self._context, self._assembly.leader
        self._record_clock()
        self._keep_in_touch()
        self._send(node.ledger.report(node.attempt, len(self._assembly.nodes)))
        self._wait(lambda: [leader], context.policy.shutdown_timeout + _DECIDING, self._patience)
        if decision := self._decision:
            node.ledger.keep(node.attempt, decision.reports)
            node.restarts.spent += decision.sequel == "restart"
            return decision
        return self._decide_alone()

    def part(self) -> None:
        """`srun` may kill all tasks as soon as one fails, so the leader gets to print the verdict first."""
        if self._context.shares_console and self._decision and self._decision.sequel == "end":
            self._context.wait_until(lambda: self._leader.ended or self._context.hurried, _LAST_WORDS)
        super().part()

    def _decide_alone(self) -> Decision:
        assembly, context = self._assembly, self._context
        self._give_up_unreachable([assembly.leader])
        # All that are left come to the same verdict, so the first of them speaks for the job.
        context.echoes = bool(self._lost) and assembly.index != int(assembly.leader == 0)
        if not self._lost or context.told_to_stop:
            return self._node.ledger.conclude()
        if (sequel := self._sequel((), ())) == "end":
            return self._node.ledger.conclude()
        if sequel == "regroup":
            self.group.notify(self._regrouping(self._lost))
        self._fence()
        return Decision(sequel=sequel)

    def _under_way(self) -> None:
        self._record_clock()
        self.group.monitors.add("stall", lambda live: StallMonitor(Muted(live, self._wants_snapshot)))
        super()._under_way()

    def _wants_snapshot(self) -> bool:
        return not self._running and not self._seen_by_leader

    def _over(self) -> bool:
        if self.group.reason or not self._done_here():
            return False
        if not self._idle:
            self._idle = True
            self._send(Idle())
        if self._awaited and self._can_be_left(self._assembly.leader):
            self._warn_left(self._assembly.leader)
            self._awaited = {}
        self._running = bool(self._awaited)
        return not self._running

    def _await_evidence(self) -> None:
        self._send(Stop(self.group.reason or "peer"))
        shutdown.collect(self.group)
        self._send(Collected())
        if not self._context.told_to_stop:
            self._wait(lambda: () if self._all_collected else self._awaited, 2 * COLLECTING, 3 * self._link.beat)

    def _hear(self, index: int, message: Message) -> None:
        match message:
            case Over():
                self._awaited = {}
            case Stop(reason):
                self._seen_by_leader = reason == "hang"
                self.group.must_stop("membership" if reason == "membership" else "peer")
            case Collected():
                self._all_collected = True
            case Decision():
                self._decision, self._awaited = message, {}
            case Say(text) if not self._context.shares_console:
                self.group.notify(printable(text))
            case Statuses(nodes):
                self._publish(_shifted(nodes, self._leader.clock_ahead))
            case Look() if self._looking.acquire(blocking=False):
                threading.Thread(target=self._answer, args=(message,), name="look", daemon=True).start()

    def _hear_stranger(self, peer: Peer, message: Message | None) -> None:
        """A follower listens on no port."""

    def _answer(self, look: Look) -> None:
        states = None
        with self._context.notices.harmless("look"):
            states = packed(self._look(look.deep))
        self._looking.release()
        self._send(Seen(look.number, states or ()))

    def _keep_in_touch(self) -> None:
        if self._awaited and self._leader.silence < self._period:
            self._send(Statuses(_shifted(self._own_status(), -self._leader.clock_ahead)))

    def _is_isolated(self) -> bool:
        nodes = self._assembly.nodes
        near = {nodes[self._assembly.index].address, nodes[self._assembly.leader].address}
        others = [node for node in nodes if node.address not in near and node.ports]
        witnesses = others[:: max(1, len(others) // _WITNESSES)]
        with ThreadPoolExecutor(2 * _WITNESSES) as pool:
            answers = pool.map(lambda node: addresses.answers(node.address, node.ports[0], _PROBE_TIMEOUT), witnesses)
            return bool(witnesses) and not any(answers)

    def _record_clock(self) -> None:
        self.group.record(Clock(ahead=self._leader.clock_ahead))

    def _send(self, message: Message) -> None:
        self._link.send([self._leader], message)


def _shifted(statuses: Iterable[NodeStatus], seconds: float) -> tuple[NodeStatus, ...]:
    return tuple(replace(node, time=node.time + seconds, started=node.started + seconds) for node in statuses)
