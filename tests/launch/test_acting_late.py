"""We report early and act late: nothing is stopped that could still come to something."""

import sys
import time

import pytest

from jobs import wait_until

LINGERS = """
if rank == 1:
    threading.Thread(target={}).start()
    raise KeyError("weight")  # FAULT
"""
WRITES_SLOWLY = """
def write(name):
    with open(name, "wb", buffering=0) as file:
        ready()
        for _ in range(8):
            file.write(b"x")
            time.sleep(0.4)
"""
UPLOAD = "while [ ! -e go ]; do sleep 0.05; done; echo uploaded"


def test_a_rank_that_lingers_is_reported_at_once_and_left_alone_while_no_rank_waits_for_it(jobs):
    job = jobs.launch(LINGERS.format("lambda: wait_for('go')"), "--linger-timeout=0.1")

    job.wait_for_text("rank 1 on")
    time.sleep(2)
    assert job.process.poll() is None
    (jobs.folder / "go").touch()

    assert (job.wait().code, job.err.count("What to do")) == (1, 1)
    assert "KeyError" in job.err.splitlines()[-1]


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_a_rank_that_lingers_is_stopped_once_it_does_no_work_and_others_wait(jobs, framework):
    body = WRITES_SLOWLY + LINGERS.format("lambda: (write('results.txt'), time.sleep(600))") + "dist.barrier()"

    job = jobs.launch(body, "--linger-timeout=1", framework=framework).wait()

    cause = jobs.verdict()["cause"]
    assert (job.code, cause["rank"], cause["location"]["line"]) == (1, 1, jobs.marked_line())
    assert (jobs.folder / "results.txt").read_text() == "x" * 8


def test_a_helper_that_lingers_ends_nothing_even_while_ranks_wait(jobs):
    jobs.script("threading.Thread(target=wait_for, args=('done',)).start()\n1 / 0", name="side.py")
    script = jobs.script("ready()\ntime.sleep(5 * rank)\ndist.barrier()\nopen('done', 'w')\ntime.sleep(1)", "torch")
    wrapper = f"{sys.executable} {script} & sleep 0.5; {sys.executable} side.py; wait $!"

    job = jobs.run("run", "--nproc-per-node=2", "--linger-timeout=0.1", "--no-python", "sh", "-c", wrapper)

    assert (job.code, "firstfault" in job.err) == (0, False), job.err


@pytest.mark.parametrize(
    "save",
    [
        "write('model')",
        "threading.Thread(target=write, args=('model',), daemon=True).start()",
        "subprocess.Popen([sys.executable, 'train.py', 'child'])",
        "save_checkpoint()",
    ],
)
def test_a_save_that_is_under_way_finishes_before_the_stop(jobs, save):
    job = jobs.launch(f"""{WRITES_SLOWLY}
def save_checkpoint():
    ready()
    time.sleep(3)  # with no file open yet
    open("model", "w").write("x" * 8)
if sys.argv[1:]:
    sys.exit(write("model"))
if rank == 1:
    wait_for("ready0")
    sys.exit(3)
{save}
time.sleep(600)
""").wait()

    assert (job.code, (jobs.folder / "model").read_text()) == (3, "x" * 8)
    assert "a save is under way" in job.err


def test_a_save_gets_no_more_than_the_shutdown_timeout(jobs):
    body = "def save():\n    ready()\n    time.sleep(600)\n(wait_for('ready0'), sys.exit(3)) if rank else save()"

    assert jobs.launch(body, "--shutdown-timeout=1").wait().code == 3


@pytest.mark.parametrize("log", ["open('metrics.csv', 'w')", "open('progress', 'a')", "sys.stdout"])
def test_a_log_is_not_taken_for_a_save(jobs, log):
    job = jobs.launch(
        f"""
        if rank == 1:
            wait_for("ready0")
            sys.exit(3)
        log = {log}
        ready()
        while True:
            print("step", file=log, flush=True)
            time.sleep(0.05)
        """,
        "--shutdown-timeout=3000",
    ).wait()

    assert (job.code, "a save" in job.err) == (3, False)


@pytest.mark.parametrize(
    ("ending", "flags", "code"),
    [("", (), 0), ("sys.exit(3) if rank else time.sleep(600)", ("--keep-children",), 3)],
    ids=["success", "keep-children"],
)
def test_what_the_job_leaves_is_named_and_lives_on(jobs, ending, flags, code):
    body = f"wait_for('ready0') if rank else (subprocess.Popen({UPLOAD!r}, shell=True), ready())\n{ending}"
    job = jobs.launch(body, "--shutdown-timeout=0.1", *flags).wait()

    (jobs.folder / "go").touch()

    assert job.code == code
    assert "still running, and left alone: pid" in job.err and "while [ ! -e go ]" in job.err
    wait_until(lambda: "uploaded" in job.out, "the child's output", timeout=30)


def test_our_log_shows_each_state_each_signal_and_each_swallowed_error(jobs):
    (jobs.folder / "file").touch()
    body = "sys.exit(3) if rank else time.sleep(600)"

    log = jobs.launch(body, "--run-dir=file/run", env={"FIRSTFAULT_LOG": "debug"}).wait().err

    states = [line.split("state ")[1].split(",")[0] for line in log.splitlines() if "MainThread: state " in line]
    assert states == ["RENDEZVOUS", "RUNNING", "COLLECTING", "STOPPING", "DIAGNOSING", "DONE"]
    assert "SIGTERM to process group" in log and ": rank-failed" in log
    assert "swallowed an error\nTraceback" in log and "NotADirectoryError" in log
