"""A job that does not assemble says why."""

import json
import sys

import pytest

from cluster.machines import codes, fault, headline, same_headline
from versions import needs_torch

pytestmark = [pytest.mark.slow, pytest.mark.root]

SHOWS = "import json\nprint(json.dumps(dict(os.environ)))"
LISTENS = "import socket, time; s = socket.create_server(('', 29500)); print('up', flush=True); time.sleep(600)"
STRAYS = """
import socket, time
def connect():
    while True:
        try:
            return socket.create_connection(("node-a", 29500))
        except OSError:
            time.sleep(0.05)
silent = connect()
for junk in (b"x" * 200000, b"GET / HTTP/1.0\\n\\n", bytes(range(256))):
    with connect() as stray:
        try:
            stray.sendall(junk)
        except ConnectionError:
            pass
print("all sent", flush=True)
time.sleep(600)
"""


def test_nodes_of_different_sizes_get_consecutive_ranks(network):
    script = network.script(SHOWS)
    launchers = [network.static(node, script, ranks=ranks) for node, ranks in enumerate((2, 1, 3))]

    assert codes(launchers) == [0, 0, 0]
    seen = [json.loads(line) for launcher in launchers for line in launcher.out.splitlines()]
    names = ("RANK", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    places = sorted("".join(env[name] for name in names) for env in seen)
    assert places == ["0002", "1012", "2101", "3203", "4213", "5223"]
    shared = {(env["WORLD_SIZE"], env["GROUP_WORLD_SIZE"], env["MASTER_ADDR"], env["MASTER_PORT"]) for env in seen}
    assert shared == {("6", "3", "node-a", "29500")}


def test_node_that_never_arrives_is_named_while_waiting_and_at_the_end(network):
    script = network.script("ready()")
    launchers = [network.static(node, script, "--join-timeout", 8) for node in (0, 2)]

    assert codes(launchers) == [1, 1]
    for launcher in launchers:
        assert "2 of 3 nodes arrived (node-a, node-c); missing: node 1" in launcher.err.partition("did not")[0]
        assert "node 1 did not arrive" in headline(launcher)
    assert fault(network.nodes[2].verdict())[0] == "rendezvous.node-absent"


def test_follower_without_an_address_is_told_that_it_dials_itself(network):
    launcher = network.nodes[1].start("run", "--nnodes=2", "--node-rank=1", "--rdzv-conf=timeout=1", network.script(""))

    assert "nothing answered at 127.0.0.1:29500" in headline(launcher)
    assert "That address is this machine itself" in launcher.err


def test_nodes_that_disagree_on_the_size_both_say_so(network):
    script = network.script("")
    launchers = [network.static(0, script, "--join-timeout=8", nodes=2), network.static(1, script, nodes=3)]

    assert "node-a: --nnodes 2, node-b: --nnodes 3" in same_headline(launchers)


def test_forgotten_node_rank_is_found_although_both_nodes_lead(network):
    arguments = ("run", "--nnodes", 2, "--master-addr", "node-a", network.script(""))
    first, second = (node.start(*arguments) for node in network.nodes[:2])

    assert "node-a and node-b both claim to be node 0" in headline(second)
    assert codes([network.nodes[1].start(*arguments[:-1], "--node-rank=1", arguments[-1]), first]) == [0, 0]


def test_port_in_use_is_named(network):
    leader = network.nodes[0]
    leader.spawn(sys.executable, "-c", LISTENS).wait_for_text("up")

    assert "port 29500, where the nodes meet, is in use on node-a" in headline(network.static(0, network.script("")))
    leader.kill()


def test_strays_and_another_jobs_node_are_sent_away_without_harm(network):
    script = network.script("")
    leader = network.static(0, script, nodes=2)

    network.switch.spawn(sys.executable, "-c", STRAYS).wait_for_text("all sent")
    assert "belongs to another job" in headline(network.static(1, script, nodes=2, env={"FIRSTFAULT_TOKEN": "other"}))

    assert codes([network.static(1, script, nodes=2), leader]) == [0, 0]


def test_loopback_interface_is_named_when_gloo_cannot_connect(network):
    script = network.script("dist.barrier()", "torch")
    launchers = [network.static(node, script, nodes=2, env={"GLOO_SOCKET_IFNAME": "lo"}) for node in range(2)]

    assert "GLOO_SOCKET_IFNAME=lo on node-" in same_headline(launchers)
    assert "GLOO_SOCKET_IFNAME=lo is loopback; eth0 reaches the other nodes" in launchers[1].err


def test_node_that_cannot_start_its_ranks_tells_the_others_why(network):
    (network.nodes[1].folder / "log").write_text("a file, where a folder is needed")
    arguments = ("paddle", "--ips=10.77.0.1,10.77.0.2", network.script("time.sleep(600)"))

    assert "node-b could not start its ranks: --log_dir" in same_headline(
        [node.start(*arguments) for node in network.nodes[:2]]
    )


@needs_torch(2, 3, why="a list of spare nodes")
def test_c10d_says_who_has_arrived_and_sends_a_spare_node_home(network, jobs):
    flags = ("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=node-a")
    arguments = ("run", *flags, network.script("print(os.environ['MASTER_ADDR'])\nready()\nwait_for('finish')"))
    a, b, c = network.nodes

    first = a.start(*arguments)
    first.wait_for_text("1 of 2 nodes arrived (10.77.0.1)")
    second = b.start(*arguments)
    second.ready(0, 1)
    spare = c.start(*arguments)
    spare.wait_for_text("the job is full")
    (jobs.folder / "finish").touch()

    assert codes([first, second, spare]) == [0, 0, 0]
    assert first.out == second.out == "10.77.0.1\n"
    assert "not needed" in spare.err


def test_rendezvous_that_keeps_the_gil_while_it_connects_is_not_left_behind(network, jobs):
    """As that of torch 1 does."""
    (package := jobs.folder / "site/torch/distributed/elastic/rendezvous").mkdir(parents=True)
    (jobs.folder / "site/torch/__init__.py").touch()
    (jobs.folder / "site/torch/distributed/__init__.py").write_text("TCPStore = object")
    (package / "__init__.py").write_text(
        "import ctypes, types\nRendezvousConnectionError = OSError\n"
        "RendezvousParameters = lambda *_, **__: ctypes.PyDLL(None).sleep(600)\n"
        "registry = types.SimpleNamespace(get_rendezvous_handler=None)\n"
    )
    flags = ("--nnodes=2", "--join-timeout=1", "--rdzv-backend=c10d", "--rdzv-endpoint=node-b")

    launcher = network.nodes[0].start("run", *flags, network.script(""), env={"PYTHONPATH": str(jobs.folder / "site")})

    assert "nothing answered at node-b" in headline(launcher)
    assert network.nodes[0].processes() == []


def test_rendezvous_that_cannot_work_is_explained(network):
    script, (a, b, c) = network.script(""), network.nodes
    a.spawn(sys.executable, "-c", LISTENS).wait_for_text("up")
    flags = ("run", "--nnodes=2", "--join-timeout=1", "--rdzv-endpoint=node-a:29500")

    taken = a.start(*flags, "--rdzv-backend=c10d", script)
    unknown = b.start(*flags, "--rdzv-backend=zookeeper", script)
    silent = c.start(*flags, "--rdzv-backend=c10d", "--rdzv-endpoint=node-b", script)

    assert "port 29500, where the nodes meet, is in use" in headline(taken)
    assert "zookeeper" in headline(unknown)
    assert "nothing answered at node-b:29400" in headline(silent)
    a.kill()
