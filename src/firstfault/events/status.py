"""How a node's ranks are doing right now. Published for `top`, whose JSON these fields are; never stored."""

from __future__ import annotations

from msgspec import Struct

from firstfault.events.base import Frame
from firstfault.verdict import Goodput

STATUS_FILE = "status.json"
JOB_STATUS_FILE = "job-status.json"  # a list of every node's, on this node's clock


class RankStatus(Struct, frozen=True, kw_only=True):
    rank: int
    pid: int
    state: str  # starting, running, waiting, io, stopped, leaving, done, failed or ended
    exit_code: int | None = None  # -N for signal N
    cpu: float | None = None  # cores, children included
    memory: int | None = None  # bytes, children included
    memory_rate: float | None = None  # bytes a second, over the last half minute
    memory_curve: str = ""  # the last ten minutes
    gpu: int | None = None
    gpu_use: float | None = None  # 0 to 1
    gpu_memory: int | None = None
    collectives_per_second: float | None = None  # None where the framework does not count them
    location: Frame | None = None  # the main thread's innermost frame in the user's code
    last_output: str = ""  # untrusted
    last_output_age: float | None = None  # seconds
    steps: int | None = None  # that have ended in this attempt
    step_time: float | None = None  # seconds, lately
    loader_share: float | None = None  # of that time, 0 to 1
    loss: float | None = None  # None too while it is NaN or Inf
    learning_rate: float | None = None


class FindingStatus(Struct, frozen=True, kw_only=True):
    id: str
    rank: int | None = None
    step: int | None = None
    summary: str = ""
    summary_zh: str = ""


class NodeStatus(Struct, frozen=True, kw_only=True):
    host: str
    time: float
    started: float
    world_size: int | None = None
    memory_used: int | None = None
    memory_limit: int | None = None
    ranks: tuple[RankStatus, ...] = ()
    on_device: bool = False  # the CPU runs ahead of a GPU, which may be busy while it waits for the loader
    findings: tuple[FindingStatus, ...] = ()
    goodput: Goodput | None = None  # as far as this node knows
