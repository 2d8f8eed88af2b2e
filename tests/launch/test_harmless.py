"""Our own troubles cost one warning, never the job or its exit code."""

import shlex
import shutil
import signal
import sys

import pytest

from jobs import FIRSTFAULT, need, unshared, wait_until

FAILS = "print('ran')\nif rank == 1:\n    time.sleep(0.5)\n    sys.exit(9)\ntime.sleep(300)"
BREAK = """
import importlib, sys
module, _, name = sys.argv[1].partition(":")
owner = importlib.import_module(module)
*path, last = name.split(".")
for step in path:
    owner = getattr(owner, step)
def bug(*args, **kwargs):
    raise ZeroDivisionError("a bug of ours")
setattr(owner, last, bug)
from firstfault.cli import main
sys.exit(main(sys.argv[2:]))
"""


@pytest.mark.parametrize(
    "part",
    [
        "firstfault.agent.monitors.sensors:Sensors.tick",
        "firstfault.agent.monitors.stall:StallMonitor.collect",
        "firstfault.agent.monitors.status:Status.start",
        "firstfault.witness.server:WitnessServer.environment",
        "firstfault.agent.worker_group:WorkerGroup.witnessed",
        "firstfault.api:conclude",
        "firstfault.report.text:render",
    ],
)
def test_a_bug_in(jobs, part):
    job = jobs.spawn([sys.executable, "-c", BREAK, part, "run", "--nproc-per-node=2", jobs.script(FAILS)]).wait()

    assert (job.code, job.out) == (9, "ran\nran\n")
    assert job.err.count("a bug of ours") == 1
    assert "Traceback" not in job.err


def test_a_bug_in_anything_that_the_supervisor_is_woken_for(jobs):
    script = jobs.script("ready()\nwait_for('go')")
    job = jobs.spawn([sys.executable, "-c", BREAK, "firstfault.process.output.relay:Relay.resize", "run", script])
    job.ready(0)

    job.process.send_signal(signal.SIGWINCH)
    job.wait_for_text("a bug of ours")
    (jobs.folder / "go").touch()

    assert (job.wait().code, job.err.count("\n")) == (0, 1)


def test_a_run_folder_that_cannot_be_made_is_replaced(jobs):
    (jobs.folder / "file").touch()

    job = jobs.launch(FAILS, "--run-dir", "file/run").wait()

    assert (job.code, job.err.count("warning")) == (9, 1)
    assert jobs.verdict()["cause"]["rank"] == 1


def test_a_run_folder_that_is_removed_is_written_again_at_the_end(jobs):
    job = jobs.launch("ready()\nwait_for('go')\nraise KeyError('weight')", ranks=1)
    job.ready(0)

    wait_until(
        lambda: shutil.rmtree(jobs.folder / ".firstfault", True) or not (jobs.folder / ".firstfault").exists(), "it"
    )
    (jobs.folder / "go").touch()

    assert job.wait().code == 1
    assert "KeyError" in jobs.verdict()["cause"]["summary"]


def in_private_mounts(jobs, setup, *arguments):
    return jobs.spawn([*unshared("mount", setup), *FIRSTFAULT, *arguments]).wait()


@pytest.mark.root
def test_a_disk_that_fills_up_under_the_run_folder_and_the_logs_costs_one_warning(jobs):
    script = jobs.script("""
        subprocess.run("cat /dev/zero >small/filler 2>/dev/null", shell=True)
        for _ in range(300):
            print("x" * 999)
        time.sleep(1.2)
        raise KeyError("weight")
    """)
    setup = "mkdir small && mount -t tmpfs -o size=256k tmpfs small"

    job = in_private_mounts(jobs, setup, "run", "--run-dir=small/run", "--log-dir=small/log", "--tee=1", script)

    assert (job.code, job.out.count("x" * 999), job.err.count("cannot write")) == (1, 300, 1)
    assert "KeyError" in jobs.verdict()["cause"]["summary"]


