"""The sampling check on readings that are built here: many ranks, chance, and lost readings."""

import random

import pytest

from firstfault import catalogue
from firstfault.diagnose.training.check import Standing
from firstfault.diagnose.training.sampling import SamplingCheck
from firstfault.events.batches import Batch, Batches, Samples, Sharing
from firstfault.events.training import Steps


def shuffled(size, seed):
    return random.Random(seed).sample(range(size), size)


def run(indices, *, rank=0, step=1, size=16, stream=False, **facts):
    """A pass in which each sample's digest is its index."""
    parts = [tuple(indices[start : start + size]) for start in range(0, min(len(indices), 1024), size)]
    head = tuple(Batch(samples=part, indices=() if stream else part) for part in parts)
    return Batches(rank=rank, step=step, head=head, **{"training": 1, "sampler_shuffles": not stream, **facts})


def replicas(count, **facts):
    return [Sharing(rank=rank, groups=(tuple(range(count)),), **facts) for rank in range(count)]


def losses(rank, seed):
    generator = random.Random(seed)
    return Steps(rank=rank, losses=tuple((step, generator.random()) for step in range(1, 41)))


def found(readings, world_size=None, steps=None):
    check = SamplingCheck()
    for reading in readings:
        check.add(reading)
    clocks = {0: Steps(count=steps or 0)}
    findings = list(check.findings(Standing(clocks=clocks, world_size=world_size, finished=bool(steps))))
    for finding in findings:
        entry, known = catalogue.load()[finding.id], {"who", "step", *finding.values}
        assert entry.summary.names(optional=False) <= known
        assert any(words.names(optional=False) <= known for words in entry.readings)
    return findings


def test_only_the_ranks_that_share_their_data_are_named():
    order = shuffled(1024, 0)
    runs = [run(order[shard::4], rank=rank, shards=4, stock=True) for rank, shard in enumerate([0, 1, 1, 3])]

    [finding] = found(runs, 4)

    assert (finding.id, finding.confidence, finding.ranks) == ("sampling.same-data-on-ranks", "confirmed", (1, 2))


