"""One `watch` for each task of an `mpirun`."""

import sys

import pytest

from cluster.machines import fault
from jobs import FIRSTFAULT, need

pytestmark = [pytest.mark.slow, pytest.mark.root]

JOINS = """
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
import torch, torch.distributed as dist
dist.init_process_group("gloo", init_method="tcp://127.0.0.1:29500", rank=rank, world_size=2)
for step in range(10_000):
    if (rank, step) == (1, 3):
        {}  # FAULT
    dist.all_reduce(torch.ones(4))
"""


def mpirun(network, body, *flags, through=()):
    need("mpirun")
    watch = (*FIRSTFAULT, "watch", "--run-dir=run", *flags, "--", sys.executable, network.script(body))
    return network.switch.spawn("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, *through, *watch).wait()


def test_task_that_mpirun_kills_adds_no_verdict_of_its_own(network):
    job = mpirun(network, "{}['label'] if os.environ['OMPI_COMM_WORLD_RANK'] == '1' else time.sleep(600)")

    assert job.code == 1
    assert job.err.count("firstfault:") == 1
    assert "firstfault: rank 1 on switch raised KeyError" in job.err


def test_task_that_fails_later_for_a_reason_of_its_own_is_not_passed_over(network):
    body = """
    if os.environ["OMPI_COMM_WORLD_RANK"] == "0":
        raise KeyError("first")
    wait_for("switch/exited0")
    raise ValueError("second")
    """
    job = mpirun(network, body, through=("sh", "-c", '"$@"; touch exited$OMPI_COMM_WORLD_RANK', "sh"))

    assert job.err.count("firstfault: rank 0 on switch raised KeyError") == 1
    assert "firstfault: rank 1 on switch raised ValueError" in job.err


def test_rank_that_only_lost_its_peer_gives_the_jobs_verdict_or_none(network):
    job = mpirun(network, JOINS.format("raise KeyError('label')"))

    assert job.err.count("firstfault:") == 1
    assert "firstfault: rank 1 on switch raised KeyError" in job.err


def test_hang_is_traced_across_tasks(network, jobs):
    job = mpirun(network, JOINS.format("time.sleep(600)"), "--hang-timeout=5")

    assert job.code == 1
    assert job.err.count("no progress for") == job.err.count("What to do") == 1
    assert "firstfault: rank 1 on switch" in job.err
    verdict = network.switch.verdict("run")
    assert fault(verdict) == ("hang.rank-stuck", 1, "switch")
    assert verdict["cause"]["location"]["line"] == jobs.marked_line()
