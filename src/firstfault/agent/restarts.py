"""After a failed attempt: whether the job ends, restarts, or regroups with other nodes."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from firstfault.agent.context import Context
from firstfault.agent.diagnosis import Diagnosis, judging
from firstfault.agent.worker_group import WorkerGroup
from firstfault.cluster.messages import Decision, Report
from firstfault.language import tr
from firstfault.rendezvous.api import RendezvousParameters

if TYPE_CHECKING:
    from firstfault.diagnose.restarts import Failure


class RestartPolicy:
    def __init__(self, diagnosis: Diagnosis, parameters: RendezvousParameters, budget: int) -> None:
        self._diagnosis, self._parameters = diagnosis, parameters
        self._previous: Failure | None = None
        self.budget = budget
        self.spent = 0

    @property
    def may_start_again(self) -> bool:
        return self.spent < self.budget or self._parameters.elastic

    def prepare(self, context: Context) -> None:
        """Load the judge while the job runs, or a restart would wait for that."""

        def load() -> None:
            with context.notices.harmless("diagnosis"):
                from firstfault.api import failure_of

                failure_of([], context.options.lang, context.options.causes)

        if self.budget:
            context.in_background(load, "judge")

    def decide(
        self, group: WorkerGroup, reports: Sequence[Report], leaving: Collection[int], lost: Collection[int]
    ) -> Decision:
        """From the other nodes' reports. Those `leaving` were told to stop."""
        membership, parameters = group.coordinator.membership, self._parameters
        leaving = {*leaving, *([membership.index] if group.context.told_to_stop else [])}
        gone = {*leaving, *lost}
        if group.reason == "finding":  # --stop-on ends the job, not the attempt
            return self._end(group, reports)
        if group.stopped_on and self.may_start_again:
            en, zh = "not restarting: --stop-on covers the finding ", "不再重启：--stop-on 包含已发现的问题 "
            return replace(self._end(group, reports), notice=tr(group.options.lang, en, zh) + group.stopped_on)
        if parameters.elastic and (gone or group.reason == "membership") and len(gone) < len(membership.nodes):
            return Decision(action="regroup", notice=self._regrouping(group, gone))
        if parameters.failed_node_leaves:
            return self._without_culprit(group, self._end(group, reports))
        # Slurm does not start a task again, so there would be nobody to wait for.
        if leaving or (lost and "SLURM_STEP_ID" in os.environ) or self.spent >= self.budget:
            return self._end(group, reports)
        return self._restart(group, reports)

    def _end(self, group: WorkerGroup, reports: Sequence[Report]) -> Decision:
        return self._diagnosis.conclude(self._diagnosis.events(group.attempt, reports))

    def _restart(self, group: WorkerGroup, reports: Sequence[Report]) -> Decision:
        """Unless it would be in vain."""
        options, lang = group.options, group.options.lang
        what, futile = tr(lang, "the job failed", "作业失败"), False
        with judging(group.context):
            from firstfault.api import failure_of
            from firstfault.diagnose.restarts import is_futile

            failure = failure_of(self._diagnosis.events(group.attempt, reports, earlier=False), lang, options.causes)
            previous, self._previous = self._previous, failure
            futile = bool(previous and options.restart == "by-cause" and is_futile(previous, failure))
            what = failure.cause.summary.rstrip(".。") if failure.cause else what
        if futile:
            en = "not restarting: the same fault came twice, and a restart cannot cure it (--restart always overrides)"
            zh = "不再重启：同一错误连续出现两次，且重启无法解决（用 --restart always 可强制重启）"
            return replace(self._end(group, reports), notice=tr(lang, en, zh))
        number = self.spent + 1
        en, zh = f"restart {number} of {self.budget}: {what}", f"第 {number}/{self.budget} 次重启：{what}"
        return Decision(action="restart", notice=tr(lang, en, zh))

    def _without_culprit(self, group: WorkerGroup, ending: Decision) -> Decision:
        membership, cause = group.coordinator.membership, ending.verdict.cause if ending.verdict else None
        ranks = () if not cause else cause.ranks[:8] if cause.rank is None else (cause.rank,)
        culprits = {index for index in map(membership.node_of, ranks) if index is not None}
        if len(culprits) != 1 or len(membership.nodes) == 1:
            return ending
        return replace(ending, action="regroup", notice=self._regrouping(group, culprits), dismissed=min(culprits))

    @staticmethod
    def _regrouping(group: WorkerGroup, gone: Collection[int]) -> str:
        lang = group.options.lang
        who = ", ".join(group.coordinator.membership.name(index, lang) for index in sorted(gone)[:3])
        what = tr(lang, f"{who} has left", f"{who} 已离开") if gone else tr(lang, "a node has arrived", "有新节点加入")
        return what + tr(lang, ", so the job regroups; that spends no restart", "，作业将重新组队（不消耗重启次数）")
