"""The `slow` check, on windows of steps that are built here."""

import pytest

from firstfault import catalogue
from firstfault.diagnose import findings
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.check import Standing
from firstfault.diagnose.training.slow import SlowCheck
from firstfault.events.base import Frame
from firstfault.events.timing import Place, Timing

LINE = Frame("/job/train.py", 41, "report")
COMMON = Frame("/job/train.py", 7, "forward")


def window(seconds=1.0, steps=10, wait=0.0, queued=0.0, seen=None, spent=None, **fields):
    """What is neither a wait for other ranks nor one for a CPU is the rank's own work."""
    seen = {"wait": wait, **(spent or {}), **(seen or {})}
    known = {"batches": steps, "looks": round(5 * seconds), "cpu": seconds - wait - queued, **fields}
    return {"seconds": seconds, "steps": steps, "seen": seen, "spent": spent or {}, **known}


def at(frame, seconds, activity="work"):
    return (Place(activity, seconds, (frame,)),)


class Run:
    """Gives a check each rank's windows, and notes the second at which each finding first came."""

    def __init__(self, *ranks, ended=True):
        check, steps, now, self.when = SlowCheck(), [1] * len(ranks), 0.0, {}
        for row in zip(*ranks, strict=True):
            now += row[0]["seconds"]
            for rank, fields in enumerate(row):
                check.add(Timing(rank=rank, time=now, first=steps[rank] + 1, **fields))
                steps[rank] += fields["steps"]
            for finding in check.findings(Standing(clocks={})):
                self.when.setdefault(finding.id, now)
        self.found = list(check.findings(Standing(clocks={}, ended=ended)))
        self.named = [(finding.id, finding.rank) for finding in self.found]


QUICK, LOADING, SAVING = window(), window(spent={"loader": 0.6}), window(spent={"save": 0.6})
WAITING = window(wait=0.6, places=at(COMMON, 0.4))
LATE = window(places=at(COMMON, 0.4) + at(LINE, 0.3))


def compiling(steps, seconds=0.6):
    return window(spent={"compile": seconds}, recompiles=steps, reason="size mismatch at index 1")


def test_a_loader_that_is_slow_on_all_ranks_names_none():
    slow = window(spent={"loader": 0.6}, places=at(COMMON, 0.4) + at(LINE, 0.3, "loader"))
    [finding] = Run([slow] * 12, [slow] * 12).found
    assert (finding.id, finding.confidence, finding.rank, finding.ranks) == ("slow.loader", "confirmed", None, ())
    assert (finding.values["share"], finding.values["each"], finding.frames) == ("60%", "60 ms", (LINE,))


@pytest.mark.parametrize(("epoch", "advice"), [(9, "persistent_workers"), (900, "do not keep up")])
def test_more_workers_are_not_the_first_advice_for_short_epochs(epoch, advice):
    [finding] = Run([window(spent={"loader": 0.6}, workers=2, into_epoch=epoch)] * 12).found
    assert advice in findings.worded(finding, Scene(()), catalogue.load(), "en").fixes[0]


def test_a_straggler_is_named_with_the_line_that_only_it_spends_time_at():
    [finding] = Run([WAITING] * 12, [LATE] * 12, [WAITING] * 12).found
    assert (finding.id, finding.rank, finding.values["share"], finding.frames) == ("slow.straggler", 1, "60%", (LINE,))


def test_several_stragglers_are_all_listed():
    [finding] = Run(*([fields] * 12 for fields in (WAITING, WAITING, LATE, LATE))).found
    assert (finding.rank, finding.ranks) == (None, (2, 3))


@pytest.mark.parametrize(("late", "id"), [(LOADING, "slow.loader"), (SAVING, "slow.saving")])
@pytest.mark.parametrize("length", [12, 200])
def test_waiting_for_another_ranks_loader_or_save_is_one_finding(late, id, length):
    assert Run([WAITING] * length, [late] * length).named == [(id, 1)]


def test_a_loader_is_free_while_its_rank_would_wait_for_a_straggler_anyway():
    assert Run([window(wait=0.55, spent={"loader": 0.35})] * 20, [LATE] * 20).named == [("slow.straggler", 1)]


def test_a_straggler_comes_before_a_smaller_loss_of_all_ranks():
    waiter, late = window(wait=0.55, spent={"loader": 0.35}), window(spent={"loader": 0.35})
    assert Run([waiter] * 20, [late] * 20).named == [("slow.straggler", 1), ("slow.loader", None)]


def test_data_that_is_read_without_a_loader_is_only_likely():
    [finding] = Run([window(seen={"loader": 0.6})] * 12).found
    assert (finding.id, finding.confidence) == ("slow.loader", "likely")
    assert "Dataset" in findings.worded(finding, Scene([]), catalogue.load(), "en").fixes[0]


def test_recompiling_is_found_even_if_the_compiler_then_gave_up():
    [finding] = Run([compiling(1, 0.9)] * 7 + [QUICK] * 8).found
    assert (finding.id, finding.values["count"]) == ("slow.recompiling", "7")
    assert finding.values["reason"] == "size mismatch at index 1"


