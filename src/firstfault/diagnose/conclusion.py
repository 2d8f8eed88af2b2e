"""The verdict on one attempt: its first fault, and the place of every other symptom."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from msgspec import structs

from firstfault.catalogue import Catalogue
from firstfault.diagnose import attribution, confidence, findings, thresholds, wording
from firstfault.diagnose.analysis import Analysis
from firstfault.diagnose.attribution import Attribution
from firstfault.diagnose.confidence import Grounds
from firstfault.diagnose.edges import root_of, roots_of_deaths
from firstfault.diagnose.fatality.rules import EARLIER_RUN, RAN_AGAIN
from firstfault.diagnose.setting import tags_for
from firstfault.diagnose.steps import step_of
from firstfault.diagnose.support import Support, retells, supports
from firstfault.diagnose.symptom import CHOSEN_EXIT, SILENT_EXIT, TERMINATED, Signature, Symptom
from firstfault.events.machine import Unreadable
from firstfault.events.training import Finding
from firstfault.language import Lang, tr
from firstfault.verdict import Cause, Confidence, Consequence, Verdict

_SETTLED_BY_SENSORS = ("host-oom", "killed", "unknown", "native-crash", "hang", "shm", "gpu-error")


class Conclusion:
    def __init__(self, analysis: Analysis, catalogue: Catalogue, lang: Lang, *, started_again: bool = False) -> None:
        self._analysis, self._catalogue, self._lang = analysis, catalogue, lang
        self._attributions: dict[Symptom, Attribution] = {}
        first = analysis.roots.first
        doubt = "rival" if analysis.roots.rivals else "started-again" if started_again else ""
        self.grounds = self._grounds(first, doubt) if first else None

    def verdict(self) -> Verdict:
        analysis, first = self._analysis, self._analysis.roots.first
        found = findings.of(analysis.attempt, self._catalogue, self._lang)
        if first is None or self.grounds is None:
            return Verdict(status=analysis.status, findings=found)
        if isinstance(first.event, Finding):
            return self._stopped_on(first.event, found)
        cause, readings, support = self._worded(first, self.grounds.confidence)
        roots = (*analysis.roots.rivals, *analysis.roots.later)[: thresholds.MOST_OTHER_FAILURES]
        deadly = roots_of_deaths(analysis.fates, analysis.edges)
        died = [root for root in roots if root in deadly or analysis.fates[root] is EARLIER_RUN]
        return Verdict(
            status="failed",
            cause=findings.mentioned_in(cause, found, self._lang),
            alternatives=(*readings, *(self._other(root, "possible") for root in roots if root not in died)),
            consequences=tuple(self._consequences(first, spent=(first, *roots, *support.ending))),
            other_failures=tuple(map(self._other, (*died, *self._deaths_of_earlier_runs(first)))),
            notes=self._unread(cause),
            findings=found,
        )

    def _stopped_on(self, finding: Finding, found: tuple[Cause, ...]) -> Verdict:
        analysis, lang = self._analysis, self._lang
        cause = findings.worded(finding, analysis.attempt.scene, self._catalogue, lang)
        en = f"The job counts as failed because --stop-on covers `{cause.family}` findings."
        zh = f"--stop-on 包含 `{cause.family}`，因此任务按失败处理。"
        return Verdict(
            status="failed",
            cause=cause,
            other_failures=tuple(map(self._other, analysis.roots.later[: thresholds.MOST_OTHER_FAILURES])),
            notes=(tr(lang, en, zh),),
            findings=found if cause in found else (*found, cause),
        )

    def _whose(self, root: Symptom) -> Attribution:
        if root not in self._attributions:
            self._attributions[root] = attribution.attribute(root, self._analysis.standing)
        return self._attributions[root]

    def _grounds(self, root: Symptom, doubt: str) -> Grounds:
        return confidence.grounds(root, self._whose(root), self._analysis.fates, self._analysis.edges, doubt)

    def _worded(self, root: Symptom, sure: Confidence) -> tuple[Cause, list[Cause], Support]:
        """The cause, and the other readings of its evidence."""
        scene, lang = self._analysis.attempt.scene, self._lang
        rank = self._whose(root).rank
        support = Support(root, rank, self._analysis)
        told, tags = support.completed(self._catalogue, lang), tags_for(root, self._analysis.standing, scene)
        # The summary of a timeout speaks of those who waited.
        subject = support.reporters if told.scope == "peer-timeout" and told.form != "reading" else told.ranks
        cause = wording.cause(told, sure, subject, tags, lang)
        others = (structs.replace(told, entry=self._catalogue[id], details=()) for id in told.alternatives)
        readings = [wording.cause(other, "possible", subject, tags, lang) for other in others]
        ended_here = root.form == "exit" or any(one.form == "exit" for one in support.ending) or not root.excerpt
        code, step = attribution.exit_code(rank, root, scene) if ended_here else None, step_of(root, rank, scene)
        readings = [structs.replace(reading, step=step) for reading in readings]
        return structs.replace(cause, exit_code=code, step=step), readings, support

    def _other(self, root: Symptom, sure: Confidence | None = None) -> Cause:
        return self._worded(root, sure or self._grounds(root, "rival").confidence)[0]

    def _deaths_of_earlier_runs(self, first: Symptom) -> list[Symptom]:
        """Of runs that no banner set apart, and which only the steps after them show."""
        deaths = {
            symptom.signature: symptom
            for symptom, its in reversed(list(self._analysis.fates.items()))
            if its is RAN_AGAIN and symptom.scope == "local" and not symptom.vague
            if symptom.signature != first.signature
        }
        return list(deaths.values())[-thresholds.MOST_OTHER_FAILURES :]

    def _consequences(self, first: Symptom, spent: Iterable[Symptom]) -> Iterator[Consequence]:
        """The same error on many ranks is one."""
        shown = {symptom.signature for symptom in spent}
        groups: dict[Signature, list[Symptom]] = {}
        for symptom in self._analysis.fates:
            if symptom.signature not in shown and symptom.event is not first.event and self._misleads(symptom, first):
                groups.setdefault(symptom.signature, []).append(symptom)
        for group in list(groups.values())[: thresholds.MOST_CONSEQUENCES]:
            yield wording.consequence(group, self._lang)

    def _misleads(self, symptom: Symptom, first: Symptom) -> bool:
        """Whether a reader might take it for the cause, so that it is worth a line to say that it is not."""
        if symptom.scope == "sign":
            return supports(symptom, first)
        edge = self._analysis.edges.get(symptom)
        if self._analysis.fates[symptom].fate == "survived" or (symptom.may_be_first and not edge):
            return False
        if symptom.excerpt != first.excerpt and root_of(symptom, self._analysis.edges) is not first:
            return False
        displaced = symptom.waits_for or (edge is not None and edge.rule == "detector" and symptom.may_be_first)
        bookkeeping = displaced or symptom.entry.id in (SILENT_EXIT, CHOSEN_EXIT, TERMINATED)
        slight = symptom.may_be_first and symptom.form in ("remark", "error-line", "held", "thread", "child")
        return not (bookkeeping or slight or retells(symptom, first, self._analysis))

    def _unread(self, cause: Cause) -> tuple[str, ...]:
        """What could not be read, where it could have settled the verdict."""
        if cause.confidence == "confirmed" or cause.family not in _SETTLED_BY_SENSORS:
            return ()
        gaps = list(dict.fromkeys((gap.source, gap.why) for gap in self._analysis.attempt.scene.of(Unreadable)))
        return tuple(
            tr(self._lang, f"Could not read {name}: {why}", f"无法读取 {name}：{why}") for name, why in gaps[:3]
        )
