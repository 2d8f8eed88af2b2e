"""Restarts and changes of membership, on several machines."""

import json
import os
import signal

import pytest

from cluster.machines import codes, fault, headline, same_headline
from jobs import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.root]

# Each start of a rank leaves a file, and runs until the test says that the job may finish.
NOTES_ITS_START = """
import json
names = ("WORLD_SIZE", "PADDLE_TRAINERS_NUM")
size = next(os.environ[name] for name in names if name in os.environ)
host = os.uname().nodename
with open("starts", "a") as starts:
    starts.write(json.dumps([int(size), host, os.environ.get("TORCHELASTIC_RESTART_COUNT")]) + "\\n")
while not os.path.exists("finish"):
    if os.path.exists(f"fail-{host}"):
        os.remove(f"fail-{host}")
        raise RuntimeError("told to fail")
    time.sleep(0.05)
"""
QUICK = "last_call_timeout=3,keep_alive_interval=1,keep_alive_max_attempt=6"


def starts(jobs):
    path = jobs.folder / "starts"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def await_group(jobs, *hosts):
    """Until the latest starts are one on each of these machines, in a job of that size."""
    wanted = sorted([len(hosts), f"node-{host}"] for host in hosts)
    wait_until(lambda: sorted(start[:2] for start in starts(jobs)[-len(hosts) :]) == wanted, f"a job on {hosts}")