@pytest.mark.parametrize(("groups", "count"), [([(0, 2), (1, 3)], 0), ([(0, 1), (2, 3)], 1)])
def test_ranks_are_compared_only_within_their_data_parallel_group(groups, count):
    sharing = [Sharing(rank=rank, groups=(group,), whole=True) for group in groups for rank in group]
    runs = [run(shuffled(1024, 0)[rank // 2 :: 2], rank=rank) for rank in range(4)]

    assert len(found([*sharing, *runs], 4)) == count


@pytest.mark.parametrize(("one_loss", "quiet", "count"), [(False, True, 0), (True, False, 0), (True, True, 1)])
def test_fewer_shards_than_ranks_may_be_context_parallelism(one_loss, quiet, count):
    runs = [run(shuffled(1024, 0)[rank // 2 :: 2], rank=rank, shards=2) for rank in range(4)]
    curves = [losses(rank, rank // 2 if one_loss else rank) for rank in range(4)]

    assert len(found([*replicas(4, quiet=quiet), *runs, *curves], 4)) == count


@pytest.mark.parametrize("ranks", [2, 8, 64])
@pytest.mark.parametrize("size", [100, 1000, 10_000])
def test_drawing_with_replacement_is_never_taken_for_shared_data(ranks, size):
    for seed in range(5):
        draws = [random.Random(f"{seed} {rank}").choices(range(size), k=256) for rank in range(ranks)]

        assert found([*replicas(ranks), *(run(each, rank=rank) for rank, each in enumerate(draws))]) == []


def test_last_batches_that_are_filled_from_the_first_are_padding():
    order = shuffled(16 * 25, 0) * 2
    batches = [order[start : start + 16] for start in range(0, 16 * 32, 16)]
    runs = [run([index for batch in batches[rank::8] for index in batch], rank=rank) for rank in range(8)]

    assert found([*replicas(8), *runs]) == []


@pytest.mark.parametrize(
    ("label", "augmented", "count"),
    [
        (lambda rank, index: random.Random(index).randrange(2), True, 1),
        (lambda rank, index: random.Random(index).randrange(2), False, 0),
        (lambda rank, index: random.Random(f"{rank} {index}").randrange(2), True, 0),
        (lambda rank, index: index // 4, True, 0),
        (lambda rank, index: index // 2, True, 0),
        (lambda rank, index: index % 100, True, 0),
        (lambda rank, index: int(index == 7), True, 0),
    ],
    ids=["equal", "contents-decide", "different", "sorted", "sorted-pairs", "cyclic", "rare"],
)
def test_labels_stand_in_for_augmented_contents_unless_shards_could_share_them(label, augmented, count):
    readings = replicas(2)
    for rank in range(2):
        readings.append(run(shuffled(10**5, rank), rank=rank))
        for step in (1, 100):
            rows = tuple((i, hash((rank, i, step * augmented)), label(rank, i)) for i in range(256))
            readings.append(Samples(rank=rank, step=step, samples=rows))

    assert len(found(readings)) == count


def test_workers_that_happen_to_draw_one_shard_are_let_be():
    shards = [list(range(shard * 1000, shard * 1000 + 128)) for shard in (0, 1, 2, 3, 4, 5, 6, 0)]
    turns = [index for start in range(0, 128, 16) for shard in shards for index in shard[start : start + 16]]

    assert found([run(turns, stream=True, workers=8)]) == []


def test_a_sampler_may_ask_for_each_batch_twice():
    order = shuffled(256, 0)
    twice = [index for start in range(0, 256, 16) for index in order[start : start + 16] * 2]

    assert found([run(twice, workers=2)]) == []
    assert [finding.id for finding in found([run(twice, workers=2, stream=True)])] == ["sampling.workers-repeat-data"]


@pytest.mark.parametrize(
    ("seeds", "starts", "last_step", "confidence"),
    [
        ("aaa", (1, 17, 33), None, "confirmed"),
        ("abbb", (1, 17, 33, 49), None, "confirmed"),
        ("ababa", (1, 17, 33, 49, 65), None, "confirmed"),
        ("aa", (1, 17), 32, "likely"),
        ("aa", (1, 17), None, None),  # it may go on with another order
        ("aa", (1, 6), 21, None),  # a warm-up
        ("aaab", (1, 6, 106, 606), None, None),  # and a search for the rate
        ("aabbcc", (1, 17, 33, 49, 65, 81), 96, None),  # two phases in each epoch
    ],
)
def test_an_order_must_come_back_like_an_epoch(seeds, starts, last_step, confidence):
    runs = [run(shuffled(256, seed), step=step) for seed, step in zip(seeds, starts, strict=True)]

    assert [finding.confidence for finding in found(runs, steps=last_step)] == ([confidence] if confidence else [])


def test_equal_losses_alone_count_only_when_no_batches_will_be_seen():
    curves = [losses(rank, 0) for rank in range(2)]

    assert len(found([*replicas(2, quiet=True), *curves])) == 1
    assert found([*replicas(2, quiet=True, has_loader=True), *curves]) == []
    assert found([*replicas(2, quiet=True), curves[0]]) == []


def test_empty_and_ragged_readings_are_no_evidence():
    heads = [(), (Batch(),) * 8, (Batch(indices=(1,)),), (Batch(samples=(1,), fields=(2,)), Batch()) * 4]
    facts = {"workers": 2, "training": 1, "dataset": 1, "sampler_shuffles": True}
    runs = [Batches(rank=r, step=step, head=heads[step % 4], **facts) for r in range(2) for step in range(1, 13)]

    assert found([*replicas(2, whole=True), *runs, Samples(rank=0, step=1), Samples(rank=1, step=1)]) == []
