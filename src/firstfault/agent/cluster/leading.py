"""The node that watches for hangs, judges and decides on behalf of all."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from firstfault.agent import shutdown
from firstfault.agent.cluster import reports
from firstfault.agent.cluster.attempt import COLLECTING, NodeAttempt
from firstfault.agent.cluster.node import Node
from firstfault.agent.cluster.views import Announcing
from firstfault.agent.monitors.stall import StallMonitor
from firstfault.diagnose.hang.progress import Tracker
from firstfault.events.job import StopReason
from firstfault.events.stall import ProcessState, Snapshot
from firstfault.events.status import NodeStatus
from firstfault.rendezvous import attendance, gathering
from firstfault.rendezvous.meeting import Assembly
from firstfault.rendezvous.messages import (
    Collected,
    Decision,
    Idle,
    Look,
    Message,
    Over,
    Report,
    Say,
    Seen,
    Standby,
    Statuses,
    Stop,
    Waiting,
)
from firstfault.rendezvous.peer import Peer
from firstfault.verdict import Cause

FEW_NODES = 32  # beyond which the others are asked for stacks only when our own ranks stand still
_GLANCE, _DEEP_LOOK = 2.0, 10.0
_REPORTING = 60.0  # beyond the shutdown timeout


class Leader(NodeAttempt):
    def __init__(self, node: Node, assembly: Assembly) -> None:
        super().__init__(node, assembly)
        self._idle: set[int] = set()
        self._collected: set[int] = set()
        self._reports: dict[int, Report] = {}
        self._statuses: dict[int, NodeStatus] = {}
        self._standing_by: set[Peer] = set()
        self._own_progress = Tracker()
        self._look_number = 0
        self._unanswered: set[int] = set()
        self._seen: dict[int, Sequence[ProcessState]] = {}
        self._looking, self._answered = threading.Lock(), threading.Condition()

    def settle(self) -> Decision:
        node, assembly, context = self._node, self._assembly, self._context
        self._reports[assembly.index] = node.ledger.report(node.attempt, len(assembly.nodes))
        self._wait(self._unreported, context.policy.shutdown_timeout + _REPORTING, self._patience)
        self._give_up_unreachable(self._unreported())
        if self._lost:
            self._reports[assembly.index] = node.ledger.report(node.attempt, len(assembly.nodes))
        self._keep_in_touch()
        decision = self._decide()
        relevant = self._relevant(decision.verdict.cause if decision.verdict else node.restarts.cause)
        everything = list(self._reports.values())
        node.ledger.keep(node.attempt, reports.digest(everything, relevant, reports.share(1)))
        digest = reports.digest(everything, relevant, reports.share(len(assembly.nodes)))
        self._tell_all(replace(decision, reports=digest))
        if decision.sequel == "end":
            self._link.send(self._standing_by, Over())
        elif decision.dismissed != assembly.index:
            self._fence()
        return decision

    def _unreported(self) -> set[int]:
        return self._awaited.keys() - self._reports.keys()

    def _decide(self) -> Decision:
        node, everything = self._node, list(self._reports.values())
        leaving = {index for index, report in self._reports.items() if report.leaving}
        leaving |= {self._assembly.index} if self._context.told_to_stop else set()
        if node.meeting.plan.failed_node_leaves and not (leaving or self._lost or self._is_regrouping):
            return self._without_culprit(node.ledger.conclude(node.attempt, everything))
        node.restarts.said = ""
        sequel = self._sequel(leaving, everything)
        if node.restarts.said:
            self._tell_all(Say(node.restarts.said))
        if sequel == "regroup":
            self._announce(self._regrouping({*leaving, *self._lost}))
        return node.ledger.conclude(node.attempt, everything) if sequel == "end" else Decision(sequel=sequel)

    def _without_culprit(self, decision: Decision) -> Decision:
        culprits = self._nodes_at_fault(decision.verdict.cause if decision.verdict else None)
        if len(culprits) != 1 or len(self._assembly.nodes) == 1:
            return decision
        self._announce(self._regrouping(culprits))
        return replace(decision, sequel="regroup", dismissed=culprits[0])

    def _nodes_at_fault(self, cause: Cause | None) -> list[int]:
        if not cause:
            return []
        ranks = cause.ranks[:8] if cause.rank is None else (cause.rank,)
        return list(dict.fromkeys(index for index in map(self._assembly.node_of, ranks) if index is not None))

    def _relevant(self, cause: Cause | None) -> list[int]:
        """Positions among the reports."""
        named = [index for index, node in enumerate(self._assembly.nodes) if cause and node.host == cause.host]
        positions = {index: position for position, index in enumerate(self._reports)}
        indices = (*self._nodes_at_fault(cause)[:1], *named[:1], self._assembly.index)
        return [positions[index] for index in indices if index in positions]

    @property
    def _is_regrouping(self) -> bool:
        return self.group.reason == "membership"

    def _under_way(self) -> None:
        self.group.monitors.add("stall", lambda live: StallMonitor(Announcing(live, self._announce), self._survey))
        super()._under_way()

    def _over(self) -> bool:
        unheard = self._awaited.keys() - self._idle
        if self.group.reason or not self._done_here() or not all(map(self._can_be_left, unheard)):
            return False
        for index in unheard:
            self._warn_left(index)
        self._keep_in_touch()
        self._link.send([*self._awaited.values(), *self._standing_by], Over())
        self._awaited, self._running = {}, False
        return True

    def _needed(self) -> Mapping[int, Peer]:
        return {i: peer for i, peer in dict(self._awaited).items() if i not in self._idle and i not in self._reports}

    def _is_isolated(self) -> bool:
        own = self._assembly.peers.values()
        peers = [peer for peer in own if peer.address != peer.own_address and peer.ended != "closed"]
        return len({peer.address for peer in peers}) > 1 and all(peer.unreachable for peer in peers)

    def _await_evidence(self) -> None:
        context = self._context
        departing = context.told_to_stop and self._node.meeting.plan.elastic
        reason: StopReason = "membership" if departing or self._is_regrouping else "peer"
        self._tell_all(Stop("hang" if self.group.reason == "hang" else reason))
        with self._answered:
            self._answered.notify()
        shutdown.collect(self.group)
        if not context.told_to_stop:
            self._wait(lambda: self._awaited.keys() - self._collected, COLLECTING, 3 * self._link.beat)
        self._tell_all(Collected())

    def _hear(self, index: int, message: Message) -> None:
        match message:
            case Idle():
                self._idle.add(index)
            case Stop(reason):
                told = reason in ("signal", "launcher-killed")
                self.group.must_stop("membership" if told and self._node.meeting.plan.elastic else "peer")
            case Collected():
                self._collected.add(index)
            case Report():
                self._reports[index] = replace(message, part=self._assembly.nodes[index].part)
            case Statuses([status]):
                self._statuses[index] = status
            case Seen(number, states):
                with self._answered:
                    self._seen[index] = Snapshot(processes=states).states()
                    self._unanswered -= {index} if number == self._look_number else set()
                    self._answered.notify()

    def _hear_stranger(self, peer: Peer, message: Message | None) -> None:
        """Only where the door stays open."""
        plan = self._node.meeting.plan
        if message is None:
            self._standing_by.discard(peer)
        elif node := gathering.admits(plan, self._link, peer, message):
            # A node that could not join must not cost the job a regrouping.
            if refusal := attendance.conflict(replace(node, rank=None), self._assembly.nodes[:1], ""):
                self._link.send([peer], Waiting(refusal, final=True))
            else:
                self._standing_by.add(peer)
                self._link.send([peer], Standby())

    def _keep_in_touch(self) -> None:
        meeting, nodes = self._node.meeting, len(self._assembly.nodes)
        room = meeting.plan.elastic and nodes < meeting.plan.max_nodes and not self._idle and not self._done_here()
        if room and self._running and (self._standing_by or meeting.has_newcomers()):
            self.group.must_stop("membership")
        statuses = (*self._own_status(), *self._statuses.values())
        self._publish(statuses)
        if nodes <= FEW_NODES:
            self._link.send(
                (peer for peer in self._awaited.values() if peer.silence < self._period), Statuses(statuses)
            )

    def _tell_all(self, message: Message) -> None:
        """Also those given up: if the network comes back, they must not think that we vanished without a word."""
        self._link.send(self._assembly.peers.values(), message)

    def _announce(self, text: str) -> None:
        self.group.notify(text)
        self._tell_all(Say(text))

    def _survey(self, deep: bool) -> Sequence[ProcessState]:
        """Progress anywhere is progress, so in a large job our own ranks' spares us asking the rest."""
        if len(self._assembly.nodes) > FEW_NODES and not deep:
            own = super()._look(False)
            if self._own_progress.update(own, 1.0).moved:
                return own
        return self._look(deep)

    def _look(self, deep: bool) -> Sequence[ProcessState]:
        """The ranks of all nodes that are heard from. One that is slow to answer is taken to be as it last was."""
        with self._looking:
            asked = {index: peer for index, peer in dict(self._awaited).items() if not peer.quiet}
            with self._answered:
                self._look_number, self._unanswered = self._look_number + 1, set(asked)
            self._link.send(asked.values(), Look(self._look_number, deep))
            own = super()._look(deep)
            with self._answered:
                timeout = _DEEP_LOOK if deep else _GLANCE
                self._answered.wait_for(lambda: not (self._unanswered and self._running), timeout)
                return [*own, *(state for index in asked for state in self._seen.get(index, ()))]
