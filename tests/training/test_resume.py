"""The `resume` findings and the progress of restarts, on readings built here."""

import random

import pytest
from msgspec.structs import replace

from firstfault import catalogue
from firstfault.diagnose import findings
from firstfault.diagnose.restarts import Failure, is_futile
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.check import Standing
from firstfault.diagnose.training.resume import ResumeCheck
from firstfault.events.base import Frame
from firstfault.events.checkpoints import Loaded, Restored, Saved, TrainingState
from firstfault.events.job import Ended, Launched
from firstfault.events.logged import Progress
from firstfault.events.training import Steps
from firstfault.record.recorder import Recorder
from firstfault.record.requeues import earlier_runs
from firstfault.verdict import Cause

SCRATCH, NO_STATE = "resume.from-scratch", "resume.optimizer-state-lost"
LOAD, APPLY = Loaded(rank=0, path="/last.pt", weights=True), Restored(rank=0, matched=4)
GIVEN = Restored(rank=0, part="optimizer")


def weights(seed, version=0):
    """Versions of one seed are alike, as the weights of one run are."""
    chance = random.Random(seed)
    orders = tuple(1 << 31 | chance.getrandbits(31) ^ version % 8 for _ in range(4))
    return {"digests": tuple(seed * 10_000 + version * 10 + at for at in range(4)), "orders": orders}


def state(seed=1, version=0, **fields):
    defaults = {"rank": 0, "optimizer": 1, "optimizer_type": "Adam", "layout": 7}
    return TrainingState(**defaults | weights(seed, version) | fields)


