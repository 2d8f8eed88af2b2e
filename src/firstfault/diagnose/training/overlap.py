"""Whether streams of samples, those of ranks or of loader workers, hold the same data."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from msgspec import Struct

LEAST_SAMPLES = 16  # that differ. Fewer may be constant data, or one batch that is overfitted
_LEAST_SHARED = 32
_ABOVE_CHANCE = 8


class Overlap(Struct, frozen=True):
    owners: tuple[int, ...]
    shared: int  # of their samples, those that another stream holds too
    seen: int


def is_varied(batches: Sequence[Sequence[int]], least: int) -> bool:
    samples = {sample for batch in batches for sample in batch}
    return len(set(map(tuple, batches))) >= least and len(samples) >= LEAST_SAMPLES


def equal(keys: Mapping[int, Hashable]) -> list[list[int]]:
    """The owners, in classes of those with the same key."""
    classes = defaultdict(list)
    for owner in sorted(keys):
        classes[keys[owner]].append(owner)
    return list(classes.values())


def in_one_order(streams: Mapping[int, Sequence[tuple[int, ...]]], least: int) -> list[list[int]]:
    """The classes of two or more streams that hold the same batches, of which at least so many differ."""
    length = min(map(len, streams.values()), default=0)
    keys = {owner: tuple(stream[:length]) for owner, stream in streams.items() if is_varied(stream[:length], least)}
    return [owners for owners in equal(keys) if len(owners) > 1]


def in_any_order(streams: Mapping[int, Iterable[int]], share: float) -> Overlap | None:
    """If at least half of the streams have that share of their samples in common with the others.

    Drawing with replacement, duplicates in the data and digests that miss a difference all make samples meet. But they
    do it as often within a stream as between two, so the first rate is the measure of the second.
    """
    counts = {owner: Counter(stream) for owner, stream in streams.items()}
    everyone: Counter[int] = Counter()
    for count in counts.values():
        everyone.update(count)
    sizes = [count.total() for count in counts.values()]
    within, could = sum(_pairs(count.values()) for count in counts.values()), _pairs(sizes)
    between, could_between = _pairs(everyone.values()) - within, _pairs([sum(sizes)]) - could
    # Three is about the most that a count can be expected to be when none was seen.
    if not between or between * could < _ABOVE_CHANCE * (within + 3) * could_between:
        return None
    shared = {owner: sum(everyone[key] > n for key, n in count.items()) for owner, count in counts.items()}
    owners = tuple(owner for owner in sorted(counts) if shared[owner] >= max(1, share * len(counts[owner])))
    total = sum(shared[owner] for owner in owners)
    if len(owners) < max(2, len(counts) / 2) or total < _LEAST_SHARED:
        return None
    return Overlap(owners, total, sum(len(counts[owner]) for owner in owners))


def _pairs(sizes: Iterable[int]) -> int:
    return sum(size * (size - 1) // 2 for size in sizes)
