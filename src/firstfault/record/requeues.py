"""The earlier runs of a job that Slurm has requeued, as attempts before this run's first."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from firstfault.events.base import Event
from firstfault.events.checkpoints import CheckpointEvent
from firstfault.events.job import Ended, Launched
from firstfault.events.training import Steps
from firstfault.record import layout, reading

_NEWEST = 64  # run folders that are looked at


def earlier_runs(part: Path, launched: Launched) -> list[Event]:
    """Their checkpoints and clocks, with attempts below 0. Nothing unless all are here, back to the job's first."""
    wanted = _requeues(launched)
    events: list[Event] = []
    for before, run in _same_command(part, launched) if wanted else ():
        last = max(event.attempt for event in run)
        succeeded = any(isinstance(event, Ended) and event.ok and event.attempt == last for event in run)
        if succeeded or _requeues(before) != wanted - 1:  # the batch script runs this command more than once
            break
        shift = min((event.attempt for event in events), default=0) - last - 1
        events[:0] = (
            replace(one, attempt=one.attempt + shift) for one in run if isinstance(one, CheckpointEvent | Steps)
        )
        if not (wanted := wanted - 1):
            return events
    return []


def _requeues(launched: Launched) -> int:
    count = launched.environment.get("SLURM_RESTART_COUNT", "")
    return int(count) if count.isdecimal() and "SLURM_JOB_ID" in launched.environment else 0


def _same_command(part: Path, launched: Launched) -> Iterator[tuple[Launched, list[Event]]]:
    """In this Slurm job, the newest first. A run in a default place has a folder of its own, beside this one."""
    run = part.parent
    folders = [path for path in run.parent.iterdir() if path.is_dir()] if layout.is_default_name(run.name) else [run]
    folders.sort(key=lambda folder: folder.stat().st_mtime)
    for job in reversed(reading.jobs(folders[-_NEWEST:])):
        same = (other for each in job for other in each.launches if _identity(other) == _identity(launched))
        if (before := next(same, None)) and all(each.path.name != part.name for each in job):
            yield before, reading.load_job([each.path for each in job])


def _identity(launched: Launched) -> tuple[object, ...]:
    return launched.environment.get("SLURM_JOB_ID"), launched.cwd, launched.command