@pytest.mark.root
@pytest.mark.slow
def test_a_record_that_its_disk_cut_short_still_opens_whole(jobs):
    script = jobs.folder / jobs.script("""
        subprocess.run("cat /dev/zero >filler 2>/dev/null", shell=True)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] != "5":  # more events than the journal's last block holds
            sys.exit(3)
        raise KeyError("weight")
    """)
    run = shlex.join([*FIRSTFAULT, "run", "--max-restarts=5", "--restart=always", str(script)])
    setup = f"mkdir small && mount -t tmpfs -o size=256k tmpfs small && cd small && ! {run} 2>/dev/null"

    job = in_private_mounts(jobs, setup, "explain")

    assert "KeyError" in job.out.splitlines()[0]


@pytest.mark.root
def test_in_a_read_only_directory_the_run_goes_to_the_state_directory(jobs):
    script = jobs.folder / jobs.script(FAILS)
    setup = "mkdir locked && mount -t tmpfs -o ro tmpfs locked && cd locked"

    job = in_private_mounts(jobs, setup, "run", "--nproc-per-node=2", script)

    assert (job.code, job.err.count("warning")) == (9, 0)
    assert jobs.verdict(*(jobs.folder / ".local/state/firstfault").glob("2*"))["cause"]["rank"] == 1


@pytest.mark.root
def test_as_pid_1_of_a_container(jobs):
    need("unshare")
    script = jobs.script("""
        subprocess.run("true &", shell=True)
        assert b"TEST_JOB=" in open("/proc/1/environ", "rb").read()  # never the machine's own init
        os.kill(1, signal.SIGTERM)
        time.sleep(300)
    """)

    job = jobs.spawn(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", *FIRSTFAULT, "run", script]).wait()

    assert job.code == 1
    assert "SIGTERM" in jobs.verdict()["cause"]["summary"]


@pytest.mark.root
def test_with_no_privileges(jobs):
    """Root's uid, so that the interpreter stays readable, but none of its capabilities."""
    need("setpriv")
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]

    job = jobs.spawn([*powerless, *FIRSTFAULT, "run", "--nproc-per-node=2", jobs.script(FAILS)]).wait()

    assert (job.code, job.err.count("warning")) == (9, 0)
    assert jobs.verdict()["cause"]["rank"] == 1


@pytest.mark.parametrize("locale", [{"LANG": "zh_CN.UTF-8"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}])
def test_paths_with_spaces_and_chinese(jobs, locale):
    (folder := jobs.folder / "训练 任务").mkdir()
    jobs.script("raise KeyError('权重')  # FAULT", name="训练 任务/脚本 一.py")

    job = jobs.run("run", "--run-dir", "记录 1", "脚本 一.py", env=locale, cwd=folder)

    assert (job.code, job.err.count("firstfault: "), job.err.count("warning")) == (1, 1, 0)
    assert jobs.verdict(folder / "记录 1")["cause"]["location"]["line"] == jobs.marked_line("训练 任务/脚本 一.py")


def test_two_jobs_in_one_folder_keep_apart(jobs):
    script = jobs.script("print(os.environ['MASTER_PORT'])\nwait_for('go')\nsys.exit(int(sys.argv[1]))")
    both = [jobs.start("run", script, code) for code in (3, 4)]
    wait_until(lambda: all(job.out for job in both), "both jobs")

    (jobs.folder / "go").touch()

    assert [job.wait().code for job in both] == [3, 4]
    assert both[0].out != both[1].out
    assert sorted(jobs.verdict(run)["cause"]["exit_code"] for run in jobs.folder.glob(".firstfault/2*")) == [3, 4]


@pytest.mark.slow
def test_64_ranks(jobs):
    job = jobs.launch("ready()\nwait_for(f'go{rank}')\n1 / 0", ranks=64)
    job.ready(*range(64))

    (jobs.folder / "go41").touch()

    assert (job.wait().code, jobs.verdict()["cause"]["rank"]) == (1, 41)


def test_the_launcher_imports_no_framework(jobs):
    job = jobs.launch("print(open(f'/proc/{os.getppid()}/maps').read())", ranks=1).wait()

    assert "msgspec" in job.out
    assert not any(f"/{package}/" in job.out for package in ("torch", "paddle", "numpy"))
