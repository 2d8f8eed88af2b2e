"""However a job or its launcher ends, the exit code is right and nothing is left."""

import os
import signal
import sys
from pathlib import Path

import pytest

from firstfault.host.processes import stat_fields
from jobs import FIRSTFAULT, wait_until

WAITS = """
    subprocess.Popen(["sleep", "300"])
    subprocess.Popen("sleep 300 &", shell=True, start_new_session=True)
    ready()
    time.sleep(300)
"""


def parent_of(pid):
    parent = int(stat_fields(pid)[1])
    # An orphan's parent is init or some other reaper, which the caller must not signal.
    assert b"TEST_JOB=" in Path(f"/proc/{parent}/environ").read_bytes()
    return parent


def test_a_successful_job_gets_no_word_from_us(jobs):
    job = jobs.launch("print('rank', rank)").wait()

    assert (job.code, job.err) == (0, "")
    assert sorted(job.out.splitlines()) == ["rank 0", "rank 1"]
    assert jobs.verdict()["status"] == "ok"


@pytest.mark.parametrize(
    ("fault", "flags", "code"),
    [
        ("sys.exit(7)", [], 7),
        ("os.kill(os.getpid(), signal.SIGKILL)", [], 137),
        ("ctypes.string_at(8, 64)", [], 139),
        ("ctypes.string_at(8, 64)", ["--plain-exit"], 1),
    ],
)
def test_the_exit_code_is_the_culprits_own(jobs, fault, flags, code):
    job = jobs.launch(f"if rank == 1:\n    {fault}\ntime.sleep(300)", *flags, ranks=3).wait()

    assert job.code == code
    assert "firstfault: rank 1 " in job.err
    assert jobs.survivors() == []


def test_a_rank_that_ends_early_with_success_stops_no_one(jobs):
    job = jobs.launch("if rank:\n    time.sleep(0.5)\n    print('finished')").wait()

    assert (job.code, job.out) == (0, "finished\n")


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"])
def test_a_signal_ends_the_whole_tree_and_its_sender_is_named(jobs, name):
    job = jobs.launch(WAITS)
    job.ready(0, 1)

    job.process.send_signal(signal.Signals[name])

    assert job.wait().code == 1
    assert jobs.survivors() == []
    cause = jobs.verdict()["cause"]
    assert cause["family"] == "killed"
    assert str(os.getpid()) in cause["summary"] + str(cause["evidence"])


@pytest.mark.parametrize("victim", ["launcher", "its process group", "supervisor"])
def test_kill_9_leaves_no_descendant(jobs, victim):
    job = jobs.launch(WAITS, start_new_session=True)
    supervisor = parent_of(job.ready(0, 1)[0])

    os.kill({"launcher": job.pid, "its process group": -job.pid, "supervisor": supervisor}[victim], signal.SIGKILL)

    assert job.wait().code == (1 if victim == "supervisor" else -9)
    wait_until(lambda: not jobs.survivors(), "the job to be gone", timeout=30)
    assert jobs.verdict()["status"] != "ok"


def test_killing_both_of_us_at_once_still_ends_the_ranks_and_their_children(jobs):
    job = jobs.launch("subprocess.Popen(['sleep', '300'])\nready()\ntime.sleep(300)")
    supervisor = parent_of(job.ready(0, 1)[0])
    wait_until(lambda: list(jobs.folder.glob(".firstfault/*/*/status.json")), "the start to be over")

    job.process.send_signal(signal.SIGSTOP)
    os.kill(supervisor, signal.SIGKILL)
    job.process.kill()

    wait_until(lambda: not jobs.survivors(), "the job to be gone", timeout=30)


@pytest.mark.slow
def test_a_stopped_supervisor_is_woken(jobs):
    job = jobs.launch("ready()\nwait_for('go')\nprint('x' * 500_000)")

    os.kill(parent_of(job.ready(0, 1)[0]), signal.SIGSTOP)
    (jobs.folder / "go").touch()

    assert (job.wait().code, job.out.count("x")) == (0, 1_000_000)


def test_a_stopped_supervisor_still_clears_up_after_a_killed_launcher(jobs):
    job = jobs.launch(WAITS)

    os.kill(parent_of(job.ready(0, 1)[0]), signal.SIGSTOP)
    job.process.kill()

    wait_until(lambda: not jobs.survivors(), "the job to be gone", timeout=30)


def test_ctrl_z_stops_the_launcher_and_not_the_job(jobs):
    job = jobs.launch("ready()\nwait_for('go')\nprint('x' * 500_000)", preexec_fn=os.setpgrp)
    job.ready(0, 1)

    os.killpg(job.pid, signal.SIGTSTP)
    assert os.WIFSTOPPED(os.waitpid(job.pid, os.WUNTRACED)[1])
    (jobs.folder / "go").touch()
    wait_until(lambda: job.out.count("x") == 1_000_000, "the job to go on")
    os.killpg(job.pid, signal.SIGCONT)

    assert job.wait().code == 0


