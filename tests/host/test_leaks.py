"""When a forecast is printed. The clock is ours, so that hours pass at once."""

import os
from types import SimpleNamespace

from firstfault.agent.monitors import leaks, poller
from firstfault.agent.monitors.api import Rank
from firstfault.agent.options import Options
from firstfault.events.machine import RankUsage, Sample
from firstfault.events.witnessed import Answer, Group

LIMIT = 32 << 30
LENGTH = 1500


def warnings(monkeypatch, collectives):
    """The shares of a leak's time at which it is announced, given the count of collectives at each second."""
    now, samples, said = 1.0, [], []
    clock = SimpleNamespace(time=lambda: now, monotonic=lambda: now, thread_time=lambda: 0.0)
    monkeypatch.setattr(leaks, "time", clock)
    monkeypatch.setattr(poller, "time", clock)
    live = SimpleNamespace(
        options=Options(),
        world_size=2,
        ranks=lambda: [Rank(rank=0, local_rank=0, pid=os.getpid(), joined=True)],
        samples=lambda: samples,
        probe=lambda pids, _: {pid: Answer(groups=collectives(int(now))) for pid in pids},
        notify=lambda _: said.append(round(now / LENGTH, 1)),
    )
    watcher = leaks.LeakMonitor(live)
    while (now := now + 15) < LENGTH:
        used = int(LIMIT * now / LENGTH)
        samples.append(Sample(time=now, ranks=(RankUsage(rank=0, memory=used),), memory_used=used, memory_limit=LIMIT))
        watcher.look()
    return said


def test_a_leak_in_training_is_announced_once_and_again_when_much_nearer(monkeypatch):
    assert warnings(monkeypatch, lambda second: (Group("0", second, second),)) == [0.4, 0.9]


def test_a_job_that_is_still_loading_is_warned_only_late(monkeypatch):
    assert warnings(monkeypatch, lambda second: (Group("0", 3, 3),)) == [0.8]


def test_a_framework_that_counts_nothing_is_taken_to_be_training(monkeypatch):
    assert warnings(monkeypatch, lambda second: ())[0] == 0.4
