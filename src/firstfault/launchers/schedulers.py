"""What a scheduler tells a launcher: its place in the job, and why the job is being ended."""

from __future__ import annotations

import os

from firstfault.events.cluster import SchedulerStop
from firstfault.launchers import kubernetes, slurm
from firstfault.launchers.allocation import Allocation


def allocation(size: tuple[int, int] | None) -> Allocation | None:
    """Our place, where a scheduler started one launcher on each node of a job that may have this size."""
    if size and size[1] == 1:
        return None
    return slurm.allocation(size) or (kubernetes.allocation() if size else None)


def why_stopped(began: float) -> SchedulerStop | None:
    """A scheduler sends the same signal whatever its reason."""
    job = os.environ.get("SLURM_JOB_ID")
    return slurm.why_stopped(job) if job else kubernetes.why_stopped(began)
