import os
import random
import signal
import time

import pytest

from firstfault.api import failure_of
from firstfault.diagnose.restarts import Failure, is_futile, repeat_offender
from firstfault.diagnose.scene import Scene
from firstfault.events.failure import Error, Exited, Raised
from firstfault.events.job import Ended, Launched, RankStarted
from firstfault.events.logged import Setting
from firstfault.verdict import Cause
from jobs import wait_until

ATTEMPT = """
    if rank == 0:
        time.sleep(300)
    open("starts", "a").write("x")
    attempt = len(open("starts").read())
"""


def starts(jobs):
    return len((jobs.folder / "starts").read_text())


@pytest.mark.parametrize(("command", "flag"), [("run", "--max-restarts"), ("paddle", "--max_restart")])
def test_a_killed_rank_is_restarted_with_all_the_others_on_a_new_port(jobs, command, flag):
    script = jobs.script("""
        port = os.environ.get("MASTER_PORT") or os.environ["PADDLE_MASTER"]
        again = os.path.exists("killed")
        open(f"ports{rank}", "a").write(port + "\\n")
        if not again:
            child = subprocess.Popen(["sleep", "300"], start_new_session=True)
            os.symlink(f"/proc/{child.pid}", f"child{rank}")
            if rank == 0:
                time.sleep(300)
            wait_for("child0")
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        assert not os.path.exists("child0") and not os.path.exists("child1")
    """)

    job = jobs.run(command, "--nproc_per_node=2", flag, 1, script)

    assert job.code == 0 and "restart 1 of 1: rank 1" in job.err
    assert len(set((jobs.folder / "ports0").read_text().split())) == 2
    assert [attempt["status"] for attempt in jobs.verdict()["attempts"]] == ["failed", "ok"]


def test_paddle_does_not_restart_unless_asked(jobs):
    jobs.run("paddle", "--nproc_per_node=2", jobs.script(ATTEMPT + "    os.kill(os.getpid(), 9)"))

    assert starts(jobs) == 1


PARSE = "import argparse; p = argparse.ArgumentParser(); p.add_argument('--data', type=argparse.FileType()); "


@pytest.mark.parametrize(
    ("fault", "flags", "expected"),
    [
        ("import absent", [], 2),
        ("import broken", [], 2),
        (PARSE + "p.parse_args(['--lr'])", [], 2),
        ("print('step 1'); print('step 2'); import absent", [], 2),
        ("import absent", ["--restart=always"], 4),
        ("print('step', attempt * 10); print('step', attempt * 10 + 1); import absent", [], 4),
        ("__import__(f'absent{attempt}')", [], 4),
        ("import transformers_modules", [], 4),
        (PARSE + "p.parse_args(['--data', 'staged.txt'])", [], 4),
        ("eval('[1, 2')", [], 4),
        ("raise SyntaxError('broken PNG file')", [], 4),
        ("{}['weight']", [], 4),
        ("open('index.json')", [], 4),
        ("raise RuntimeError('CUDA error: CUDA-capable device(s) is/are busy or unavailable')", [], 4),
        ("os.kill(os.getpid(), 9)", [], 4),
        ("sys.exit(3)", [], 4),
    ],
)
def test_restarts_end_early_only_for_one_deterministic_fault_with_no_progress(jobs, fault, flags, expected):
    (jobs.folder / "broken.py").write_text("def step(:\n")

    job = jobs.launch(f"{ATTEMPT}    {fault}", "--max-restarts=3", *flags).wait()

    assert starts(jobs) == len(jobs.verdict()["attempts"]) == expected
    assert ("not restarting" in job.err) == (expected < 4)


def test_a_syntax_error_in_the_script_itself_is_placed_and_not_tried_a_third_time(jobs):
    job = jobs.launch("def step(:  # FAULT", "--max-restarts=3").wait()

    verdict = jobs.verdict()
    assert (job.code, len(verdict["attempts"]), verdict["cause"]["id"]) == (1, 2, "exception.syntax-error")
    assert verdict["cause"]["location"]["line"] == jobs.marked_line()


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_a_fault_is_the_same_whichever_ranks_met_it(lang):
    def failed(*ranks, flag="--lr"):
        error = Error("ValueError", f"Some specified arguments are not used by the parser, error: {flag}")
        raised = [Raised(error=error, fate="fatal", rank=rank, host="a", source="witness", time=2.0) for rank in ranks]
        exited = [Exited(rank=rank, code=1, host="a", time=3.0) for rank in ranks]
        launched = Launched(mode="run", command=(), cwd="/", host="a", time=1.0)
        return failure_of([launched, *raised, *exited, Ended(ok=False)], lang)

    assert failed(1).cause.summary != failed(0, 1).cause.summary
    assert is_futile(failed(1), failed(0, 1)) and is_futile(failed(0, 2, 3), failed(2))
    assert not is_futile(failed(1), failed(1, flag="--wd"))


