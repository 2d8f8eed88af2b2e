"""Three machines, no shared file system unless a test says so, and something goes wrong."""

import json
import os
import signal
import time

import pytest

from cluster.machines import codes, fault, same_headline
from jobs import need, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.root]

WAITS = "ready()\ntime.sleep(600)"
WORKS = """
ready()
while not os.path.exists("finish"):
    print("step", flush=True)
    time.sleep(0.1)
"""


def test_exception_on_one_node_is_every_nodes_verdict(network, jobs):
    body = """
    for step in range(10_000):
        if (rank, step) == (1, 3):
            raise KeyError("label")  # FAULT
        dist.all_reduce(fw.ones(4))
    """
    alert = ("--on-failure", f"echo sent >> {jobs.folder}/alerts")
    launchers = network.launch(body, *alert, framework="torch", env={"GLOO_SOCKET_IFNAME": ""})

    assert codes(launchers) == [1, 1, 1]
    assert "rank 1 on node-b raised KeyError" in same_headline(launchers)
    assert "we set GLOO_SOCKET_IFNAME=eth0" in launchers[0].err
    assert (jobs.folder / "alerts").read_text() == "sent\n"
    for node in network.nodes:
        verdict = node.verdict()
        assert fault(verdict)[1:] == (1, "node-b")
        assert verdict["cause"]["location"]["line"] == jobs.marked_line()
        assert verdict["other_failures"] == []


def test_crash_gives_every_node_the_culprits_exit_code(network):
    launchers = network.launch("ctypes.string_at(0) if rank == 5 else time.sleep(600)", ranks=2)

    assert codes(launchers) == [139, 139, 139]
    assert "rank 5 on node-c" in same_headline(launchers)


def test_hang_is_traced_to_the_rank_on_another_node(network, jobs):
    body = """
    for step in range(10_000):
        if (rank, step) == (2, 3):
            time.sleep(600)  # FAULT
        dist.all_reduce(fw.ones(4))
    """
    launchers = network.launch(body, "--hang-timeout", 4, framework="torch")

    assert codes(launchers) == [1, 1, 1]
    assert "rank 2 on node-c" in same_headline(launchers)
    assert all("no progress for" in launcher.err for launcher in launchers)
    for node in network.nodes:
        verdict = node.verdict()
        assert fault(verdict) == ("hang.rank-stuck", 2, "node-c")
        assert verdict["cause"]["location"]["line"] == jobs.marked_line()


def test_work_on_one_node_keeps_the_waiting_nodes_from_being_called_hung(network):
    body = """
    if rank == 2:
        for step in range(60):
            print("evaluating", step, flush=True)
            time.sleep(0.1)
        ready()
    wait_for("ready2") if rank == 2 else time.sleep(5)
    """
    launchers = network.launch(body, "--hang-timeout", 3)

    assert codes(launchers) == [0, 0, 0]
    assert not any("no progress" in launcher.err for launcher in launchers)


@pytest.mark.parametrize("victim", [2, 0])
def test_killed_node_is_named_by_those_left(network, victim):
    launchers = network.launch(WAITS)
    launchers[0].ready(0, 1, 2)

    network.nodes[victim].kill()

    left = [node for node in range(3) if node != victim]
    name = network.nodes[victim].name
    assert codes(launchers[node] for node in left) == [1, 1]
    assert f"node {victim} ({name}, rank {victim}) vanished" in same_headline(launchers[node] for node in left)
    for node in left:
        assert fault(network.nodes[node].verdict()) == ("killed.node-vanished", None, name)


@pytest.mark.parametrize("victim", [2, 0])
def test_partition_names_the_node_that_is_cut_off(network, jobs, victim):
    launchers = network.launch(WAITS, "--node-timeout", 4, "--run-dir", jobs.folder / "shared")
    launchers[0].ready(0, 1, 2)

    network.nodes[victim].cut_off()

    name = network.nodes[victim].name
    assert codes(launchers) == [1, 1, 1]
    assert f"node {victim} ({name}, rank {victim}) was cut off" in same_headline(launchers)
    assert fault(jobs.verdict("shared")) == ("network.node-cut-off", None, name)


def test_job_that_keeps_moving_outlives_a_partition(network, jobs):
    launchers = network.launch(WORKS, "--node-timeout", 2)
    launchers[0].ready(0, 1, 2)

    network.nodes[1].cut_off()
    launchers[0].wait_for_text("no word from node 1 (node-b)")
    time.sleep(3)  # past the timeout
    network.nodes[1].reconnect()
    launchers[0].wait_for_text("node 1 (node-b) answers again")
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 0, 0]


