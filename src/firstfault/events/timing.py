"""Where the time of the training steps goes."""

from __future__ import annotations

from firstfault.events.base import Data, Frame
from firstfault.events.training import Reading


class Place(Data, frozen=True):
    activity: str  # as in `Timing.seen`, or `compile`
    seconds: float
    frames: tuple[Frame, ...]  # the script's innermost, outermost first


class Timing(Reading, frozen=True, kw_only=True):
    """One rank's training thread over a run of whole steps. One long event never spans two of these."""

    first: int = 1  # step
    steps: int = 1
    batches: int = 0
    workers: int = 0  # of the loader that it trains from
    into_epoch: int = 0  # the batches that it has had from that loader in this epoch
    seconds: float = 0.0
    cpu: float = 0.0  # seconds for which it ran
    spent: dict[str, float] = {}  # measured seconds: `loader`, `save`, and `compile` for all but first compilations
    looks: int = 0  # at its stack, from which the next three are estimated
    seen: dict[str, float] = {}  # seconds: `wait` for other ranks, `loader`, `save`, and other `work`
    blocked: float = 0.0  # seconds asleep, other than in a wait for other ranks
    places: tuple[Place, ...] = ()  # the most frequent
    recompiles: int = 0  # steps in which a function was compiled again
    reason: str = ""  # the compiler's, for the latest of those
    role: str = ""  # the line that began a backward pass
    replicas: int | None = None  # the first rank of its data-parallel group, if it is known to be in one
    pipelined: bool = False  # it sent to or received from a single rank
    on_device: bool = False  # the CPU runs ahead, so its waits need not be the accelerator's
    # Seconds in the steps that were timed on the accelerator, as a whole and its part. For `loader` and `save`: the
    # CPU's waits, and the accelerator's idle time in them. For `lead`: the steps, and their part before backward.
    probed: dict[str, tuple[float, float]] = {}
