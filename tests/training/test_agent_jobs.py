"""From a finding to the user, in real jobs on one node: what is printed, --stop-on, and the step of a cause."""

import json
import sys

import pytest

from training_driver import ANNOUNCED, DRIVER, NAN, found

pytestmark = pytest.mark.slow

TURNS_NAN = """
    model = fw.nn.parallel.DistributedDataParallel(fw.nn.Linear(4, 1))
    optimizer = fw.optim.SGD(model.parameters(), 0.01)
    for step in range(1, 100_000):
        optimizer.zero_grad()
        loss = model(fw.rand(2, 4)).sum() * (float("nan") if (rank, step) == (1, 30) else 1)
        loss.backward()  # FAULT
        optimizer.step()
        time.sleep(0.01)
"""
LAUNCHERS = {"run": ("run",), "paddle": ("paddle", "--nproc_per_node=1"), "watch": ("watch",)}


def start(jobs, launcher, body, *flags):
    python = ("--", sys.executable) if launcher == "watch" else ()
    return jobs.start(*LAUNCHERS[launcher], *flags, *python, jobs.script(DRIVER + body))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--training-checks=numerics,speed"], "'speed' is not a family of findings: give all, none, or some of numer"),
        (["--stop-on=all,slow"], "'all' is not a family"),
        (["--training-checks=slow", "--stop-on=numerics"], "--stop-on names numerics, but --training-checks is slow"),
        (["--training-checks=none", "--stop-on=all"], "--training-checks is none"),
    ],
)
def test_families_that_make_no_sense_are_refused(jobs, flags, words):
    job = jobs.run("watch", *flags, "--", "touch", "started")

    assert (job.code, words in job.err, (jobs.folder / "started").exists()) == (2, True, False)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_finding_is_printed_while_the_job_runs_and_again_in_its_verdict(jobs, launcher):
    body = """
    train(50, nan_since=30)
    wait_for("seen")
    train(50, nan_since=30)
    """
    job = start(jobs, launcher, body, "--stop-on=slow", "--on-failure=touch alerted")
    job.wait_for_text(ANNOUNCED)
    (jobs.folder / "seen").touch()

    assert job.wait().code == 0
    assert (job.err.count(ANNOUNCED), job.err.count("firstfault: the job finished, but")) == (1, 1)
    assert "firstfault:   fix: " in job.err
    assert not (jobs.folder / "alerted").exists()
    assert (jobs.verdict()["status"], found(jobs.verdict())) == ("ok", [(NAN, 0, 30)])


@pytest.mark.parametrize(("body", "flag"), [("train(50)", "--stop-on=all"), ("train(50, 3)", "--training-checks=none")])
def test_a_job_with_no_finding_prints_nothing(jobs, body, flag):
    job = start(jobs, "run", f"    {body}", flag).wait()

    assert (job.code, job.err) == (0, "")


def test_a_nan_loss_ends_the_job_and_is_its_cause(jobs):
    flags = ("--stop-on=numerics", "--max-restarts=2", "--on-failure=cat >> alert.json")
    job = jobs.launch(TURNS_NAN, *flags, framework="torch").wait()
    (jobs.folder / "console.log").write_text(job.err)

    verdict = jobs.verdict()
    assert (job.code, verdict["status"], verdict["attempts"], verdict["other_failures"]) == (1, "failed", [], [])
    assert (verdict["findings"], found(verdict)) == ([verdict["cause"]], [(NAN, 1, 30)])
    assert verdict["cause"]["location"]["line"] == jobs.marked_line()
    assert json.loads((jobs.folder / "alert.json").read_text())["cause"]["id"] == NAN
    assert jobs.verdict("console.log")["cause"]["id"] == NAN


def test_stop_on_ends_a_watched_launcher_and_its_ranks(jobs):
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "--max-restarts=2")
    job = jobs.run("watch", "--stop-on=numerics", "--", *torchrun, jobs.script(TURNS_NAN, "torch"))

    verdict = jobs.verdict()
    assert (job.code, verdict["cause"]["id"], verdict["cause"]["rank"], verdict["other_failures"]) == (1, NAN, 1, [])
    assert jobs.survivors() == []


@pytest.mark.parametrize("launcher", ["run", "watch"])
def test_a_finding_that_only_the_end_makes_certain_is_the_cause_too(jobs, launcher):
    job = start(jobs, launcher, "    train(34, nan_since=30)", "--stop-on=all", "--on-failure=touch alerted").wait()

    assert (job.code, jobs.verdict()["cause"]["id"], (jobs.folder / "alerted").exists()) == (1, NAN, True)


