"""The names inside a run folder, and where run folders are kept.

A run folder holds one *part* for each launcher that wrote to it, so no file ever has two writers.
"""

from __future__ import annotations

import os
import re
import time
from pathlib import Path

from msgspec import Struct

FORMAT = 1
DEFAULT_HOME = ".firstfault"

HEADER = "part.json"
LOCK = "lock"
JOURNAL = "events.jsonl"
SAMPLES = "samples.jsonl"
STEPS = "steps.jsonl"
CHECKPOINTS = "checkpoints.jsonl"
OUTPUT = "output"
FLIGHT = "flight"

# Pruning keeps a run that holds any other file, so a new file of ours must be named here.
_PART_FILES = (
    HEADER,
    LOCK,
    JOURNAL,
    SAMPLES,
    STEPS,
    CHECKPOINTS,
    "status.json",
    "job-status.json",
    "peers.jsonl",
    "look.json",
    "settled",
)
_OUTPUT_NAME = re.compile(r"attempt(\d+)(?:\.rank(\d+))?\.log")


class Header(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    host: str = ""
    started: float = 0.0
    job: str = ""  # shared by the tasks of one `srun` or `mpirun`
    task: str = ""
    run: str = ""  # the name of its run folder in a default place
    chosen: bool = False  # the user named the run folder, perhaps just as we would have
    copy: bool = False  # of a part of the same name, whose disk could not take all of it


def output_name(attempt: int, rank: int | None) -> str:
    return f"{OUTPUT}/attempt{attempt}{'' if rank is None else f'.rank{rank}'}.log"


def parse_output_name(name: str) -> tuple[int, int | None] | None:
    """The attempt and the rank, or None for a file that is not ours."""
    match = _OUTPUT_NAME.fullmatch(name)
    return (int(match[1]), int(match[2]) if match[2] else None) if match else None


def is_part_file(path: str) -> bool:
    """Whether we write a file of this path, which is relative to a part."""
    folder, _, name = path.rpartition("/")
    if folder == FLIGHT:
        return re.fullmatch(r"rank_\d+", name) is not None
    if draft := re.fullmatch(r"\.(.+)\.new", name):
        name = draft[1]
    return parse_output_name(name) is not None if folder == OUTPUT else not folder and name in _PART_FILES


def homes() -> list[Path]:
    """Where new runs go, best first. The working directory is best because it outlives a container."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    places = [Path(DEFAULT_HOME), Path(state, "firstfault")]
    if hasattr(os, "getuid"):
        places.append(Path(os.environ.get("TMPDIR") or "/tmp", f"firstfault-{os.getuid()}"))
    return places


def new_header(*, chosen: bool = False) -> Header:
    job, task = _scheduler_task()
    # The tasks of one job arrive at the same name without talking to each other.
    run = job or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Header(host=os.uname().nodename, started=time.time(), job=job, task=task, run=run, chosen=chosen)


def is_default_name(name: str) -> bool:
    return re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]{4}|(mpi|slurm)-.+", name) is not None


def _scheduler_task() -> tuple[str, str]:
    env = os.environ
    if env.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
        job = env.get("PMIX_NAMESPACE") or env.get("OMPI_MCA_ess_base_jobid")
        if job:
            return re.sub(r"[^\w.-]", "-", f"mpi-{job}"), env.get("OMPI_COMM_WORLD_RANK", "")
    # Commands typed into a shell of `srun --pty` all belong to one step, yet each is a job of its own.
    if env.get("SLURM_STEP_NUM_TASKS", "1") != "1" and "SLURM_PTY_PORT" not in env:
        step = ".".join(env[name] for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT") if name in env)
        return f"slurm-{step}", env.get("SLURM_PROCID", "")
    return "", ""
