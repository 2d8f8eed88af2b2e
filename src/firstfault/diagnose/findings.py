"""Findings: what is wrong with the training although no process died of it."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import structs

from firstfault.catalogue import Catalogue
from firstfault.catalogue.frames import user_location
from firstfault.diagnose import thresholds, wording
from firstfault.diagnose.identify import Attempt
from firstfault.diagnose.quotes import WITNESS, quote
from firstfault.diagnose.symptom import Symptom
from firstfault.events.logged import NonFiniteLoss
from firstfault.events.training import FINDING_FAMILIES, Finding
from firstfault.language import Lang, tr
from firstfault.verdict import Cause, Confidence, Evidence


def of(attempt: Attempt, catalogue: Catalogue, lang: Lang) -> tuple[Cause, ...]:
    latest = {finding.id: finding for finding in attempt.scene.of(Finding) if finding.id in catalogue}
    found = [worded(finding, attempt.scene.tags, catalogue, lang) for finding in latest.values()]
    if not any(cause.family == "numerics" for cause in found):
        found += _in_the_log(attempt, catalogue, lang)
    return tuple(sorted(found, key=lambda cause: FINDING_FAMILIES.index(cause.family)))


def worded(finding: Finding, tags: frozenset[str], catalogue: Catalogue, lang: Lang) -> Cause:
    entry = catalogue[finding.id]
    values = {**finding.values, **({} if finding.step is None else {"step": str(finding.step)})}
    readings = (words for words in entry.readings if all(map(values.get, words.names(optional=False))))
    symptom = Symptom(
        entry=entry,
        event=finding,
        scope="local",
        form="reading",
        match=finding.confidence,
        rank=finding.rank,
        ranks=finding.ranks,
        time=finding.time,
        values=values,
        location=user_location(finding.frames),
        evidence=tuple(Evidence(WITNESS, None, words.fill(lang, values)) for words in readings),
    )
    return structs.replace(wording.cause(symptom, finding.confidence, finding.ranks, tags, lang), step=finding.step)


def _in_the_log(attempt: Attempt, catalogue: Catalogue, lang: Lang) -> tuple[Cause, ...]:
    losses = [loss for loss in attempt.scene.of(NonFiniteLoss) if loss.count >= thresholds.BAD_LOSSES_THAT_TELL]
    if not losses:
        return ()
    first = min(losses, key=lambda loss: (loss.step is None, loss.step, loss.source))
    before = [quote(first.source, first.before.line, first.before.text)] if first.before else []
    values = {"value": first.value, "count": str(first.count)}
    if first.step is not None:
        values["step"] = f"{first.step:.0f}"
    # Gradients carry a NaN to every rank within a step, so the rank that prints it is not named.
    symptom = Symptom(
        entry=catalogue["numerics.loss-stays-nan"],
        event=first,
        scope="local",
        form="reading",
        match="confirmed",
        time=first.time,
        values=values,
        evidence=(quote(first.source, first.line, first.text), *before),
    )
    # A loss that was never finite may be a placeholder, such as the mean of no values.
    sure: Confidence = "confirmed" if first.before and first.count >= thresholds.BAD_LOSSES_THAT_PROVE else "likely"
    return (wording.cause(symptom, sure, (), attempt.scene.tags, lang),)


def mentioned_in(cause: Cause, findings: Sequence[Cause], lang: Lang) -> Cause:
    """Whoever stopped the job may have done so for the finding, and starting it again would not help."""
    if not findings or cause.family == findings[0].family:
        return cause
    summary = findings[0].summary
    first = tr(lang, f"Deal with this first, since it came earlier: {summary}.", f"请先处理更早出现的问题：{summary}。")
    return structs.replace(cause, fixes=(first, *cause.fixes))
