"""The `resume` findings on real jobs."""

from pathlib import Path

import pytest

from cluster.conftest import network  # noqa: F401
from cluster.machines import codes
from firstfault.diagnose.training.check import Standing
from firstfault.diagnose.training.resume import ResumeCheck
from firstfault.events.training import Reading, Steps
from firstfault.record import reading

pytestmark = pytest.mark.slow

SCRATCH, NO_STATE = "resume.from-scratch", "resume.optimizer-state-lost"
CASES = {
    "resumes": None,
    "never_loads": (SCRATCH, "not_read", "last.pt"),
    "never_applies": (SCRATCH, "not_applied", "last.pt"),
    "initialises_last": (SCRATCH, "overwritten", "last.pt"),
    "builds_the_optimizer_again": (NO_STATE, "replaced", "last.pt"),
    "kills_at_the_save": (NO_STATE, "not_loaded", "last.pt"),
    "warms_up_first": None,
    "pickles_and_never_loads": (SCRATCH, "not_read", "last.pickle"),
    "rounds_with_numpy": None,
    "saves_no_checkpoint": None,
    "goes_on_to_a_student": None,
    "builds_an_optimizer_each_epoch": None,
    "distributed": None,
    "distributed_without_state": (NO_STATE, "not_loaded", "last"),
}


def judged(events, attempt):
    """As if the attempt before this one had been the job's first."""
    check, own = ResumeCheck(), [event for event in events if event.attempt == attempt and isinstance(event, Reading)]
    for event in own:
        check.add(event)
    clocks = {event.rank: event for event in own if isinstance(event, Steps)}
    assert clocks[0].count >= 40
    earlier = [event for event in events if event.attempt == attempt - 1]
    for finding in check.findings(Standing(clocks=clocks, earlier=earlier)):
        assert finding.values["saved_step"] == "40"
        reasons = {"not_read", "not_applied", "overwritten", "replaced", "not_loaded"} & finding.values.keys()
        return finding.id, *reasons, Path(finding.values["path"]).name
    return None


def test_each_guise_is_found_and_each_healthy_restart_is_let_be(jobs):
    flags = (
        "--run-dir=run",
        "--preload=torch,torch._dynamo,torch.distributed.checkpoint.state_dict",
        f"--max-restarts={2 * len(CASES)}",
    )

    job = jobs.run("run", *flags, Path(__file__).with_name("resume_program.py"), *CASES, env={"OMP_NUM_THREADS": "1"})

    assert job.code == 0, job.err
    events = reading.load(jobs.folder / "run")
    assert {case: judged(events, 2 * at + 1) for at, case in enumerate(CASES)} == CASES


def test_keys_that_do_not_match_are_named_in_the_output_and_the_verdict(jobs):
    body = """
    fw.manual_seed(1)
    net = fw.nn.Linear(16, 4)
    if again := os.path.exists("last.pt"):
        net.load_state_dict(fw.load("last.pt"), strict=False)  # FAULT
    model = fw.nn.parallel.DistributedDataParallel(net)
    optimizer = fw.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 31):
        optimizer.zero_grad()
        model(fw.randn(8, 16)).square().mean().backward()
        optimizer.step()
        if step == 20 and rank == 1:
            fw.save(model.state_dict(), "last.pt")
    dist.barrier()
    os._exit(0) if again else os.kill(os.getpid(), signal.SIGKILL)
    """
    job = jobs.launch(body, "--max-restarts=1", "--training-checks=resume", framework="torch").wait()

    (finding,) = jobs.verdict()["findings"]
    assert (job.code, finding["id"], finding["confidence"]) == (0, SCRATCH, "confirmed")
    assert f"step 20 in {jobs.folder}/last.pt" in finding["summary"]
    assert finding["location"]["line"] == jobs.marked_line()
    assert any("`module.bias`" in evidence["text"] for evidence in finding["evidence"])
    assert job.err.count(SCRATCH) >= 1


def test_paddle_resumes_with_and_then_without_the_optimizers_state(jobs):
    body = """
    open("starts", "a").write("x")
    attempt = len(open("starts").read())
    model = fw.nn.Linear(16, 4)
    optimizer = fw.optimizer.AdamW(parameters=model.parameters())
    if attempt > 1:
        model.set_state_dict(fw.load("last.pdparams"))
    if attempt == 2:
        optimizer.set_state_dict(fw.load("last.pdopt"))
    for step in range(1, 31):
        model(fw.randn([8, 16])).square().mean().backward()
        optimizer.step()
        optimizer.clear_grad()
        if step == 20:
            fw.save(model.state_dict(), "last.pdparams")
            fw.save(optimizer.state_dict(), "last.pdopt")
    if attempt < 3:
        os.kill(os.getpid(), signal.SIGKILL)
    """
    job = jobs.launch(body, "--max_restart=2", "--run-dir=run", ranks=1, framework="paddle").wait()

    (finding,) = jobs.verdict("run")["findings"]
    assert (job.code, finding["id"]) == (0, NO_STATE)
    assert "step 40" in finding["summary"] and "last.pdopt" in finding["fixes"][0]
    assert job.err.index(NO_STATE) > job.err.index("restart 2 of 2")


NEVER_LOADS = """
    import torch
    again, saves = os.path.exists("last.pt"), rank == int(os.environ["WORLD_SIZE"]) - 1
    model = torch.nn.Linear(16, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(1, 31):
        optimizer.zero_grad()
        model(torch.randn(8, 16)).square().mean().backward()
        optimizer.step()
        if step == 20 and saves:
            wait_for("ready0") if rank else None
            torch.save(model.state_dict(), "last.pt")
    if not again:
        ready()
        os.kill(os.getpid(), signal.SIGKILL) if saves else time.sleep(600)
"""


def test_a_job_that_slurm_requeued_is_compared_with_its_earlier_run(jobs):
    first = jobs.launch(NEVER_LOADS, ranks=1, env={"SLURM_JOB_ID": "7"}).wait()
    second = jobs.launch(NEVER_LOADS, ranks=1, env={"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}).wait()

    assert (first.code, second.code) == (137, 0)
    assert [finding["id"] for finding in jobs.verdict()["findings"]] == [SCRATCH]


@pytest.mark.root
def test_the_rank_that_saved_may_be_on_another_node(network):  # noqa: F811
    launchers = network.launch(NEVER_LOADS, "--max-restarts=1", "--training-checks=resume", nodes=2)

    assert codes(launchers) == [0, 0]
    for node in network.nodes[:2]:
        assert [finding["id"] for finding in node.verdict()["findings"]] == [SCRATCH]
