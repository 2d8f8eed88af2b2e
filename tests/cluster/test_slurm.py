"""Two nodes under real Slurm."""

import os
import sys

import pytest

from cluster.machines import Network
from cluster.slurm import Slurm
from jobs import FIRSTFAULT, Jobs, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.root]

SRUN = ("srun", "--nodes=2")


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    jobs = Jobs(tmp_path_factory.mktemp("slurm"))
    made = Network(jobs)
    yield made
    made.close()
    assert jobs.clean_up() == []


@pytest.fixture(scope="module")
def cluster(network):
    made = Slurm(network)
    yield made
    made.close()


@pytest.fixture
def slurm(cluster, network):
    yield cluster
    cluster.ask("scancel", "--user=root")
    cluster.wait_until(cluster.is_idle, "the jobs to end")
    for link in network.jobs.folder.glob("ready*"):
        link.unlink()


@pytest.mark.parametrize("dialect", ["run", "paddle"])
def test_srun_needs_no_address_port_or_rank(slurm, network, dialect):
    script = network.script(
        "print(rank, os.uname().nodename, os.getenv('WORLD_SIZE', os.getenv('PADDLE_TRAINERS_NUM')))"
    )
    flags = ("--log_dir=",) if dialect == "paddle" else ()

    step = slurm.spawn(*SRUN, *FIRSTFAULT, dialect, "--nproc_per_node=2", *flags, script).wait()

    assert step.code == 0, step.err
    assert sorted(step.out.splitlines()) == ["0 node-a 4", "1 node-a 4", "2 node-b 4", "3 node-b 4"]


def test_explicit_flags_win_over_slurms_variables(slurm, network):
    script = network.script("print(os.environ['WORLD_SIZE'], os.environ['MASTER_ADDR'], os.environ['MASTER_PORT'])")

    given = slurm.spawn(*SRUN, *FIRSTFAULT, "run", "--master-addr=node-a", "--master-port=1234", script).wait()
    apart = slurm.spawn(*SRUN, *FIRSTFAULT, "run", "--nnodes=1", script).wait()

    assert given.out.splitlines() == ["2 node-a 1234"] * 2, given.err
    assert [line.split()[0] for line in apart.out.splitlines()] == ["1", "1"]


WORLD = "print(os.getenv('WORLD_SIZE', os.getenv('PADDLE_TRAINERS_NUM')))"


def in_a_script(slurm, line, *command):
    """`$@` in that line of shell is the command."""
    return slurm.spawn(*SRUN, "sh", "-c", f"{line}; exit $?", "sh", *FIRSTFAULT, *command).wait()


@pytest.mark.parametrize("dialect", ["run", "paddle"])
def test_a_script_may_run_a_job_on_one_task_alone(slurm, network, dialect):
    line = 'if [ $SLURM_PROCID = 0 ]; then "$@"; fi'

    step = in_a_script(slurm, line, dialect, "--nproc_per_node=1", network.script(WORLD))

    assert (step.code, step.out) == (0, "1\n"), step.err
    assert "add --nnodes 2" in step.err


@pytest.mark.parametrize("dialect", ["run", "paddle"])
@pytest.mark.parametrize(("line", "flags"), [('"$@"', ["--nnodes=2"]), ('exec "$@"', [])])
def test_a_script_spans_the_step_by_nnodes_or_exec(slurm, network, dialect, line, flags):
    step = in_a_script(slurm, line, dialect, "--nproc_per_node=1", *flags, network.script(WORLD))

    assert (step.code, step.out) == (0, "2\n2\n"), step.err
    assert "this node only" not in step.err


def test_a_command_that_names_its_own_place_keeps_torchruns_port(slurm, network):
    script = network.script("print(os.environ['MASTER_PORT'])")
    line = f'"$@" --node-rank=$SLURM_PROCID {script}'

    step = in_a_script(slurm, line, "run", "--nnodes=2", "--master-addr=node-a")

    assert (step.code, step.out) == (0, "29500\n29500\n"), step.err


@pytest.mark.parametrize("dialect", ["run", "paddle"])
def test_with_more_tasks_than_nodes_each_runs_alone(slurm, network, dialect):
    command = (*FIRSTFAULT, dialect, "--nproc_per_node=1", network.script(WORLD))

    step = slurm.spawn(*SRUN, "--ntasks-per-node=2", *command).wait()

    assert (step.code, step.out.split()) == (0, ["1"] * 4), step.err
    assert "--ntasks-per-node=1" in step.err


def test_a_job_that_is_handed_to_torchrun_still_spans_the_step(slurm, network):
    step = slurm.spawn(*SRUN, *FIRSTFAULT, "run", "--event-log-handler=console", network.script(WORLD)).wait()

    assert (step.code, step.out) == (0, "2\n2\n"), step.err


def test_check_spans_the_step(slurm):
    step = slurm.spawn(*SRUN, *FIRSTFAULT, "check", "--framework=torch").wait()

    assert "the same on 2 nodes" in step.out, step.out + step.err


def running_job(slurm, network):
    log = network.jobs.folder / "job.log"
    command = f"srun {sys.executable} -m firstfault run {network.script('ready(); time.sleep(600)')}"
    job = slurm.ask("sbatch", "--parsable", "--nodes=2", "--time=10", f"--output={log}", f"--wrap={command}")
    wait_until(lambda: all(os.path.lexists(network.jobs.folder / f"ready{rank}") for rank in (0, 1)), "the ranks")
    return job


def ending(slurm, network, job):
    slurm.wait_until(lambda: not slurm.ask("squeue", "--noheader", f"--jobs={job}"), "the job to end")
    cause = network.switch.verdict(f".firstfault/slurm-{job}.0")["cause"]
    return cause["id"], cause["confidence"]


def test_preemption_is_named(slurm, network):
    job = running_job(slurm, network)

    slurm.ask("sbatch", "--partition=urgent", "--nodes=2", "--wrap=true")

    assert ending(slurm, network, job) == ("killed.preempted", "confirmed")


def test_time_limit_is_named(slurm, network):
    job = running_job(slurm, network)

    slurm.ask("scontrol", "update", f"job={job}", "EndTime=now+1")

    assert ending(slurm, network, job) == ("killed.time-limit", "confirmed")
    assert "time limit" in (network.jobs.folder / "job.log").read_text()


def test_scancel_is_named(slurm, network):
    job = running_job(slurm, network)

    slurm.ask("scancel", job)

    assert ending(slurm, network, job)[0] == "killed.cancelled"


def test_one_watch_per_task_prints_one_verdict(slurm, network):
    script = network.script("raise KeyError('label') if os.environ['SLURM_PROCID'] == '1' else SystemExit")

    step = slurm.spawn(*SRUN, *FIRSTFAULT, "watch", "--", sys.executable, script).wait()

    assert step.code == 1
    assert step.err.count("firstfault:") == 1
    assert "on node-b raised KeyError" in step.err
