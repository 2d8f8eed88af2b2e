"""Findings and steps in the verdict, on records that are written out event by event, and on our own console logs."""

import pytest
from msgspec.structs import replace

from diagnose.writing import CATALOGUE, steps, traceback, verdict_on
from firstfault.diagnose import findings
from firstfault.diagnose.judge import judge
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.check import Check
from firstfault.diagnose.training.examiner import Examiner
from firstfault.diagnose.training.merging import merged
from firstfault.diagnose.training.numerics import NumericsCheck
from firstfault.diagnose.training.programs import Programs
from firstfault.events.base import Frame
from firstfault.events.failure import Error, Exited, Raised
from firstfault.events.job import Ended, Launched, RankStarted, Signalled, Stopping
from firstfault.events.logged import Progress
from firstfault.events.machine import CutOff
from firstfault.events.training import FINDING_FAMILIES, ClockStopped, Finding, Steps
from firstfault.events.weights import Numerics, Streak
from firstfault.events.witnessed import Leaving
from firstfault.logs.reader import read_text
from firstfault.report import markdown, plain, text
from firstfault.verdict import Verdict

ENTRIES = [entry for entry in CATALOGUE.entries if entry.family in FINDING_FAMILIES and entry.readings]
FRAMES = (Frame("train.py", 12, "main"),)
NAN = Finding(id="numerics.loss-turned-nan", rank=1, ranks=(1,), step=30, values={"value": "NaN"}, frames=FRAMES)
FINISHED = (Exited(rank=0, code=0), Exited(rank=1, code=0), Ended(ok=True))
KEY_ERROR = Raised(rank=1, pid=101, time=9, source="witness", fate="fatal", error=Error("KeyError", "'w'", FRAMES))
CRASHED = (KEY_ERROR, Exited(rank=1, pid=101, code=1, time=10), Stopping(reason="rank-failed"), Ended(ok=False))
KILLED = (Exited(rank=1, pid=101, code=-9, time=10), *CRASHED[2:])


def finding_of(family, **fields):
    return Finding(id=next(entry.id for entry in ENTRIES if entry.family == family), **fields)


def attempt(*events, number=0):
    start = [Launched(mode="run", command=("train.py",), cwd="/job", host="a", time=1)]
    start += [RankStarted(rank=rank, pid=100 + rank, host="a", time=1) for rank in (0, 1)]
    return [replace(event, attempt=number) for event in (*start, *events)]


def judged(*events, lang="en"):
    return judge(attempt(*events), CATALOGUE, lang, why=True)


def families(verdict):
    return [finding.family for finding in verdict.findings]


def clocks(*counts):
    return [Steps(rank=rank, pid=100 + rank, count=count, time=8) for rank, count in enumerate(counts)]


def test_findings_come_worst_first_and_once_each():
    slow = finding_of("slow")
    verdict = judged(slow, finding_of("sampling"), NAN, slow, replace(slow, subject="other"), *FINISHED)

    assert (verdict.status, families(verdict)) == ("ok", ["numerics", "sampling", "slow", "slow"])
    assert (verdict.findings[0].rank, verdict.findings[0].host, verdict.findings[0].step) == (1, "a", 30)


@pytest.mark.parametrize(("step", "kept"), [(29, True), (30, False), (64, False)])
@pytest.mark.parametrize("family", ["replicas", "optimizer"])
def test_what_begins_with_the_nan_or_later_is_its_effect(family, step, kept):
    assert (family in families(judged(finding_of(family, step=step), NAN, *FINISHED))) == kept


def test_a_finding_with_no_step_is_an_effect_only_if_it_was_made_after_the_nan():
    assert families(judged(finding_of("optimizer"), NAN, *FINISHED)) == ["numerics", "optimizer"]
    assert families(judged(NAN, finding_of("optimizer"), *FINISHED)) == ["numerics"]