IMPATIENT = """
import sys
from firstfault.cli import main
import firstfault.agent.main
firstfault.agent.main._OWN_ENDING = 0
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 1), ("SIGKILL", -9)])
def test_a_supervisor_that_a_file_system_holds_up_does_not_keep_the_job_alive(jobs, name, code):
    (jobs.folder / "log").mkdir()
    os.mkfifo(jobs.folder / "log/workerlog.1")  # opening it blocks, as on a dead NFS server
    flags = ["--nproc_per_node=2", "--shutdown-timeout=0.5", "--on-failure-timeout=0.5"]
    job = jobs.spawn([sys.executable, "-c", IMPATIENT, "paddle", *flags, jobs.script(WAITS)])
    job.ready(0)

    job.process.send_signal(signal.Signals[name])

    assert job.wait().code == code
    wait_until(lambda: not jobs.survivors(), "the job to be gone", timeout=30)


def test_a_timeout_of_years_is_only_a_long_one(jobs):
    body = "import atexit; atexit.register(time.sleep, 0.5)\nraise KeyError('weight')"

    job = jobs.launch(body, "--linger-timeout=1e9", "--shutdown-timeout=1e9", ranks=1).wait()

    assert (job.code, job.err.count("Overflow"), jobs.verdict()["cause"]["family"]) == (1, 0, "exception")


def test_killing_by_name_or_by_script_spares_the_supervisor(jobs):
    supervisor = parent_of(jobs.launch(WAITS).ready(0, 1)[0])

    shown = Path(f"/proc/{supervisor}/cmdline").read_text() + Path(f"/proc/{supervisor}/comm").read_text()

    assert not any(word in shown for word in ("python", "firstfault", "train.py"))


def test_sigterm_leaves_time_to_checkpoint_even_when_it_is_repeated(jobs):
    job = jobs.launch("""
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("saving")
            time.sleep(1.5)
            open(f"saved{rank}", "w").close()
            sys.exit(0)
        signal.signal(signal.SIGTERM, save)
        ready()
        time.sleep(300)
    """)
    job.ready(0, 1)

    job.process.terminate()
    job.wait_for_text("saving")
    job.process.terminate()

    assert job.wait().code == 1
    assert sorted(path.name for path in jobs.folder.glob("saved*")) == ["saved0", "saved1"]


DEAF = """
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: print("heard"))
    ready()
    time.sleep(300)
"""


def test_a_rank_that_ignores_sigterm_is_killed_after_the_shutdown_timeout(jobs):
    job = jobs.launch(DEAF, "--shutdown-timeout", "0.5")
    job.ready(0, 1)

    job.process.terminate()

    assert job.wait().code == 1


def test_a_second_ctrl_c_does_not_wait(jobs):
    job = jobs.launch(DEAF, "--shutdown-timeout", "3000")
    job.ready(0, 1)

    job.process.send_signal(signal.SIGINT)
    job.wait_for_text("heard")
    job.process.send_signal(signal.SIGINT)

    assert job.wait().code == 1


def test_user_signals_reach_only_the_ranks_that_catch_them(jobs):
    job = jobs.launch("""
        if rank == 0:
            signal.signal(signal.SIGUSR1, lambda *_: open("caught", "a").write("once"))
        ready()
        wait_for("caught")
        time.sleep(0.3)
    """)
    job.ready(0, 1)

    job.process.send_signal(signal.SIGUSR2)
    job.process.send_signal(signal.SIGUSR1)

    assert job.wait().code == 0
    assert (jobs.folder / "caught").read_text() == "once"


def test_under_nohup_a_hangup_is_ignored_by_us_and_by_the_ranks(jobs):
    script = jobs.script("ready()\nwait_for('go')\nos.kill(os.getpid(), signal.SIGHUP)")
    job = jobs.spawn(["nohup", *FIRSTFAULT, "run", script])
    job.ready(0)

    job.process.send_signal(signal.SIGHUP)
    (jobs.folder / "go").touch()

    assert job.wait().code == 0


def test_a_python_that_a_wrapper_script_survived_is_not_the_first_fault(jobs):
    script = jobs.script("if rank == 1:\n    1 / 0  # FAULT\ntime.sleep(300)")
    wrapper = f"{sys.executable} -c 'import absent_package'; {sys.executable} {script}; exit $?"

    job = jobs.run("run", "--nproc-per-node=2", "--no-python", "sh", "-c", wrapper)

    cause = jobs.verdict()["cause"]
    assert (job.code, cause["rank"], cause["location"]["line"]) == (1, 1, jobs.marked_line())
