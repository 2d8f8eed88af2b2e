"""From paths or events to a verdict: the one road that `explain`, the Python API and a live run all take."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct, structs

from firstfault import catalogue
from firstfault.diagnose import findings, jobs
from firstfault.diagnose.judge import judge
from firstfault.diagnose.restarts import Failure
from firstfault.diagnose.scene import Scene
from firstfault.errors import InputError, UsageError
from firstfault.events.base import Event
from firstfault.events.job import Output
from firstfault.events.logged import Setting
from firstfault.events.training import Finding
from firstfault.inputs.jobs import Job, find_jobs
from firstfault.language import Lang, default_lang, tr
from firstfault.logs import reader
from firstfault.record import reading
from firstfault.verdict import Cause, Verdict


class Inquiry(Struct, frozen=True):
    """A verdict, with what it was drawn from."""

    verdict: Verdict
    events: list[Event]  # of the job that the verdict is about
    paths: tuple[str, ...]
    logs: tuple[str, ...]  # that job's log files and folders
    several: bool  # the input holds other jobs too


def explain(
    *paths: str | os.PathLike[str],
    lang: Lang | None = None,
    causes: str | os.PathLike[str] | Iterable[str | os.PathLike[str]] = (),
    why: bool = False,
) -> Verdict:
    """Name the first fault in run folders, log files or folders of logs; with no path, in the latest run.

    `lang` is "en" or "zh" (default: the locale). `causes` names further catalogue files.
    `why` fills in `reasoning`. Several jobs, such as the runs of a sweep, are judged apart.
    Raises `InputError` if something cannot be read. Credentials in the result are masked.
    """
    from firstfault.report.safe import rewritten, without_credentials

    if lang not in (None, "en", "zh"):
        raise UsageError(f"lang is {lang!r}; choose 'en' or 'zh'")
    files = [causes] if isinstance(causes, str | os.PathLike) else causes
    given = [os.fspath(path) for path in paths]
    inquiry = investigate(given, lang or default_lang(), [os.fspath(file) for file in files], why=why)
    return rewritten(inquiry.verdict, without_credentials)


def investigate(
    paths: Sequence[str],
    lang: Lang,
    causes: Sequence[str] = (),
    on_progress: reader.OnProgress | None = None,
    *,
    why: bool = False,
) -> Inquiry:
    known = catalogue.load(causes)
    given = tuple(dict.fromkeys(paths)) or (str(reading.latest_run()),)
    found = find_jobs(given)
    judged: list[jobs.Judged] = []
    shown: tuple[list[Event], tuple[str, ...]] = [], ()
    refusals: list[InputError] = []
    for job in found:
        try:
            events = _events(job, known.triggers, on_progress)
        except InputError as error:  # the empty log of a job that is still queued must not hide the others
            refusals += [] if job.stray else [error]
            continue
        verdict = judge(events, known, lang, why=why)
        if job.running:
            verdict = structs.replace(verdict, notes=(_still_running(lang), *verdict.notes))
        if job.stray and (not jobs.is_news(verdict, judged) or (found[0].parts and _is_our_console(events))):
            continue
        judged.append(jobs.Judged(job.name, verdict, superseded=job.superseded, stray=job.stray))
        if jobs.foremost(judged) is judged[-1]:  # the events of a whole sweep may not fit in memory
            shown = events, job.logs
    if not judged:
        raise refusals[0]
    verdict = jobs.merged(judged, [str(error) for error in refusals], lang)
    return Inquiry(verdict, shown[0], given, shown[1], several=len(judged) + len(refusals) > 1)


def _events(job: Job, triggers: Sequence[str], on_progress: reader.OnProgress | None) -> list[Event]:
    events = list(with_output_read(reading.load_job(job.parts), triggers))
    if job.logs:
        # A log given beside a run, such as `dmesg` output, is about how that run ended.
        last = max((event.attempt for event in events), default=0)
        logged = reader.read_paths(job.logs, triggers, on_progress, sources=job.sources)
        events += [structs.replace(event, attempt=last) for event in logged] if last else logged
    return events


def _is_our_console(events: Iterable[Event]) -> bool:
    """Such a log only repeats a run folder, and knows less."""
    return any(isinstance(event, Setting) and "firstfault" in event.tags for event in events)


def _still_running(lang: Lang) -> str:
    return tr(
        lang, "The job is still running: `firstfault top` shows it.", "任务仍在运行：可用 `firstfault top` 查看。"
    )


def conclude(events: Iterable[Event], lang: Lang, causes: Sequence[str] = ()) -> Verdict:
    """The verdict on a run's own events."""
    known = catalogue.load(causes)
    return judge(list(with_output_read(events, known.triggers)), known, lang)


def finding_in(events: Iterable[Event], finding: Finding, lang: Lang, causes: Sequence[str] = ()) -> Cause:
    """In words that fit the job whose events these are, as its verdict will have it."""
    known = catalogue.load(causes)
    return findings.worded(finding, Scene(with_output_read(events, known.triggers)), known, lang)


def failure_of(events: Iterable[Event], lang: Lang, causes: Sequence[str] = ()) -> Failure:
    """One failed attempt of a run, to be compared with the next."""
    known = catalogue.load(causes)
    read = list(with_output_read(events, known.triggers))
    cause = judge(read, known, lang).cause
    return Failure(cause, Scene(read), cause is not None and known[cause.id].is_deterministic(cause.summary))


def with_output_read(events: Iterable[Event], triggers: Sequence[str]) -> Iterator[Event]:
    """Each event, and after an `Output` what its text shows."""
    for event in events:
        yield event
        if isinstance(event, Output):
            yield from reader.read_text(
                event.text, triggers, source=event.source, rank=event.rank, host=event.host, attempt=event.attempt
            )
