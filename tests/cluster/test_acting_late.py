"""Trouble on one node, or between nodes, costs the others nothing that the stock launchers would have let them keep."""

import signal
import time

import pytest

from cluster.machines import codes, fault, headline, same_headline
from jobs import find_python

pytestmark = [pytest.mark.slow, pytest.mark.root]

WORKS = """
ready()
while not os.path.exists("finish"):
    print("step", flush=True)
    time.sleep(0.1)
open(f"finished{rank}", "w").close()
"""
REDUCES = """
finished = fw.zeros(1)
ready()
while not finished:
    finished += os.path.exists("finish")
    dist.all_reduce(finished)
    time.sleep(0.05)
dist.destroy_process_group()
"""
WAYS = {
    "static": ("run", "--master-addr=node-a", "--node-rank={}"),
    "c10d": ("run", "--rdzv-backend=c10d", "--rdzv-endpoint=node-a:29500"),
    "paddle": ("paddle", "--master=10.77.0.1:29500", "--rank={}"),
}


def start(network, way, node, script, *flags, nodes=2, rank=None, **options):
    words = (word.format(node if rank is None else rank) for word in WAYS[way])
    return network.nodes[node].start(*words, f"--nnodes={nodes}", *flags, script, **options)


@pytest.mark.parametrize("rule", ["drop", "meta l4proto tcp reject"])
def test_an_outage_is_reported_and_the_job_that_waited_it_out_succeeds(network, jobs, rule):
    launchers = network.launch('ready()\nwait_for("finish")', nodes=2)
    launchers[0].ready(0, 1)

    network.nodes[1].cut_off(rule)
    launchers[0].wait_for_text("no word from node 1 (node-b)")
    network.nodes[1].reconnect()
    launchers[0].wait_for_text("node 1 (node-b) answers again")
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 0]


def test_a_hang_timeout_ends_both_sides_of_a_partition(network):
    launchers = network.launch(REDUCES, "--hang-timeout=8", framework="torch", nodes=2)
    launchers[0].ready(0, 1)

    network.nodes[1].cut_off()

    assert codes(launchers) == [1, 1]
    assert fault(network.nodes[0].verdict()) == ("network.node-cut-off", None, "node-b")


@pytest.mark.parametrize("done", [0, 1])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["drained", "killed"])
def test_a_node_whose_ranks_have_succeeded_may_go_away(network, jobs, done, number):
    launchers = network.launch(f"rank == {done} and sys.exit(ready())\nready()\nwait_for('finish')", nodes=3)
    launchers[0].ready(0, 1, 2)
    time.sleep(3)  # for the others to read of its success

    network.nodes[done].kill() if number == signal.SIGKILL else network.nodes[done].send(number)
    launchers.pop(done).wait()
    time.sleep(6)  # past the time in which a loss would be noticed
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 0]
    assert [launcher.err for launcher in launchers] == ["", ""]


@pytest.mark.parametrize("failing", [0, 1])
def test_ranks_that_still_work_finish_after_the_verdict_on_another_node(network, jobs, failing):
    launchers = network.launch(f"rank == {failing} and (wait_for('ready{1 - failing}'), sys.exit(7))\n{WORKS}", nodes=2)
    other = launchers[1 - failing]

    assert launchers[failing].wait().code == 7
    other.wait_for_text("the ranks here go on")
    assert f"firstfault: rank {failing} on" in other.err
    (jobs.folder / "finish").touch()

    assert (other.wait().code, (jobs.folder / f"finished{1 - failing}").exists()) == (7, True)
    assert fault(network.nodes[1 - failing].verdict())[1] == failing


def test_ranks_that_wait_for_a_node_that_has_failed_are_stopped_without_the_linger_timeout(network):
    body = "import torch.distributed as dist\nsys.exit(7) if rank else dist.init_process_group('gloo')"

    assert codes(network.launch(body, "--linger-timeout=3000", nodes=2)) == [7, 7]


