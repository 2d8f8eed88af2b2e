"""One node's part in a job, from the first meeting to the exit code."""

from __future__ import annotations

from firstfault.agent.cluster import assembling
from firstfault.agent.cluster.following import Follower
from firstfault.agent.cluster.leading import Leader
from firstfault.agent.cluster.node import Node
from firstfault.agent.cluster.reports import Ledger
from firstfault.agent.context import Context
from firstfault.agent.restarts import Restarts
from firstfault.agent.worker_group import WorkerGroup
from firstfault.agent.workers.starter import Starter
from firstfault.diagnose.nodes import waiting_for
from firstfault.events.cluster import RendezvousFailed
from firstfault.events.job import Ended
from firstfault.language import tr
from firstfault.launchers.spec import Job
from firstfault.rendezvous.meeting import Meeting, NotAssembled, NotNeeded
from firstfault.rendezvous.messages import Decision
from firstfault.report.safe import printable
from firstfault.verdict import Verdict

_WORTH_A_VERDICT = 10.0  # seconds of waiting, before which a Ctrl-C is only a change of mind


def run(
    context: Context, job: Job, meeting: Meeting, starter: Starter, restarts: Restarts
) -> tuple[int, Verdict | None]:
    node = Node(context, job, meeting, starter, restarts, Ledger(context))
    if meeting.side_process:
        context.spared.add(meeting.side_process)
    if meeting.advice:
        context.notices.say(
            tr(context.options.lang, "run this on the other nodes: ", "请在其他节点上运行：") + meeting.advice
        )
    failure = _attempts(node)
    starter.close()
    meeting.close(for_all=node.closes_job)
    verdict, code = (failure.verdict, failure.code) if failure else (None, 0)
    job.close(verdict.cause.rank if verdict and verdict.cause else None, code)
    return code, verdict


def _attempts(node: Node) -> Decision | None:
    """None if the job succeeded."""
    context = node.context
    while True:
        try:
            assembly = assembling.assemble(node)
        except NotNeeded:
            en, zh = "the job has ended, and this node was not needed", "作业已结束，本节点未被用到"
            context.notices.say(tr(context.options.lang, en, zh))
            return None
        except NotAssembled as failure:
            return _never_started(node, failure.state)
        attempt = (Leader if assembly.index == assembly.leader else Follower)(node, assembly)
        context.parting = attempt.part
        ok = attempt.run()
        context.relay.drain()
        if ok:
            node.closes_job = not context.echoes
            return None
        decision = attempt.settle()
        if decision.sequel == "end" or decision.dismissed == assembly.index or context.told_to_stop:
            node.closes_job = decision.sequel == "end" and not (context.echoes or context.told_to_stop)
            context.echoes &= decision.sequel == "end"
            return decision if decision.verdict and decision.lang == context.options.lang else node.ledger.conclude()
        assembly.link.close()
        node.attempt += 1


def _never_started(node: Node, state: RendezvousFailed) -> Decision:
    """After a failure, the first fault is still that failure, and not that the job could not be put together again."""
    context, lang = node.context, node.context.options.lang
    context.echoes = False
    if node.name and (earlier := node.ledger.conclude()).verdict and earlier.verdict.cause:
        why = printable(waiting_for(state, lang))
        context.notices.say(tr(lang, f"the job cannot start again: {why}", f"作业无法再次启动：{why}"))
        return earlier
    group = WorkerGroup(context, node.attempt, None)
    group.launched(node.job.mode, node.job.command, context.recorder.header.started, nodes=node.meeting.plan.max_nodes)
    assembling.record_platform(group)
    if not context.told_to_stop or state.waited >= _WORTH_A_VERDICT:
        group.record(state)
    if context.signalled:
        group.record(context.signalled)
    elif context.orphaned:
        group.stopping("launcher-killed")
    group.record(Ended(ok=False))
    return node.ledger.conclude()