def test_a_restart_loses_no_finding_and_repeats_none():
    slow = finding_of("slow")
    verdict = judge([*attempt(NAN, slow, *CRASHED), *attempt(slow, *FINISHED, number=1)], CATALOGUE, "en")

    assert (verdict.status, families(verdict)) == ("ok", ["numerics", "slow"])
    assert [one.summary.startswith("in attempt 1, ") for one in verdict.findings] == [True, False]


@pytest.mark.parametrize("family", FINDING_FAMILIES)
def test_only_a_nan_comes_before_the_fix_for_a_crash(family):
    verdict = judged(finding_of(family), *CRASHED)

    assert families(verdict) == [family]
    assert (verdict.cause.fixes != judged(*CRASHED).cause.fixes) == (family == "numerics")


def test_the_finding_that_was_stopped_on_is_the_cause_although_a_worse_one_and_a_crash_came_with_it():
    slow = finding_of("slow")
    verdict = judged(slow, Stopping(reason="finding", finding=slow.id, time=8), NAN, *CRASHED[:2], Ended(ok=False))

    assert (verdict.status, verdict.cause.id, verdict.cause.retry) == ("failed", slow.id, False)
    assert [other.family for other in verdict.other_failures] == ["exception"]
    assert [other.id for other in plain.other_findings(verdict)] == [NAN.id]
    assert verdict.reasoning.observations[0].because.rule == "stopped-on"


@pytest.mark.parametrize(
    ("events", "step"),
    [
        ((*clocks(7, 6), *CRASHED), 7),
        ((*clocks(7, 6), *KILLED), 7),
        ((*clocks(0, 0), *CRASHED), 1),
        (CRASHED, None),
        ((*clocks(7), *KILLED), None),
        ((*clocks(7, 6), replace(KEY_ERROR, pid=555), *CRASHED[1:]), None),
        ((*clocks(7, 6), ClockStopped(rank=1, pid=101), *KILLED), None),
        ((*clocks(7, 6), Leaving(rank=1, pid=101, time=9), *KILLED), None),
        ((*clocks(7, 6), Signalled(signal=15), Stopping(reason="signal"), *FINISHED[:2], Ended(ok=False)), 7),
        ((*clocks(70, 6), Signalled(signal=15), Stopping(reason="signal"), *FINISHED[:2], Ended(ok=False)), None),
        ((*clocks(7, 7), CutOff(), Ended(ok=False)), None),
    ],
)
def test_the_step_of_a_cause(events, step):
    assert judged(*events).cause.step == step


@pytest.mark.parametrize("render", [text.render, markdown.render])
def test_reports_give_the_step_and_all_that_it_takes_to_act_on_a_second_finding(render):
    second = finding_of("optimizer", rank=0, step=4, frames=(Frame("train.py", 77, "fit"),))
    verdict = replace(judged(second, *clocks(7, 6), *CRASHED), reasoning=None)
    report = " ".join(render(verdict, "en").split())

    for part in ("step 7", second.id, "rank 0 on a", "step 4", "train.py:77", verdict.findings[0].fixes[0][:20]):
        assert part in report


def test_what_the_job_named_stays_one_masked_line():
    secret = "hf_" + "aB3x" * 9
    odd = replace(NAN, values={"value": f"\x1b[2J{secret}\nsecond line"}, frames=(Frame("a\nb.py", 1, "f"),))
    lines = plain.announcement(findings.worded(odd, Scene(()), CATALOGUE, "en"), "en")

    assert len(lines) == 3
    assert all(line.isprintable() and secret not in line for line in lines)


def console(entry, lang, verdict):
    """What a launcher prints when it makes that finding, and at its end."""
    names = {name for words in (entry.summary, *entry.readings) for name in words.names()} - {"who", "rank", "host"}
    finding = Finding(id=entry.id, rank=1, ranks=(1,), step=30, values=dict.fromkeys(names, "nan"), frames=FRAMES)
    cause = findings.worded(finding, Scene(()), CATALOGUE, lang)
    announced = "".join(f"firstfault: {line}\n" for line in plain.announcement(cause, lang))
    return cause, announced, text.render(replace(verdict, findings=(cause,)), lang, run="run") + "\n"


