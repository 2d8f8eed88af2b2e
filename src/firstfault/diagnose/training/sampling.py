"""The `sampling` findings: ranks, loader workers or epochs that see the same data."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from math import sqrt
from typing import Literal

from msgspec import structs

from firstfault.diagnose.training import overlap, passes
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.batches import Batches, Samples, Sharing
from firstfault.events.training import Finding, Reading, Steps

_RANKS = 64  # that are compared
_PASSES = 64  # of a rank
_LOSSES = 128  # the first points of a rank's curve
_LOSSES_THAT_BACK = 4  # equal losses that show equal batches to be used alike
_LOSSES_THAT_TELL = 24  # that show it alone
_SHARE_BY_INDEX = 1 / 4  # two ranks that each draw their half by themselves have a half in common
_SHARE_OF_A_STREAM = 2 / 3  # only its beginning is seen, where two ranks may have drawn one shard by chance
_LABELS = 64

Labels = Mapping[int, int | None]  # by index


class _Rank:
    def __init__(self) -> None:
        self.passes: dict[int, Batches] = {}  # by step
        self.samples: dict[int, Samples] = {}
        self.losses: dict[int, float] = {}
        self.sharing = Sharing()


class SamplingCheck(Check):
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self._found: dict[str, Finding] = {}
        self._news = False

    def add(self, reading: Reading) -> None:
        number = reading.rank or 0
        if number not in self._ranks and len(self._ranks) >= _RANKS:
            return
        rank = self._ranks.setdefault(number, _Rank())
        if isinstance(reading, Batches) and reading.head and len(rank.passes) < _PASSES:
            rank.passes[reading.step] = reading
        elif isinstance(reading, Samples) and len(rank.samples) < _PASSES:
            rank.samples[reading.step] = reading
        elif isinstance(reading, Sharing):
            rank.sharing = reading
        elif isinstance(reading, Steps) and reading.losses and len(rank.losses) < _LOSSES:
            rank.losses.update(reading.losses[: _LOSSES - len(rank.losses)])
        else:
            return
        self._news = True

    def findings(self, standing: Standing) -> Iterable[Finding]:
        if self._news or standing.ended:
            self._news = False
            for finding in (*self._between_ranks(standing), *self._within_ranks(standing)):
                self._found[finding.id] = max(self._found.get(finding.id, finding), finding, key=_strength)
        return list(self._found.values())

    def _within_ranks(self, standing: Standing) -> Iterator[Finding]:
        """All ranks run one script, so none of them is the origin."""
        for number, rank in sorted(self._ranks.items()):
            runs = [rank.passes[step] for step in sorted(rank.passes)]
            clock = standing.clocks.get(number) if standing.finished else None
            last_step = clock.count if clock else None
            found = (*map(passes.repeated_by_workers, runs), passes.repeated_order(runs, last_step))
            for finding in filter(None, found):
                yield structs.replace(finding, values={**finding.values, "seen_on": str(number)})

    def _between_ranks(self, standing: Standing) -> Iterator[Finding]:
        groups = {group for rank in self._ranks.values() for group in rank.sharing.groups}
        if any(run.shards == standing.world_size for rank in self._ranks.values() for run in rank.passes.values()):
            groups.add(tuple(sorted(self._ranks)))
        # With no wrapper, ranks that each compute the same loss alone, and then communicate, are replicas too.
        alone = {n: rank for n, rank in self._ranks.items() if rank.sharing.averages and not rank.sharing.groups}
        if len(alone) > 1 and all(rank.sharing.quiet for rank in alone.values()) and _have_one_loss([*alone.values()]):
            groups.add(tuple(sorted(alone)))
        for group in sorted(groups):
            ranks = {number: self._ranks[number] for number in group if number in self._ranks}
            for step in sorted({step for rank in ranks.values() for step in rank.passes}):
                runs = {number: rank.passes[step] for number, rank in ranks.items() if step in rank.passes}
                if len(runs) > 1 and not any(run.repeats for run in runs.values()):
                    yield from _Comparison(ranks, runs, standing.world_size).findings()
            yield from _by_losses(ranks)


def _strength(finding: Finding) -> tuple[bool, int]:
    return finding.confidence == "confirmed", len(finding.ranks)


class _Comparison:
    """Of the passes that the ranks of one data-parallel group began at one step."""

    def __init__(self, ranks: Mapping[int, _Rank], runs: Mapping[int, Batches], world_size: int | None) -> None:
        self._ranks, self._runs = ranks, runs
        self._first = runs[min(runs)]
        # Then there are no shards made beforehand, and no index belongs on two ranks.
        self._meant_to_divide = self._first.stock and self._first.shards == world_size

    def findings(self) -> Iterator[Finding]:
        heads = {number: [batch.samples for batch in run.head] for number, run in self._runs.items()}
        orders = {number: tuple(batch.indices for batch in run.head) for number, run in self._runs.items()}
        twins = overlap.in_one_order(heads, passes.LEAST_BATCHES)
        if self._meant_to_divide and not twins:
            twins = overlap.in_one_order(orders, passes.LEAST_BATCHES)
        alike = [numbers for numbers in twins if self._use_alike(numbers)]
        if alike:
            count = min(map(len, heads.values()))
            sure = self._meant_to_divide or _have_one_loss([self._ranks[number] for number in alike[0]])
            named = [number for numbers in alike for number in numbers]
            yield self._finding("confirmed" if sure else "likely", named, batches=count)
        # Ranks that divide one batch among them count as one.
        others = {number for numbers in twins for number in numbers[1:]}
        for numbers in overlap.equal({number: order for number, order in orders.items() if any(order)}):
            others.update(() if self._use_alike(numbers) else numbers[1:])
        yield from self._in_any_order([number for number in self._runs if number not in others])

    def _use_alike(self, numbers: Sequence[int]) -> bool:
        """Replicas may load one batch and each take a slice of it, by sample or along the sequence."""
        ranks = [self._ranks[number] for number in numbers]
        if self._meant_to_divide:
            return True
        if any(rank.sharing.exchanges for rank in ranks):
            return False
        whole = all(rank.sharing.whole for rank in ranks)
        one_loss = _have_one_loss(ranks)
        if self._first.shards > 1:  # fewer shards than ranks is how context parallelism is set up
            return one_loss and (whole or all(rank.sharing.quiet for rank in ranks))
        return whole or one_loss

    def _in_any_order(self, numbers: Sequence[int]) -> Iterator[Finding]:
        if len(self._first.head) < passes.LEAST_BATCHES:
            return
        step = self._first.step
        # Samplers pad the last batch with samples that another rank has had.
        heads = {n: [sample for batch in self._runs[n].head[:-1] for sample in batch.samples] for n in numbers}
        lows = {n: self._ranks[n].samples[step] for n in numbers if step in self._ranks[n].samples}
        share = _SHARE_BY_INDEX if self._first.head[0].indices else _SHARE_OF_A_STREAM
        contents = {number: [content for _, content, _ in low.samples] for number, low in lows.items()}
        if found := overlap.in_any_order(contents, share) or overlap.in_any_order(heads, share):
            yield self._finding("likely", found.owners, shared=found.shared, seen=found.seen)
        elif found := self._by_labels(lows):
            yield self._finding("likely", found.owners, indices=found.shared, seen=found.seen)

    def _by_labels(self, lows: Mapping[int, Samples]) -> overlap.Overlap | None:
        """For contents that random augmentation changes."""
        indices = {number: [index for index, *_ in low.samples] for number, low in lows.items()}
        found = overlap.in_any_order(indices, _SHARE_BY_INDEX)
        if found is None or not (self._meant_to_divide or _is_augmented(self._ranks[found.owners[0]])):
            return None
        first, *others = ({index: label for index, _, label in lows[number].samples} for number in found.owners)
        common = {index: label for index, label in first.items() if any(index in other for other in others)}
        agree = all(other.get(index, label) == label for other in others for index, label in common.items())
        telling = self._meant_to_divide or _are_irregular(common, lows[found.owners[0]].continuous)
        return found if agree and telling else None

    def _finding(self, confidence: Literal["confirmed", "likely"], ranks: Iterable[int], **counts: int) -> Finding:
        first = self._first
        values = {name: str(count) for name, count in counts.items()}
        if first.shards:
            values["shards"] = str(first.shards)
        else:
            values["no_sampler" if first.head[0].indices else "stream"] = "yes"
        name, named = "sampling.same-data-on-ranks", tuple(sorted(ranks))
        return Finding(id=name, confidence=confidence, ranks=named, step=first.step, values=values, frames=first.frames)


def _is_augmented(rank: _Rank) -> bool:
    """Whether an index gave one label and another content in the next pass."""
    for before, after in pairwise(rank.samples.values()):
        known = {index: (content, label) for index, content, label in before.samples}
        again = [(known[index], content, label) for index, content, label in after.samples if index in known]
        changed = sum(old[0] != content for old, content, _ in again)
        if len(again) >= overlap.LEAST_SAMPLES and 2 * changed > len(again):
            return all(old[1] == label for old, _, label in again)
    return False


def _are_irregular(labels: Labels, continuous: bool) -> bool:
    """Labels that are sorted, or that cycle, are also equal in different shards."""
    counts = Counter(labels.values())
    chance = sum((count / len(labels)) ** 2 for count in counts.values())
    if len(labels) < _LABELS or chance > 0.8 or (not continuous and 2 * len(counts) > len(labels)):
        return False
    for distance in range(1, (max(labels) - min(labels)) // 2):
        same = [labels[index + distance] == label for index, label in labels.items() if index + distance in labels]
        if len(same) >= overlap.LEAST_SAMPLES:
            margin = max(0.3 * (1 - chance), 4 * sqrt(chance * (1 - chance) / len(same)))
            if all(same) or sum(same) / len(same) > chance + margin:
                return False
    return True


def _have_one_loss(ranks: Sequence[_Rank]) -> bool:
    return len(set(_common_losses(ranks))) >= _LOSSES_THAT_BACK


def _common_losses(ranks: Sequence[_Rank]) -> list[float]:
    """Those of the first steps, for as long as they are equal on all these ranks."""
    losses: list[float] = []
    for step in sorted(set.intersection(*(set(rank.losses) for rank in ranks))):
        values = {rank.losses[step] for rank in ranks}
        if len(values) > 1:
            break
        losses += values
    return losses


def _by_losses(ranks: Mapping[int, _Rank]) -> Iterator[Finding]:
    """For scripts whose batches cannot be seen. A loss that only falls may be that of a single batch."""
    unseen = {
        number: rank
        for number, rank in ranks.items()
        if rank.sharing.quiet
        and not rank.sharing.exchanges
        and (rank.passes or not rank.sharing.has_loader)
        and not any(run.repeats or run.head[0].samples for run in rank.passes.values())
    }
    firsts = {number: tuple(rank.losses.values())[:_LOSSES_THAT_TELL] for number, rank in unseen.items()}
    for numbers in overlap.equal(firsts):
        losses = _common_losses([unseen[number] for number in numbers])
        if len(numbers) > 1 and len(set(losses)) >= _LOSSES_THAT_TELL and _is_noisy(losses):
            yield Finding(
                id="sampling.same-data-on-ranks",
                confidence="likely",
                ranks=tuple(numbers),
                step=min(unseen[numbers[0]].losses),
                values={"losses": str(len(losses))},
                frames=unseen[numbers[0]].sharing.frames,
            )


def _is_noisy(losses: Sequence[float]) -> bool:
    """With new batches the curve turns at two steps in three. With momentum alone it turns seldom."""
    rises = [after > before for before, after in pairwise(losses)]
    turns = sum(first != second for first, second in pairwise(rises))
    return 0.35 < turns / len(rises) < 0.9
