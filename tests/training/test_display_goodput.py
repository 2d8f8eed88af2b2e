"""Goodput, on runs whose times are known exactly, and on a real job."""

import pytest
from msgspec import structs
from training.timelines import EPOCH, attempt, weights

from firstfault import api
from firstfault.diagnose.goodput import goodput
from firstfault.events.job import Stopping
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.training import Steps
from firstfault.report import markdown, text
from firstfault.report.training import goodput_line
from firstfault.report.wrapping import cells


def parts(events, now=None):
    found = goodput(events, now)
    seconds = {name: value for name, value in structs.asdict(found.seconds).items() if value}
    assert sum(seconds.values()) == pytest.approx(found.wall)
    assert found.share == pytest.approx(found.seconds.kept / found.wall, abs=1e-4)
    return seconds


def stall(since, told, until=None):
    snapshot = Snapshot(processes=(), time=EPOCH + told, stalled_for=told - since)
    return [snapshot, Resumed(time=EPOCH + until)] if until else [snapshot]


def test_the_parts_of_a_run_that_finished():
    spent = {"save": 13.0, "compile": 7.0}
    events = attempt(steps=101, loader=0.25, spent=spent, unfinished={"save": 3.0}, paused=20.0)

    assert parts(events) == {"kept": 101, "startup": 10, "compiling": 7, "loader": 25, "saves": 13, "other": 22}


def test_the_save_of_one_rank_is_not_also_a_pause_of_the_others():
    events = attempt(spent={"save": 30.0})
    saver = next(event for event in events if isinstance(event, Steps))

    waiter = structs.replace(saver, rank=1, spent={}, paused=30.0)

    assert parts([*events, waiter]) == {"kept": 100, "startup": 10, "saves": 30, "other": 5}


@pytest.mark.parametrize(
    ("clock", "expected"),
    [({"paused": 30.0}, {"stalls": 30}), ({"spent": {"loader": 30.0}}, {"loader": 30})],
)
def test_a_stall_counts_once_and_one_in_the_loader_counts_for_the_loader(clock, expected):
    events = [*attempt(**clock), *stall(40, 50), *stall(40, 60, 70)]

    assert parts(events) == {"kept": 100, "startup": 10, "other": 5, **expected}


def test_a_hang_is_a_stall_until_the_job_is_stopped():
    events = [*attempt(end=None, saves=[(100, "/c")]), *stall(110, 230), Stopping(reason="hang", time=EPOCH + 410)]

    assert parts(events, now=EPOCH + 412) == {"kept": 100, "startup": 10, "stalls": 300, "other": 2}


SAVES = [(30, "/c/30/model.pt"), (60, "/c/60/model.pt")]
FIRST = [*attempt(end="killed", saves=SAVES), weights(0, 1), weights(0, 2, "save", 30), weights(0, 3, "save", 60)]


@pytest.mark.parametrize(
    ("digest", "expected"),
    [(3, {"kept": 160, "repeated": 40}), (2, {"kept": 130, "repeated": 70}), (1, {"kept": 100, "repeated": 100})],
    ids=["the last checkpoint", "an older one", "from scratch"],
)
def test_a_restart_repeats_the_steps_after_the_weights_that_it_begins_with(digest, expected):
    events = [*FIRST, *attempt(1, 120), weights(1, digest)]

    assert parts(events) == {"startup": 10, "restarts": 20, "other": 5, **expected}
    assert goodput(events).repeated_steps == expected["repeated"]


def test_a_restart_from_scratch_also_loses_what_an_earlier_restart_had_kept():
    events = [*FIRST, *attempt(1, 120, end="killed"), weights(1, 3), *attempt(2, 240), weights(2, 1)]

    assert (parts(events)["kept"], parts(events)["repeated"]) == (100, 200)


def test_an_attempt_that_never_trained_is_all_restart():
    events = [*FIRST, *attempt(1, 120, steps=0, end="killed"), *attempt(2, 140), weights(2, 3)]

    assert parts(events) == {"kept": 160, "repeated": 40, "startup": 10, "restarts": 40, "other": 5}


def test_what_cannot_be_told_is_unknown():
    events = [*FIRST, *attempt(1, 120, reads=["/elsewhere.pt"])]

    assert (parts(events)["kept"], parts(events)["unknown"], parts(events)["repeated"]) == (100, 60, 40)
    assert goodput_line(goodput(events), "en").startswith("Goodput: 43% to 68% of 3 min 55 s.")