def test_restart_waits_until_the_old_ranks_are_gone_everywhere(network, jobs):
    body = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        signal.signal(signal.SIGTERM, signal.SIG_IGN if rank == 2 else signal.SIG_DFL)
        ready()
        wait_for("ready0"), wait_for("ready1"), wait_for("ready2")
        os.kill(os.getpid(), signal.SIGKILL) if rank == 1 else time.sleep(600)
    assert not any(os.path.exists("/proc/" + os.readlink(f"ready{old}")) for old in range(3))
    """
    launchers = network.launch(body, "--max-restarts", 1, "--shutdown-timeout", 2)

    assert codes(launchers) == [0, 0, 0]
    assert all("restart 1 of 1: rank 1 on node-b" in launcher.err for launcher in launchers)
    verdict = network.nodes[2].verdict()
    assert [attempt["status"] for attempt in verdict["attempts"]] == ["failed", "ok"]


def test_missing_module_is_not_restarted_a_second_time_on_any_node(network):
    launchers = network.launch("__import__('absent') if rank == 2 else time.sleep(600)", "--max-restarts", 5)

    assert "rank 2 on node-c cannot find the module absent" in same_headline(launchers)
    assert all("not restarting" in launcher.err and "restart 2" not in launcher.err for launcher in launchers)


def test_node_zero_that_is_started_again_rejoins_a_static_job(network, jobs):
    script = network.script(NOTES_ITS_START)
    launchers = [network.static(node, script, "--max-restarts", 2) for node in range(3)]
    await_group(jobs, *"abc")

    network.nodes[0].kill()
    for launcher in launchers[1:]:
        launcher.wait_for_text("restart 1")
    (jobs.folder / "finish").touch()
    launchers[0] = network.static(0, script, "--max-restarts", 2)

    assert codes(launchers) == [0, 0, 0]
    assert [start[2] for start in starts(jobs)] == ["0", "0", "0", "1", "1", "1"]


def test_job_restarts_when_a_partition_heals(network, jobs):
    flags = ("--max-restarts=1", "--node-timeout=3", "--shutdown-timeout=1")
    launchers = network.launch(NOTES_ITS_START.replace("time.sleep(0.05)", "time.sleep(600)"), *flags)
    await_group(jobs, *"abc")

    network.nodes[2].cut_off()
    launchers[0].wait_for_text("restart 1 of 1: node 2 (node-c, rank 2) was cut off")
    (jobs.folder / "finish").touch()
    network.nodes[2].reconnect()

    assert codes(launchers) == [0, 0, 0]
    assert [start[2] for start in starts(jobs)] == ["0", "0", "0", "1", "1", "1"]


def test_node_that_does_not_come_back_stays_the_first_fault(network, jobs):
    launchers = network.launch(NOTES_ITS_START, "--max-restarts", 1, "--join-timeout", 8, nodes=2)
    await_group(jobs, *"ab")

    network.nodes[1].kill()

    assert "node 1 (node-b, rank 1) vanished" in headline(launchers[0])
    assert "the job cannot start again: 1 of 2 nodes arrived" in launchers[0].err


def test_elastic_job_shrinks_grows_and_finishes_from_its_checkpoint(network, jobs):
    script = network.script(
        """
        import json
        size = dist.get_world_size()
        state = fw.load("checkpoint") if os.path.exists("checkpoint") else {"step": 0, "weight": fw.zeros(1)}
        dist.barrier()
        start = [size, os.uname().nodename, os.environ["TORCHELASTIC_RESTART_COUNT"], state["step"]]
        with open("starts", "a") as starts:
            starts.write(json.dumps(start) + "\\n")
        print("started at", state["step"])
        finished = fw.zeros(1)
        while not finished:
            gradient = fw.ones(1) * 6 / size
            dist.all_reduce(gradient)
            state = {"step": state["step"] + 1, "weight": state["weight"] + gradient}
            if rank == 0:
                fw.save(state, "draft")
                os.replace("draft", "checkpoint")
                os.path.lexists("ready0") or ready()
            finished += os.path.exists("finish")
            dist.all_reduce(finished)
            time.sleep(0.2)
        assert state["weight"] == 6 * state["step"]
        dist.destroy_process_group()
        """,
        "torch",
    )
    flags = ("--nnodes=1:2", "--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1", "--rdzv-id=elastic")
    arguments = ("run", *flags, "--rdzv-conf", QUICK, "--log-dir=logs", "--tee=3", script)
    a, b, c = network.nodes
    first, _ = a.start(*arguments), b.start(*arguments)
    await_group(jobs, *"ab")
    first.ready(0)

    b.kill()
    await_group(jobs, "a")
    late = c.start(*arguments)
    await_group(jobs, *"ac")
    (jobs.folder / "finish").touch()

    assert codes([first, late]) == [0, 0]
    assert {start[2] for start in starts(jobs)} == {"0"}
    assert starts(jobs)[-1][3] > 0
    assert "(node-b) has left" in first.err and "a node has arrived" in first.err
    logs = [log.read_text() for log in sorted(a.folder.glob("logs/*/attempt_*/0/stdout.log"))]
    assert len(logs) >= 3 and "started at" in logs[-3]
    assert c.verdict()["status"] == "ok"


def test_torch_job_on_etcd_goes_on_when_its_leader_is_told_to_leave(network, jobs):
    flags = ("--nnodes=1:2", "--rdzv-backend=etcd-v2", f"--rdzv-endpoint={network.etcd()}", "--rdzv-id=on-etcd")
    arguments = ("run", *flags, "--rdzv-conf", QUICK, network.script(NOTES_ITS_START))
    leader, other = (node.start(*arguments) for node in network.nodes[:2])
    await_group(jobs, *"ab")

    os.kill(leader.pid, signal.SIGTERM)
    await_group(jobs, "b")
    (jobs.folder / "finish").touch()

    assert codes([leader, other]) == [1, 0]
    assert "SIGTERM" in headline(leader)
    assert starts(jobs)[-1] == [1, "node-b", "0"]


@pytest.mark.parametrize("store", ["etcd", "file"])
def test_torchs_other_stores_assemble_a_job(network, jobs, store):
    if store == "etcd":
        flags = ("--rdzv-backend=etcd", f"--rdzv-endpoint={network.etcd()}")
    else:
        flags = ("--rdzv-backend=c10d", f"--rdzv-endpoint={jobs.folder}/store", "--rdzv-conf=store_type=file")
    script = network.script("print(os.environ['WORLD_SIZE'], os.environ['MASTER_ADDR'][:8])")

    launchers = [node.start("run", "--nnodes=2", "--rdzv-id=job", *flags, script) for node in network.nodes[:2]]

    assert codes(launchers) == [0, 0]
    assert launchers[0].out == launchers[1].out == "2 10.77.0.\n"


def paddle_on_etcd(network, *flags):
    master = f"--master=etcd://{network.etcd()}"
    return ("paddle", master, "--elastic_timeout=3", *flags, network.script(NOTES_ITS_START))


def test_paddle_job_on_etcd_grows_restarts_and_outlives_its_leader(network, jobs):
    # A launcher that is killed with a message unread is given up only after the node timeout.
    arguments = paddle_on_etcd(network, "--nnodes=1:2", "--elastic_level=1", "--node-timeout=5")
    a, b, c = network.nodes
    first = a.start(*arguments)
    await_group(jobs, "a")
    second = b.start(*arguments)
    await_group(jobs, *"ab")
    count = len(starts(jobs))

    (jobs.folder / "fail-node-b").touch()
    first.wait_for_text("restart 1 of 3")
    wait_until(lambda: len(starts(jobs)) == count + 2, "the restart")
    spare = c.start(*arguments)
    spare.wait_for_text("the job is full")
    a.kill()
    await_group(jobs, *"bc")
    (jobs.folder / "finish").touch()

    assert codes([second, spare]) == [0, 0]
    assert "restart 2" not in second.err


def test_spare_that_has_stood_by_for_longer_than_its_timeout_still_takes_a_free_place(network, jobs):
    arguments = paddle_on_etcd(network, "--nnodes=2", "--elastic_level=1")
    first = network.nodes[0].start(*arguments)
    first.wait_for_text("1 of 2 nodes arrived")
    second = network.nodes[1].start(*arguments)
    await_group(jobs, *"ab")
    spare = network.nodes[2].start(*arguments, env={"FIRSTFAULT_JOIN_TIMEOUT": "2"})
    spare.wait_for_text("the job is full")  # which is said after 3 s

    second.process.terminate()
    wait_until(lambda: "node-c" in str(starts(jobs)) or spare.process.poll() is not None, "the spare")
    (jobs.folder / "finish").touch()

    assert codes([spare, first]) == [0, 0], spare.err
    assert second.wait().code == 1


def test_at_paddles_level_zero_the_failed_node_leaves_and_the_rest_go_on(network, jobs):
    arguments = paddle_on_etcd(network, "--nnodes=1:2", "--elastic_level=0")
    launchers = [node.start(*arguments) for node in network.nodes[:2]]
    await_group(jobs, *"ab")

    (jobs.folder / "fail-node-b").touch()
    await_group(jobs, "a")
    (jobs.folder / "finish").touch()

    assert codes(launchers) == [0, 1]
    assert "on node-b raised RuntimeError" in headline(launchers[1])


def test_at_paddles_default_level_a_failure_ends_the_job_and_sends_spares_home(network, jobs):
    arguments = paddle_on_etcd(network, "--nnodes=2")
    launchers = [node.start(*arguments) for node in network.nodes[:2]]
    await_group(jobs, *"ab")
    spare = network.nodes[2].start(*arguments)
    spare.wait_for_text("the job is full")

    (jobs.folder / "fail-node-a").touch()

    assert codes([*launchers, spare]) == [1, 1, 0]
    assert fault(network.nodes[1].verdict())[2] == "node-a"
