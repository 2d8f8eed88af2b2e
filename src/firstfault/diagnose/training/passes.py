"""What one rank's passes over its loaders show: workers that repeat each other, and epochs that do."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from firstfault.diagnose.training import overlap
from firstfault.events.batches import Batches
from firstfault.events.training import Finding

LEAST_BATCHES = 4
_ROUNDS = 3  # batches of each worker
_SHARE_OF_A_WORKER = 2 / 3


def repeated_by_workers(run: Batches) -> Finding | None:
    if run.workers < 2:
        return None
    # The last batches of a stream may be short, and then the workers no longer take turns.
    turns = {worker: run.head[worker :: run.workers] for worker in range(min(run.workers, len(run.head)))}
    samples = {worker: [batch.samples for batch in batches] for worker, batches in turns.items()}
    values = {"workers": str(run.workers)}
    indexed = any(batch.indices for batch in run.head)
    if indexed and len({batch.indices for batch in run.head}) < len(run.head):
        return None  # the sampler asked for a batch twice
    twins = overlap.in_one_order(samples, _ROUNDS)
    if 2 * sum(map(len, twins)) >= run.workers:
        values |= {"batches": str(min(map(len, samples.values()))), "equal": str(len(twins[0]))}
        name = "sampling.workers-share-seed" if indexed else "sampling.workers-repeat-data"
        return Finding(id=name, step=run.step, values=values, frames=run.frames)
    if not indexed:
        flat = {worker: [sample for batch in batches for sample in batch] for worker, batches in samples.items()}
        if found := overlap.in_any_order(flat, _SHARE_OF_A_WORKER):
            values |= {"shared": str(found.shared), "seen": str(found.seen)}
            name = "sampling.workers-repeat-data"
            return Finding(id=name, confidence="likely", step=run.step, values=values, frames=run.frames)
    elif run.sampler_shuffles and _looks_shuffled(run) and (field := _field_of_all_workers(run)):
        values |= {"field": str(field)}
        name = "sampling.workers-share-seed"
        return Finding(id=name, confidence="likely", step=run.step, values=values, frames=run.frames)
    return None


def _field_of_all_workers(run: Batches) -> int | None:
    """One that is new in each round, and equal within it although the samples are not. Counted from 1."""
    rounds = [run.head[start : start + run.workers] for start in range(0, len(run.head) - run.workers + 1, run.workers)]
    for field in range(min(len(batch.fields) for batch in run.head)):
        seen = [{batch.fields[field] for batch in batches} for batches in rounds]
        if all(len(digests) == 1 for digests in seen) and len(set().union(*seen)) == len(rounds) >= LEAST_BATCHES:
            return field + 1
    return None


def repeated_order(runs: Sequence[Batches], last_step: int | None) -> Finding | None:
    """`last_step` is given if the job has finished.

    A search for the rate, a warm-up of the compiler or a second try also goes over an order again. So it takes three
    passes at equal distances, or two of equal length that were the job's last.
    """
    for position, latest in enumerate(runs):
        same = [run for run in runs[:position] if _is_same_order(run, latest)]
        steps = [run.step for run in (*same[-2:], latest)]
        if len(steps) == 2 and last_step and latest is runs[-1] and position <= 2 and same[0] is runs[position - 1]:
            steps.append(last_step + 1)
        if len(steps) == 3 and abs(steps[2] - 2 * steps[1] + steps[0]) <= 1 + (steps[1] - steps[0]) // 10:
            proved = latest.sampler_shuffles and len(same) > 1
            values = {"first": str(steps[0]), "second": str(steps[1]), "batches": str(LEAST_BATCHES)}
            values |= {"sampler" if latest.sampler_shuffles else "dataset": "yes"}
            return Finding(
                id="sampling.same-order-every-epoch",
                confidence="confirmed" if proved else "likely",
                step=steps[1],
                values=values,
                frames=latest.frames,
            )
    return None


def _is_same_order(before: Batches, after: Batches) -> bool:
    pairs = list(zip(before.head, after.head, strict=False))
    if not after.training or before.training != after.training or len(pairs) < LEAST_BATCHES:
        return False
    # The first pass is read more closely than the others.
    if not all(_begin_alike(first.indices, second.indices) for first, second in pairs):
        return False
    shuffled = after.sampler_shuffles and _looks_shuffled(after)
    samples = [second.samples for _, second in pairs]
    if overlap.is_varied(samples, LEAST_BATCHES) and all(_begin_alike(a.samples, b.samples) for a, b in pairs):
        return shuffled or after.dataset_shuffles
    if not (shuffled and after.dataset and after.dataset == before.dataset):
        return False
    # Either augmentation has changed the contents, or the dataset was filled anew. A label tells which.
    fields = range(min(len(batch.fields) for pair in pairs for batch in pair))
    return not any(samples) or any(
        all(a.fields[field] == b.fields[field] for a, b in pairs) and len({b.fields[field] for _, b in pairs}) > 2
        for field in fields
    )


def _begin_alike(first: tuple[int, ...], second: tuple[int, ...]) -> bool:
    return first[: len(second)] == second[: len(first)] and bool(first) == bool(second)


def _looks_shuffled(run: Batches) -> bool:
    """In a random order, every second index is lower than the one before."""
    indices = [index for batch in run.head for index in batch.indices]
    falls = sum(second < first for first, second in pairwise(indices))
    return len(set(indices)) >= overlap.LEAST_SAMPLES and 0.2 < falls / (len(indices) - 1) < 0.8
