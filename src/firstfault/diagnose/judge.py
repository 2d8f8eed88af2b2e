"""The judge: events to a verdict, for a live run and a stranger's log alike. docs/judging.md explains the model.

identify -> classify -> fatality -> order -> edges -> roots -> confidence
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import structs

from firstfault.catalogue import Catalogue
from firstfault.diagnose import findings, restarts, thresholds
from firstfault.diagnose.analysis import Analysis, analyse
from firstfault.diagnose.classify import Classifier, detected
from firstfault.diagnose.conclusion import Conclusion
from firstfault.diagnose.goodput import goodput
from firstfault.diagnose.identify import attempts, identify
from firstfault.events.base import Event
from firstfault.language import Lang, tr
from firstfault.verdict import Attempt, Cause, Verdict


def judge(events: Iterable[Event], catalogue: Catalogue, lang: Lang, *, why: bool = False) -> Verdict:
    """The verdict on the last attempt, with those of the earlier ones beside it. `why` adds the reasoning."""
    events = list(events)
    parts = attempts.split(events)
    classifier = Classifier(catalogue, lang)
    identified = map(identify, parts[-thresholds.MOST_ATTEMPTS :])
    analyses = [analyse(attempt, classifier.classify(attempt), catalogue) for attempt in identified]
    last_scene = analyses[-1].attempt.scene
    restarted = attempts.is_restart(last_scene)
    judged = len(analyses) - 1 - _failure_stands(analyses)
    # A run of its own that has only begun may be healthy, and merely quiet.
    conclusions = [
        Conclusion(analysis, catalogue, lang, started_again=number == judged < len(analyses) - 1 and not restarted)
        for number, analysis in enumerate(analyses)
    ]
    verdicts = [conclusion.verdict() for conclusion in conclusions]
    verdict = structs.replace(verdicts[judged], goodput=goodput(events))
    notes = [*verdict.notes, *detected.notes(last_scene, lang)]
    if why:
        from firstfault.diagnose.reasoning import reasoning

        verdict = structs.replace(verdict, reasoning=reasoning(analyses[judged], conclusions[judged].grounds, lang))
    if len(verdicts) == 1:
        return structs.replace(verdict, notes=tuple(notes))

    pairs = zip(verdicts, analyses, strict=True)
    notes += restarts.repeat_offender([restarts.Failure(v.cause, a.attempt.scene) for v, a in pairs if v.cause], lang)
    if judged < len(verdicts) - 1:
        notes.append(
            tr(
                lang,
                "The job was started again after this failure, but the input ends before that attempt did anything.",
                "这次失败之后任务又被启动过，但日志在那次尝试有任何进展之前就结束了。",
            )
        )
    numbered = enumerate(verdicts, len(parts) - len(verdicts) + 1)
    earlier = () if verdict.status == "ok" and restarted else _earlier_failures(verdicts[:judged], verdict)
    return structs.replace(
        verdict,
        attempts=tuple(Attempt(number=number, status=one.status, cause=one.cause) for number, one in numbered),
        other_failures=(*verdict.other_failures, *earlier),
        findings=findings.with_earlier(verdict.findings, parts, catalogue, lang) if restarted else verdict.findings,
        notes=tuple(notes),
    )


def _failure_stands(analyses: Sequence[Analysis]) -> bool:
    """Whether the attempt before the last is the one to report."""
    statuses = [analysis.status for analysis in analyses[-2:]]
    return statuses == ["failed", "inconclusive"] and attempts.is_only_a_start(analyses[-1].attempt.scene)


def _earlier_failures(verdicts: Sequence[Verdict], last: Verdict) -> list[Cause]:
    """The latest of each fault that is not the last attempt's own."""
    causes = {(cause.id, cause.location): cause for verdict in verdicts if (cause := verdict.cause)}
    if last.cause:
        causes.pop((last.cause.id, last.cause.location), None)
    return list(causes.values())[-thresholds.MOST_OTHER_FAILURES :]
