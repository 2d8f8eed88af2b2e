"""One launcher under chaos: its folders, the reader of its stdout, and its processes."""

import contextlib
import os
import select
import subprocess
import threading
import time
from pathlib import Path

import worker

from firstfault.host.processes import is_alive, stat_fields
from jobs import Jobs

DISK_SIZE = "64m"


class Reader(threading.Thread):
    """Reads a pipe to its end, unless it is told to stall or to leave."""

    def __init__(self, pipe):
        super().__init__(daemon=True)
        self.pipe, self.data = pipe, bytearray()
        self.stalled = self.leaving = False
        self.start()

    def run(self):
        with self.pipe:
            while not self.leaving:
                if self.stalled:
                    time.sleep(0.05)
                elif select.select([self.pipe], [], [], 0.05)[0]:
                    if not (data := os.read(self.pipe.fileno(), 1 << 20)):
                        return
                    self.data += data


class Node:
    def __init__(self, plan, index, folder, port):
        self.plan, self.index = plan, index
        self.control, self.disk = folder / "control", folder / "disk"
        for made in (self.control, self.disk):
            made.mkdir(parents=True)
        self.jobs = Jobs(folder)
        self.jobs.env |= {name: os.environ[name] for name in ("PYTHONPATH",) if name in os.environ}
        self.mounted = any(strike.act == "fill disk" and strike.node == index for strike in plan.strikes)
        if self.mounted:
            subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", "tmpfs", self.disk], check=True)
        self.run_folder = self.disk / ("run" if plan.own_run_dir else ".firstfault")
        with (self.disk / "stdout").open("wb") as file:
            stdout = file if plan.stdout_on_disk else subprocess.PIPE
            self.job = self.jobs.start(*self._arguments(port), cwd=self.disk, stdout=stdout, start_new_session=True)
        self.reader = None if plan.stdout_on_disk else Reader(self.job.process.stdout)
        self._server = None

    @property
    def over(self):
        return self.job.process.poll() is not None

    def stdout(self):
        if not self.reader:
            return (self.disk / "stdout").read_bytes()
        self.reader.stalled = False
        self.reader.join(30)
        return bytes(self.reader.data)

    def ledgers(self):
        """By pid: the rank, how many lines it has printed, and whether it reached its end."""
        files = self.control.glob("ledger*")
        return {int(file.name[len("ledger") :]): worker.LEDGER.unpack(file.read_bytes()) for file in files}

    def reached(self, moment):
        match moment:
            case "supervised":
                return bool(self.find("supervisor"))
            case "starting":
                return any(map(_children, self.find("supervisor")))
            case "running":
                return len(self.ledgers()) >= self.plan.ranks
            case "ending":
                return any(ended for _, _, ended in self.ledgers().values())
            case "ended":
                return self.reached("ending") and not any(map(is_alive, self.ledgers()))
        return True

    def find(self, victim):
        """The live processes that go by that name."""
        match victim:
            case "launcher":
                return [] if self.over else [self.job.pid]
            case "supervisor":
                return [pid for pid in self.jobs.survivors() if _is_supervisor(pid)] if self.over else self._below(1)
            case "everyone":
                return sorted(self.jobs.survivors())
            case "side":
                sides = [pid for pid in self._below(2) if _runs(pid, b"server.py") or _runs(pid, b"torch_side.py")]
                self._server = self._server or next(iter(sides), None)  # its forks look the same, but come later
                return [pid for pid in sides if pid == self._server]
        if self.plan.mode == "preload":
            return sorted(self.ledgers().keys() & self.jobs.survivors())  # a dead rank's pid may be a stranger's
        return [pid for pid in self._below(3 if self.plan.mode == "watch" else 2) if _runs(pid, b"\0rank\0")]

    def close(self):
        self.jobs.clean_up()
        if self.mounted:
            subprocess.run(["umount", "--lazy", self.disk], check=True)

    def _below(self, levels):
        pids = self.find("launcher")
        for _ in range(levels):
            pids = [child for pid in pids for child in _children(pid)]
        return list(filter(is_alive, pids))

    def _arguments(self, port):
        plan = self.plan
        ours = ["--shutdown-timeout=1", *(["--run-dir", self.run_folder] if plan.own_run_dir else [])]
        job = [self.control, plan.ranks, plan.fate]
        if plan.mode == "watch":  # only with a hang timeout does it stop the ranks that a failed command leaves
            return ["watch", *ours, "--hang-timeout=600", "--", "python", worker.__file__, "launcher", *job]
        nodes = ["--nnodes=2", "--local-addr=127.0.0.1", "--node-timeout=15", "--linger-timeout=1"]
        static = [f"--node-rank={self.index}", "--master-addr=127.0.0.1", f"--master-port={port}"]
        command = {
            "run": ["run"],
            "preload": ["run", "--preload=json"],
            "restarts": ["run", "--max-restarts=3"],
            "paddle": ["paddle"],
            "two-nodes": ["run", *nodes, *static, "--join-timeout=15"],
            "rendezvous": ["run", *nodes, "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=job"],
        }[plan.mode]
        return [*command, *ours, f"--nproc_per_node={plan.ranks}", worker.__file__, "rank", *job]


def _proc(pid, name):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/{name}").read_bytes()
    return b""


def _children(pid):
    return list(map(int, _proc(pid, f"task/{pid}/children").split()))


def _runs(pid, word):
    return word in _proc(pid, "cmdline") and b"\0firstfault\0" not in _proc(pid, "cmdline")


def _is_supervisor(pid):
    """A worker that it has just forked has its name too."""
    return _runs(pid, b"ff-supervisor") and not _runs(int((stat_fields(pid) or [0, 0])[1]), b"ff-supervisor")
