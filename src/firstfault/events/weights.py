"""What the witness reads of losses, gradients and weights: digests, names and counts, never their contents."""

from __future__ import annotations

from firstfault.events.base import Data, Frame
from firstfault.events.training import Reading


class Streak(Data, frozen=True):
    """The steps in a row, up to the latest, in which something was not finite."""

    since: int
    latest: int
    value: str = ""  # NaN or Inf, at first

    @property
    def length(self) -> int:
        return self.latest - self.since + 1


class Numerics(Reading, frozen=True, kw_only=True):
    """Sent while any of the streaks lasts, and once more when the last has ended."""

    loss: Streak | None = None
    gradient: Streak | None = None  # of one parameter, before it is averaged with other ranks'
    weights: Streak | None = None  # of that parameter, after each step
    sampled: Streak | None = None  # of any parameter, seen at a few steps only, and so begun at `since` or before
    sound_at: int = 0  # the latest of those steps before it
    skips: Streak | None = None  # by the loss scaler
    names: tuple[str, ...] = ()  # the first of the `parameters` that are not finite
    parameters: int = 0
    first_loss: float | None = None
    last_loss: float | None = None  # that was finite
    scale: float | None = None
    scale_fell_at: int = 0
    frames: tuple[Frame, ...] = ()  # of the backward pass


class Copies(Reading, frozen=True, kw_only=True):
    """One rank's copy of a model, as an optimizer is about to step."""

    model: str  # the same on all ranks that should hold equal copies
    turn: int = 1  # rises with each optimizer or wrapper that trains a model like it
    size: int  # the number of those ranks
    count: int  # of this optimizer's steps, by which the ranks' readings are paired
    step: int
    weights: tuple[float, ...]  # a digest of each parameter, which moves as its values do
    stepped: tuple[float, ...]  # the same after the step, in which SAM takes back each rank's own perturbation
    names: tuple[str, ...] = ()  # in the first few readings
    gradient: float | None = None  # one digest of all
    rates: tuple[float, ...] = ()
    sentinel: int | None = None  # the parameter that is read at every step
    trail: tuple[tuple[int, int], ...] = ()  # a count and a hash of the sentinel, for each step since the last reading
    frames: tuple[Frame, ...] = ()
    wrapped: bool = True  # in DDP or DataParallel; if not, only the ranks' behaviour can show that they are replicas
    beside: bool = False  # not wrapped, although their optimizer holds others that are
    synced: bool = True  # the wrapper has averaged gradients since the step before
    no_sync: bool = False
    outside: tuple[int, ...] = ()  # parameters that were added or unfrozen after the wrapper was made
    touched: bool = False  # the script has changed the sentinel between two steps
    sharded_data: bool = False  # it has a distributed sampler, and computes a loss of its own


class Parameters(Data, frozen=True):
    """Some trainable parameters that have not changed."""

    names: tuple[str, ...]  # the first few
    count: int
    size: int  # values
    steps: int  # for which they have been watched; backward passes, if the optimizer has never stepped


class Rates(Data, frozen=True):
    """The highest rate among an optimizer's groups, over its steps."""

    rated: int = 0  # steps at which it was known
    rate: float = 0.0
    peak: float = 0.0
    peak_at: int = 0
    faint: int = 0  # steps at which it was a thousandth of the peak or less
    zero: int = 0  # a ten-thousandth or less
    faint_since: int = 0  # the step from which it has been faint; 0 if it is not
    zero_run: int = 0  # the latest steps in a row


class Clearing(Data, frozen=True):
    """What became of the gradients between two steps, at those that were inspected."""

    windows: int = 0
    stale: int = 0  # the last step's gradients were still there at every backward pass
    discarded: int = 0  # each batch's gradients were cleared before the next batch of the same step
    passes: int = 0  # in such a step
    names: tuple[str, ...] = ()  # if only some parameters were stale
    frames: tuple[Frame, ...] = ()  # of the backward pass


class Learning(Reading, frozen=True, kw_only=True):
    """All that is known so far of one optimizer on one rank."""

    optimizer: int
    kind: str
    count: int  # of its steps
    step: int  # of the inspection
    latest: int = 0  # the last step in which it took part
    size: int  # of its trainable parameters
    backwards: int = 0  # of the whole process, as are the batches
    batches: int = 0
    training: bool = True  # some layer is in training mode
    orphans: int = 0  # its parameters that are in no model and have no gradient
    empty: int = 0  # inspections in a row at which none had a gradient, although a backward pass had run
    empty_since: int = 0
    still: Parameters | None = None  # all of its own that have not changed
    unfed: Parameters | None = None  # whose layers run, and which have never had a gradient
    stuck: Parameters | None = None  # with gradients and a rate
    rounded: Parameters | None = None  # those of them that are stepped in 16 bits
    unheld: Parameters | None = None  # with gradients, in a model that is trained, and in no optimizer
    beside: Parameters | None = None  # the same, in another model
    unstepped: Parameters | None = None  # with gradients, in an optimizer that has never stepped
    rates: Rates = Rates()
    clearing: Clearing = Clearing()
    frames: tuple[Frame, ...] = ()  # of the step
