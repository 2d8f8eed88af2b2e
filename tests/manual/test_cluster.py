"""The manual's commands for several machines, run as they stand on two."""

import shutil

import pytest

from cluster.machines import Network, fault
from cluster.slurm import Slurm
from jobs import Jobs
from manual.pages import ROOT, blocks, commands, in_the_text

pytestmark = [pytest.mark.slow, pytest.mark.root]

COMMANDS = [line for _, block in blocks("bash") for line in commands(block)]
COMMANDS += [command for command in in_the_text() if command.startswith("srun")]
(BATCH,) = [command for command in COMMANDS if command.startswith("sbatch")]
SETTINGS = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PET_RDZV_CONF": "last_call_timeout=1",  # or an elastic job waits half a minute for more nodes
    "SBATCH_WAIT": "1",
}


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("manual"))
    made = Network(jobs)
    for machine in (made.switch, *made.nodes):
        shutil.copytree(ROOT / "examples", machine.folder, dirs_exist_ok=True)
        (machine.folder / "train.py").write_text("print('trained')\n")
    yield made
    made.close()
    assert jobs.clean_up() == []


@pytest.fixture(scope="module")
def slurm(network):
    made = Slurm(network)
    yield made
    made.close()


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != BATCH])
def test_the_command(network, slurm, command):
    if command.startswith("firstfault"):
        lines = (command.replace("--node-rank 0", f"--node-rank {rank}") for rank in range(2))
        started = [node.spawn("sh", "-c", line, env=SETTINGS) for node, line in zip(network.nodes, lines, strict=False)]
    else:
        started = [slurm.spawn("sh", "-c", command, env=SETTINGS)]

    for job in started:
        assert job.wait().code == 0, job.out + job.err
        assert "trained" in job.out or " check" in command


def test_the_batch_script_trains_and_names_the_fault_once(network, slurm):
    batch = slurm.spawn("sh", "-c", BATCH, env=SETTINGS).wait()

    (text,) = (log.read_text() for log in network.switch.folder.glob("slurm-*.out"))
    assert batch.code == 1, text
    assert "step 40 loss" in text and "restart 2 of 2" in text
    assert text.count("What to do") == 1
    assert text.count("firstfault: rank 1 on node-b") == 2
    verdict = network.switch.verdict()
    assert (verdict["cause"]["family"], *fault(verdict)[1:]) == ("bad-index", 1, "node-b")
