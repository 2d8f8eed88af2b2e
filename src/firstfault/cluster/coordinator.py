"""The coordinator of a node among others. It leads while no node before it takes part, and else follows."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import get_args

from msgspec.structs import replace

from firstfault import log, redact
from firstfault.cluster import reports
from firstfault.cluster.api import Coordinator, Local, Look, Membership
from firstfault.cluster.channel import Channel
from firstfault.cluster.exchange import Exchange
from firstfault.cluster.messages import Activity, Decision, Report, StackReply
from firstfault.cluster.peer import Peer
from firstfault.cluster.presence import Presence, knock
from firstfault.cluster.training import StoreTrainingLink
from firstfault.diagnose.detectors.hang.progress import Tracker
from firstfault.events.cluster import Clock, Loss, NodeLost
from firstfault.events.job import StopReason
from firstfault.events.stall import ProcessState, Snapshot, packed
from firstfault.events.status import NodeStatus
from firstfault.report.safe import printable

_FEW_NODES = 32  # beyond which only the leader knows all statuses, and asks for stacks only when its ranks stand still
# Seconds.
_GLANCE, _DEEP_LOOK = 2.0, 10.0
_COLLECTING = 20.0
_DECIDING = 120.0
_PATIENCE = 10.0  # with a node that owes us something and is silent, but not known to be gone
_LATE = 1.0  # after a stop, from when the loss of a node is no longer its cause
_PARTING, _LAST_WORDS = 10.0, 45.0
_MEASURING = 1.0


class StoreCoordinator(Coordinator):
    def __init__(
        self,
        membership: Membership,
        channel: Channel,
        presence: Presence | None,
        *,
        elastic: bool = False,
        exit_barrier: float = 0.0,
        has_newcomers: Callable[[], bool] = lambda: False,
    ) -> None:
        """With an `exit_barrier`, a node that has succeeded waits for the others, and that long for a silent one."""
        super().__init__(membership)
        self._exchange = Exchange(membership, channel, presence)
        self._elastic, self._exit_barrier, self._has_newcomers = elastic, exit_barrier, has_newcomers
        self._own = membership.nodes[membership.index]
        self._lost: set[int] = set()
        self._stopped_at: float | None = None
        self._newcomers = self._decided = self._left = False
        self._notices: tuple[tuple[int, str], ...] = ()
        self._notices_heard: dict[Peer, int] = {}
        self._status_at = self._answered_look = self._looked_at = 0.0
        self._own_progress = Tracker()
        self._surveying, self._answering, self._hearing = threading.Lock(), threading.Lock(), threading.Lock()
        self.speaks_for_job = not self._exchange.leader
        if membership.related and self._exchange.peers:
            self.training = StoreTrainingLink(membership, self._exchange)

    def start(self, local: Local) -> None:
        super().start(local)
        self._exchange.start(self._hear)
        threading.Thread(target=self._watch_for_newcomers, name="newcomers", daemon=True).start()

    def stop_order(self) -> StopReason | None:
        if self._left:
            return None
        reasons = {peer.state.stop for peer in self._exchange.watched()} - {None}
        departures = {"signal", "launcher-killed"} if self._elastic else set()
        if "finding" in reasons and self.membership.related:
            return "finding"
        if self._lost or reasons - {"membership", *departures}:
            return "peer"
        return "membership" if reasons or self._newcomers else None

    @property
    def hung(self) -> bool:
        return any(peer.state.stop == "hang" for peer in self._exchange.watched())

    def succeed(self) -> bool:
        exchange = self._exchange
        if not exchange.state.succeeded:
            exchange.update(succeeded=True)
            exchange.hurry(2.0)
        if self._left or not self._exit_barrier:
            return True
        if leader := exchange.leader:
            awaited = [] if leader.state.over else [leader]
        else:
            awaited = [peer for peer in exchange.watched() if peer.takes_part and not peer.state.succeeded]
        if not all(peer.silence > self._exit_barrier or (peer.outlived and peer.reach == "gone") for peer in awaited):
            return False
        self.unheard = [peer.index for peer in awaited]
        self.speaks_for_job = not leader
        exchange.update(over=not leader)
        return True

    def announce_stop(self, reason: StopReason) -> None:
        self._stopped_at = time.monotonic()
        self._exchange.update(stop="hang" if self.hung else reason)

    def await_collected(self, timeout: float) -> None:
        exchange = self._exchange
        if exchange.leader:
            exchange.update(collected=True)

        def collected() -> bool:
            awaited = [leader] if (leader := exchange.leader) else exchange.watched()
            return all(peer.state.collected or peer.silent or not peer.takes_part for peer in awaited)

        self._local.wait(lambda: self._left or collected(), timeout)
        exchange.update(collected=True)

    def decide(self, timeout: float) -> Decision:
        exchange = self._exchange
        while (leader := exchange.leader) and not self._left:
            if decision := self._follow(leader, timeout + _DECIDING):
                self.speaks_for_job = False
                return decision
            if self._owes(leader):  # so it was we who could wait no longer
                break
            self.give_up(leader)
        # Nodes that cannot reach each other come to the same verdict, so the first of them speaks for the job.
        self.speaks_for_job = not self._lost or exchange.is_first
        return self._lead(timeout + _COLLECTING)

    def leave(self, *, after_leader: bool = False) -> None:
        """The store may end with its host, so the leader goes last.

        So it does where `srun` or `mpirun` may kill all tasks as soon as one fails, for it prints the verdict.
        """
        exchange, self._left = self._exchange, True
        if exchange.state.left:
            return
        leader = exchange.leader
        exchange.update(left=True)
        exchange.hurry(_PARTING)
        concluded = exchange.state.over or self._decided
        awaited = [leader] if leader and after_leader else exchange.watched() if concluded else []

        def done() -> bool:
            waiting = any(peer.takes_part and not peer.silent for peer in awaited)
            return (exchange.all_written and not waiting) or exchange.store_is_down

        self._local.wait(done, _LAST_WORDS if leader and after_leader else _PARTING)
        exchange.close()

    def _owes(self, peer: Peer) -> bool:
        """Whether it is worth waiting for."""
        return peer.takes_part and peer.reach in (None, "alive") and peer.silence < _PATIENCE * self._exchange.beat

    def _follow(self, leader: Peer, timeout: float) -> Decision | None:
        if leader.state.over:  # it has stopped waiting for this node
            self._left = True
            return None
        if leader.clock_ahead:  # the hurried heartbeats of a stop measure it far better
            self._local.wait(lambda: leader.state.stop or not self._owes(leader), _GLANCE)
            self._local.wait(lambda: not self._owes(leader), _MEASURING)
        self._local.record(Clock(ahead=leader.clock_ahead))
        report = self._local.report(len(self.membership.nodes))
        self._exchange.post("report", report if self.membership.related else replace(report, events=""))
        self._local.wait(lambda: "decision" in leader.posts or not self._owes(leader), timeout)
        decision: Decision | None = leader.posts.get("decision")
        return decision

    def _lead(self, timeout: float) -> Decision:
        exchange = self._exchange
        peers = [] if self._left or exchange.leader else exchange.watched()
        self._local.wait(lambda: not any("report" not in peer.posts and self._owes(peer) for peer in peers), timeout)
        for peer in peers:
            if peer.silent:
                self.give_up(peer)
        received: dict[int, Report] = {peer.index: peer.posts["report"] for peer in peers if "report" in peer.posts}
        leaving = {index for index, report in received.items() if report.leaving}
        decision = self._local.decide(list(received.values()), leaving, self._lost)
        if not peers:
            return decision
        nodes = len(self.membership.nodes)
        received[self.membership.index] = self._local.report(nodes)
        ordered = [
            received[index] for index in dict.fromkeys([*self._relevant(decision), *received]) if index in received
        ]
        shared = replace(decision, reports=reports.digest(ordered, reports.share(nodes)))
        self._decided = True
        exchange.post("decision", shared if self.membership.related else Decision(action=decision.action))
        return replace(decision, reports=reports.digest(ordered, reports.share(1)))

    def _relevant(self, decision: Decision) -> list[int | None]:
        """The nodes that the verdict rests on."""
        membership, cause = self.membership, decision.verdict.cause if decision.verdict else None
        rank = next((rank for rank in (cause.rank, *cause.ranks) if rank is not None), None) if cause else None
        named = (index for index, node in enumerate(membership.nodes) if cause and node.host == cause.host)
        return [None if rank is None else membership.node_of(rank), next(named, None), membership.index]

    def silent_peers(self) -> Sequence[Peer]:
        peers = [] if self._left else self._exchange.watched()
        return [peer for peer in peers if peer.silent and peer.needed and peer.node.address]

    def give_up(self, peer: Peer) -> None:
        if peer in self.silent_peers() and peer.reach != "alive":
            self._local.record(self._loss(peer))
            self._lost.add(peer.index)
        peer.given_up = True
        self._local.wake()

    def _loss(self, peer: Peer) -> NodeLost:
        how: Loss = "unreachable" if peer.reach == "unreachable" else "gone" if peer.vanished else "silent"
        isolated = how == "unreachable" and self._is_isolated(peer)
        index = self.membership.index if isolated else peer.index
        stopping = self._stopped_at is not None
        return NodeLost(
            how="isolated" if isolated else how,
            node=index,
            name=self.membership.nodes[index].host,
            address=self.membership.nodes[index].address,
            ranks=tuple(self.membership.ranks(index)),
            silent_for=peer.silence,
            incidental=stopping and (peer.outlived or peer.heard_at > (self._stopped_at or 0) + _LATE),
            time=time.time() - peer.silence,
        )

    def _is_isolated(self, lost: Peer) -> bool:
        """Whether it is this node that is cut off. Of two machines, neither can tell."""
        near = (self._own.address, lost.node.address)
        others = [peer.node for peer in self._exchange.peers if peer.node.address not in near]
        asked = others[:: max(1, len(others) // 4)]
        with ThreadPoolExecutor(8) as pool:
            return set(pool.map(lambda node: knock(node.address, node.presence), asked)) == {"unreachable"}

    @property
    def watches_job(self) -> bool:
        return self._left or not self.membership.related or not (leader := self._exchange.leader) or leader.silent

    def survey(self, deep: bool, own: Look) -> Sequence[ProcessState]:
        exchange = self._exchange
        peers = [] if exchange.leader else [peer for peer in self._sharing() if not peer.silent]
        if len(peers) > _FEW_NODES and not deep:  # progress anywhere is progress
            states = self._located(own(False))
            if self._own_progress.update(states, 1.0).moved:
                return states
        if not peers:
            return self._located(own(deep))
        with self._surveying:
            exchange.update(look=(look := exchange.state.look + 1), deep=deep)
            deadline = time.monotonic() + (_DEEP_LOOK if deep else _GLANCE)
            while self._stopped_at is None and time.monotonic() < deadline:
                if all(
                    peer.posts.get("stacks", StackReply(0, ())).look == look or not peer.takes_part for peer in peers
                ):
                    break
                exchange.hurry(0.1)
                time.sleep(0.05)
        # A node that is slow to answer is taken to be as it last was.
        replies = (peer.posts["stacks"] for peer in peers if "stacks" in peer.posts)
        return [
            *self._located(own(deep)),
            *(one for reply in replies for one in Snapshot(processes=reply.states).states()),
        ]

    def announce(self, text: str) -> None:
        if self.membership.related and not self._exchange.leader:
            self._notices = (*self._notices[-7:], (time.time_ns(), redact.text(text)))
            self._exchange.post("notices", self._notices)

    def share_status(self, own: NodeStatus) -> Sequence[NodeStatus]:
        exchange, leader = self._exchange, self._exchange.leader
        peers = [peer for peer in exchange.peers if peer is leader or not leader]
        known = [_shifted(one, peer.clock_ahead) for peer in peers for one in peer.posts.get("status", ())]
        statuses = list({_identity(one): one for one in (*known, own)}.values())
        due = time.monotonic() - self._status_at > 1.5 * exchange.beat
        if due and self.membership.related and (leader or len(peers) < _FEW_NODES):
            self._status_at = time.monotonic()
            exchange.post("status", (own,) if leader else tuple(statuses))
        return statuses

    def share_activity(self, lingering: bool, activity: Activity | None) -> tuple[bool, Activity | None]:
        peers = [] if self._left else [peer for peer in self._exchange.watched() if peer.takes_part and not peer.silent]
        elsewhere = any(peer.state.lingering for peer in peers)
        others = _busiest(peer.state.activity for peer in peers)
        if self._exchange.leader:
            self._exchange.update(lingering=lingering, activity=activity)
        else:
            self._exchange.update(lingering=lingering or elsewhere, activity=_busiest((activity, others)))
        return elsewhere, others

    def _sharing(self) -> list[Peer]:
        shares = self.membership.related and not self._left
        return [peer for peer in self._exchange.watched() if peer.takes_part] if shares else []

    def _located(self, states: Iterable[ProcessState]) -> list[ProcessState]:
        return [replace(state, host=self._own.host) for state in states]

    def _hear(self) -> None:
        """On the exchange's threads."""
        if (leader := self._exchange.leader) and self.membership.related and not self._left:
            with self._hearing:
                for number, text in leader.posts.get("notices", ()):
                    if number > self._notices_heard.get(leader, 0):
                        self._notices_heard[leader] = number
                        self._local.notify(printable(text))
            if leader.state.look != self._answered_look and self._answering.acquire(blocking=False):
                with log.suppress(RuntimeError):  # the job has used up the limit on processes
                    threading.Thread(target=self._answer, args=(leader,), name="look", daemon=True).start()
        self._local.wake()

    def _answer(self, leader: Peer) -> None:
        asked, self._answered_look = leader.state, leader.state.look
        if time.monotonic() - self._looked_at < 1.5:  # it is taking a closer look
            self._exchange.hurry(1.0)
        with log.suppress(Exception):
            states = packed(self._located(self._local.look(asked.deep)))
            self._exchange.post("stacks", StackReply(asked.look, redact.data(states) if asked.deep else states))
        self._looked_at = time.monotonic()
        self._answering.release()

    def _watch_for_newcomers(self) -> None:
        exchange = self._exchange
        while not self._left:
            if not exchange.leader:
                with log.suppress(OSError):  # a store that is gone must not end a job that runs
                    finishing = exchange.state.succeeded or any(peer.state.succeeded for peer in exchange.peers)
                    self._newcomers = self._has_newcomers() and not finishing
            time.sleep(exchange.beat)


def _busiest(activities: Iterable[Activity | None]) -> Activity | None:
    told = set(activities)
    ranked: list[Activity] = [activity for activity in get_args(Activity) if activity in told]
    return None if None in told else ranked[-1] if ranked else "idle"


def _identity(status: NodeStatus) -> tuple[object, ...]:
    return status.host, *(rank.pid for rank in status.ranks[:1])


def _shifted(status: NodeStatus, seconds: float) -> NodeStatus:
    return replace(status, time=status.time + seconds, started=status.started + seconds)
