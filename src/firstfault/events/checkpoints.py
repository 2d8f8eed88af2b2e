"""What the witness sees of saving and loading. All are stored: of each kind and rank, the first few and the latest."""

from __future__ import annotations

from typing import Literal

from firstfault.events.base import Frame
from firstfault.events.training import Reading


class Saved(Reading, frozen=True, kw_only=True):
    """A file or folder with weights or an optimizer's state has been written to its end.

    A later one of the same process with the same number replaces it: the script has renamed the file.
    """

    number: int = 0  # of this process's saves, from 1
    path: str = ""  # absolute, or a URL; empty for a buffer in memory
    step: int = 0  # steps that had ended in this attempt when the save began
    seconds: float = 0.0  # that the call took; an asynchronous save goes on after it
    weights: bool = False
    optimizer: bool = False
    frames: tuple[Frame, ...] = ()


class Loaded(Reading, frozen=True, kw_only=True):
    """A file or folder has been read, before the first step or soon after it."""

    path: str = ""
    step: int = 0
    weights: bool = False  # false also where they cannot be told from other tensors
    optimizer: bool = False
    frames: tuple[Frame, ...] = ()


class Restored(Reading, frozen=True, kw_only=True):
    """A model or an optimizer has been given a state dict. It need not be one that is then trained."""

    part: Literal["weights", "optimizer"] = "weights"
    step: int = 0
    matched: int | None = None  # keys that the model took
    missing: int = 0  # keys of the model that were not given
    first_missing: str = ""
    first_unexpected: str = ""
    frames: tuple[Frame, ...] = ()


class TrainingState(Reading, frozen=True, kw_only=True):
    """Digests of what an optimizer was about to step from. An exact resume gives those that followed the save."""

    step: int = 0  # steps that had ended
    after: Literal["start", "restore", "save"] = "start"  # `start` is this optimizer's first step
    optimizer: int = 0  # counted from 1 in this process
    optimizer_type: str = ""
    world_size: int = 1
    arguments: int = 0  # a digest of the script's
    layout: int = 0  # a digest of the shapes of its parameters; only equal layouts can be compared
    digests: tuple[int, ...] = ()  # of a few values of each of a few parameters
    orders: tuple[int, ...] = ()  # for each, below a leading 1, a bit for each value: whether the next is greater
    has_state: bool = False  # it holds moments or the like, and they are not all zero
    frames: tuple[Frame, ...] = ()  # not after a save


CheckpointEvent = Saved | Loaded | Restored | TrainingState
