"""Introductions, crashes and probes."""

import os
import signal
import socket
import time

import pytest

from firstfault.events.failure import Crashed
from firstfault.events.witnessed import Hello
from firstfault.witness.server import FOLDER, WitnessServer

SEGFAULT = "import ctypes, os\ndef 读取():\n    ctypes.string_at(8, 64)  # FAULT\n"


@pytest.mark.parametrize(
    ("env", "claim"),
    [
        ({"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "8", "SLURM_PROCID": "0"}, (5, 1, 8)),
        ({"PADDLE_TRAINER_ID": "2", "PADDLE_TRAINERS_NUM": "4"}, (2, None, 4)),
        ({"OMPI_COMM_WORLD_RANK": "3", "PMIX_RANK": "3", "OMPI_COMM_WORLD_SIZE": "4"}, (3, None, 4)),
        ({"LOCAL_RANK": "1", "WORLD_SIZE": "2", "NODE_RANK": "0"}, (1, 1, 2)),
        ({"RANK": "first"}, (None, None, None)),
    ],
)
def test_hello_gives_the_rank_that_the_variables_claim(bench, env, claim):
    bench.run("", env=env)

    [hello] = bench.of(Hello)
    assert (hello.claimed_rank, hello.local_rank, hello.world_size, hello.certain) == (*claim, False)


def test_fork_servers_child_introduces_itself_again(bench, python):
    source = """
        import os, _firstfault_witness
        if os.fork() == 0:
            os.environ["RANK"] = "3"
            _firstfault_witness.introduce()
        else:
            os.wait()
    """
    bench.run(source, python)

    server, *_, child = bench.of(Hello)
    assert (child.parent, child.claimed_rank) == (server.pid, 3)


@pytest.mark.parametrize("entry", ["读取()", "os.wait() if os.fork() else 读取()"], ids=["rank", "forked child"])
def test_segfault_gives_the_stack_of_the_process_that_crashed(bench, python, entry):
    _, _, err = bench.run(SEGFAULT + entry, python, env={"LANG": "C.UTF-8"})

    [crash] = bench.of(Crashed)
    assert (crash.signal, crash.pid, err) == (signal.SIGSEGV, bench.of(Hello)[-1].pid, "")
    assert (crash.frames[1].function, crash.frames[1].line) == ("读取", bench.line())


@pytest.mark.parametrize("number", [signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL])
def test_each_fatal_signal_is_named_and_still_ends_the_process(bench, python, number):
    code, _, _ = bench.run(f"import os\nos.kill(os.getpid(), {number:d})", python)

    assert [crash.signal for crash in bench.of(Crashed)] == [number] == [-code]


@pytest.mark.parametrize(
    ("setup", "env"),
    [("", {"PYTHONFAULTHANDLER": "1"}), ("import faulthandler as f; f.is_enabled() or f.enable()\n", {})],
)
def test_users_faulthandler_keeps_its_output(bench, python, setup, env):
    _, _, err = bench.run(SEGFAULT + setup + "os.wait() if os.fork() else 读取()", python, env=env)

    assert "Fatal Python error: Segmentation fault" in err


def test_probe_gives_the_scripts_threads_and_not_ours(bench, python):
    source = """
        import os, threading, time
        threading.Thread(target=time.sleep, args=(600,), name="uploader").start()
        os.write(1, b"ready\\n"); os.read(0, 1)  # FAULT
    """
    process = bench.ready(source, python)

    answers = bench.hub.probe([process.pid, 1], 30)

    assert list(answers) == [process.pid]
    main, other = answers[process.pid].threads
    assert (main.main, main.frames[-1].line, other.name) == (True, bench.line(), "uploader")


HOLD_GIL = """
import ctypes, os, signal, sys, time
{setup}
libc = ctypes.PyDLL(None)
print("ready", flush=True); os.read(0, 1)
print(libc.poll(ctypes.byref((ctypes.c_int * 2)(0, 1)), 1, -1))  # FAULT
"""


def holding_the_gil(bench, setup="", **options):
    """The witness's thread must have run once, which it has long before a real script gets anywhere."""
    process = bench.ready(HOLD_GIL.format(setup=setup), **options)
    assert bench.hub.probe([process.pid], 30)
    os.write(process.stdin.fileno(), b".")
    wait_until_starved(bench, process)
    return process


def wait_until_starved(bench, process):
    while bench.hub.probe([process.pid], 0.6):
        time.sleep(0.01)


@pytest.mark.slow
def test_process_that_holds_the_gil_gives_its_stack_without_being_interrupted(bench, python):
    process = holding_the_gil(bench, python=python)

    answers = filter(None, (bench.hub.probe([process.pid], 1, entries=True) for _ in range(30)))
    answer = next(answers)[process.pid]

    [thread] = answer.threads
    assert (answer.starved, thread.main, thread.holds_gil, thread.frames[-1].line) == (True, True, True, bench.line())
    assert bench.finish(process) == (0, "1\n", "")


@pytest.mark.slow
@pytest.mark.parametrize("handler", ["signal.SIG_DFL", "lambda *_: sys.exit(9)"])
def test_signal_that_the_script_has_taken_is_never_sent(bench, handler):
    process = holding_the_gil(bench, f"signal.signal(signal.SIGRTMAX - 5, {handler})")

    assert bench.hub.probe([process.pid], 0.5, entries=True) == {}
    assert bench.finish(process) == (0, "1\n", "")


@pytest.mark.slow
def test_stopped_process_is_left_out(bench):
    process = bench.ready("print('ready', flush=True); input()")
    process.send_signal(signal.SIGSTOP)
    wait_until_starved(bench, process)

    assert bench.hub.probe([process.pid], 0.5, entries=True) == {}


def test_garbage_is_dropped_and_later_messages_are_not(bench):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
        client.connect("\0" + bench.hub.environment({})["FIRSTFAULT_WITNESS"])
        for message in (b"\xff", b"[" * 100_000, b'{"type":"hello"}', b'{"type":"exited","code":0}'):
            client.send(message)
        client.send(b'{"type":"hello","parent":7,"pid":1}')
        bench.hub.drain(30)

    [hello] = bench.events
    assert hello.parent == 7
    assert hello.pid != 1


def test_failing_receiver_costs_one_warning(bench):
    warnings = []
    hub = WitnessServer(lambda _: 1 / 0, debug=False, warn=warnings.append)

    assert bench.run("print(1)", env=hub.environment({}), witnessed=False) == (0, "1\n", "")
    hub.drain(30)
    hub.close()
    assert warnings == ["witness: ZeroDivisionError: division by zero"]


def test_environment_keeps_the_users_path_and_debug_settings():
    hub = WitnessServer(print, debug=True, warn=print)
    added = hub.environment({"PYTHONPATH": f"{FOLDER}:lib", "NCCL_DEBUG": "TRACE"})
    hub.close()

    assert added["PYTHONPATH"] == f"lib:{FOLDER}"
    assert added["CUDA_LAUNCH_BLOCKING"] == "1"
    assert "NCCL_DEBUG" not in added