def checkpoint(step, *, seed=1, version=None, number=None, has_state=True, optimizer=1, **fields):
    save = {"path": "/last.pt", "optimizer": has_state, "frames": (Frame("train.py", 9, "main"),)} | fields
    return [
        Saved(rank=0, number=number or step // 40, step=step, weights=True, **save),
        state(seed, version or step, after="save", step=step, has_state=has_state, optimizer=optimizer),
    ]


def in_attempt(attempt, events):
    return [replace(event, attempt=attempt) for event in events]


FIRST = [state(), *checkpoint(40), *checkpoint(80)]


def found(earlier, readings, steps=100, finished=False):
    check = ResumeCheck()
    for reading in readings:
        check.add(reading)
    return list(check.findings(Standing(clocks={0: Steps(count=steps)}, earlier=earlier, finished=finished)))


def mixed(one, other):
    """Two tensors of each."""
    return replace(one, digests=one.digests[:2] + other.digests[2:], orders=one.orders[:2] + other.orders[2:])


@pytest.mark.parametrize(
    ("readings", "confidence", "reason"),
    [
        ([state()], "confirmed", "not_read"),
        ([state(2)], "likely", "not_read"),
        ([mixed(state(), state(2))], "confirmed", "not_read"),
        ([LOAD, state()], "confirmed", "not_applied"),
        ([LOAD, APPLY, state(2, has_state=True)], "likely", "overwritten"),
        ([LOAD, Restored(rank=0, matched=0, first_missing="a", first_unexpected="b"), state()], "confirmed", "no_key"),
    ],
)
def test_a_start_from_scratch_is_found_with_its_reason(readings, confidence, reason):
    (finding,) = found(FIRST, readings)

    assert (finding.id, finding.confidence, finding.values[reason]) == (SCRATCH, confidence, "yes")
    for lang in ("en", "zh"):
        cause = findings.worded(finding, Scene([]), catalogue.load(), lang)
        assert "/last.pt" in cause.summary and "80" in cause.summary
        assert len(cause.fixes) == 2 and len(cause.evidence) >= 2


def test_pretrained_weights_that_are_loaded_again_are_no_checkpoint():
    pretrained = [Loaded(rank=0, path="/base.pt", weights=True), APPLY]

    (finding,) = found([*pretrained, *FIRST], [*pretrained, state()])

    assert (finding.id, finding.values["read_instead"]) == (SCRATCH, "/base.pt")


def test_the_steps_lost_are_counted_over_all_attempts():
    earlier = FIRST + in_attempt(1, [state(1, 80, has_state=True), *checkpoint(40, version=120)])

    (finding,) = found(earlier, [state()])

    assert finding.values["saved_step"] == "120"


def test_a_script_may_resume_after_a_few_steps_of_warm_up():
    assert found(FIRST, [state()], steps=3) == []
    assert found(FIRST, [state()], steps=3, finished=True)
    assert found(FIRST, [state(), LOAD, state(1, 80, after="restore", step=3, has_state=True)]) == []


def test_a_search_for_the_rate_may_come_before_the_resume():
    earlier = [state(), state(after="restore", step=100), *checkpoint(140, number=1)]

    assert found(earlier, [state()], steps=99) == []
    assert found(earlier, [state(), state(after="restore", step=100)], steps=130)


def test_a_search_as_long_as_the_saved_training_is_no_replay_of_it():
    earlier = [state(), state(step=100, optimizer=2), *checkpoint(200, number=1, optimizer=2)]
    resumed = state(version=200, step=100, optimizer=2, has_state=True)

    assert found(earlier, [state(), resumed], steps=130)
    assert found(earlier, [state(), replace(GIVEN, step=100), resumed], steps=130) == []


def test_the_next_job_of_a_watched_command_is_no_restart():
    watched = [Launched(mode="watch", command=(), cwd="/"), *FIRST]

    assert found([*watched, Ended(ok=False)], [state()])
    assert found([*watched, Ended(ok=True)], [state()]) == []
    assert found([*watched, Ended(ok=False)], [state(arguments=5)]) == []


def run_of_slurm(folder, requeues, events=(), *, ok=False, job="7", command=("train.py",)):
    environment = {"SLURM_JOB_ID": job, "SLURM_RESTART_COUNT": str(requeues)}
    launched = Launched(mode="run", command=command, cwd="/", time=1.0, environment=environment)
    recorder = Recorder(str(folder), lambda *_: None)
    recorder.join_job(recorder.part.name, "0")
    for event in (launched, *events, Ended(ok=ok)):
        recorder.add(event)
    recorder.close()
    return recorder.part, launched


def test_the_runs_before_a_requeue_count_as_attempts(tmp_path):
    run_of_slurm(tmp_path, 0, FIRST)
    run_of_slurm(tmp_path, 1, [state(1, 80, has_state=True), *checkpoint(40, version=120)])

    (finding,) = found(earlier_runs(*run_of_slurm(tmp_path, 2)), [state()])

    assert (finding.id, finding.values["saved_step"]) == (SCRATCH, "120")


@pytest.mark.parametrize(
    ("before", "requeues"), [({"ok": True}, 1), ({"job": "6"}, 1), ({"command": ("other.py",)}, 1), ({}, 0), ({}, 2)]
)
def test_no_other_run_counts_as_an_attempt(tmp_path, before, requeues):
    run_of_slurm(tmp_path, 0, FIRST, **before)

    assert earlier_runs(*run_of_slurm(tmp_path, requeues)) == []


STUDENT = state(2, step=80, optimizer=2)
LAST_WORD = Saved(rank=0, number=3, step=120, path="/last.pt", weights=True)


@pytest.mark.parametrize(
    ("earlier", "readings"),
    [
        pytest.param([], [state()], id="the first attempt"),
        pytest.param([state()], [state()], id="before any checkpoint"),
        pytest.param([Saved(rank=0, number=1, weights=True, path="/0.pt"), state()], [state(2)], id="initial weights"),
        pytest.param([state(), checkpoint(40)[0]], [state()], id="killed before the first save was renamed"),
        pytest.param([state(), checkpoint(40)[1]], [state()], id="an unfinished asynchronous save"),
        pytest.param([state(), *checkpoint(40, path="", has_state=False)], [state()], id="best weights in memory"),
        pytest.param(FIRST, [state(1, 80, has_state=True)], id="the latest checkpoint"),
        pytest.param(FIRST, [state(1, 40, has_state=True)], id="an older checkpoint"),
        pytest.param(FIRST, [LOAD, state(1, 81, has_state=True)], id="rounded weights"),
        pytest.param(FIRST, [state(), state(1, 81, after="restore", step=1)], id="rounded, after an empty step"),
        pytest.param(FIRST, [state(2, layout=8)], id="other shards"),
        pytest.param([state(), *checkpoint(40, has_state=False)], [state(1, 40)], id="plain SGD"),
        pytest.param([*FIRST[:-1], STUDENT], [LOAD, APPLY, state(2)], id="a later stage"),
        pytest.param([*FIRST[:-1], STUDENT], [LOAD, APPLY, state(3)], id="a later stage, unseeded"),
        pytest.param([*FIRST[:-1], state(step=80, optimizer=2)], [state()], id="the next fold, from one seed"),
        pytest.param([*FIRST, LAST_WORD], [LOAD, APPLY, state()], id="killed between two stages"),
        pytest.param([*FIRST, LAST_WORD], [LOAD, APPLY, state(1, 120)], id="killed before a new optimizer"),
        pytest.param([*FIRST[:-1], state(1, 80, step=80, optimizer=2)], [LOAD, state(1, 80)], id="a new optimizer"),
        pytest.param([*FIRST, *checkpoint(4000)], [LOAD, APPLY, state(3)], id="a checkpoint that was thinned out"),
        pytest.param([*FIRST, Steps(rank=9, attempt=1, count=900)], [LOAD, state(3)], id="the saving node was lost"),
    ],
)
def test_healthy_restarts_are_let_be(earlier, readings):
    assert found(earlier, readings) == []


@pytest.mark.parametrize(
    ("earlier", "readings", "confidence", "reason"),
    [
        (FIRST, [state(1, 80)], "confirmed", "not_loaded"),
        (FIRST, [state(1, 40)], "confirmed", "not_loaded"),
        (FIRST[:3], [LOAD, state(1, 41)], "likely", "not_loaded"),
        ([state(), replace(FIRST[1], optimizer=False), FIRST[2]], [state(1, 40)], "confirmed", "not_saved"),
        (FIRST, [replace(LOAD, optimizer=True), GIVEN, state(1, 80)], "confirmed", "replaced"),
        (FIRST, [GIVEN, LOAD, state(1, 80)], "confirmed", "not_loaded"),
        ([*FIRST, replace(LAST_WORD, optimizer=True)], [LOAD, state(1, 120)], "likely", "not_loaded"),
    ],
)
def test_lost_optimizer_state_is_found_with_its_reason(earlier, readings, confidence, reason):
    (finding,) = found(earlier, readings)

    assert (finding.id, finding.confidence, finding.values[reason], finding.ranks) == (NO_STATE, confidence, "yes", ())
    assert len(findings.worded(finding, Scene([]), catalogue.load(), "en").fixes) == 2


def test_the_ranks_that_lack_the_state_are_named():
    (finding,) = found(FIRST, [state(1, 80, has_state=True), state(1, 80, rank=1)])

    assert (finding.id, finding.rank, finding.values["some_ranks"]) == (NO_STATE, 1, "yes")


def failure(*events):
    cause = Cause(id="install.x", family="install", confidence="confirmed", summary="", rank=0)
    return Failure(cause, Scene([Launched(mode="run", command=(), cwd="/", time=1.0), *events]), deterministic=True)


FIFTY = Steps(count=50, time=9000.0)
PRINTED = Progress(step=50, text="step 50")


@pytest.mark.parametrize(
    ("earlier", "later", "futile"),
    [
        pytest.param([FIFTY, state()], [FIFTY, state()], True, id="the same steps from the same weights"),
        pytest.param([FIFTY, *FIRST[:3]], [FIFTY, *FIRST[:3]], True, id="it saves, and never resumes"),
        pytest.param([FIFTY, *FIRST[:3]], [FIFTY, state(), *checkpoint(40, path="/2.pt")], False, id="the next fold"),
        pytest.param([FIFTY, state()], [Steps(count=51), state()], False, id="one step more"),
        pytest.param([FIFTY, *FIRST[:3]], [FIFTY, state(1, 40)], False, id="from a later checkpoint"),
        pytest.param(
            [FIFTY, PRINTED, *FIRST[:3]], [FIFTY, PRINTED, state(1, 40)], False, id="its counter restarts too"
        ),
        pytest.param([FIFTY, state()], [FIFTY, *FIRST[:3]], False, id="the second attempt saved"),
        pytest.param([Steps(count=50), state()], [Steps(count=50), state(2)], False, id="other weights, unexplained"),
        pytest.param([FIFTY, PRINTED, state()], [FIFTY, PRINTED, state(2)], True, id="unseeded, at the same counter"),
    ],
)
def test_the_step_clock_tells_whether_a_restart_made_progress(earlier, later, futile):
    assert is_futile(failure(*earlier), failure(*later)) == futile
