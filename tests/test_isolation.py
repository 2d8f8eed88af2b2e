"""The script that keeps the tests from harming the machine."""

import os
import signal
import sys
from pathlib import Path

import pytest

from jobs import need

ISOLATE = [sys.executable, Path(__file__).parent.parent / "scripts/isolate.py"]
NAMESPACES = [f"/proc/self/ns/{name}" for name in ("pid", "mnt", "uts", "net")]

pytestmark = pytest.mark.root


@pytest.mark.parametrize(("flags", "shared"), [([], []), (["--share-network"], ["net"])])
def test_the_command_has_its_own_namespaces(jobs, flags, shared):
    job = jobs.spawn([*ISOLATE, *flags, "readlink", *NAMESPACES]).wait()

    pairs = zip(job.out.split(), map(os.readlink, NAMESPACES), strict=True)
    assert [inside.partition(":")[0] for inside, outside in pairs if inside == outside] == shared


def test_orphans_are_reaped_leftovers_end_and_the_code_is_passed_on(jobs):
    script = jobs.script("""
        orphan = int(subprocess.check_output("sleep 0.1 & echo $!", shell=True))
        while os.path.exists(f"/proc/{orphan}"):
            time.sleep(0.01)
        subprocess.Popen(["sleep", "600"], start_new_session=True)
        sys.exit(7)
    """)

    job = jobs.spawn([*ISOLATE, sys.executable, script]).wait()

    assert (job.code, jobs.survivors()) == (7, [])


def test_a_signal_to_its_own_process_group_stays_inside(jobs):
    job = jobs.spawn(["sh", "-c", '"$@"; echo $?', "sh", *ISOLATE, "sh", "-c", "kill 0"], start_new_session=True)

    assert job.wait().out == "143\n"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_reaches_the_command_which_may_finish(jobs, number):
    script = jobs.script(f"signal.signal({number:d}, lambda *_: sys.exit(5))\nready()\ntime.sleep(600)")
    job = jobs.spawn([*ISOLATE, sys.executable, script])
    job.ready(0)

    job.process.send_signal(number)

    assert job.wait().code == 5


def test_memory_is_capped_in_a_cgroup_that_is_removed(jobs):
    show = 'cd "$TEST_CGROUP" && pwd && cat memory.max memory.limit_in_bytes'
    job = jobs.spawn([*ISOLATE, "--memory=64", "sh", "-c", show])

    if "no cap on memory" in job.wait().err:
        pytest.skip("needs a memory controller that is delegated to this very cgroup")
    group, cap = job.out.splitlines()
    assert (int(cap), os.path.exists(group)) == (64 << 20, False)


def test_without_privileges_the_command_runs_plainly_and_we_say_so(jobs):
    need("setpriv")
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]

    job = jobs.spawn([*powerless, *ISOLATE, "readlink", NAMESPACES[0]]).wait()

    assert (job.code, job.out.strip()) == (0, os.readlink(NAMESPACES[0]))
    assert "no isolation" in job.err
