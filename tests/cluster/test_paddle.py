"""Paddle's ways of running on several machines."""

import json
import re
import shlex
import sys

import pytest

from cluster.machines import codes, fault, headline, same_headline

pytestmark = [pytest.mark.slow, pytest.mark.root]

MASTER = ("--master=10.77.0.1:8090", "--nnodes=2")
DUMPS = """
import json
kept = {name: value for name, value in os.environ.items() if name.startswith(("PADDLE_", "TRAINING_", "POD_IP"))}
with open(f"seen-{os.uname().nodename}-{os.getpid()}", "w") as file:
    json.dump(kept, file)
"""
# Paddle's CPU wheel is built without the servers' tables, so the job goes as far as fleet's roles and their Gloo.
PARAMETER_SERVER = """
import paddle
from paddle.distributed import fleet
paddle.enable_static()
fleet.init(is_collective=False)
if fleet.is_server():
    time.sleep(600)
total = fleet.util.all_reduce([fleet.worker_index() + 1], "sum", "worker")
print("trainer", fleet.worker_index(), "of", fleet.worker_num(), "with", fleet.server_num(), "servers sums", total[0])
"""


def seen(jobs, *names):
    return sorted(
        tuple(json.loads(path.read_text()).get(name, "") for name in names) for path in jobs.folder.glob("seen-*")
    )


def start_two(network, *arguments):
    return [node.start("paddle", *arguments) for node in network.nodes[:2]]


def test_collective_job_on_two_nodes_has_one_verdict(network, jobs):
    body = """
    for step in range(1000):
        total = fw.ones([1])
        dist.all_reduce(total)
        assert total.item() == 2
        if (rank, step) == (1, 3):
            raise KeyError("label")  # FAULT
    """
    launchers = start_two(network, *MASTER, network.script(body, "paddle"))

    assert "rank 1 on node-b raised KeyError" in same_headline(launchers)
    assert network.nodes[0].verdict()["cause"]["location"]["line"] == jobs.marked_line()


@pytest.mark.parametrize("stock_node", [0, 1])
def test_our_node_and_one_with_paddles_launcher_meet_at_the_same_master(network, jobs, stock_node):
    flags = (*MASTER, "--nproc_per_node=2", network.script(DUMPS + "time.sleep(2)"))
    stock, ours = network.nodes[stock_node], network.nodes[1 - stock_node]

    launchers = [
        stock.spawn(sys.executable, "-m", "paddle.distributed.launch", f"--host={stock.address}", *flags),
        ours.start("paddle", *flags),
    ]

    assert codes(launchers) == [0, 0]
    assert "Paddle's own launcher" in launchers[1].err
    assert seen(jobs, "PADDLE_TRAINER_ID") == [("0",), ("1",), ("2",), ("3",)]
    assert (
        len(set(seen(jobs, "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS", "PADDLE_TRAINERS_NUM", "PADDLE_NNODES"))) == 1
    )


def test_without_a_master_the_command_for_the_others_is_printed_and_no_loopback_is_offered(network, jobs):
    first = network.nodes[0].start("paddle", "--nnodes=2", network.script(DUMPS))
    first.wait_for_text("run this on the other nodes")

    second = network.nodes[1].spawn(*shlex.split(first.err.splitlines()[0].partition("nodes: ")[2]))

    assert codes([first, second]) == [0, 0]
    ((master, endpoints),) = set(seen(jobs, "PADDLE_MASTER", "PADDLE_TRAINER_ENDPOINTS"))
    assert re.fullmatch(r"10\.77\.0\.1:\d+ 10\.77\.0\.1:\d+,10\.77\.0\.2:\d+", f"{master} {endpoints}")


def test_ips_give_the_ranks_and_ports_in_the_order_of_the_list(network, jobs):
    launchers = start_two(network, "--ips=10.77.0.2,10.77.0.1", network.script(DUMPS))

    assert codes(launchers) == [0, 0]
    assert seen(jobs, "PADDLE_TRAINER_ID", "PADDLE_CURRENT_ENDPOINT", "PADDLE_MASTER") == [
        ("0", "10.77.0.2:6070", "10.77.0.2:6070"),
        ("1", "10.77.0.1:6070", "10.77.0.2:6070"),
    ]


