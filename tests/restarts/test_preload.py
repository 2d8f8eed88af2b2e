import json
import os
import signal

import pytest

from jobs import wait_until

VIEW = """
    import heavy, json
    view = {"argv": sys.argv, "file": __file__, "name": __name__, "path": sys.path, "environ": dict(os.environ),
            "leader": os.getsid(0) == os.getpid(), "threads": threading.active_count(),
            "main": vars(sys.modules["__main__"]) is globals()}
    for name in list(view["environ"]):
        if name.endswith(("_PORT", "_FILE", "_ID", "_WITNESS", "_STORE_RUN")):
            view["environ"][name] = "chosen"
    print(json.dumps(view))
"""


def preloading(jobs, module, body, *flags):
    (jobs.folder / "heavy.py").write_text(f"import os, threading, time\nopen('imports', 'a').write('x')\n{module}")
    return jobs.launch(body, "--preload=heavy", *flags)


def imports(jobs):
    return len((jobs.folder / "imports").read_text())


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_a_forked_worker_sees_what_a_fresh_one_sees(jobs, target):
    (jobs.folder / "heavy.py").write_text("import os\nassert os.environ['OMP_NUM_THREADS'] == '1'")
    jobs.script(VIEW)

    runs = [
        jobs.run("run", "--nproc-per-node=2", *flags, *target, "$local_rank") for flags in ([], ["--preload=heavy"])
    ]

    fresh, forked = (sorted(map(json.loads, run.out.splitlines()), key=lambda view: view["argv"]) for run in runs)
    assert (len(forked), runs[1].err) == (2, "")
    assert forked == fresh


def test_one_import_serves_all_ranks_and_restarts_and_faults_are_still_placed(jobs):
    body = "import heavy\nif rank == 1:\n    ctypes.string_at(8, 64)  # FAULT\ntime.sleep(300)"

    job = preloading(jobs, "", body, "--max-restarts=2", "--restart=always").wait()

    verdict = jobs.verdict()
    assert (job.code, imports(jobs), len(verdict["attempts"])) == (139, 1, 3)
    assert (verdict["cause"]["rank"], verdict["cause"]["location"]["line"]) == (1, jobs.marked_line())


@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("rank = os.getenv('RANK')", "heavy reads RANK"),
        ("threading.Thread(target=time.sleep, args=(300,), daemon=True).start()", "heavy starts threads"),
        ("assert os.path.getsize('imports') > 1", "heavy could not be imported"),
        ("os.path.getsize('imports') > 1 or os._exit(3)", "the imports crashed"),
    ],
)
def test_where_forking_is_unsafe_we_say_why_and_start_normally(jobs, module, why):
    job = preloading(jobs, module, "import heavy").wait()

    assert (job.code, imports(jobs), job.err.count("\n")) == (0, 3, 1)
    assert why in job.err


def test_a_dead_fork_server_costs_only_speed(jobs):
    body = "import heavy\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    ready()\n    time.sleep(300)"
    job = preloading(jobs, "open('server', 'a').write(f'{os.getpid()} ')", body, "--max-restarts=1")
    worker, _ = job.ready(0, 1)
    server = int((jobs.folder / "server").read_text())

    os.kill(server, signal.SIGKILL)
    wait_until(lambda: server not in jobs.survivors(), "its death")
    os.kill(worker, signal.SIGKILL)

    assert job.wait().code == 0 and "start normally" in job.err


@pytest.mark.slow
def test_a_stopped_fork_server_is_woken(jobs):
    job = preloading(jobs, f"os.kill(os.getpid(), {int(signal.SIGSTOP)})", "print('ran')").wait()

    assert (job.code, job.out, job.err) == (0, "ran\nran\n", "")


def test_a_worker_whose_forking_goes_wrong_is_started_once(jobs):
    module = """
server = os.getpid()
def die_having_forked_a_worker():
    if os.getpid() != server:
        os._exit(1)
os.register_at_fork(after_in_parent=die_having_forked_a_worker)
"""

    job = preloading(jobs, module, "print(rank)").wait()

    assert (job.code, sorted(job.out.split())) == (0, ["0", "1"])


@pytest.mark.slow
def test_with_torch_and_transformers_each_rank_has_its_own_random_state(jobs):
    body = """
        import random, numpy
        dist.barrier()
        print(random.random(), numpy.random.rand(), fw.rand(1).item())
    """

    job = jobs.launch(body, "--preload=torch,numpy.random,transformers", framework="torch").wait()

    assert job.code == 0 and "firstfault" not in job.err
    assert len(set(job.out.split())) == 6