LONG_SAVE, LONG_WAIT = window(30, spent={"save": 29.5}), window(30, wait=29.5)
HEALTHY = {
    "a small share": [[window(spent={"loader": 0.2})] * 100],
    "looks that overstate it": [[window(spent={"loader": 0.26}, seen={"loader": 0.36})] * 12],
    "a job that ends in a moment": [[LOADING] * 4],
    "a toy model": [[window(steps=500, spent={"loader": 0.6})] * 30],
    "a toy evaluation": [[window(batches=2000, spent={"loader": 0.6})] * 30],
    "two long saves": [([QUICK] * 5 + [LONG_SAVE]) * 2],
    "one evaluation on one rank": [[QUICK] * 9 + [LONG_WAIT], [QUICK] * 9 + [window(30)]],
    "a first epoch that fills a cache": [[window(steps=2, spent={"loader": 0.9})] * 25 + [window(steps=50)] * 5],
    "a hiccup in a long job": [[window(10)] * 200 + [window(10, spent={"loader": 8})] * 4 + [window(10)] * 50],
    "a few shapes": [[compiling(1, 0.9)] * 4 + [QUICK] * 2],
    "ranks that take turns": [[WAITING, LATE] * 20, [LATE, WAITING] * 20],
    "a rank that queues for a CPU": [[WAITING] * 40, [window(queued=0.6)] * 40],
    "a slow network": [[WAITING] * 40, [WAITING] * 40],
    "too few looks": [[window(wait=0.6, looks=1)] * 12, [window(wait=0.2, looks=1)] * 12],
    "pipeline stages": [[window(wait=0.6, pipelined=True)] * 40, [window(pipelined=True)] * 40],
    "different roles": [[window(wait=0.6, role="serve:10")] * 40, [window(role="work:20")] * 40],
    "a GPU that was not timed": [[window(spent={"loader": 0.4, "save": 0.5}, on_device=True)] * 40],
    "a GPU that hides the wait": [
        [window(spent={"loader": 0.8}, workers=2, on_device=True, probed={"loader": (0.8, 0.05)})] * 40
    ],
    "a CPU that waits for its GPU": [[window(wait=0.6, on_device=True)] * 40, [window(on_device=True)] * 40],
}


@pytest.mark.parametrize("name", HEALTHY)
def test_is_let_be(name):
    assert Run(*HEALTHY[name]).found == []


def test_a_toy_model_counts_once_the_loss_has_added_up():
    assert Run([window(steps=500, spent={"loader": 0.6})] * 150).named == [("slow.loader", 0)]


def test_replicas_have_one_role_wherever_they_begin_backward():
    ranks = [window(wait=0.6, role="a:1", replicas=0)] * 12, [window(role="a:3", replicas=0)] * 12
    assert Run(*ranks).named == [("slow.straggler", 1)]


def test_a_long_job_is_told_within_its_first_minute():
    assert 30 < Run([LOADING] * 100, ended=False).when["slow.loader"] < 60


def test_slowness_that_begins_late_is_told_while_the_job_runs():
    run = Run([window(10)] * 300 + [window(10, spent={"loader": 6})] * 60, ended=False)
    assert 3100 < run.when["slow.loader"] < 3500


def test_slowness_in_the_second_half_of_a_short_job_is_found():
    assert Run([QUICK] * 10 + [window(spent={"save": 0.5})] * 10).named == [("slow.saving", 0)]


def test_slow_compilations_at_the_start_are_not_told_while_the_job_runs():
    assert Run([window(30, 1, spent={"compile": 29}, recompiles=1)] * 8 + [window(10)] * 300).found == []


def test_on_a_gpu_the_share_is_the_time_for_which_it_was_idle():
    [finding] = Run([window(spent={"loader": 0.8}, on_device=True, probed={"loader": (0.4, 0.25)})] * 12).found
    assert (finding.confidence, finding.values["share"]) == ("confirmed", "50%")


def test_workers_that_fall_behind_an_untimed_gpu_are_likely():
    [finding] = Run([window(spent={"loader": 0.6}, workers=2, on_device=True)] * 12).found
    assert (finding.id, finding.confidence) == ("slow.loader", "likely")


@pytest.mark.parametrize(("replicas", "named"), [(0, [("slow.straggler", 1)]), (None, [])])
def test_a_gpu_that_reaches_backward_late_is_a_straggler_among_replicas(replicas, named):
    ranks = ([window(on_device=True, replicas=replicas, probed={"lead": (0.3, lead)})] * 12 for lead in (0.03, 0.2))
    assert Run(*ranks).named == named


@pytest.mark.parametrize("lang", ["en", "zh"])
@pytest.mark.parametrize("late", [LOADING, SAVING, LATE, compiling(2)])
def test_each_finding_is_worded_in_full(late, lang):
    [finding] = Run([WAITING] * 12, [late] * 12).found
    cause = findings.worded(finding, Scene([]), catalogue.load(), lang)
    texts = [cause.summary, *cause.fixes, *(item.text for item in cause.evidence)]
    assert cause.summary.startswith("rank 1") and "60%" in cause.summary and cause.evidence
    assert [text for text in texts if "?" in text or "{" in text] == []