def test_stop_on_lets_a_save_finish(jobs):
    body = """
    with open("model.pt", "wb", buffering=0) as file:
        train(50, nan_since=30)
        while not os.path.exists("seen"):
            file.write(b".")
            time.sleep(0.05)
        file.write(b"whole")
    time.sleep(600)
    """
    job = start(jobs, "run", body, "--stop-on=numerics")
    job.wait_for_text("a save is under way")
    (jobs.folder / "seen").touch()

    assert job.wait().code == 1
    assert (jobs.folder / "model.pt").read_bytes().endswith(b"whole")


def test_spawn_raises_for_a_finding_only_if_told_to(jobs):
    body = """
    import firstfault

    def ends(i, nan_since):
        train(34, nan_since if i else None)

    def goes_on(i, nan_since):
        train(50, nan_since if i else None)
        time.sleep(600)

    if __name__ == "__main__":
        for stop_on, function in (("none", ends), ("numerics", ends), ("numerics", goes_on)):
            os.environ["FIRSTFAULT_STOP_ON"] = stop_on
            try:
                print(firstfault.torch.start_processes(function, (30,), nprocs=2, start_method="fork"))
            except Exception as error:
                print(type(error).__name__, error.verdict.cause.id, error.verdict.cause.rank)
    """
    job = jobs.spawn([sys.executable, jobs.script(DRIVER + body)]).wait()

    assert job.out.splitlines() == ["None", f"RuntimeError {NAN} 1", f"ProcessExitedException {NAN} 1"], job.err
    assert (job.err.count(ANNOUNCED), job.err.count("the job finished, but")) == (3, 1)


def test_a_crash_stays_the_cause_but_stop_on_allows_no_restart_after_it(jobs):
    job = start(jobs, "run", "    train(34, nan_since=30); {}[1]", "--stop-on=numerics", "--max-restarts=1").wait()

    verdict = jobs.verdict()
    assert (job.code, verdict["attempts"], found(verdict)) == (1, [], [(NAN, 0, 30)])
    assert (verdict["cause"]["family"], "not restarting" in job.err) == ("exception", True)


def test_a_finding_outlives_a_restart(jobs):
    body = """
    first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
    train(50, 30 if first else None)
    sys.exit(first)
    """
    job = start(jobs, "run", body, "--max-restarts=1").wait()

    assert (job.code, found(jobs.verdict())) == (0, [(NAN, 0, 30)])
    assert "the job finished, but in attempt 1, rank 0" in job.err


KILLED = "os.kill(os.getpid(), 9)"


@pytest.mark.parametrize(
    ("launcher", "ending"), [("run", KILLED), ("run", "{}[1]"), ("watch", KILLED), ("watch", "{}[1]")]
)
def test_a_cause_has_the_step_that_no_reading_told_of(jobs, launcher, ending):
    job = start(jobs, launcher, f"    train(5); train(2, send=False); {ending}").wait()

    assert jobs.verdict()["cause"]["step"] == 8
    assert "step 8" in job.err


def test_a_hang_has_the_step_of_the_rank_that_is_stuck(jobs):
    body = """
    for step in range(1, 100):
        if (rank, step) == (1, 7):
            time.sleep(600)
        dist.all_reduce(fw.ones(1))
        train(1)
    """
    jobs.launch(DRIVER + body, "--hang-timeout=3", framework="torch").wait()

    cause = jobs.verdict()["cause"]
    assert (cause["family"], cause["rank"], cause["step"]) == ("hang", 1, 7)


@pytest.mark.parametrize("launcher", [("run", "--no-python"), ("watch", "--")])
@pytest.mark.parametrize(("last", "step"), [("train(2); {}[1]", 3), ("{}[1]", None), (KILLED, None)])
def test_each_python_of_a_script_has_its_own_clock_and_its_own_end(jobs, launcher, last, step):
    first, second = jobs.script(f"{DRIVER}    train(34, 30)"), jobs.script(f"{DRIVER}    {last}", name="second.py")
    jobs.run(*launcher, "sh", "-c", f"python {first}; python {second}; exit $?")

    verdict = jobs.verdict()
    assert (found(verdict), verdict["cause"]["step"]) == ([(NAN, 0, 30)], step)


def test_watch_keeps_what_a_process_read_before_it_was_known_as_a_rank(jobs):
    body = """
    import multiprocessing, torch.distributed as dist

    def work(rank):
        if rank:
            from _firstfault_witness import link

            link.send("numerics", {"loss": {"since": 3, "latest": 50, "value": "NaN"}})
        dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
        dist.barrier()

    if __name__ == "__main__":
        for rank in (0, 1):
            multiprocessing.get_context("spawn").Process(target=work, args=(rank,)).start()
    """
    start(jobs, "watch", body).wait()

    assert found(jobs.verdict()) == [(NAN, 1, 3)]
