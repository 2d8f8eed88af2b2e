"""One attempt taken through the stages: its symptoms, their fates, the edges between them, and the roots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct, structs

from firstfault.catalogue import Catalogue
from firstfault.diagnose import edges, fatality, findings, missing, roots
from firstfault.diagnose.edges import Edge, Edges
from firstfault.diagnose.fatality import Fates
from firstfault.diagnose.fatality.rules import LOG_WENT_ON, NOT_SHOWN, Fatality
from firstfault.diagnose.identify import Attempt
from firstfault.diagnose.preference import preference
from firstfault.diagnose.roots import Roots
from firstfault.diagnose.symptom import Symptom
from firstfault.events.logged import Finished
from firstfault.verdict import Status


class Analysis(Struct, frozen=True, kw_only=True, dict=True):
    attempt: Attempt
    status: Status
    status_rule: str
    fates: Fates  # of every symptom, the likeliest fault first
    edges: Edges = {}
    roots: Roots = Roots()

    @cached_property
    def standing(self) -> list[Symptom]:
        """The symptoms that the job is not known to have survived."""
        return [symptom for symptom, its in self.fates.items() if its.fate != "survived"]


def analyse(attempt: Attempt, symptoms: Sequence[Symptom], catalogue: Catalogue) -> Analysis:
    assessed = fatality.assess(symptoms, attempt)
    fates = dict(sorted(assessed.items(), key=lambda pair: preference(*pair)))
    if finding := findings.stopped_on(attempt.scene, catalogue):
        return _stopped_on(finding, attempt, fates)
    status, rule = _status(attempt, fates)
    if status == "inconclusive" and (wait := missing.endless_wait(symptoms, attempt)):
        fates = {wait: NOT_SHOWN} | {symptom: its for symptom, its in fates.items() if symptom.event is not wait.event}
        return Analysis(attempt=attempt, status="failed", status_rule="ends-waiting", fates=fates, roots=Roots(wait))
    analysis = Analysis(attempt=attempt, status=status, status_rule=rule, fates=fates)
    if status != "failed":
        return analysis
    links = edges.link(fates)
    return _with_stand_ins(structs.replace(analysis, edges=links, roots=roots.find(fates, links)), catalogue)


def _stopped_on(finding: Symptom, attempt: Attempt, fates: Fates) -> Analysis:
    """The user has said what counts as the fault. Only a rank's own error, before we signalled it, stands beside it."""
    links = edges.link(fates)
    found, deadly = roots.find(fates, links), edges.roots_of_deaths(fates, links)
    others = [root for root in (found.first, *found.rivals, *found.later) if root and root in deadly]
    own = [root for root in others if root.scope == "local" and not root.hearsay and root.family != "unknown"]
    fates = {finding: Fatality("fatal", "observed", "stopped-on"), **fates}
    return Analysis(
        attempt=attempt,
        status="failed",
        status_rule="ended-failed",
        fates=fates,
        edges=links,
        roots=Roots(finding, later=tuple(own)),
    )


def _status(attempt: Attempt, fates: Fates) -> tuple[Status, str]:
    if attempt.ending != "open":
        return attempt.ending, f"ended-{attempt.ending}"
    alarms = [its for symptom, its in fates.items() if symptom.alarming and its is not LOG_WENT_ON]
    if any(its.fate == "fatal" for its in alarms):
        return "failed", "fatal-error"
    if any(its.fate == "unknown" for its in alarms):
        return "failed", "ends-in-error"
    finished = not attempt.supervised and attempt.scene.of(Finished)
    return ("ok", "says-finished") if finished else ("inconclusive", "no-end")


def _with_stand_ins(analysis: Analysis, catalogue: Catalogue) -> Analysis:
    """Effects have causes. Where the input holds none, a root is made up that says so."""
    fates, links, found = dict(analysis.fates), dict(analysis.edges), analysis.roots
    for stand_in, effects in _stand_ins(analysis, catalogue):
        died = any(fates[effect].fate == "fatal" for effect in effects)
        fates[stand_in] = Fatality("fatal", "inferred", "effects-were-fatal") if died else NOT_SHOWN
        links.update((effect, Edge(stand_in, "missing-cause")) for effect in effects)
        if found.first is None or found.first in effects:
            found = structs.replace(found, first=stand_in)
        else:
            found = structs.replace(found, later=(*found.later, stand_in))
    return structs.replace(analysis, fates=fates, edges=links, roots=found)


def _stand_ins(analysis: Analysis, catalogue: Catalogue) -> Iterator[tuple[Symptom, list[Symptom]]]:
    scene, first, standing = analysis.attempt.scene, analysis.roots.first, analysis.standing
    orphans = [symptom for symptom in standing if symptom not in analysis.edges]
    if first and (gone := missing.vanished(first, standing, scene, catalogue)):
        yield gone, [symptom for symptom in orphans if symptom.signature == first.signature]
    # An excerpt of a post that shows a failure and no cause may be of another job than the rest.
    with_a_root = {symptom.excerpt for symptom in orphans if symptom.may_be_first and first}
    failed = {symptom.excerpt for symptom in orphans if analysis.fates[symptom].fate == "fatal" and symptom.alarming}
    for excerpt in sorted(failed - with_a_root) or ([] if first else [orphans[0].excerpt if orphans else 0]):
        near = [symptom for symptom in standing if symptom.excerpt == excerpt]
        yield missing.stand_in(near, scene, catalogue), [symptom for symptom in orphans if symptom.excerpt == excerpt]
