"""What the witness sees of the batches that a loader yields. Contents appear only as digests."""

from __future__ import annotations

from firstfault.events.base import Data, Frame
from firstfault.events.training import Reading


class Batch(Data, frozen=True):
    """Its first rows."""

    samples: tuple[int, ...] = ()  # a digest of each, without its label; none if the contents could not be read
    fields: tuple[int, ...] = ()  # a digest of each tensor, array or list
    indices: tuple[int, ...] = ()  # from the sampler; none for a stream


class Batches(Reading, frozen=True, kw_only=True):
    """How a pass over a training loader began. Loader workers take turns, so they made every `workers`th batch."""

    step: int = 0  # the first that trained on it
    head: tuple[Batch, ...] = ()
    training: int = 0  # changes when a new optimizer steps, as for a new model; 0 with no optimizer
    dataset: int = 0  # the same for the same object; 0 if that is not known
    workers: int = 0
    sampler_shuffles: bool = False  # it is meant to
    dataset_shuffles: bool = False
    repeats: bool = False  # the sampler is meant to give a sample more than once
    stock: bool = False  # the samplers are the framework's own
    shards: int = 0  # the number of ranks that the sampler was given
    frames: tuple[Frame, ...] = ()  # where the script asks for batches


class Samples(Reading, frozen=True, kw_only=True):
    """The samples with the lowest indices, as they came in the pass that began at `step`."""

    step: int = 0
    samples: tuple[tuple[int, int, int | None], ...] = ()  # the index, and digests of the content and of the label
    continuous: bool = False  # the labels are not integers


class Sharing(Reading, frozen=True, kw_only=True):
    """How this rank shares the work of a step with others."""

    groups: tuple[tuple[int, ...], ...] = ()  # the data-parallel groups that it is known to be in
    has_loader: bool = False
    whole: bool = False  # the model was given the whole of a batch, and shows no sign of taking this rank's slice
    exchanges: bool = False  # the loss depends on other ranks' activations, as in sequence parallelism
    quiet: bool = False  # some loss was computed with no collective since the step before, so it is the rank's own
    averages: bool = False  # a collective came between a backward pass and the end of its step
    frames: tuple[Frame, ...] = ()  # of the backward pass
