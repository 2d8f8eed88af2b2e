"""Findings in a job of several nodes."""

import sys
import time

import pytest

from cluster.conftest import network  # noqa: F401
from cluster.machines import codes
from firstfault.cluster import training
from firstfault.cluster.api import Membership
from firstfault.cluster.channel import Channel
from firstfault.cluster.exchange import Exchange
from firstfault.cluster.messages import Node
from firstfault.cluster.stores.folder import FolderStore
from firstfault.events.training import Finding, Steps
from jobs import FIRSTFAULT, need, wait_until
from training_driver import ANNOUNCED, DRIVER, NAN, found

SLOW = Finding(id="slow.loader", rank=2)


@pytest.fixture
def links(tmp_path, monkeypatch):
    """Of a leader, a node that forwards its readings, and one beyond those."""
    monkeypatch.setattr(training, "FORWARDING_NODES", 2)
    nodes = tuple(Node(part=str(index), address="here") for index in range(3))
    members = [Membership(nodes, index) for index in range(3)]
    exchanges = [Exchange(one, Channel(FolderStore(tmp_path), "job/", b"key"), None) for one in members]
    for exchange in exchanges:
        exchange.hurry(600)
        exchange.start(lambda: None)
    yield [training.StoreTrainingLink(*pair) for pair in zip(members, exchanges, strict=True)]
    for exchange in exchanges:
        exchange.close()


def test_the_leader_gets_each_reading_of_a_near_node_once_and_only_the_findings_of_a_far_one(links):
    leader, near, far = links
    readings, findings = [], []

    def receive():
        new, findings[:] = leader.receive((), last=False)
        readings.extend(new)
        return len(readings) >= 40 and findings

    near.expect_readings()
    for count in range(40):
        near.send([Steps(rank=1, count=count)], [Finding(id="slow.straggler")], last=False)
        far.send([Steps(rank=2, count=count)], [SLOW], last=False)
        time.sleep(0.01)
        receive()
    wait_until(receive, "the readings")
    leader.publish(findings, last=False)

    assert readings == [Steps(rank=1, count=count) for count in range(40)]
    assert wait_until(near.published, "the findings") == (SLOW,)


def test_the_leaders_own_readings_wait_for_those_that_another_node_took_at_the_same_time(links, monkeypatch):
    leader, near, _ = links
    monkeypatch.setattr(training, "_LONGEST_LAG", 600)
    monkeypatch.setattr("firstfault.cluster.exchange._MISSED_BEATS", 600)
    own, theirs = (Steps(rank=rank, time=time.time()) for rank in (0, 1))

    assert leader.receive([own], last=False) == ([], [])
    near.expect_readings()
    near.send([theirs], (), last=True)
    together = wait_until(lambda: leader.receive((), last=False)[0], "the readings")
    assert [reading.rank for reading in together] == [0, 1]


def test_a_node_whose_readings_are_not_taken_sends_its_findings_instead(links, monkeypatch):
    leader, near, _ = links
    monkeypatch.setattr(training, "_BACKLOG", 1000)

    near.send([Steps(rank=1, count=count) for count in range(100)], [SLOW], last=False)

    assert wait_until(lambda: (got := leader.receive((), last=False))[1] and got, "the finding") == ([], [SLOW])


@pytest.mark.slow
@pytest.mark.root
class TestOnMachines:
    @pytest.fixture(autouse=True)
    def _machines(self, network):  # noqa: F811
        self.network = network

    def test_a_nan_is_printed_once_on_each_node_with_its_origin(self, jobs):
        body = """
    wait_for("ready2") if rank < 2 else None
    train(500, nan_since=30 if rank == 2 else 31)
    ready()
    wait_for("seen")
    """
        launchers = self.network.launch(DRIVER + body)
        for launcher in launchers:
            launcher.wait_for_text(ANNOUNCED + "rank 2 on node-c")
        (jobs.folder / "seen").touch()

        assert codes(launchers) == [0, 0, 0]
        for launcher, node in zip(launchers, self.network.nodes, strict=True):
            assert (launcher.err.count(ANNOUNCED), launcher.err.count("the job finished, but rank 2")) == (1, 1)
            assert found(node.verdict()) == [(NAN, 2, 30)]

    @pytest.mark.parametrize("body", ["train(500, rank == 1 and 30); time.sleep(600)", "train(34, rank == 1 and 30)"])
    def test_stop_on_fails_the_job_on_every_node(self, jobs, body):
        flags = ("--stop-on=numerics", "--max-restarts=2", "--on-failure", f"echo sent >> {jobs.folder}/alerts")
        launchers = self.network.launch(f"{DRIVER}    {body}", *flags)

        assert codes(launchers) == [1, 1, 1]
        assert (jobs.folder / "alerts").read_text() == "sent\n"
        for node in self.network.nodes:
            verdict = node.verdict()
            assert (verdict["cause"]["id"], verdict["cause"]["host"], verdict["attempts"]) == (NAN, "node-b", [])

    def test_every_node_knows_the_step_at_which_a_rank_was_killed(self):
        body = "    train(5 + rank, send=False); os.kill(os.getpid(), 9) if rank == 2 else time.sleep(600)"

        assert codes(self.network.launch(DRIVER + body)) == [137, 137, 137]
        assert [node.verdict()["cause"]["step"] for node in self.network.nodes] == [8, 8, 8]

    def test_replicas_are_compared_across_nodes_when_a_short_job_ends(self):
        body = """
        model = fw.nn.parallel.DistributedDataParallel(fw.nn.Linear(4, 1))
        optimizer = fw.optim.SGD(model.parameters(), 0.1 if rank == 2 else 0.01)
        for step in range(70):
            optimizer.zero_grad()
            (model(fw.rand(2, 4)) - 1).square().mean().backward()
            optimizer.step()
        dist.destroy_process_group()
        """

        assert codes(self.network.launch(body, framework="torch")) == [0, 0, 0]
        for node in self.network.nodes:
            first = node.verdict()["findings"][0]
            assert (first["family"], first["rank"], first["host"]) == ("replicas", 2, "node-c")

    def test_tasks_that_share_a_console_print_a_finding_once(self, jobs):
        need("mpirun")
        body = """
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    train(500, nan_since=31 - rank)
    wait_for("seen")
    """
        watch = (*FIRSTFAULT, "watch", "--run-dir=run", "--", sys.executable, self.network.script(DRIVER + body))
        job = self.network.switch.spawn("mpirun", "--allow-run-as-root", "--oversubscribe", "-n", 2, *watch)
        job.wait_for_text(ANNOUNCED)
        (jobs.folder / "seen").touch()

        assert job.wait().code == 0
        assert (job.err.count(ANNOUNCED), job.err.count("the job finished, but rank 1")) == (1, 1)
        assert found(self.network.switch.verdict("run")) == [(NAN, 1, 30)]
