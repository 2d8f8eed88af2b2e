"""Findings: what is wrong with the training although no process died of it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from msgspec import structs

from firstfault.catalogue import Catalogue, advice
from firstfault.catalogue.frames import user_location
from firstfault.diagnose import thresholds, wording
from firstfault.diagnose.identify import Attempt
from firstfault.diagnose.quotes import WITNESS, is_printed, quote
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.symptom import Symptom
from firstfault.diagnose.training.merging import follows_from_nan, key
from firstfault.events.base import Event
from firstfault.events.job import Stopping
from firstfault.events.logged import Finished, NonFiniteLoss
from firstfault.events.training import FINDING_FAMILIES, Finding
from firstfault.language import Lang, tr
from firstfault.verdict import Cause, Confidence, Evidence

_SEVERITY = {family: place for place, family in enumerate(FINDING_FAMILIES)}


def of(attempt: Attempt, catalogue: Catalogue, lang: Lang) -> tuple[Cause, ...]:
    found = [worded(finding, attempt.scene, catalogue, lang) for finding in _standing(attempt.scene, catalogue)]
    if not any(cause.family == "numerics" for cause in found):
        found += _in_the_log(attempt, catalogue, lang)
    return _worst_first(found)


def with_earlier(
    found: Sequence[Cause], attempts: Sequence[Sequence[Event]], catalogue: Catalogue, lang: Lang
) -> tuple[Cause, ...]:
    """Given those of the last attempt, and the events of all. Each finding is given once, as it was last seen."""
    causes = list(found)
    known = {key(event) for event in attempts[-1] if isinstance(event, Finding)}
    for number, events in reversed(list(enumerate(attempts[:-1], 1))):
        scene = Scene(events)
        for finding in _standing(scene, catalogue):
            if key(finding) not in known:
                known.add(key(finding))
                cause = worded(finding, scene, catalogue, lang)
                summary = tr(lang, f"in attempt {number}, ", f"第 {number} 次尝试中，") + cause.summary
                causes.append(structs.replace(cause, summary=summary))
    return _worst_first(causes)


def stopped_on(scene: Scene, catalogue: Catalogue) -> Symptom | None:
    """The finding at which --stop-on ended the job."""
    # In a log, another run may have followed.
    ends = {finished.source: finished.line or 0 for finished in scene.of(Finished)}
    stops = [
        one for one in scene.of(Stopping) if one.reason == "finding" and ends.get(one.source, 0) <= (one.line or 0)
    ]
    if not stops:
        return None
    named = {stop.finding for stop in stops}
    latest = _latest(scene, catalogue)
    # The node that names it may not have been heard, and then it is the worst that the others know of.
    chosen = [finding for finding in latest if finding.id in named] or latest
    worst = min(chosen, key=lambda finding: _SEVERITY.get(finding.family, 0), default=None)
    return _symptom(worst, scene, catalogue, "en") if worst else None


def worded(finding: Finding, scene: Scene, catalogue: Catalogue, lang: Lang) -> Cause:
    symptom, tags = _symptom(finding, scene, catalogue, lang), scene.tags | advice.tags_of(finding.frames)
    cause = structs.replace(wording.cause(symptom, finding.confidence, finding.ranks, tags, lang), step=finding.step)
    if not is_printed(finding):
        return cause
    # A log has only the words that the launcher printed, and not the values that they were made of.
    summary, fix = finding.values.get("summary", ""), finding.values.get("fix")
    evidence = quote(finding.source, finding.line, finding.values.get("text", ""))
    return structs.replace(cause, summary=summary, fixes=(fix,) if fix else (), details=(), evidence=(evidence,))


def _latest(scene: Scene, catalogue: Catalogue) -> list[Finding]:
    """A console log that is read beside its run folder only repeats it."""
    known = [finding for finding in scene.of(Finding) if finding.id in catalogue]
    return list({key(finding): finding for finding in [one for one in known if not is_printed(one)] or known}.values())


def _standing(scene: Scene, catalogue: Catalogue) -> list[Finding]:
    """One without a step that was certain before the NaN came is not its effect."""
    latest = _latest(scene, catalogue)
    return [
        finding
        for at, finding in enumerate(latest)
        if not follows_from_nan(finding, latest[:at] if finding.step is None else latest)
    ]


def _worst_first(causes: Iterable[Cause]) -> tuple[Cause, ...]:
    return tuple(sorted(causes, key=lambda cause: _SEVERITY.get(cause.family, 0)))


def _symptom(finding: Finding, scene: Scene, catalogue: Catalogue, lang: Lang) -> Symptom:
    entry = catalogue[finding.id]
    values = {**finding.values, **({} if finding.step is None else {"step": str(finding.step)})}
    readings = (words for words in entry.readings if all(map(values.get, words.names(optional=False))))
    return Symptom(
        entry=entry,
        event=finding,
        scope="local",
        form="reading",
        match=finding.confidence,
        rank=finding.rank,
        host=None if finding.rank is None else finding.host or scene.host_of(finding.rank),
        ranks=finding.ranks,
        time=finding.time,
        values=values,
        location=user_location(finding.frames),
        evidence=tuple(Evidence(WITNESS, None, words.fill(lang, values)) for words in readings),
    )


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
    """A NaN may be what a crash came of, or why someone stopped the job. No other finding is that likely to."""
    if not findings or findings[0].family != "numerics" or cause.family == "numerics":
        return cause
    summary = findings[0].summary
    first = tr(lang, f"Deal with this first, since it came earlier: {summary}.", f"请先处理更早出现的问题：{summary}。")
    return structs.replace(cause, fixes=(first, *cause.fixes))
