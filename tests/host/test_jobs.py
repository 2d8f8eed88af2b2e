"""Real jobs, killed by the real kernel in a small cgroup of their own."""

import contextlib
import json
import os
import signal

import pytest

from host.cgroups import limited_cgroup
from jobs import FIRSTFAULT, unshared, wait_until

pytestmark = pytest.mark.slow

# It stops at 1 GiB, so that the machine is safe even if the limit does not hold.
LEAK = """
held = []
while rank == 1 and len(held) < 512:
    held.append(b"x" * (2 << 20))
    time.sleep(0.1)
time.sleep(600)
"""


@pytest.fixture
def limited(jobs):
    """Launches a job under a memory limit."""
    with contextlib.ExitStack() as stack:

        def launch(body, megabytes):
            members = stack.enter_context(limited_cgroup(jobs, megabytes))
            return jobs.launch(body, preexec_fn=lambda: members.write_text("0"))

        yield launch


@pytest.mark.root
def test_a_leak_is_announced_and_then_confirmed_by_the_kernel(jobs, limited):
    job = limited(LEAK, 320).wait()
    cause = jobs.verdict()["cause"]
    assert (cause["id"], cause["confidence"], cause["rank"], job.code) == ("host-oom.cgroup-limit", "confirmed", 1, 137)
    assert "320 MiB" in cause["details"][0]
    assert "leak" in cause["fixes"][0]
    assert job.err.count("firstfault: rank 1 is using up host memory") == 1


@pytest.mark.root
def test_the_rank_that_grew_is_named_when_the_kernel_kills_a_larger_one(jobs, limited):
    body = 'if rank == 0:\n    table = b"x" * (180 << 20)\n    ready()\nwait_for("ready0")\ntime.sleep(2)' + LEAK
    limited(body, 320).wait()
    cause = jobs.verdict()["cause"]
    assert (cause["family"], cause["confidence"], cause["rank"]) == ("host-oom", "confirmed", 1)
    assert "killed rank 0" in cause["details"][0]


@pytest.mark.root
def test_one_large_allocation_is_not_called_a_leak(jobs, limited):
    limited('time.sleep(2 if rank == 1 else 600)\ntable = b"x" * (400 << 20)', 200).wait()
    cause = jobs.verdict()["cause"]
    assert (cause["id"], cause["rank"]) == ("host-oom.cgroup-limit", 1)
    assert "not a leak" in cause["fixes"][0]


@pytest.mark.root
def test_kill_9_after_an_oom_kill_that_the_job_outlived_is_not_memory(jobs, limited):
    body = """
    if rank == 1:
        assert subprocess.run([sys.executable, "-c", "b'x' * (400 << 20)"]).returncode == -9
        ready()
    time.sleep(600)
    """
    job = limited(body, 200)
    (pid,) = job.ready(1)
    (record,) = jobs.folder.glob(".firstfault/*/*/samples.jsonl")
    seen = record.read_text().count("\n")
    wait_until(lambda: record.read_text().count("\n") > seen + 6, "more samples")
    os.kill(pid, signal.SIGKILL)
    job.wait()
    cause = jobs.verdict()["cause"]
    assert (cause["family"], cause["confidence"], cause["rank"]) == ("killed", "confirmed", 1)


@pytest.mark.root
def test_a_full_disk_is_named_with_its_size(jobs):
    (jobs.folder / "out").mkdir()
    script = jobs.script('open("out/model.bin", "wb").write(bytes(2 << 20))')
    mounted = unshared("mount", "mount -t tmpfs -o size=1m tmpfs out")
    jobs.spawn([*mounted, *FIRSTFAULT, "run", script]).wait()
    cause = jobs.verdict()["cause"]
    assert cause["id"] == "storage.volume-full"
    assert "/out (1 MiB)" in cause["summary"]


def test_top_and_the_log_show_a_running_job_and_top_says_when_it_has_ended(jobs):
    body = """
    print("loss \\x1b]0;title\\x07[red]0.5", flush=True)
    while not os.path.exists("go"): dist.all_reduce(fw.ones(1)); time.sleep(0.05)  # FAULT
    os._exit(0)
    """
    job = jobs.launch(body, "--status-every", "1", ranks=1, framework="torch")
    job.wait_for_text("COLL/S")

    def busy():
        nodes = json.loads(jobs.run("top", "--format", "json").out)["nodes"]
        return next(
            (rank for node in nodes for rank in node["ranks"] if rank["collectives_per_second"] and rank["location"]),
            None,
        )

    rank = wait_until(busy, "collectives to be counted")
    assert rank["location"]["line"] == jobs.marked_line()
    assert rank["memory"] > 50 << 20
    assert rank["last_output"] == "loss [red]0.5"
    assert "1 rank: 1 " in jobs.run("top").out

    (jobs.folder / "go").touch()
    assert job.wait().code == 0
    ended = jobs.run("top").out
    assert ended.startswith("This run has ended")
    assert "1 done" in ended


def test_top_without_a_run_says_where_to_look(jobs):
    for arguments, words in (((), "no run was found"), (("nowhere",), "not a run folder")):
        top = jobs.run("top", *arguments)
        assert (top.code, top.err.count("\n")) == (2, 1)
        assert words in top.err
