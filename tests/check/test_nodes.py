"""Several nodes, each in network and host-name namespaces of its own, joined by a bridge that leads nowhere else."""

import pytest

from check.checking import CPU_TORCH, only, package, result, sabotaged
from firstfault.check import nodes
from jobs import FIRSTFAULT, need


class Network:
    def __init__(self, jobs):
        need("unshare", "nsenter", "ip", "nft", "tc")
        self._jobs, self._count = jobs, 0
        jobs.env.pop("GLOO_SOCKET_IFNAME")
        (jobs.folder / "hosts").write_text("127.0.0.1 localhost\n10.9.0.1 node0\n127.0.1.1 node1 node2\n")
        self._switch = jobs.spawn(
            ["unshare", "--net", "sh", "-c", "ip link add br0 up type bridge; echo up; exec sleep 900"]
        )
        self._switch.wait_for_text("up")

    def check(self, *flags, setup="true", env=None):
        """The next node, at 10.9.0.1 for node0 and so on, which runs `setup` and then the check."""
        n, self._count = self._count, self._count + 1
        script = f"""set -e; hostname node{n}; mount --bind hosts /etc/hosts; ip link set lo up
            ip link add eth0 type veth peer name port{n} netns {self._switch.pid}
            nsenter --net --target {self._switch.pid} ip link set port{n} master br0 up
            ip addr add 10.9.0.{n + 1}/24 dev eth0; ip link set eth0 up; {setup}; exec "$@" """
        inside = ["unshare", "--net", "--uts", "--mount", "sh", "-c", script, "sh"]
        return self._jobs.spawn([*inside, *FIRSTFAULT, "check", "--format", "json", *flags], env)

    def torch(self, count, *flags, **more):
        meeting = "--nnodes", count, "--node-rank", self._count, "--master-addr", "10.9.0.1", "--master-port", 29500
        return self.check(*meeting, *flags, **more)


@pytest.fixture
def network(jobs):
    return Network(jobs)


def real(test):
    return pytest.mark.root(pytest.mark.slow(test))


@real
def test_two_healthy_nodes_pass_with_paddle_and_a_size_that_differs(network):
    started = [network.check("--nnodes", 2, "--master", "10.9.0.1:8090", "--nproc_per_node", n) for n in (1, 2)]
    for items in map(result, started):
        assert [item for item in items if item["status"] == "fail"] == []
        assert "paddle 3" in only(items, "versions", status="pass")["summary"]
        assert "3 ranks on 2 nodes" in only(items, "all-reduce", status="pass")["summary"]


@real
def test_every_node_names_the_rank_and_host_that_crashed(jobs, network):
    env = sabotaged(jobs, "dist.all_reduce = lambda _: ctypes.string_at(0)")
    for items in map(result, [network.torch(2), network.torch(2, env=env)]):
        item = only(items, "all-reduce", status="fail")
        assert (item["id"], item["rank"], item["hosts"]) == ("native-crash.segfault", 1, ["node1"])


@real
def test_every_node_learns_of_a_broken_import_a_small_shm_and_versions_that_differ(jobs, network):
    sources = CPU_TORCH.format("2.3.0"), CPU_TORCH.format("2.4.1"), "import ctypes; ctypes.string_at(0)"
    setups = "true", "mount -t tmpfs -o size=64m tmpfs /dev/shm", "true"
    started = [
        network.torch(3, setup=setup, env=package(jobs, "torch", source, f"site{n}"))
        for n, (source, setup) in enumerate(zip(sources, setups, strict=True))
    ]
    first, *others = map(result, started)

    assert only(first, "import", status="fail", id="native-crash.segfault")["hosts"] == ["node2"]
    assert only(first, "shm", status="warn")["hosts"] == ["node1"]
    for items in (first, *others):
        assert only(items, "versions", status="warn")["summary"] == "torch differs: 2.3.0 on node0; 2.4.1 on node1"
        assert only(items, "all-reduce")["status"] == "skip"


