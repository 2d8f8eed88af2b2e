"""The monitor, given scripted states and a clock of the test's own."""

from types import SimpleNamespace

import pytest

from firstfault.agent.monitors import stall
from firstfault.agent.options import Options
from firstfault.cluster.api import Coordinator
from firstfault.events.stall import Resumed, Snapshot
from hang.states import (
    ALL_REDUCE,
    INDUCTOR,
    JOIN,
    PADDLE_BACKWARD,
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
        self.notices, self.events = [], []
        self.notify, self.record = self.notices.append, self.events.append

    def sleep(self, seconds):
        self.now += seconds

    def stop(self, reason):
        self.stopped_at = self.now


@pytest.fixture
def watch(monkeypatch):
    def run(states_at, seconds=100, suspended_at=None, **options):
        job = Job(states_at, **options)
        monkeypatch.setattr(stall, "time", SimpleNamespace(monotonic=lambda: job.now, sleep=job.sleep))
        monitor = stall.StallMonitor(job, lambda deep: states_at(job.now))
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


HIDES_NOTHING = {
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
