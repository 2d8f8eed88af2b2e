"""What the sampling check is told of the training loaders: digests of how some passes begin, and of a few samples."""

from __future__ import annotations

import sys
from binascii import crc32

from _firstfault_witness import link
from _firstfault_witness.taps import PerObject
from _firstfault_witness.training import clock, loaders, models, samplers, sharing
from _firstfault_witness.training.digests import Table

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PASSES = 64  # that are followed in all
_PASSES_OF_A_LOOP = 8  # for one model
_OPEN = 8
_LONG_HEADS = 3  # for the first pass of each of so many models
_LONG, _SHORT = 1024, 32  # samples in the head of a pass
_ROWS = 64  # of a batch
_BATCHES = 256  # in a head
_ROUNDS = 4  # batches in a head, or in a long one, batches of each worker
_LOW = frozenset(range(256))  # the indices that are followed through the first pass, whatever its order
_SOUGHT_IN = 512  # batches of that pass. In a large dataset they are too rare to be worth a look at each batch
_AGAIN = 32  # of those, how many the second pass reads, to show whether a sample is the same each time


class _Record:
    def __init__(self, run: loaders.Pass, iterator: Any, *, long: bool, low: frozenset[int]) -> None:
        self.run, self.low, self.sent = run, low, False
        self.step = 0  # the first that trained on it
        self.least = min(_ROUNDS * max(run.workers, 1), _BATCHES) if long else _ROUNDS
        self.wanted = _LONG if long else _SHORT  # samples that the head still lacks
        self.rows = min(self.wanted // self.least, _ROWS)
        self.head: list[dict[str, Any]] = []
        self.lows: list[tuple[int, int, int | None]] = []
        self.most_lows = len(_LOW) if long else _AGAIN
        self.latest_lows = 0  # how many of them came with the latest batch
        self.continuous = False
        own, chain = vars(iterator), samplers.chain(iterator)
        streamed = own["_dataset_kind"] == 1
        self.indexed = not streamed and own.get("_in_order", True)
        self.facts: dict[str, Any] = {
            "dataset": _serial(_state.datasets, own["_dataset"]),
            "workers": run.workers if own.get("_in_order", True) else 0,
            "sampler_shuffles": self.indexed and samplers.shuffles(chain),
            "dataset_shuffles": samplers.dataset_shuffles(own["_dataset"]),
            "repeats": samplers.repeats(chain),
            "stock": samplers.are_stock(chain),
            "shards": samplers.shards(chain),
        }

    def is_reading(self) -> bool:
        seeking = len(self.lows) < min(len(self.low), self.most_lows) and self.run.batches <= _SOUGHT_IN
        return not self.sent or seeking

    def is_full(self) -> bool:
        return len(self.head) >= (self.least if self.wanted <= 0 else _BATCHES)

    def add(self, batch: Any) -> None:
        indices = _listed(self.run.indices) if self.indexed else None
        self.latest_lows = 0
        heading = not (self.sent or self.is_full())
        low = self.low and indices and len(self.lows) < self.most_lows and not self.low.isdisjoint(indices)
        if heading or low:
            table = Table(batch, indices)
            if heading:
                self._add_to_head(table, indices)
            if low and indices and table.aligned and table.content:
                self._add_lows(table, indices)

    def _add_to_head(self, table: Table, indices: list[int] | None) -> None:
        samples, columns = table.digests(range(min(table.rows, self.rows)))
        first = (indices or [])[: self.rows]
        self.wanted -= max(len(samples), len(first), 1)
        fields = [crc32(repr(column).encode()) for column in columns]
        self.head.append({"samples": samples, "fields": fields, "indices": first})

    def _add_lows(self, table: Table, indices: list[int]) -> None:
        rows = [row for row, index in enumerate(indices) if index in self.low][: self.most_lows]
        samples, columns = table.digests(rows)
        labels: Any = columns[table.columns.index(table.label)] if table.label else [None] * len(rows)
        self.continuous = table.label is not None and not table.label.whole
        self.lows += zip([indices[row] for row in rows], samples, labels)
        self.latest_lows = len(rows)

    def is_training(self) -> bool:
        """With two steps, the optimizer that trains on it is known, and its order matters."""
        return 0 < self.step < clock.state.steps and self.run.trained * 2 > self.run.batches

    def send_head(self) -> None:
        self.sent = True
        _state.heads[_state.training] = _state.heads.get(_state.training, 0) + 1
        _state.long_heads += _state.heads[_state.training] == 1
        when = {"step": self.step, "training": _state.training, "frames": self.run.frames}
        link.send("batches", {**when, **self.facts, "head": self.head})
        self.head = []

    def close(self) -> None:
        if self.is_training():
            if not self.sent:
                self.send_head()
            # Samplers pad the last batch with samples that another rank has had.
            lows = self.lows[: len(self.lows) - self.latest_lows]
            _state.lows = frozenset(index for index, _, _ in lows)
            if lows:
                link.send("samples", {"step": self.step, "samples": lows, "continuous": self.continuous})


class _State:
    def __init__(self) -> None:
        self.open: dict[int, _Record] = {}  # by the loop that reads it
        self.records: dict[loaders.Pass, _Record] = {}
        self.passes: dict[tuple[int, int], int] = {}  # that were followed, by loop and training
        self.heads: dict[int, int] = {}  # that were sent, by training
        self.long_heads = 0
        self.lows: frozenset[int] = frozenset()  # that the latest pass met
        self.training = 0  # how many optimizers have stepped. A new one may mean a new model
        self.optimizers, self.datasets = PerObject(), PerObject()
        self.serials = 0
        self.begun = 0  # the clock's count when the latest pass began


_state = _State()


def start() -> None:
    loaders.at_pass.add(_begin)
    clock.at_exit.add(_finish)
    clock.at_fork.add(_forget)


def _batch(run: loaders.Pass, _: object, batch: Any) -> None:
    record = _state.records.get(run)
    if record is not None and record.is_reading():
        record.add(batch)


def _begin(run: loaders.Pass, iterator: Any) -> None:
    # Loaders that are zipped are read from one line, but only one of them counts as trained on.
    loop = hash((*[frame["line"] for frame in run.frames], _is_beside_another(run)))
    for key, record in list(_state.open.items()):
        if key == loop or record.run.ended or len(_state.open) >= _OPEN:
            _close(key)
    if not run.unused or sum(_state.passes.values()) >= _PASSES:
        return
    _state.begun = clock.state.steps
    loaders.at_training.add(_trained)
    clock.after_step.add(_stepped)
    count = _state.passes.get((loop, _state.training), 0)
    if count < _PASSES_OF_A_LOOP:
        loaders.at_batch.add(_batch)
        _state.passes[loop, _state.training] = count + 1
        heads, early = _state.heads.get(_state.training, 0), _state.long_heads < _LONG_HEADS
        low = (_LOW, _state.lows)[heads] if early and heads < 2 else frozenset()
        record = _Record(run, iterator, long=early and not heads, low=low)
        _state.open[loop] = _state.records[run] = record


def _is_beside_another(run: loaders.Pass) -> int:
    return sum(other.batches == 1 and other.frames == run.frames for other in loaders.state.feeding)


def _trained(run: loaders.Pass) -> None:
    record = _state.records.get(run)
    if record is not None and not record.sent:
        if not record.step:
            record.step = clock.state.steps + 1
            if record.low and record.facts["shards"] < 2 and not models.replica_groups():
                record.low, record.lows = frozenset(), []  # there is no one to compare with
        if record.is_full() and record.is_training():
            record.send_head()
            if _state.heads[_state.training] == 1:
                sharing.tell()  # a new model may have new replicas
    # Until the next pass, a step need not pay for these calls.
    if clock.state.steps > _state.begun + 1 and not any(
        each.step and each.is_reading() for each in list(_state.open.values())
    ):
        loaders.at_batch.remove(_batch)
        loaders.at_training.remove(_trained)
        clock.after_step.remove(_stepped)


def _stepped(_: object, optimizer: Any) -> None:
    if not _state.optimizers.get(optimizer):
        _state.training = _serial(_state.optimizers, optimizer)


def _serial(known: PerObject, owner: object) -> int:
    """An id may be used again, and this is not. Zero for an object that cannot be followed, such as a list."""
    if not type(owner).__weakrefoffset__:
        return 0
    _state.serials += 1
    number: int = known.setdefault(owner).setdefault("serial", _state.serials)
    return number


def _close(loop: int) -> None:
    record = _state.open.pop(loop)
    del _state.records[record.run]
    record.close()


def _finish() -> None:
    for loop in list(_state.open):
        _close(loop)


def _forget() -> None:
    vars(_state).update(vars(_State()))


def _listed(indices: Any) -> list[int] | None:
    """A sampler may yield anything that its dataset understands."""
    kind, numpy, torch = type(indices), sys.modules.get("numpy"), sys.modules.get("torch")
    if (numpy and kind is numpy.ndarray) or (torch and kind is torch.Tensor and indices.device.type == "cpu"):
        indices = indices.tolist()
    listed = list(indices) if type(indices) in (list, tuple) else [indices]
    kinds = set(map(type, listed))
    if kinds == {int}:
        return listed
    return list(map(int, listed)) if numpy and kinds and all(issubclass(k, numpy.integer) for k in kinds) else None