@real
def test_every_node_names_the_pair_that_a_firewall_parts(jobs, network):
    env = package(jobs, "torch", CPU_TORCH.format("2.4.1"))
    wall = "nft 'add table ip t; add chain ip t c { type filter hook input priority 0; }; add rule ip t c {}'"
    wall = wall.replace("{}", "ip saddr 10.9.0.2 tcp flags == syn reject with tcp reset")
    for items in map(result, [network.torch(3, setup=setup, env=env) for setup in ("true", "true", wall)]):
        item = only(items, "links", status="fail", id="network.peer-unreachable")
        assert item["summary"].startswith("node1 cannot reach node2 at 10.9.0.3")


@real
def test_under_slurm_no_address_is_needed_and_loopback_as_the_interface_is_found(jobs, network):
    step = {"JOB_ID": 77, "STEP_ID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2, "STEP_NODELIST": "node[0-1]"}
    env = package(jobs, "torch", CPU_TORCH.format("2.4.1")) | {"GLOO_SOCKET_IFNAME": "lo"}
    env |= {f"SLURM_{name}": str(value) for name, value in step.items()}
    as_srun = "export SLURM_TASK_PID=$$ SLURM_PROCID={0} SLURM_NODEID={0}"
    started = [network.check("--framework", "torch", setup=as_srun.format(n), env=env) for n in "01"]
    for items in map(result, started):
        assert "loopback" in only(items, "interfaces", status="warn", hosts=[])["summary"]
        assert only(items, "links", status="fail")["hosts"] == ["node0", "node1"]


@real
def test_the_node_on_a_slow_line_is_named(jobs, network):
    env = package(jobs, "torch", CPU_TORCH.format("2.4.1"))
    slow = "tc qdisc add dev eth0 root tbf rate 8mbit burst 32k latency 50ms"
    for items in map(result, [network.torch(3, setup=setup, env=env) for setup in ("true", slow, "true")]):
        assert only(items, "links", hosts=["node1"])["id"] == "network.slow-link"


@real
def test_a_node_that_never_arrives_is_named(jobs, network):
    items = result(network.torch(2, "--join-timeout", 2, env=package(jobs, "torch", CPU_TORCH.format("2.4.1"))))

    item = only(items, "all-reduce", status="fail")
    assert item["id"].startswith("rendezvous.") and "node 1" in item["summary"]


def roll(count, link):
    def node(n):
        links = tuple(nodes.Link(to, *link(n, to)) for to in range(count) if to != n)
        return nodes.Node(host=f"n{n}", address="", fit=True, versions={}, problems=(), rank=n, ranks=1, links=links)

    return [node(n) for n in range(count)]


FAST, SLOW, DEAD = (2e9, ""), (1e7, ""), (0.0, "timed out")


@pytest.mark.parametrize(
    ("count", "link", "named"),
    [
        (4, lambda a, b: DEAD if 2 in (a, b) else FAST, [("fail", ("n2",))]),
        (4, lambda a, b: DEAD if b == 3 else FAST, [("fail", ("n3",))]),
        (3, lambda a, b: DEAD if {a, b} == {1, 2} else FAST, [("fail", ("n1", "n2"))]),
        (2, lambda a, b: DEAD, [("fail", ("n0", "n1"))]),
        (3, lambda a, b: SLOW if 0 in (a, b) else FAST, [("warn", ("n0",))]),
        (4, lambda a, b: SLOW if {a, b} == {1, 3} else FAST, [("warn", ("n1", "n3"))]),
        (4, lambda a, b: SLOW, []),
        (4, lambda a, b: (3.5e8, "") if a == 1 else FAST, []),
    ],
)
def test_bad_links_are_laid_to_a_node_only_if_all_of_its_own_are_bad(count, link, named):
    items = nodes.items(roll(count, link), [0], "torch", "en")
    assert [(item.status, item.hosts) for item in items if item.is_problem] == named
