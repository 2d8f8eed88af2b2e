import threading

from firstfault.agent.monitors.poller import BackgroundPoller, CpuThrottle


def test_a_reading_that_blocks_holds_up_nobody_and_is_not_started_twice():
    answer, calls = threading.Event(), []

    def read():
        calls.append(1)
        answer.wait()
        return "new"

    errand = BackgroundPoller(read, "old", CpuThrottle(1), calls.append)
    assert (errand.latest(), errand.fresh(0.01)) == ("old", "old")
    assert len(calls) <= 1
    answer.set()
    assert errand.fresh(60) == "new"


def test_a_reading_that_breaks_is_reported_once():
    errors = []
    errand = BackgroundPoller(lambda: 1 / 0, "old", CpuThrottle(1), errors.append)
    assert (errand.fresh(60), errand.fresh(60)) == ("old", "old")
    assert [type(error) for error in errors] == [ZeroDivisionError]
