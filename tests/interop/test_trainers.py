"""Real trainers: a healthy job is measured and left as it is, and a mistake in it is found."""

import json
import re
import shutil
from pathlib import Path

import pytest

from firstfault.events.training import Steps
from firstfault.record import reading
from interop.offline import run_offline
from jobs import FIRSTFAULT

pytestmark = pytest.mark.slow

STOCK = {"run": ["torchrun"], "paddle": ["python", "-m", "paddle.distributed.launch"]}
TRAINERS = {
    "transformers": ("run", "with_transformers.py"),
    "peft": ("run", "with_transformers.py", "lora"),
    "lightning": ("run", "with_lightning.py"),
    "accelerate": ("run", "with_accelerate.py"),
    "fsdp2": ("run", "with_fsdp2.py"),
    "deepspeed": ("run", "with_deepspeed.py"),
    "fleet": ("paddle", "with_fleet.py", "dp"),
    "fleet-pipeline": ("paddle", "with_fleet.py", "pp"),
    "fleet-sharding": ("paddle", "with_fleet.py", "sharding"),
}
MISTAKES = {
    "transformers": {"id": "resume.from-scratch", "step": 1},
    "peft": {"id": "optimizer.weights-in-no-optimizer"},
    "lightning": {"id": "sampling.same-data-on-ranks", "step": 1},
    "accelerate": {"id": "replicas.forward-bypasses-wrapper", "step": 1},
    "fsdp2": {"id": "numerics.loss-turned-nan", "step": 12, "rank": 1},
    "deepspeed": {"id": "sampling.same-data-on-ranks", "step": 1},
    "fleet": {"id": "slow.loader"},
    "fleet-pipeline": {"id": "optimizer.rate-is-zero", "step": 5},
    "fleet-sharding": {"id": "optimizer.never-cleared"},
}
DEBUG_LINE = re.compile(r"firstfault\[\d+\] .*\n")


@pytest.fixture(autouse=True)
def programs(jobs):
    shutil.copytree(Path(__file__).parent / "trainers", jobs.folder, dirs_exist_ok=True)


def train(jobs, trainer, name, *flags):
    """Returns what the job printed, without our debug log."""
    dialect, script, *arguments = TRAINERS[trainer]
    launcher = STOCK[dialect] if name == "stock" else [*FIRSTFAULT, dialect, "--run-dir", "run"]
    command = [*launcher, "--nproc_per_node", 2, *flags, script, name, *arguments]
    job = run_offline(jobs, command, {"FIRSTFAULT_LOG": "debug"})
    assert job.code == 0, job.out + job.err
    assert "gave up" not in job.err
    return job.out + DEBUG_LINE.sub("", job.err)


def outcomes(jobs, name):
    return [json.loads((jobs.folder / f"{name}-{rank}.json").read_text()) for rank in range(2)]


def words(output):
    """Lines differ in their times, and two ranks may cut into each other's."""
    return set(re.findall(r"[A-Za-z]{2,}", output))


def curve(values):
    return [(step, pytest.approx(value, rel=1e-3)) for step, value in enumerate(values, 1)]


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_healthy_job_gets_its_step_clock_and_trains_as_under_the_stock_launcher(jobs, trainer):
    stock, ours = train(jobs, trainer, "stock"), train(jobs, trainer, "ours")

    assert outcomes(jobs, "ours") == outcomes(jobs, "stock")
    assert words(ours) <= words(stock) | {"ours"}  # Lightning may quote its command line
    verdict = jobs.verdict("run")
    assert (verdict["status"], verdict["findings"]) == ("ok", [])
    clocks = {event.rank: event for event in reading.load(jobs.folder / "run") if isinstance(event, Steps)}
    for rank, outcome in enumerate(outcomes(jobs, "ours")):
        has_loss = (trainer, rank) != ("fleet-pipeline", 0)  # only the last stage computes it
        assert clocks[rank].count == len(outcome["rates"]) == 40
        assert list(clocks[rank].rates) == curve(outcome["rates"])
        assert list(clocks[rank].losses) == curve(outcome["losses"] if has_loss else [])


@pytest.mark.parametrize("trainer", TRAINERS)
def test_a_mistake_is_found_at_its_line(jobs, trainer):
    expected, script = MISTAKES[trainer], TRAINERS[trainer][1]
    restarts = ["--max-restarts", 1] if expected["id"].startswith("resume.") else []

    output = train(jobs, trainer, "mistake", *restarts)

    [finding] = jobs.verdict("run")["findings"]
    assert {key: finding[key] for key in expected} == expected
    assert output.count(f"firstfault: finding {expected['id']}") == 1
    assert Path(finding["location"]["file"]).name == script
    assert "# FAULT" in (jobs.folder / script).read_text().splitlines()[finding["location"]["line"] - 1]