def test_a_failed_job_keeps_its_steps_up_to_its_last_save_if_one_was_seen():
    unsaved = attempt(end="killed")

    assert parts(FIRST) == {"kept": 60, "repeated": 40, "startup": 10, "other": 5}
    assert parts(unsaved) == {"unknown": 100, "startup": 10, "other": 5}
    assert goodput_line(goodput(unsaved), "en").startswith("Goodput: unknown, at most 87% of")


def test_jobs_that_a_watched_script_runs_in_turn_repeat_nothing():
    assert parts([*attempt(), *attempt(1, 115)]) == {"kept": 200, "startup": 20, "other": 10}


def test_two_programs_in_one_attempt_count_both_and_the_time_between_them_is_start_up():
    second = (structs.replace(event, pid=7) for event in attempt(0, 115)[1:])

    assert parts([*attempt(end=None), *second]) == {"kept": 200, "startup": 25, "other": 5}


def test_a_running_job_has_kept_its_steps_so_far():
    assert parts(attempt(end=None), now=EPOCH + 111) == {"kept": 100, "startup": 10, "other": 1}


@pytest.mark.parametrize("fields", [{"began": 1.0}, {"latest": 2 * EPOCH}, {"spent": {"loader": 1e9}}, {"paused": 1e9}])
def test_a_wrong_clock_gives_no_negative_part_and_no_more_than_the_wall_time(fields):
    events = [structs.replace(event, **fields) if isinstance(event, Steps) else event for event in attempt()]

    assert min(parts(events).values()) > 0
    assert goodput(events).wall == pytest.approx(115, abs=0.01)


@pytest.mark.parametrize("steps", [0, 1])
def test_without_a_timed_step_there_is_none(steps):
    verdict = api.conclude(attempt(steps=steps), "en")

    assert verdict.goodput is None
    assert "Goodput" not in text.render(verdict, "en")


@pytest.mark.parametrize("on_device", [False, True])
def test_the_reports_give_it_and_say_that_a_gpu_may_work_while_the_cpu_waits(on_device):
    verdict = api.conclude(attempt(steps=101, loader=0.86, on_device=on_device), "en")

    for report in (" ".join(text.render(verdict, "en").split()), markdown.render(verdict, "en")):
        assert "Goodput: 50% of 3 min 22 s. The rest: loader 43%, start-up 5%" in report
        assert ("the GPU may be busy" in report) == on_device
    assert max(map(cells, text.render(verdict, "zh", width=80).splitlines())) <= 80


@pytest.mark.parametrize(("saves", "repeated"), [(True, 5), (False, 25)])
def test_a_real_job_that_is_killed_and_restarted(jobs, saves, repeated):
    body = f"""
    import torch
    class Slow(torch.utils.data.Dataset):
        def __len__(self): return 100
        def __getitem__(self, at): time.sleep(0.02); return torch.full((32,), at / 100)
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(4)))
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01), 0
    restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    if restarted and {saves}:
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        step = saved["step"]
    for step, batch in zip(range(step + 1, 31), torch.utils.data.DataLoader(Slow())):
        time.sleep(0.03)
        optimizer.zero_grad(); model(batch).pow(2).mean().backward(); optimizer.step()
        if step % 10 == 0 and {saves}: torch.save({{"model": model.state_dict(), "step": step}}, "last.pt")
        if step == 25 and not restarted: os.kill(os.getpid(), signal.SIGKILL)
    """
    assert jobs.launch(body, "--max-restarts", "1", ranks=1).wait().code == 0

    found = jobs.verdict()["goodput"]
    seconds = found["seconds"]

    assert found["repeated_steps"] == repeated
    assert sum(seconds.values()) == pytest.approx(found["wall"])
    assert seconds["unknown"] == 0
    # A sleep is never shorter than was asked, however busy the machine is.
    assert seconds["kept"] + seconds["repeated"] >= 0.025 * (30 + repeated)
    assert seconds["loader"] >= 0.02 * 10
    assert min(seconds["startup"], seconds["restarts"]) > 0
    assert (seconds["saves"] > 0) == saves