def test_frozen_launcher_does_not_end_a_job_that_stands_still(network, jobs):
    launchers = network.launch('ready()\nwait_for("finish")', "--node-timeout", 2)
    launchers[0].ready(0, 1, 2)
    leader = network.nodes[0]
    frozen = [launchers[0].pid, *leader.supervisors()]  # both, since the first wakes the second

    leader.send(signal.SIGSTOP, frozen)
    launchers[1].wait_for_text("its machine answers, but its launcher does not")
    time.sleep(3)  # past the timeout
    leader.send(signal.SIGCONT, frozen)
    launchers[1].wait_for_text("answers again")
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 0, 0]


def test_link_that_is_reset_is_made_again_so_the_job_may_stand_still_and_is_judged_whole(network, jobs):
    body = 'ready()\nwait_for("fail")\n{}["label"] if rank == 1 else time.sleep(600)'
    launchers = network.launch(body, "--node-timeout", 2)
    launchers[0].ready(0, 1, 2)

    network.nodes[1].cut_off("tcp sport 29500 reject with tcp reset")
    time.sleep(7)  # past the time at which a silent node is given up
    network.nodes[1].reconnect()
    launchers[0].wait_for_text("answers again")
    (jobs.folder / "fail").touch()

    assert "rank 1 on node-b raised KeyError" in same_headline(launchers)


def test_node_that_fails_while_it_cannot_reach_the_store_is_not_said_to_have_vanished(network, jobs):
    launchers = network.launch('ready()\nwait_for("fail") or 1 / 0 if rank else time.sleep(600)', nodes=2)
    launchers[0].ready(0, 1)

    network.nodes[1].cut_off("tcp sport 29500 reject with tcp reset")
    launchers[0].wait_for_text("no word from node 1")
    (jobs.folder / "fail").touch()

    assert codes(launchers) == [1, 1]
    assert network.nodes[0].verdict()["cause"]["confidence"] == "likely"


def test_link_that_cannot_be_made_again_costs_a_job_that_keeps_moving_nothing(network, jobs):
    launchers = network.launch(WORKS, "--node-timeout", 2)
    launchers[0].ready(0, 1, 2)

    network.nodes[1].cut_off("meta l4proto tcp reject with tcp reset")
    launchers[0].wait_for_text("no word from node 1")
    time.sleep(3)  # past the timeout
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 0, 0]


@pytest.mark.parametrize("skew", ["+60", "-60"])
def test_first_fault_is_the_same_with_a_clock_that_is_a_minute_off(network, jobs, skew):
    need("faketime")
    first, second = (1, 0) if skew == "+60" else (0, 1)
    script = network.script(f"""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    ready()
    wait_for("ready0"), wait_for("ready1"), wait_for("ready2")
    if rank == {first}:
        threading.Thread(target=lambda: (time.sleep(0.3), open("raised", "w"), time.sleep(1))).start()
        raise KeyError("first")
    wait_for("raised")
    if rank == {second}:
        raise ValueError("second")
    """)
    shared = ("--run-dir", jobs.folder / "shared")
    # libfaketime 0.9.10 breaks the clock_nanosleep behind `time.sleep` when it leaves the monotonic clock alone.
    (jobs.folder / "sitecustomize.py").write_text(
        "import select, time\ntime.sleep = lambda s: select.select([], [], [], s) and None"
    )
    skewed = {"through": ("faketime", "--exclude-monotonic", "-f", skew), "env": {"PYTHONPATH": str(jobs.folder)}}
    launchers = [network.static(node, script, *shared, **(skewed if node == 1 else {})) for node in range(3)]

    assert f"rank {first} on" in same_headline(launchers)
    verdict = jobs.verdict("shared")
    assert verdict["cause"]["rank"] == first
    assert [other["rank"] for other in verdict["other_failures"]] == [second]
    starts = [json.loads(header.read_text())["started"] for header in jobs.folder.glob("shared/*/part.json")]
    assert max(starts) - min(starts) > 50


def test_signal_to_one_node_stops_all_without_a_restart(network):
    launchers = network.launch(WAITS, "--max-restarts", 3)
    launchers[0].ready(0, 1, 2)

    os.kill(launchers[1].pid, signal.SIGTERM)

    assert "SIGTERM" in same_headline(launchers)
    assert fault(network.nodes[0].verdict()) == ("killed.told-to-stop", None, "node-b")
    assert not any("restart 1" in launcher.err for launcher in launchers)


def test_top_on_any_node_shows_all_nodes(network, jobs):
    launchers = network.launch(WORKS)
    launchers[0].ready(0, 1, 2)

    def hosts():
        shown = network.nodes[1].start("top", "--format", "json").wait()
        return [node["host"] for node in json.loads(shown.out)["nodes"] if node["ranks"][0]["state"] != "silent"]

    wait_until(lambda: hosts() == ["node-a", "node-b", "node-c"] or time.sleep(1), "all nodes in `top`", 60)
    (jobs.folder / "finish").touch()
    assert codes(launchers) == [0, 0, 0]
