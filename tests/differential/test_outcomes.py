"""The comparison notices each kind of loss, and nothing that may differ."""

from dataclasses import replace

import pytest

from differential import scenarios
from differential.outcomes import Outcome, differences, met_gloos_race, surprises
from differential.scenarios import Case

LINES = "job0: one\njob1: one\njob0: two\n"
FILES = {"model": b"whole", "log/workerlog.0": b"12:00 ready\njob0: one\n"}
STOCK = Outcome("succeeded", FILES, {"stdout": LINES, "stderr": "W1231 a launcher's warning\n"})
CASE = Case("gloo", script='init_process_group("gloo")', files={"model": "whole"}, lines=("job0: two",))


def printing(stdout, stderr="", **changes):
    return replace(STOCK, console={"stdout": stdout, "stderr": stderr}, **changes)


@pytest.mark.parametrize(
    ("ours", "words"),
    [
        (replace(STOCK, ending="timed out"), "timed out"),
        (replace(STOCK, files=FILES | {"model": b"who"}), "model holds b'who'"),
        (replace(STOCK, files={"model": b"whole"}), "workerlog.0 is missing"),
        (replace(STOCK, files=FILES | {"log/workerlog.0": b""}), "workerlog.0 lacks 1"),
        (replace(STOCK, files=FILES | {"core": b""}), "core is extra"),
        (printing("job0: one\njob1: one\njob0: tw"), "lacks 1"),
        (printing("job0: one\njob1: one\n  job0: two\n"), "lacks 1"),
        (printing("", LINES), "stdout lacks"),
        (printing("job0: two\njob1: one\njob0: one\n"), "another order"),
        (printing(LINES + "job0: two\n"), "number"),
    ],
)
def test_a_loss_is_noticed(ours, words):
    assert words in "; ".join(differences(STOCK, ours))


def test_launchers_messages_and_the_order_between_ranks_may_differ():
    files = FILES | {"log/workerlog.0": b"12:01 ready\njob0: one\n"}

    assert list(differences(STOCK, printing("job1: one\njob0: one\njob0: two\n", "firstfault: hm", files=files))) == []


def test_a_failed_job_may_complete_more_and_need_not_repeat_its_lines():
    stock = printing(LINES * 2, ending="failed")
    ours = printing(LINES + "job0: three\n", ending="failed", files=FILES | {"checkpoint": b"whole"})

    assert list(differences(stock, ours)) == []


def test_a_stock_run_that_does_not_do_what_the_case_says_is_noticed():
    assert list(surprises(CASE, STOCK)) == []
    assert len(list(surprises(CASE, printing("", ending="failed", files={"model": b""})))) == 3


def test_only_an_abort_after_all_the_work_is_put_down_to_gloo():
    aborted = printing(LINES, "terminate called without an active exception\n", ending="failed")

    assert met_gloos_race(CASE, aborted)
    assert not met_gloos_race(CASE, replace(aborted, files={}))
    assert not met_gloos_race(CASE, replace(STOCK, ending="failed"))
    assert not met_gloos_race(Case("plain", files={"model": "whole"}), aborted)


def test_there_are_enough_jobs_for_both_frameworks():
    frameworks = [case.framework for case in scenarios.load()]

    assert len(frameworks) >= 60
    assert min(frameworks.count("torch"), frameworks.count("paddle")) >= 15
