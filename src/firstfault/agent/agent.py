"""The agent: one node's part in a job, from the first rendezvous to the exit code.

    RENDEZVOUS -> RUNNING -> COLLECTING -> STOPPING -> DIAGNOSING -> RESTART -> RENDEZVOUS ...
                     |                                     |
                     +---------------> DONE <--------------+

Whatever differs between `run`, `paddle`, `watch` and `spawn` is behind `Workers`, and whatever differs between one
node and many is behind `Coordinator`. When another node has failed for good, ranks here that can still work are not
stopped: the agent gives the verdict, goes back to RUNNING, and from then on acts alone.
"""

from __future__ import annotations

import time
from collections.abc import Collection, Iterable, Sequence
from enum import Enum, auto
from functools import partial

from msgspec.structs import replace

from firstfault import log
from firstfault.agent import shutdown
from firstfault.agent.announcer import Announcer, is_news
from firstfault.agent.context import Context
from firstfault.agent.diagnosis import Diagnosis
from firstfault.agent.local_node import LocalNode
from firstfault.agent.restarts import RestartPolicy
from firstfault.agent.worker_group import WorkerGroup
from firstfault.agent.workers.api import Workers
from firstfault.cluster.api import Coordinator
from firstfault.cluster.messages import Decision, Node
from firstfault.events.base import Event
from firstfault.events.training import Finding
from firstfault.host.processes import session_of
from firstfault.language import tr
from firstfault.process.handle import ProcessHandle
from firstfault.rendezvous.api import NotNeeded, RendezvousError, RendezvousHandler, RendezvousInfo

# Seconds.
_COLLECTING = 20.0  # enough for NCCL to finish its dumps
_COLLECTING_WHEN_TOLD = 1.0  # the rest of a scheduler's grace period is the job's
_LAST_READINGS = 3.0
_LAST_FINDINGS = 40.0  # the training monitor needs that long only if its machine is overloaded, or its job is huge
_FAILING_TOO, _EXITING = 0.5, 3.0  # for ranks here to fail by themselves after a peer, so that the verdict has them
_POLL = 0.05


class State(Enum):
    RENDEZVOUS = auto()
    RUNNING = auto()
    COLLECTING = auto()
    STOPPING = auto()
    DIAGNOSING = auto()
    RESTART = auto()
    DONE = auto()


