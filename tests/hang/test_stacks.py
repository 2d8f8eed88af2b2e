"""Reading real processes from outside."""

import os
import signal
import subprocess
import sys
import time

import pytest

from firstfault.agent.monitors import py_spy
from firstfault.host import activity

PROGRAM = "import sys\ndef listen():\n    print(flush=True); sys.stdin.read()\nlisten()\n"


@pytest.fixture
def child():
    with subprocess.Popen([sys.executable, "-c", PROGRAM], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        until(lambda: activity.kernel_view(process.pid)[0] == "S")
        yield process
        process.kill()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.root
def test_stack_of_a_stopped_process_is_read_and_it_stays_as_it_was(child):
    os.kill(child.pid, signal.SIGSTOP)
    until(lambda: activity.kernel_view(child.pid)[0] == "T")
    (thread,) = py_spy.python_stacks([child.pid], 60)[child.pid]
    assert thread.main
    assert [(frame.function, frame.line) for frame in thread.frames] == [("<module>", 4), ("listen", 3)]
    assert activity.kernel_view(child.pid)[0] == "T"


def test_reader_that_runs_out_of_time_leaves_the_process_running(child):
    assert py_spy.python_stacks([child.pid], 0.001) == {}
    child.stdin.close()
    assert child.wait(60) == 0


def test_last_line_is_read_where_output_goes_to_a_file(tmp_path):
    log = tmp_path / "workerlog.0"
    log.write_text("step 1\nstill waiting\n")
    with log.open("a") as out, subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=out, stderr=out) as logging:
        assert activity.logged_output(logging.pid) == (21, "still waiting")


def test_kernel_tells_what_the_main_thread_wrote_and_when_the_process_is_gone(child):
    assert activity.kernel_view(child.pid)[1].main_written >= 1
    child.kill()
    child.wait()
    assert activity.kernel_view(child.pid)[0] == "X"
    assert py_spy.python_stacks([child.pid], 60) == {}