@pytest.mark.parametrize("prefix", ["", "0: "])
@pytest.mark.parametrize("lang", ["en", "zh"])
def test_a_log_of_ours_gives_its_finding_back_and_nothing_else(lang, prefix):
    for entry in ENTRIES:
        cause, announced, ending = console(entry, lang, Verdict(status="ok"))
        log = steps(1, 40) + announced + steps(41, 45) + ending
        verdict = verdict_on("".join(prefix + line for line in log.splitlines(keepends=True)), lang=lang)

        assert (verdict.status, verdict.reasoning.observations) == ("ok", ()), entry.id
        assert [(one.id, one.summary, one.fixes) for one in verdict.findings] == [
            (cause.id, cause.summary, cause.fixes[:1])
        ]


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_a_finding_in_a_log_does_not_change_how_its_crash_is_read(lang):
    crash = replace(judged(NAN, *clocks(7, 6), *CRASHED, lang=lang), reasoning=None)
    for entry in ENTRIES:
        _, announced, ending = console(entry, lang, crash)
        verdict = verdict_on(steps(1, 6) + traceback("KeyError: 'w'", 1) + announced + ending)

        assert not any(isinstance(one, Progress) for one in read_text(ending, CATALOGUE.triggers, source="job.log"))
        assert (verdict.cause.family, verdict.cause.rank, verdict.cause.confidence) == ("exception", 1, "confirmed")
        assert ([one.id for one in verdict.findings], verdict.other_failures) == ([entry.id], ())


def test_a_nan_is_blamed_on_the_earliest_rank_that_any_node_has_seen():
    def origin(*seen):
        (one,) = merged(seen).values()
        return one.id, one.rank, one.ranks

    spread = Finding(id="numerics.weights-turned-nan", rank=0, ranks=(0,), step=30)

    assert origin(replace(NAN, rank=0, ranks=(0,), step=31), spread, NAN) == (NAN.id, 1, (1,))
    assert origin(replace(NAN, rank=900, ranks=(900,)), NAN) == (NAN.id, None, (1, 900))


class Listener:
    """An examiner that tells which processes it has heard."""

    def __init__(self):
        self.pids = set()

    def add(self, reading):
        self.pids.add(reading.pid)

    def findings(self, world_size, *, ended, finished):
        return [Finding(id="slow.x", subject=f"{sorted(self.pids)} ended={ended} finished={finished}")]


def test_pythons_that_run_in_turn_are_examined_apart_also_if_only_one_rank_ran_the_first():
    programs = Programs(Listener)
    for reading in (Steps(rank=0, pid=1), ClockStopped(rank=0, pid=1), Steps(rank=1, pid=2), Steps(rank=0, pid=3)):
        programs.add(reading)
    for reading in (ClockStopped(rank=0, pid=3, failed=True), Steps(rank=0, pid=4), Steps(rank=1, pid=2)):
        programs.add(reading)
    programs.add(Steps(rank=1, pid=5))

    assert [one.subject for one in programs.findings(2)] == [
        "[1] ended=True finished=True",
        "[2, 3] ended=True finished=False",
        "[4, 5] ended=False finished=False",
    ]


def test_a_check_that_breaks_takes_no_other_with_it(monkeypatch):
    errors = []
    examiner = Examiner(FINDING_FAMILIES, broke=errors.append)
    for kind in set(Check.__subclasses__()) - {NumericsCheck}:
        monkeypatch.setattr(kind, "add", lambda *_: 1 / 0)
    for _ in range(2):
        examiner.add(Numerics(rank=0, loss=Streak(3, 90, "NaN")))

    assert [finding.id for finding in examiner.findings(1)] == [NAN.id]
    assert len(errors) == len(FINDING_FAMILIES) - 1