class Agent:
    def __init__(self, context: Context, workers: Workers, rendezvous: RendezvousHandler) -> None:
        self._context, self._workers, self._rendezvous = context, workers, rendezvous
        self._diagnosis, self._announcer = Diagnosis(context), Announcer(context)
        self._restarts = RestartPolicy(self._diagnosis, rendezvous.parameters, context.policy.max_restarts)
        self._coordinator = Coordinator()
        self._attempt = 0  # the same on all nodes, once they have met
        self._job_name = ""
        self._succeeded_here = self._spared = self._job_is_over = False
        self._failure: Decision | None = None  # how the job ended, if it did not succeed
        self._told: Decision | None = None  # the job's end, if that was announced while ranks here went on
        context.listener, workers.under_way = workers, self._under_way

    def run(self) -> int:
        """Returns the exit code."""
        steps = {
            State.RENDEZVOUS: self._meet,
            State.RUNNING: self._run,
            State.COLLECTING: self._collect,
            State.STOPPING: self._stop,
            State.DIAGNOSING: self._diagnose,
            State.RESTART: self._restart,
        }
        self._restarts.prepare(self._context)
        state = State.RENDEZVOUS
        while state is not State.DONE:
            log.debug("state %s, attempt %d", state.name, self._attempt)
            state = steps[state]()
        log.debug("state %s", state.name)
        return self._finish()

    @property
    def _group(self) -> WorkerGroup:
        return self._workers.group

    def _meet(self) -> State:
        context = self._context
        me = Node(
            part=self._diagnosis.part,
            host=context.recorder.header.host,
            attempt=self._attempt,
            restarts=self._restarts.spent,
            job=self._job_name,
        )
        warnings: Sequence[Event] = ()
        if self._rendezvous.parameters.max_nodes == 1:
            info = self._rendezvous.next_rendezvous(me, lambda _: None)
        else:
            from firstfault.agent import joining

            try:
                info, warnings = joining.join(context, self._rendezvous, me, self._workers)
            except NotNeeded:
                en, zh = "the job has ended, and this node was not needed", "作业已结束，本节点未被用到"
                context.notices.say(tr(context.options.lang, en, zh))
                return State.DONE
            except RendezvousError as error:
                self._coordinator = Coordinator()
                self._failure = joining.never_started(context, self._workers, self._diagnosis, me, error.state)
                return State.DONE
            self._agree(info)
        self._coordinator, self._succeeded_here = info.coordinator, False
        self._workers.start(self._attempt, info.placement and replace(info.placement, restarts=self._restarts.spent))
        for warning in warnings:
            self._group.record(warning)
        self._coordinator.start(LocalNode(self._workers, self._diagnosis, self._restarts))
        return State.RUNNING

    def _agree(self, info: RendezvousInfo) -> None:
        """A node that has just arrived takes up the others' counts."""
        if info.mixed:
            self._restarts.budget = 0
            return
        nodes = info.coordinator.membership.nodes
        self._attempt, self._job_name = max(node.attempt for node in nodes), nodes[0].job
        self._restarts.spent = max(node.restarts for node in nodes)
        self._context.recorder.join_job(self._job_name, self._diagnosis.part)

    def _under_way(self, group: WorkerGroup) -> None:
        group.coordinator = self._coordinator
        group.report_early, group.end_lingering = partial(self._report_early, group), self._workers.stop_lingering
        group.job_events, group.end_on_finding = self._diagnosis.events, partial(self._end_on_finding, group)
        group.monitors.start(self._rendezvous.parameters)

    def _end_on_finding(self, group: WorkerGroup, finding: Finding) -> None:
        """Under `watch`, the command may have started its next ranks by the time that the last ones are examined."""
        if group is not self._group:
            self._group.record(finding)
        self._group.must_stop_on(finding)

    def _run(self) -> State:
        self._context.wait_until(self._has_outcome)
        if self._group.reason:
            return State.COLLECTING
        if self._workers.ours_to_stop:
            shutdown.dismiss_servers(self._workers)
        self._failure = self._told if self._coordinator.membership.related else None
        self._job_is_over = self._coordinator.speaks_for_job and not self._context.told_to_stop
        self._end_attempt(ok=not self._failure)
        if self._group.reason == "finding" and not self._failure:  # it became certain only with the last readings
            self._failure = self._diagnosis.conclude()
        for index in self._coordinator.unheard:
            who, lang = self._coordinator.membership.name(index, self._context.options.lang), self._context.options.lang
            en = f"the ranks here have succeeded, but {who} has not said how the job ended"
            self._context.notices.warn(
                tr(lang, en, f"本节点的 rank 已成功结束，但{who} 没有告知作业的结果"), topic="unheard"
            )
        return State.DONE

    def _has_outcome(self) -> bool:
        context, workers = self._context, self._workers
        if context.told_to_stop:
            if self._succeeded_here and not workers.running():  # this node may go, and the others never miss it
                return True
            if context.signalled:
                workers.group.record(context.signalled)
            workers.group.must_stop("signal" if context.signalled else "launcher-killed")
        elif not self._succeeded_here:
            self._succeeded_here = workers.finished() and not workers.group.reason
        if order := self._coordinator.stop_order():
            workers.group.must_stop(order)
        return bool(workers.group.reason) or (self._succeeded_here and self._coordinator.succeed())

    def _collect(self) -> State:
        """Let the monitors record what will be gone once any rank is stopped."""
        context, group, began = self._context, self._group, time.monotonic()
        log.debug("the attempt must stop: %s", group.reason)
        self._coordinator.announce_stop(group.reason or "peer")
        group.monitors.begin("collect")

        def done() -> bool:
            hurried = context.told_to_stop and time.monotonic() - began > _COLLECTING_WHEN_TOLD
            return hurried or group.monitors.done("collect")

        context.wait_until(done, _COLLECTING, _POLL)
        context.hear_witnesses_out()
        self._coordinator.await_collected(0.0 if context.told_to_stop else _COLLECTING)
        return State.STOPPING

    def _stop(self) -> State:
        context, group, workers = self._context, self._group, self._workers
        self._spared = self._may_go_on()
        if not self._spared:
            shutdown.let_saves_finish(workers)
            if context.signalled and group.reason != "signal":
                group.record(context.signalled)
            # The job may yet succeed, and then the stock launcher would have let an upload finish.
            spared = shutdown.working_sessions(workers) if self._restarts.may_start_again else ()
            shutdown.stop(workers, group.reason or "", partial(self._leftovers, spared))
        if self._coordinator.speaks_for_job:
            shutdown.ask_scheduler(group)
        if not self._spared and self._end_attempt(ok=False):
            return State.DONE
        return State.DIAGNOSING

    def _leftovers(self, spared_sessions: Collection[int] = ()) -> Iterable[ProcessHandle]:
        if self._context.options.keep_children or (self._succeeded_here and self._workers.ours_to_stop):
            return ()
        return [one for one in self._workers.leftovers() if session_of(one.pid) not in spared_sessions]

    def _may_go_on(self) -> bool:
        """The stock launchers do not stop one node for another's failure, unless the job starts again."""
        context, group, workers = self._context, self._group, self._workers
        if group.reason != "peer" or self._told or self._coordinator.hung or self._restarts.may_start_again:
            return False

        def ended() -> bool:
            failed = workers.ours_to_stop and any(worker.code for worker in group.members.values())
            return failed or workers.finished() or context.told_to_stop

        if not context.wait_until(ended, _FAILING_TOO) and any(worker.leaving for worker in group.alive()):
            context.wait_until(ended, _EXITING)
        return not ended()

    def _end_attempt(self, *, ok: bool) -> bool:
        context, monitors = self._context, self._group.monitors
        context.hear_witnesses_out(_LAST_READINGS)
        monitors.begin("finish")
        context.wait_until(lambda: monitors.done("finish"), _LAST_READINGS)
        context.wait_until(lambda: not monitors.is_running("training") or context.told_to_stop, _LAST_FINDINGS)
        context.catch_up()
        ok = self._workers.end(ok and self._group.reason != "finding")
        context.relay.drain()
        return ok

    def _diagnose(self) -> State:
        context, group, coordinator = self._context, self._group, self._coordinator
        if self._told:
            self._failure = self._after_verdict(self._told)
            return State.DONE
        context.relay.drain()
        decision = coordinator.decide(2 * context.policy.shutdown_timeout)
        self._diagnosis.keep(group.attempt, decision.reports)
        if decision.notice and (coordinator.speaks_for_job or not context.shares_console):
            from firstfault.report.safe import printable

            group.notify(printable(decision.notice))
        leaves = context.told_to_stop or decision.dismissed == coordinator.membership.index
        if decision.action != "end" and not leaves:
            self._restarts.spent += decision.action == "restart"
            return State.RESTART
        coordinator.speaks_for_job |= decision.action != "end"  # its leaving is its own affair
        self._job_is_over = decision.action == "end" and coordinator.speaks_for_job and not context.told_to_stop
        usable = decision.verdict and decision.lang == context.options.lang
        self._failure = decision if usable else self._diagnosis.conclude()
        return self._go_on(self._failure) if self._spared else State.DONE

    def _go_on(self, failure: Decision) -> State:
        if self._coordinator.membership.related:
            self._announce(failure)
        self._told = failure
        self._coordinator.leave()
        self._group.resume(stranded=self._workers.ours_to_stop)
        return State.RUNNING

    def _after_verdict(self, told: Decision) -> Decision:
        own = self._diagnosis.conclude(self._context.recorder.events(self._group.attempt))
        return own if is_news(own.verdict, told.verdict) or not self._coordinator.membership.related else told

    def _restart(self) -> State:
        self._coordinator.leave()
        self._attempt += 1
        return State.RENDEZVOUS

    def _report_early(self, group: WorkerGroup) -> None:
        """The attempt has failed but is not over. With other nodes' evidence still to come, nothing is certain."""
        self._context.relay.drain()
        held = (group.stamped(replace(e, rank=w.rank)) for w in group.members.values() if w.raised for e in w.held)
        verdict = self._diagnosis.verdict([*self._context.recorder.events(group.attempt), *held])
        if self._told or group.reason in ("peer", "membership") or not (verdict and verdict.cause):
            return
        if len(self._coordinator.membership.nodes) > 1 and verdict.cause.confidence == "confirmed":
            verdict = replace(verdict, cause=replace(verdict.cause, confidence="likely"))
        self._announcer.show(verdict)

    def _announce(self, failure: Decision) -> None:
        """On a console that the nodes share, one of them gives the verdict in full."""
        shared, again = self._context.shares_console, failure is self._told
        speaks = not again if self._told else self._coordinator.speaks_for_job
        if not failure.verdict or failure.verdict.status != "failed":
            return
        if speaks or not shared or (self._workers.ours_to_stop and not again):
            self._announcer.show(failure.verdict, in_full=speaks or not shared)
        if speaks:
            self._announcer.alert(failure.verdict)

    def _announce_findings(self) -> None:
        """Of a job that has succeeded. One that has none is spared the judge."""
        context = self._context
        if not context.has_findings or (context.shares_console and not self._coordinator.speaks_for_job):
            return
        if (verdict := self._diagnosis.verdict(self._diagnosis.events())) and verdict.findings:
            context.flush_output(last=False)
            self._announcer.show(verdict)

    def _finish(self) -> int:
        """Close the record, print the verdict last if there is anything to say, and wait for the output to be taken."""
        context, failure = self._context, self._failure
        if failure and self._workers.ours_to_stop:
            deadline = time.monotonic() + context.policy.shutdown_timeout
            shutdown.stop_leftovers(self._group, self._leftovers, deadline)
        code = self._workers.close(failure)
        shutdown.name_leftovers(self._group)
        context.close_record()
        if context.metrics:
            context.metrics.close(failed=bool(failure or code), verdict=failure.verdict if failure else None)
        if failure:
            context.flush_output(last=False)
            self._announce(failure)
        else:
            self._announce_findings()
        context.flush_output(last=True)
        with context.notices.harmless("shutdown"):  # the job's result stands, whatever happens here
            self._coordinator.leave(after_leader=bool(failure) and context.shares_console)
            self._rendezvous.shutdown(for_all=self._job_is_over)
        self._workers.part(failure)
        return code
