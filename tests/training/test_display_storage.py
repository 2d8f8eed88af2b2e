"""How the step clocks are kept: in the recorder, on disk, and on their way to other nodes."""

import pytest

from firstfault.cluster.reports import trimmed
from firstfault.events.cluster import Clock
from firstfault.events.training import Steps
from firstfault.record import codec, layout, peers, reading
from firstfault.record.recorder import Recorder
from firstfault.record.steps import StepLog


def sent(count, *, stride=1, loss=None, **fields):
    """What a witness sends once its clock has gone on by `stride` steps of a second each."""
    fields = {"rank": 0, "pid": 100 + fields.get("rank", 0), "began": 1000.0, **fields}
    losses = ((count, count - (stride - 1) / 2 if loss is None else loss),)
    return Steps(
        count=count, latest=999.0 + count, time=1000.0 + count, seconds=((count, 1.0),), losses=losses, **fields
    )


def logged(events):
    log = StepLog()
    for event in events:
        log.add(event)
    return log


def test_the_folder_gives_what_the_recorder_gives_and_the_latest_totals(tmp_path):
    recorder = Recorder(str(tmp_path), lambda _, error: pytest.fail(str(error)))
    for count in range(1, 1501):
        for rank in (0, 1):
            recorder.add(sent(count, rank=rank, spent={"loader": count / 10}))
    recorder.close()

    clocks = reading.load(tmp_path)

    assert clocks == recorder.events() == list(recorder.clocks(0).values())
    assert [(clock.rank, clock.count, clock.spent) for clock in clocks] == [(r, 1500, {"loader": 150}) for r in (0, 1)]
    assert layout.is_part_file(layout.STEPS)


def test_a_long_job_keeps_its_whole_curve_evenly_and_its_last_points_as_they_were():
    log = logged(sent(count, stride=1000) for count in range(1000, 30_000_001, 1000))

    (clock,) = log.clocks()
    steps = [step for step, _ in clock.losses]

    assert len(log.file.content()) < 100_000
    assert steps == sorted(set(steps))
    assert steps[-30:] == list(range(29_971_000, 30_000_001, 1000))
    for (before, _), (step, mean) in zip(((0, 0), *clock.losses), clock.losses, strict=False):
        assert step - before < 30_000_000 / 100
        assert mean == pytest.approx((before + 1 + step) / 2, rel=1e-3)


def test_many_restarts_keep_the_totals_of_each_attempt_and_little_else():
    log = logged(
        sent(count, attempt=attempt, rank=rank) for attempt in range(300) for count in range(1, 31) for rank in range(4)
    )

    clocks = log.clocks()

    assert {(clock.attempt, clock.count) for clock in clocks if clock.rank == 0} == {(at, 30) for at in range(300)}
    assert {clock.rank for clock in clocks if clock.attempt == 298} == {0, 1, 2, 3}
    assert {clock.rank for clock in clocks if clock.attempt == 10} == {0}
    assert len(log.file.content()) < 300_000


def test_a_loss_near_the_largest_float_stays_finite_when_thinned():
    (clock,) = logged(sent(count, loss=1.7e308) for count in range(1, 2000)).clocks()

    assert {value for _, value in clock.losses} == {1.7e308}


def test_a_late_message_adds_its_points_but_does_not_set_the_count_back():
    (clock,) = logged([sent(1), Steps(rank=0, pid=100, began=1000.0, count=3), sent(2)]).clocks()

    assert (clock.count, [step for step, _ in clock.losses]) == (3, [1, 2])


def test_a_clock_that_was_set_back_forgets_its_curves_and_a_new_process_has_its_own():
    clocks = logged([sent(9), sent(1, began=2000.0), sent(2, pid=7, began=3000.0)]).clocks()

    assert [clock.losses for clock in clocks] == [((1, 1),), ((2, 2),)]


def test_a_node_of_a_large_job_reports_every_count_and_one_coarse_curve():
    log = logged(sent(count, rank=rank) for count in range(1, 600) for rank in range(8, 16))

    report = trimmed(log.clocks(), nodes=128)
    clocks = list(codec.decode(report.encode()))

    assert len(report) < 2000
    assert [(clock.count, bool(clock.losses)) for clock in clocks] == [(599, True)] + [(599, False)] * 7


def test_all_times_of_a_clock_move_to_the_clock_of_the_job():
    (clock,) = peers.on_job_clock([Clock(ahead=100.0), sent(5)])

    assert (clock.began, clock.latest, clock.time) == (900, 904, 905)