SITE = """
[[cause]]
id = "storage.vaultfs-lease"
triggers = ["vaultfs: lease"]
title.en = "A lease expired"
summary.en = "{who} lost its lease"
"""


@pytest.mark.parametrize(
    ("keys", "expected"),
    [("", 4), ("deterministic = true", 2), ("deterministic = true\ndeterministic_unless = 'lease'", 4)],
)
def test_a_sites_own_entry_says_whether_it_is_deterministic(jobs, keys, expected):
    (jobs.folder / "site.toml").write_text(SITE + keys)

    jobs.launch(
        f"{ATTEMPT}    raise OSError('vaultfs: lease expired')", "--max-restarts=3", "--causes=site.toml"
    ).wait()

    assert starts(jobs) == expected


@pytest.mark.parametrize("key", ["retry = true", "confidence = 'likely'"])
def test_an_entry_that_may_pass_cannot_be_deterministic(jobs, key):
    (jobs.folder / "site.toml").write_text(f"{SITE}deterministic = true\n{key}")

    job = jobs.launch("", "--causes=site.toml").wait()

    assert job.code == 2 and "can be deterministic" in job.err


def test_a_signal_spends_no_restart(jobs):
    job = jobs.launch("ready()\ntime.sleep(300)", "--max-restarts=3")
    job.ready(0, 1)

    job.process.terminate()

    assert job.wait().code == 1 and "restart 1" not in job.err


def failure(family, host, nodes, tag):
    environment = {"CUDA_VISIBLE_DEVICES": "4,6"}
    launched = Launched(mode="run", command=(), cwd="/", host=host, nodes=nodes, environment=environment)
    cause = Cause(id=f"{family}.x", family=family, confidence="confirmed", summary="", host=host, rank=3)
    return Failure(cause, Scene([launched, RankStarted(rank=3, local_rank=1, host=host), Setting(tags=(tag,))]))


@pytest.mark.parametrize(
    ("family", "hosts", "nodes", "tag", "said"),
    [
        ("network", "bab", 2, "slurm", "sbatch --exclude=b"),
        ("native-crash", "bb", 2, "kubernetes", "kubectl cordon"),
        ("gpu-hardware", "bb", 1, "docker", "GPU 6 on b"),
        ("network", "abc", 3, "slurm", None),
        ("exception", "bbb", 2, "slurm", None),
        ("native-crash", "bbb", 1, "slurm", None),
    ],
)
def test_a_node_or_gpu_that_keeps_failing_first_is_named(family, hosts, nodes, tag, said):
    notes = repeat_offender([failure(family, host, nodes, tag) for host in hosts], "en")

    assert [said in note for note in notes] == [True] * bool(said)


CHECKPOINTING = """
    torch, steps = fw, int(sys.argv[1])
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1)
    start = 0
    if os.path.exists("last.pt"):
        start, state = torch.load("last.pt")
        model.load_state_dict(state)
    open(f"pid{rank}.{os.environ['TORCHELASTIC_RESTART_COUNT']}", "w").write(str(os.getpid()))
    for step in range(start, steps):
        if step % 5 == 4:  # so that training cannot finish before the last kill
            wait_for(f"allowed{step // 5}")
        x = torch.randn(4, 8, generator=torch.Generator().manual_seed(step * 2 + rank))
        model.zero_grad()
        (model(x) - x.sum(1, keepdim=True)).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= 0.001 * parameter.grad
        if rank == 0 and step % 3 == 2:
            torch.save((step + 1, model.state_dict()), "next.pt")
            os.replace("next.pt", "last.pt")
    if rank == 0:
        print(model.weight.tolist())
"""


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_a_hundred_random_kills_end_at_the_weights_of_an_undisturbed_run(jobs):
    kills, chance = 100, random.Random(7)
    command = ("run", "--nproc-per-node=2", "--preload=torch", f"--max-restarts={kills}")
    command += (jobs.script(CHECKPOINTING, "torch"), 5 * kills + 5)
    job = jobs.start(*command)
    for kill in range(kills):
        pid = jobs.folder / f"pid{chance.randrange(2)}.{kill}"
        wait_until(lambda pid=pid: (pid.exists() and pid.read_text()) or job.process.poll() is not None, pid.name)
        assert pid.exists(), job.err[-3000:]
        (jobs.folder / f"allowed{kill}").touch()
        time.sleep(chance.uniform(0, 0.03))
        os.kill(int(pid.read_text()), signal.SIGKILL)
    wait_until((jobs.folder / f"pid0.{kills}").exists, "the last attempt")
    (jobs.folder / f"allowed{kills}").touch()
    assert job.wait().code == 0 and f"restart {kills} of {kills}" in job.err
    assert jobs.survivors() == []

    (jobs.folder / "last.pt").unlink()
    assert job.out == jobs.run(*command).out != ""
