"""A node's view of its job in Prometheus' text format. prometheus_client would be a dependency for twenty lines."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct, structs

from firstfault.diagnose.goodput import goodput
from firstfault.diagnose.training.pace import latest_findings, pace
from firstfault.events.base import Event
from firstfault.events.job import Ended, Launched, Stopping
from firstfault.events.machine import Sample
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.training import Finding, Steps
from firstfault.report.safe import printable
from firstfault.verdict import Cause, Verdict
from firstfault.version import __version__

STATES = ("starting", "running", "stalled", "stopping", "succeeded", "failed")
_LONGEST_LABEL = 300

_Labels = Mapping[str, object]


class Outcome(Struct, frozen=True):
    """How the job ended."""

    failed: bool
    verdict: Verdict | None = None


class _Metric(Struct, frozen=True):
    name: str
    help: str
    samples: Iterable[tuple[_Labels, float | None]]


def render(events: Sequence[Event], sample: Sample | None, outcome: Outcome | None, labels: _Labels, now: float) -> str:
    """`labels` go on every series, or those of two jobs on one machine would clash."""
    attempt = max((event.attempt for event in events), default=0)
    current = [event for event in events if event.attempt == attempt]
    metrics = (
        *_of_job(current, attempt, outcome, now),
        *_of_steps({event.rank: event for event in current if isinstance(event, Steps)}.values()),
        *_of_goodput(events, outcome, now),
        *_of_faults(current, outcome),
        *_of_memory(sample or Sample()),
    )
    return "".join(line for metric in metrics for line in _lines(metric, _written(labels)))


def _of_job(events: Sequence[Event], attempt: int, outcome: Outcome | None, now: float) -> Iterator[_Metric]:
    launched = next((event for event in events if isinstance(event, Launched)), None)
    about = {"command": shlex.join(map(printable, launched.command)), "directory": launched.cwd} if launched else {}
    state = _state(events, outcome)
    yield _one("job_info", "What was launched.", 1, {**about, "version": __version__})
    yield _Metric("job_state", "1 for the job's state.", (({"state": one}, int(one == state)) for one in STATES))
    yield _one("updated_timestamp_seconds", "When this file was written.", round(now, 3))
    yield _one("attempt", "The number of this attempt, from 1.", attempt + 1)
    yield _one("restarts_total", "How often the ranks were started again.", attempt)


def _state(events: Sequence[Event], outcome: Outcome | None) -> str:
    if outcome:
        return "failed" if outcome.failed else "succeeded"
    state = "starting"
    for event in events:
        if isinstance(event, Ended):
            return "stopping"
        if isinstance(event, Stopping):
            state = "stopping"
        elif isinstance(event, Launched | Resumed):
            state = "running"
        elif isinstance(event, Snapshot) and event.stalled_for and state == "running":
            state = "stalled"
    return state


def _of_steps(clocks: Iterable[Steps]) -> Iterator[_Metric]:
    ranks = [({"rank": clock.rank}, clock, pace(clock)) for clock in sorted(clocks, key=lambda one: one.rank or 0)]
    for name, text, field in (
        ("steps_total", "Optimizer steps that have ended in this attempt.", "steps"),
        ("step_duration_seconds", "The mean time of the latest steps.", "step_time"),
        ("loader_wait_ratio", "The share of that time in which the CPU waited for a batch.", "loader_share"),
        ("loss", "The latest loss. Absent while it is NaN or Inf.", "loss"),
        ("learning_rate", "The latest learning rate, of the parameter group with the largest.", "learning_rate"),
    ):
        yield _Metric(name, text, [(labels, getattr(lately, field)) for labels, _, lately in ranks])
    waits = ((labels, clock.spent.get("loader")) for labels, clock, _ in ranks)
    yield _Metric("loader_wait_seconds_total", "The CPU's wait for batches. A GPU may be busy meanwhile.", waits)
    times = ((labels, clock.latest) for labels, clock, _ in ranks)
    yield _Metric("last_step_timestamp_seconds", "When the latest step ended.", times)


def _of_goodput(events: Sequence[Event], outcome: Outcome | None, now: float) -> Iterator[_Metric]:
    judged = outcome.verdict.goodput if outcome and outcome.verdict else None  # which had every node's events
    if found := judged or goodput(events, None if outcome else now):
        parts = (({"part": part}, seconds) for part, seconds in structs.asdict(found.seconds).items())
        yield _one("goodput_ratio", "The share of the wall time that went to steps which were kept.", found.share)
        yield _Metric("wall_time_seconds", "Where the wall time went. A restart can move time between parts.", parts)


def _of_faults(events: Sequence[Event], outcome: Outcome | None) -> Iterator[_Metric]:
    verdict = outcome.verdict if outcome else None
    found: list[Finding | Cause] = [*latest_findings(events), *(verdict.findings if verdict else ())]
    distinct = {one.id: one for one in found}.values()
    yield _one("findings", "How many things are wrong with the training in this attempt.", len(distinct))
    yield _Metric("finding_info", "One of these.", [(_named(one), 1) for one in distinct])
    if cause := verdict and verdict.cause:
        yield _one(
            "cause_info", "The first fault of a job that failed.", 1, {**_named(cause), "summary": cause.summary}
        )


def _named(fault: Finding | Cause) -> _Labels:
    return {"id": fault.id, "family": fault.family, "confidence": fault.confidence, "rank": fault.rank}


def _of_memory(sample: Sample) -> Iterator[_Metric]:
    ranks = [({"rank": usage.rank}, usage) for usage in sample.ranks]
    yield _one("host_memory_used_bytes", "Host memory in use, counted against the limit.", sample.memory_used)
    yield _one("host_memory_limit_bytes", "The limit with the least room left.", sample.memory_limit)
    yield _Metric("rank_memory_bytes", "Of a rank and its children.", ((rank, one.total_memory) for rank, one in ranks))
    yield _Metric("rank_gpu_memory_bytes", "Of a rank.", ((rank, one.gpu_memory) for rank, one in ranks))


def _one(name: str, text: str, value: float | None, labels: _Labels | None = None) -> _Metric:
    return _Metric(name, text, [(labels or {}, value)])


def _lines(metric: _Metric, common: Sequence[str]) -> Iterator[str]:
    name = f"firstfault_{metric.name}"
    if samples := [(labels, value) for labels, value in metric.samples if value is not None]:
        yield f"# HELP {name} {metric.help}\n"
        yield f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}\n"
    for labels, value in samples:
        yield f"{name}{{{','.join([*common, *_written(labels)])}}} {value!r}\n"


def _written(labels: _Labels) -> list[str]:
    return [f'{name}="{_escaped(value)}"' for name, value in labels.items() if value is not None]


def _escaped(value: object) -> str:
    """A text is masked before it is cut, and has no line break left."""
    if not isinstance(value, str):
        return str(value)
    return printable(value)[:_LONGEST_LABEL].replace("\\", "\\\\").replace('"', '\\"')
