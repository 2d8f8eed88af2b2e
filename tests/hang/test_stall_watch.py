"""The monitor, given scripted states and a clock of the test's own."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from firstfault.agent.monitors import stall
from firstfault.agent.options import Options
from firstfault.cluster.api import Coordinator
from firstfault.events.base import Frame
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.training import Finding
from firstfault.events.witnessed import Group, Transfers
from hang.states import (
    ALL_REDUCE,
    INDUCTOR,
    JOIN,
    PADDLE_BACKWARD,
    SITE,
    SUBPROCESS,
    behind,
    group,
    line,
    state,
    waiting,
)


class Job:
    """Stands for `Live`, and for the clock."""

    folder = world_size = None
    stopping = False
    coordinator = Coordinator()

    def __init__(self, states_at, **options):
        self.options = Options(**{"stall_after": 10.0, "hang_timeout": 30.0} | options)
        self.states_at, self.now, self.stopped_at = states_at, 0.0, None
        self.notices, self.events, self.deep_looks = [], [], []
        self.notify, self.record = self.notices.append, self.events.append

    def sleep(self, seconds):
        self.now += seconds

    def ranks(self):
        return []

    def history(self):
        return self.events

    def look(self, deep):
        self.deep_looks += [self.now] * deep
        return self.states_at(self.now)

    def stop(self, reason):
        self.stopped_at = self.now


@pytest.fixture
def watch(monkeypatch):
    def run(states_at, seconds=100, suspended_at=None, findings=(), **options):
        job = Job(states_at, **options)
        job.events += findings
        monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: job.now, sleep=job.sleep))
        monitor = stall.StallMonitor(job, job.look)
        monitor.start()
        while job.now < seconds and job.stopped_at is None:
            job.sleep(monitor.tick() + (3600 if job.now == suspended_at else 0))
        return job

    return run


def printing(now, text, *, main=1, others=0):
    counters = {"main_written": main * int(now), "written": (main + others) * int(now)}
    return {"counters": counters, "output_mark": int(now) + others / 10, "last_output": text}


def test_stall_is_announced_once_and_ends_the_job_only_at_the_timeout(watch):
    job = watch(lambda now: [waiting(0), behind(1)])
    assert job.notices == ["no progress for 10 s: rank 0 waits in all_reduce for rank 1 (at train.py:12)"]
    assert job.stopped_at == 30
    assert [(type(event), event.stalled_for) for event in job.events] == [(Snapshot, 10), (Snapshot, 30)]


def test_without_a_hang_timeout_nothing_is_stopped(watch):
    job = watch(lambda now: [waiting(0), behind(1)], seconds=1000, hang_timeout=None)
    assert (len(job.notices), job.stopped_at) == (1, None)


def test_hang_timeout_may_be_shorter_than_stall_after(watch):
    job = watch(lambda now: [waiting(0), behind(1)], stall_after=120.0, hang_timeout=5.0)
    assert (len(job.notices), job.stopped_at) == (1, 5)


def test_job_that_moves_again_is_said_to(watch):
    def states(now):
        return [waiting(0), behind(1)] if now < 15 else [state(n, line(5), groups=[group(int(now))]) for n in (0, 1)]

    job = watch(states)
    assert (job.notices[1:], job.stopped_at) == (["the job is moving again, after 15 s"], None)
    assert isinstance(job.events[-1], Resumed)


def test_rank_that_times_out_is_not_the_job_moving_again(watch):
    gave_up = state(0, line(1), groups=[group(9)], leaving=True)
    job = watch(lambda now: [waiting(0) if now < 15 else gave_up, behind(1)], seconds=20)
    assert len(job.notices) == 1


def queued(enqueued, completed, **fields):
    return [Group("0", enqueued, completed, backend="nccl", last_ended=completed + 1, **fields)]


RUNS_STATIC = Frame(f"{SITE}/paddle/jit/dy2static/pir_partial_program.py", 700, "__call__")
HIDES_NOTHING = {
    "its GPU spins": lambda now: [waiting(0), behind(1, gpu_use=1.0, gpu_memory_use=0.01)],
    "it spins at exit, with a call queued": lambda now: [
        state(0, line(3), groups=queued(9, 8), leaving=True, counters={"cpu": 2 * now, "main_cpu": now})
    ],
    "it runs a program that Paddle has compiled": lambda now: [state(0, line(3), RUNS_STATIC, counters={"cpu": now})],
    "another thread logs": lambda now: [waiting(0), behind(1, **printing(now, "lr 0.1", main=0, others=1))],
    "a waiting rank logs": lambda now: [waiting(0, **printing(now, "step 9")), behind(1)],
    "it says that it waits": lambda now: [waiting(0), behind(1, **printing(now, f"still waiting ({now} s)"))],
    "it spins on one line": lambda now: [waiting(0), behind(1, counters={"cpu": now, "main_cpu": now})],
    "it once replayed a CUDA graph, and seldom answers": lambda now: [
        waiting(0),
        state(1) if int(now) % 2 else behind(1, replays=5),
    ],
    "its child is idle": lambda now: [waiting(0), behind(1, line(3), SUBPROCESS, counters={"children_cpu": 5.0})],
    "it cannot answer": lambda now: [waiting(0), behind(1) if now < 1 else state(1, state="T")],
    "it was last seen in a compiler": lambda now: [
        waiting(0),
        behind(1, line(3), INDUCTOR) if now < 1 else state(1, counters={"cpu": now}),
    ],
    "a lone process sleeps": lambda now: [state(0, line(3), joined=False)],
    "a lone command sleeps": lambda now: [state(0, joined=False, witnessed=False)],
}
IS_WORK = {
    "runs a long kernel": lambda now: behind(1, gpu_use=1.0, gpu_memory_use=0.5),
    "sends": lambda now: state(1, line(12), groups=[replace(group(8), transfers=(Transfers(2, True, int(now)),))]),
    "prints": lambda now: behind(1, **printing(now, f"eval batch {now}")),
    "prints, under a heartbeat": lambda now: behind(1, **printing(now, "heartbeat", others=1)),
    "changes its stack": lambda now: behind(1, line(12 + int(now) // 4 % 2)),
    "is seldom seen elsewhere": lambda now: behind(
        1, line(12 + (round(now * 50) % 10 == 7)), counters={"main_cpu": now}
    ),
    "replays a CUDA graph": lambda now: behind(1, replays=int(now)),
    "compiles": lambda now: behind(1, line(3), INDUCTOR, counters={"cpu": now}),
    "has a busy child": lambda now: behind(1, line(3), SUBPROCESS, counters={"children_cpu": now}),
    "loads a checkpoint": lambda now: behind(1, counters={"main_read": int(now) << 24}),
    "has no stack, and computes": lambda now: state(1, witnessed=False, counters={"cpu": now}),
}


@pytest.mark.parametrize("case", HIDES_NOTHING)
def test_stall_is_seen_although(watch, case):
    assert 30 <= watch(HIDES_NOTHING[case]).stopped_at < 35


@pytest.mark.parametrize("case", IS_WORK)
def test_nothing_is_said_while_the_awaited_rank(watch, case):
    job = watch(lambda now: [waiting(0), IS_WORK[case](now)])
    assert (job.notices, job.stopped_at) == ([], None)


def test_wait_before_joining_is_a_start_up_problem_and_starts_no_clock(watch):
    job = watch(lambda now: [state(0, line(3), JOIN, joined=False), state(1, line(2), joined=False)])
    assert job.notices == ["start-up has stood still for 10 s: rank 0 waits for rank 1 to join (at train.py:2)"]
    assert job.stopped_at is None


def test_rank_that_joins_anew_starts_no_clock_unless_the_others_need_it_in_the_old_group(watch):
    assert watch(lambda now: [behind(0), state(1, line(3), JOIN)]).stopped_at is None
    assert watch(lambda now: [waiting(0), state(1, line(3), JOIN)]).stopped_at == 30


def test_debugger_prompt_is_told_once_and_the_clock_runs_only_after_it(watch):
    prompt = Frame("/env/lib/python3.11/pdb.py", 400, "interaction")
    job = watch(lambda now: [waiting(0), behind(1, line(12), *[prompt] * (now < 100))], seconds=200)
    assert job.notices[0] == "rank 1 (train.py:12) is in a debugger, and the job waits"
    assert (len(job.notices), job.stopped_at) == (2, 130)


def test_entries_are_read_before_a_short_timeout_and_nothing_is_said(watch):
    states = [state(n, line(12), groups=queued(9 - n, 8, timeout=20.0)) for n in (0, 1)]
    job = watch(lambda now: states, seconds=19, stall_after=120.0, hang_timeout=None)
    assert (len(job.deep_looks), job.notices, job.events) == (1, [], [])


def test_time_for_which_we_were_suspended_is_not_counted(watch):
    assert watch(lambda now: [waiting(0), behind(1)], seconds=3610, suspended_at=2).stopped_at is None


def stepping(now, late):
    """Three ranks that take a step a second."""
    step = int(now)
    return [
        state(rank, line(12), groups=[group(step)])
        if rank == late
        else state(rank, line(20), ALL_REDUCE, groups=[group(step + 1, step)])
        for rank in range(3)
    ]


@pytest.mark.parametrize(("rank", "notices"), [(2, 0), (1, 1)])
def test_rank_that_a_finding_has_called_slow_is_not_named_again(watch, rank, notices):
    job = watch(lambda now: stepping(now, late=2), findings=[Finding(id="slow.straggler", rank=rank)])
    assert len(job.notices) == notices


def test_rank_that_is_always_last_is_named_once(watch):
    (notice,) = watch(lambda now: stepping(now, late=2)).notices
    assert notice.startswith("rank 2 is slowing the job") and notice.endswith("train.py:12")


def test_paddle_rank_that_is_always_last_is_named(watch):
    def states(now):
        moving = printing(now, "step")
        return [state(0, line(20), PADDLE_BACKWARD, **moving), state(1, line(12), **moving)]

    assert watch(states).notices[0].startswith("rank 1 is slowing the job")


def test_ranks_that_take_turns_at_being_last_are_not_named(watch):
    assert watch(lambda now: stepping(now, late=int(now) % 3)).notices == []


def logging_the_loss(now, lag, **fields):
    """Rank 0 has queued nothing yet, while the others' queues are full."""
    step = int(now) + 1
    busy = {"state": "R", "gpu_use": 1.0}
    return [
        state(0, line(12), groups=queued(step, step - lag), **busy | fields),
        *(state(rank, line(20), groups=queued(step + 30, step - lag), **busy) for rank in (1, 2)),
    ]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({}, False),
        ({"gpu_use": None}, False),
        ({"gpu_use": 0.3}, True),
        ({"gpu_use": None, "state": "S", "wchan": "hrtimer_nanosleep"}, True),
    ],
    ids=["its GPU is busy", "nothing is known", "its GPU runs dry", "it sleeps"],
)
@pytest.mark.parametrize("lag", [0, 1], ids=["counts are fresh", "the watchdog is a call behind"])
def test_rank_that_has_queued_least_is_slow_only_if_its_device_is_late(watch, fields, named, lag):
    notices = watch(lambda now: logging_the_loss(now, lag, **fields)).notices
    may_wait_asleep = lag and "wchan" in fields
    expected = ["rank 0 is slowing the job"] if named and not may_wait_asleep else []
    assert [notice.partition(":")[0] for notice in notices] == expected


def test_gpu_that_always_starts_last_is_named(watch):
    def states(now):
        step = int(now)
        return [state(n, line(20), groups=queued(step + 30, step, started=step + (n != 2))) for n in range(3)]

    assert watch(states).notices[0].startswith("rank 2 is slowing the job")
