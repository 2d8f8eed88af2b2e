"""A signal reaches the process that a handle was made for, or none."""

import os
import signal
import subprocess

import pytest

from firstfault.process import handle
from firstfault.process.handle import ProcessHandle


@pytest.fixture
def sleeper():
    process = subprocess.Popen(["sleep", "300"], start_new_session=True)
    yield process
    process.kill()
    process.wait()


@pytest.mark.parametrize("pid", [0, -1, -4242])
def test_numbers_that_stand_for_many_processes_are_refused(pid):
    with pytest.raises(ValueError, match="not a process id"):
        ProcessHandle(pid)


def test_a_pid_that_has_been_used_again_gets_no_signal(sleeper):
    ended = subprocess.Popen(["true"])
    stale = ProcessHandle(ended.pid)
    ended.wait()
    stale.pid = sleeper.pid  # as if the kernel had given its number to the sleeper

    stale.send(signal.SIGKILL, "test")
    stale.send_to_group(signal.SIGKILL, "test")
    ProcessHandle(sleeper.pid).send(signal.SIGTERM, "test")

    assert (stale.alive, sleeper.wait()) == (False, -signal.SIGTERM)


def test_without_pidfd_the_start_time_tells_them_apart(sleeper, monkeypatch):
    monkeypatch.delattr(os, "pidfd_open")
    with monkeypatch.context() as earlier:
        earlier.setattr(handle, "_start_time", lambda _: b"1")
        stale = ProcessHandle(sleeper.pid)

    stale.send(signal.SIGKILL, "test")
    ProcessHandle(sleeper.pid).send(signal.SIGTERM, "test")

    assert sleeper.wait() == -signal.SIGTERM
