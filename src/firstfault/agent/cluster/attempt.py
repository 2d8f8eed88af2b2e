"""One attempt on one node of many: what the leader and its followers do alike."""

from __future__ import annotations

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from firstfault.agent import shutdown
from firstfault.agent.cluster import assembling
from firstfault.agent.cluster.node import Node
from firstfault.agent.cluster.vigil import Vigil
from firstfault.agent.monitors.probing import Prober
from firstfault.agent.workers.launched import LaunchedAttempt
from firstfault.errors import UsageError
from firstfault.events.cluster import Loss, NodeLost, RendezvousFailed
from firstfault.events.job import Ended
from firstfault.events.stall import ProcessState
from firstfault.events.status import JOB_STATUS_FILE, STATUS_FILE, NodeStatus
from firstfault.language import tr
from firstfault.rendezvous.meeting import Assembly
from firstfault.rendezvous.messages import Decision, Message, Report, Sequel
from firstfault.rendezvous.peer import Peer
from firstfault.report.safe import printable

COLLECTING = 20.0  # seconds for the slowest node to take its evidence
WHEN_TOLD = 10.0  # that we still wait for the others once we have been told to stop
_LATE = 1.0  # after a stop, from when the loss of a node is no longer its cause
_POLL = 0.1


class NodeAttempt(LaunchedAttempt, ABC):
    def __init__(self, node: Node, assembly: Assembly) -> None:
        context = node.context
        self._wrong = list(assembling.check_interfaces(context, assembly, torch=node.job.mode == "run"))
        placement = replace(node.meeting.place(assembly), restarts=node.restarts.spent)
        super().__init__(context, node.job, node.starter, node.attempt, placement)
        context.echoes = assembly.index != assembly.leader
        self._node, self._assembly, self._link = node, assembly, assembly.link
        self._indices = {peer: index for index, peer in assembly.peers.items()}
        self._awaited = dict(assembly.peers)  # those that we have neither given up nor finished with
        self._lost: dict[int, NodeLost] = {}
        self._prober = Prober(self.group)
        self._vigil = Vigil(self.group, self._look, self._needed, self._name, self._give_up_soon)
        self._stopped_at: float | None = None
        self._running = True
        self._period = 2 * node.meeting.plan.beat

    def run(self) -> bool:
        """A node that left over a mistake of its own would look to the others as if it had vanished."""
        group, began = self.group, time.time()
        try:
            return super().run()
        except UsageError as error:
            group.launched(self._job.mode, self._job.command, began, node_rank=self._assembly.index)
            group.record(RendezvousFailed(obstacle="cannot-start", text=str(error)))
        group.must_stop("rank-failed")
        self._under_way()
        self._stop()
        shutdown.finish(group)
        group.record(Ended(ok=False))
        return False

    @abstractmethod
    def settle(self) -> Decision:
        """After a failure, with nothing left running here: what the job does next."""

    def part(self) -> None:
        """After our last words."""
        self._link.close()

    @abstractmethod
    def _hear(self, index: int, message: Message) -> None: ...

    @abstractmethod
    def _hear_stranger(self, peer: Peer, message: Message | None) -> None: ...

    @abstractmethod
    def _keep_in_touch(self) -> None:
        """Called every few seconds."""

    @abstractmethod
    def _await_evidence(self) -> None:
        """Tell the others to stop, and return when all have seen what the first signal would destroy."""

    @abstractmethod
    def _is_isolated(self) -> bool:
        """Whether it is this node that is cut off. Of two machines, neither can tell."""

    def _needed(self) -> Mapping[int, Peer]:
        """The nodes whose loss would be a fault. From any thread."""
        return dict(self._awaited)

    def _look(self, deep: bool) -> Sequence[ProcessState]:
        host = self._context.recorder.header.host
        return [replace(state, host=host) for state in self._prober.look(deep)]

    def _under_way(self) -> None:
        for wrong in self._wrong:
            self.group.record(wrong)
        self.group.monitors.add("vigil", lambda _: self._vigil)
        super()._under_way()
        self._link.wake = partial(self._context.loop.post, self._take_mail)
        self._take_mail()
        self._context.loop.later(1.0, self._tick)

    def _done_here(self) -> bool:
        return super()._over()

    def _stop(self) -> None:
        self._running = False
        self._stopped_at = time.monotonic()
        self._await_evidence()
        super()._stop()

    def _tick(self) -> None:
        if self._running and self._context.listener is self:
            with self._context.notices.harmless("link"):
                self._keep_in_touch()
            self._context.loop.later(self._period, self._tick)

    def _take_mail(self) -> None:
        while not self._link.mail.empty():
            peer, message = self._link.mail.get()
            with self._context.notices.harmless("link"):
                if (index := self._indices.get(peer)) is None:
                    self._hear_stranger(peer, message)
                elif index in self._awaited and message is not None:
                    self._hear(index, message)
                elif peer.ended == "closed" and message is None:
                    self._give_up(index)

    def _give_up_soon(self, index: int) -> None:
        self._context.loop.post(partial(self._give_up, index))

    def _give_up(self, index: int) -> None:
        needed = index in self._needed()
        if (peer := self._awaited.pop(index, None)) and needed:
            closed = peer.ended == "closed"
            silence = 0.0 if closed else peer.silence
            late = self._stopped_at is not None and time.monotonic() - silence > self._stopped_at + _LATE
            how: Loss = "closed" if closed else "reset" if peer.wire.refused else "unreachable"
            isolated = how == "unreachable" and self._is_isolated()
            lost = self._loss(self._assembly.index, "isolated") if isolated else self._loss(index, how)
            incidental = late or (not closed and index in self._vigil.outlived and self._stopped_at is not None)
            when = time.time() - max(0.0, silence - self._link.beat)
            self._lost[index] = replace(lost, silent_for=silence, incidental=incidental, time=when)
            self.group.record(self._lost[index])
            self.group.must_stop("peer")

    def _loss(self, index: int, how: Loss) -> NodeLost:
        node = self._assembly.nodes[index]
        return NodeLost(
            how=how, node=index, name=node.host, address=node.address, ranks=(*self._assembly.ranks(index),)
        )

    def _wait(self, owing: Callable[[], Iterable[int]], timeout: float, patience: float) -> None:
        """For nodes that owe us something, but no longer than `patience` for one that is silent."""
        context, began = self._context, time.monotonic()

        def done() -> bool:
            hurried = context.hurried or (context.told_to_stop and time.monotonic() - began > WHEN_TOLD)
            peers = (self._awaited.get(index) for index in owing())
            return hurried or not any(peer and not peer.gone and peer.silence < patience for peer in peers)

        context.wait_until(done, timeout, _POLL)
        self._take_mail()  # a peer is seen to have ended before its last message has been acted on

    @property
    def _patience(self) -> float:
        return self._context.options.node_timeout or 300.0

    def _give_up_unreachable(self, indices: Iterable[int]) -> None:
        for index in [index for index in indices if index in self._awaited]:
            peer = self._awaited[index]
            if peer.gone or peer.unreachable:
                self._give_up(index)

    def _can_be_left(self, index: int) -> bool:
        """Whether our part of the job can succeed without a word from a node that is frozen, or that it outlived."""
        peer = self._awaited[index]
        kept = not (peer.unreachable and self._context.options.node_timeout)  # the vigil will never give it up
        severed = peer.gone and peer.ended == "reset"
        return index in self._vigil.outlived or severed or (kept and peer.silence > self._patience)

    def _warn_left(self, index: int) -> None:
        en = f"the ranks here have succeeded, but {self._name(index)} has not said how the job ended"
        zh = f"本节点的 rank 已成功结束，但{self._name(index)} 没有告知作业的结果"
        self._context.notices.warn(tr(self._context.options.lang, en, zh), topic="left")

    def _sequel(self, leaving: Collection[int], reports: Sequence[Report]) -> Sequel:
        """`leaving` are the nodes that were told to stop."""
        node, plan = self._node, self._node.meeting.plan
        gone = {*leaving, *self._lost}
        if self._assembly.mixed or len(gone) == len(self._assembly.nodes):
            return "end"
        if plan.elastic and (gone or self.group.reason == "membership"):
            return "regroup"
        # Slurm does not start a task again, so there would be nobody to wait for.
        if leaving or (self._lost and "SLURM_STEP_ID" in os.environ):
            return "end"
        events = node.ledger.events(node.attempt, reports, earlier=False)
        return "restart" if node.restarts.grant(self.group, events) else "end"

    def _regrouping(self, gone: Collection[int]) -> str:
        lang = self._context.options.lang
        who = ", ".join(map(self._name, sorted(gone)[:3]))
        what = tr(lang, f"{who} has left", f"{who} 已离开") if gone else tr(lang, "a node has arrived", "有新节点加入")
        return what + tr(lang, ", so the job regroups; that spends no restart", "，作业将重新组队（不消耗重启次数）")

    def _fence(self) -> None:
        """A node that is only cut off may still be running its ranks, which it gives this long to end."""
        if any(lost.how != "closed" for lost in self._lost.values()):
            pause = self._context.policy.shutdown_timeout + self._patience / 2
            self._context.wait_until(lambda: self._context.told_to_stop, pause)

    def _name(self, index: int) -> str:
        host = printable(self._assembly.nodes[index].host)
        return tr(self._context.options.lang, f"node {index} ({host})", f"节点 {index}（{host}）")

    def _own_status(self) -> list[NodeStatus]:
        content = self.group.published.get(STATUS_FILE)
        return [msgspec.json.decode(content, type=NodeStatus)] if content else []

    def _publish(self, statuses: Sequence[NodeStatus]) -> None:
        self.group.publish(JOB_STATUS_FILE, msgspec.json.encode(statuses))
