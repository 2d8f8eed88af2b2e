"""Torch's store is served outside the ranks, and is a new one in each attempt."""

import os
import signal
from pathlib import Path

import pytest

from jobs import find_python

CLIENT = """
import datetime, torch.distributed as dist
def connect():
    place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    return dist.TCPStore(*place, 1, False, datetime.timedelta(seconds=60), False)
"""


@pytest.mark.parametrize("rank_0", ["os._exit(0)", "os.kill(os.getpid(), signal.SIGSTOP)"], ids=["left", "frozen"])
def test_it_answers_before_any_group_exists_and_whatever_rank_0_does(jobs, rank_0):
    job = jobs.launch(f"""{CLIENT}
store = connect()
if rank == 0:
    store.set("from", "rank 0")
    ready()
    {rank_0}
else:
    wait_for("ready0")
    time.sleep(0.5)
    print(store.get("from").decode())
    subprocess.run(["sh", "-c", "kill -CONT " + os.readlink("ready0")])
""").wait()

    assert (job.code, job.out) == (0, "rank 0\n"), job.err


@pytest.mark.parametrize("flags", [(), ("--master-port=29871", "--preload=torch")], ids=["free-port", "given-port"])
def test_each_attempt_finds_it_empty(jobs, flags):
    body = f"{CLIENT}print(connect().add('starts', 1))\nsys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] != '2')"

    job = jobs.launch(body, "--max-restarts=2", *flags, ranks=1).wait()

    assert (job.code, job.out) == (0, "1\n1\n1\n")


def test_it_answers_a_rank_that_a_shell_has_started(jobs):
    """No worker of ours loads torch, so the first sign that the store is wanted is the connection."""
    (jobs.folder / "rank.py").write_text(f"import os{CLIENT}print(connect().add('n', 1))")

    job = jobs.launch("sys.exit(subprocess.call([sys.executable, 'rank.py']))", ranks=1).wait()

    assert (job.code, job.out) == (0, "1\n"), job.err


def test_one_that_is_killed_is_served_again(jobs):
    job = jobs.launch(f"{CLIENT}connect()\nready()\nwait_for('go')\nprint(connect().add('n', 1))", ranks=1)
    job.ready(0)

    (side,) = (pid for pid in jobs.survivors() if b"torch_side" in Path(f"/proc/{pid}/cmdline").read_bytes())
    os.kill(side, signal.SIGKILL)
    (jobs.folder / "go").touch()

    assert (job.wait().code, job.out) == (0, "1\n")


@pytest.mark.parametrize("why", ["no torch", "--no-agent-store", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"])
def test_it_can_be_left_to_rank_0(jobs, why):
    body = """
    import socket
    time.sleep(0.5)
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", int(os.environ["MASTER_PORT"])))
    listener.listen()
    print(os.environ["TORCHELASTIC_USE_AGENT_STORE"])
    """
    flags = ("--python", find_python("3.13")) if why == "no torch" else (why,) if why[0] == "-" else ()

    job = jobs.launch(body, *flags, ranks=1, env={} if flags else {why: "1"}).wait()

    assert (job.code, job.out, job.err) == (0, "False\n", "")


def test_a_torch_that_cannot_be_loaded_is_named(jobs):
    (package := jobs.folder / "site/torch").mkdir(parents=True)
    (package / "__init__.py").write_text("raise ImportError('libcudnn.so.9: cannot open shared object file')")
    (package / "_C.so").touch()
    body = """
    import socket
    while socket.socket().connect_ex(("127.0.0.1", int(os.environ["MASTER_PORT"]))) or not os.path.exists("go"):
        os.path.exists("go") and sys.exit()
        time.sleep(0.2)
    """
    job = jobs.launch(body, ranks=1, env={"PYTHONPATH": str(package.parent)})

    job.wait_for_text("cannot open torch's store (ImportError: libcudnn.so.9")
    (jobs.folder / "go").touch()

    assert job.wait().code == 0
