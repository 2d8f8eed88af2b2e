"""When the numerics, replicas and optimizer checks speak, on readings that a short real job cannot give."""

import pytest

from firstfault.diagnose.training.examiner import Examiner
from firstfault.events.training import Steps
from firstfault.events.weights import Copies, Learning, Numerics, Parameters, Rates, Streak


def found(readings, **standing):
    """The ids and ranks that were ever given, when asked after each reading."""
    examiner, seen = Examiner(["numerics", "replicas", "optimizer"]), []
    for reading in readings:
        examiner.add(reading)
        seen += examiner.findings(None)
    seen += examiner.findings(None, **standing)
    return list({(one.id, one.rank): None for one in seen})


def nan(rank, since, latest, time=100.0):
    return Numerics(rank=rank, time=time, loss=Streak(since, latest, "NaN"))


def test_a_nan_waits_for_a_rank_that_is_behind():
    readings = [Steps(rank=1, count=5), nan(0, 24, 33)]
    assert found(readings) == []
    assert found([*readings, nan(1, 23, 23)]) == [("numerics.loss-turned-nan", 1)]


def test_a_nan_waits_for_values_that_are_still_on_another_gpu():
    readings = [nan(0, 24, 24), Steps(rank=1, count=90, time=100.2, on_device=True), nan(0, 24, 73)]
    assert found(readings) == []
    assert found([*readings, nan(1, 23, 23)]) == [("numerics.loss-turned-nan", 1)]
    assert found([*readings, Steps(rank=1, count=900, time=102, on_device=True)]) == [("numerics.loss-turned-nan", 0)]


def test_a_last_loss_of_nan_is_no_finding_while_the_weights_are_sound():
    assert found([nan(0, 99, 100)], ended=True) == []


@pytest.mark.parametrize(
    ("scale", "fell_at", "speaks"), [(2.0**20, 30, False), (2.0**20, 0, True), (0.5, 30, True)], ids=str
)
def test_a_scaler_is_left_to_search_while_its_scale_is_large_and_falls(scale, fell_at, speaks):
    assert bool(found([Numerics(rank=0, skips=Streak(1, 30), scale=scale, scale_fell_at=fell_at)])) == speaks


def copies(ranks, counts, gap, size=None, **fields):
    """The weights move by 1 a step, and the last rank's lie `gap(count)` from the others'."""
    for count in counts:
        for rank in ranks:
            weights = (count + gap(count) * (rank == ranks[-1]), 1.0)
            common = {"model": "m", "size": size or len(ranks), "count": count, "step": count, "names": ("a", "b")}
            common |= {"sentinel": 0, "trail": ((count, hash(weights)),)}
            yield Copies(rank=rank, weights=weights, stepped=weights, **common, **fields)


def test_a_gap_that_only_creeps_is_rounding():
    assert found(copies([0, 1], range(1, 100_000, 128), lambda count: count * 1e-5), ended=True) == []


def test_a_gap_that_opens_late_is_measured_against_the_movement_since():
    late = copies([0, 1, 2], range(1, 100_000, 128), lambda count: 2.0 * (count > 99_000))
    assert found(late) == [("replicas.weights-differ", 2)]


def test_the_ranks_that_are_heard_are_compared_although_most_are_not():
    some = copies([0, 8, 16], range(1, 40, 4), lambda count: 1.0, size=4096)
    assert found(some) == [("replicas.weights-differ", 16)]


def test_lost_readings_only_delay_the_comparison():
    readings = [one for one in copies([0, 1], range(1, 60, 4), lambda count: 1.0) if (one.rank, one.count) != (1, 5)]
    assert found(readings) == [("replicas.weights-differ", None)]


@pytest.mark.parametrize(("steps", "speaks"), [(900, False), (1200, True)])
def test_steps_under_no_sync_may_be_a_long_round_of_local_sgd(steps, speaks):
    readings = copies([0, 1], range(1, steps, 32), lambda count: (count - 1) ** 0.5 / 7, synced=False, no_sync=True)
    assert bool(found(readings)) == speaks


def learning(rank=0, count=2000, **fields):
    return Learning(
        rank=rank, optimizer=1, kind="SGD", count=count, step=count, latest=count, backwards=count, size=1000, **fields
    )


@pytest.mark.parametrize(("size", "while_running"), [(10, True), (5000, False)], ids=["head", "backbone"])
def test_a_backbone_may_yet_join_the_optimizer(size, while_running):
    readings = [learning(unheld=Parameters(("w",), 1, size, 1999))]
    assert bool(found(readings)) == bool(found(readings, ended=True)) == while_running
    assert found(readings, ended=True, finished=True) == [("optimizer.weights-in-no-optimizer", None)]


def test_a_small_head_that_is_run_and_not_used_is_let_be():
    assert found([learning(unfed=Parameters(("pooler",), 2, 6, 1999))], ended=True, finished=True) == []


@pytest.mark.parametrize(("faint", "zero", "speaks"), [(1200, 0, False), (1700, 0, True), (1100, 1100, True)])
def test_a_third_cut_of_the_rate_is_no_fault_but_a_schedule_that_ends_half_way_is(faint, zero, speaks):
    rates = Rates(rated=2000, peak=0.1, faint=faint, zero=zero, zero_run=zero, faint_since=2001 - faint)
    assert bool(found([learning(rates=rates)], ended=True, finished=True)) == speaks


def test_a_fault_of_one_rank_names_it_at_the_end():
    still = Parameters(("w",), 1, 1000, 60)
    idle = Learning(rank=1, optimizer=1, kind="SGD", count=0, step=1, size=1000, backwards=64, still=still)
    assert found([learning(), idle], ended=True, finished=True) == [("optimizer.never-stepped", 1)]