def test_a_rank_that_lingers_is_stopped_for_ranks_that_wait_on_another_node(network, jobs):
    body = """
    if rank == 1:
        threading.Thread(target=time.sleep, args=(600,)).start()
        raise KeyError("label")
    dist.barrier()
    """
    launchers = network.launch(body, framework="torch", nodes=2)

    assert "rank 1 on node-b raised KeyError" in same_headline(launchers)


@pytest.mark.parametrize("way", WAYS)
def test_the_endpoint_is_the_only_port_that_the_verdict_needs(network, way):
    for node in network.nodes[:2]:
        node.cut_off("tcp sport > 29500 tcp dport > 29500 drop")
    script = network.script("{}['label'] if os.uname().nodename == 'node-b' else time.sleep(600)")

    launchers = [start(network, way, node, script) for node in range(2)]

    assert "on node-b raised KeyError" in same_headline(launchers)


@pytest.mark.parametrize("way", WAYS)
def test_strays_do_not_disturb_a_job_that_waits(network, way):
    script = network.script("print(os.environ.get('WORLD_SIZE') or os.environ['PADDLE_TRAINERS_NUM'])")
    first = start(network, way, 0, script)
    first.wait_for_text("1 of 2 nodes arrived")

    brief = "--join-timeout=8"
    larger = start(network, way, 2, script, brief, nodes=3)
    foreign = start(network, way, 2, script, brief, rank=1, env={"FIRSTFAULT_TOKEN": "another"})
    assert codes([larger, foreign]) == [1, 1]
    second = start(network, way, 1, script)

    assert codes([first, second]) == [0, 0]
    assert first.out == second.out == "2\n"
    if way != "c10d":  # where each of them waits in a rendezvous of its own
        assert "disagree on the size" in headline(larger) and "belongs to another job" in headline(foreign)


@pytest.mark.parametrize(("flags", "shared"), [((), False), (("--rdzv-id=one-job",), True)], ids=["no-id", "one-id"])
def test_nodes_with_different_scripts_share_evidence_only_under_one_id(network, jobs, flags, shared):
    private = jobs.folder / jobs.script(
        f"wait_for('{jobs.folder}/ready1')\nraise KeyError('row 4711')", name="other.py"
    )
    ours = start(network, "static", 0, private, *flags)
    theirs = start(network, "static", 1, network.script(WORKS), *flags)

    assert "row 4711" in headline(ours)
    (jobs.folder / "finish").touch()

    assert theirs.wait().code == int(shared)
    stored = b"".join(path.read_bytes() for path in network.nodes[1].folder.rglob("*") if path.is_file())
    assert ("row 4711" in theirs.err, b"row 4711" in stored) == (shared, shared)


def test_a_static_job_whose_python_has_no_torch_leaves_the_port_to_rank_0(network):
    body = """
    import socket
    if rank == 0:
        listener = socket.create_server(("", int(os.environ["MASTER_PORT"])))
        ready()
    wait_for("ready0")
    {}["label"] if rank else time.sleep(600)
    """
    launchers = network.launch(body, "--python", find_python("3.13"), "--max-restarts=0", nodes=2)

    assert "rank 1 on node-b raised KeyError" in same_headline(launchers)


def test_ranks_on_all_nodes_find_a_fresh_store_at_the_masters_port_in_each_attempt(network):
    body = """
    import datetime, torch.distributed as dist
    store = dist.TCPStore("node-a", 29500, 1, False, datetime.timedelta(seconds=60), False)
    print(store.add(f"starts{rank}", 1))
    store.set(f"up{rank}", "yes"), store.get(f"up{1 - rank}")
    sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
    """
    launchers = network.launch(body, "--max-restarts=1", nodes=2)

    assert codes(launchers) == [0, 0]
    assert [launcher.out for launcher in launchers] == ["1\n1\n"] * 2