def test_machine_that_is_not_among_the_ips_is_node_zero_with_a_warning(network):
    launcher = network.nodes[2].start("paddle", "--ips=10.77.0.2,10.77.0.1", "--join-timeout=2", network.script(""))

    assert "so it is node 0" in launcher.wait().err


def test_max_restart_works_over_http_with_a_new_store_port(network, jobs):
    body = DUMPS + "ready() if not os.path.exists('failed') else sys.exit()\nwait_for('ready0')\n"
    body += "time.sleep(600) if rank == 0 else (open('failed', 'w'), os.abort())"

    assert codes(start_two(network, *MASTER, "--max_restart=1", network.script(body))) == [0, 0]
    assert len(set(seen(jobs, "PADDLE_MASTER"))) == 2


def test_wait_at_the_master_ends_and_says_who_is_missing(network):
    launcher = network.nodes[0].start("paddle", *MASTER, "--rank=0", "--join-timeout=1", network.script(""))

    assert "node 1 did not arrive" in headline(launcher)


def test_nodes_at_the_master_that_disagree_on_the_size_say_so(network):
    script = network.script("")
    launchers = [
        network.nodes[n].start("paddle", MASTER[0], f"--nnodes={3 + n}", "--join-timeout=8", script) for n in (0, 1)
    ]

    assert all("disagree on the size" in headline(launcher) for launcher in launchers)


def test_parameter_server_job_takes_its_roles_on_two_nodes(network):
    for node in network.nodes:  # fleet's Gloo takes no interface, only the host's name
        hosts = node.folder / "hosts"
        hosts.write_text(hosts.read_text().replace("127.0.1.1", node.address))
    roles = ("--server_num=1", "--trainer_num=1", "--shutdown-timeout=1")

    launchers = start_two(network, *MASTER, *roles, network.script(PARAMETER_SERVER))

    assert codes(launchers) == [0, 0]
    assert "trainer 1 of 2 with 2 servers sums 3" in launchers[1].out


def test_listed_roles_run_where_they_are_listed_and_servers_are_not_awaited(network, jobs):
    roles = ("--servers=10.77.0.1:7000", "--trainers=10.77.0.2:7001,10.77.0.2:7002", "--shutdown-timeout=1")
    script = network.script(
        DUMPS + "(ready(), time.sleep(600)) if os.environ['PADDLE_ROLE'] == 'PSERVER' else wait_for('ready0')"
    )

    launchers = start_two(network, *roles, script)

    assert codes(launchers) == [0, 0]
    assert seen(jobs, "TRAINING_ROLE", "POD_IP", "PADDLE_PORT", "PADDLE_TRAINER_ID", "PADDLE_GLOO_HTTP_ENDPOINT") == [
        ("PSERVER", "10.77.0.1", "7000", "", "10.77.0.1:6767"),
        ("TRAINER", "10.77.0.2", "7001", "0", "10.77.0.1:6767"),
        ("TRAINER", "10.77.0.2", "7002", "1", "10.77.0.1:6767"),
    ]
    assert (network.nodes[0].folder / "log/serverlog.0").exists()
    assert "correct /etc/hosts" in launchers[0].err


def test_server_that_crashes_is_the_first_fault(network):
    roles = ("--servers=10.77.0.1:7000", "--trainers=10.77.0.2:7001")
    script = network.script("ctypes.string_at(0) if os.environ['PADDLE_ROLE'] == 'PSERVER' else time.sleep(600)")

    assert codes(start_two(network, *roles, script)) == [139, 139]
    assert fault(network.nodes[1].verdict()) == ("native-crash.segfault", 1, "node-a")


def test_rpc_workers_find_each_other_through_paddles_store(network):
    body = """
    from paddle.distributed.rpc import rpc
    try:
        rpc.init_rpc(f"worker{rank}")
    except AttributeError:  # the CPU wheel is built without the transport, which comes after the workers have met
        pass
    print("workers at", *(worker.ip for worker in rpc._exchange_all_service_infos(2)))
    ready(), wait_for(f"ready{1 - rank}")
    """
    launchers = start_two(network, *MASTER, "--run_mode=rpc", network.script(body))

    assert codes(launchers) == [0, 0]
    assert "workers at 10.77.0.1 10.77.0.2" in launchers[0].out
    assert (network.nodes[1].folder / "log/workerlog.1").exists()
