"""What Slurm and Kubernetes tell a launcher: its place in the job, and why the job is being ended."""

from __future__ import annotations

import itertools
import os
import re
import socket
import subprocess
import time
import zlib

from msgspec import Struct

from firstfault.errors import UsageError
from firstfault.events.cluster import SchedulerStop

_LOWEST_PORT, _PORTS = 20000, 9000  # below the kernel's ephemeral ports, and torch's defaults
_SLURM_TIMEOUT = 3.0
_NEAR_THE_END = 90.0  # Slurm looks at time limits twice a minute
_MOST_OF_THE_DEADLINE = 0.9  # Kubernetes also counts the time to schedule the pod and pull its image


class Allocation(Struct, frozen=True, kw_only=True):
    node_rank: int
    nodes: int | None = None
    master: str | None = None
    ports: tuple[int, ...] = ()  # to meet at: the first that is free
    hosts: tuple[str, ...] = ()
    name: str | None = None


def allocation(size: tuple[int, int] | None) -> Allocation | None:
    """Our place, where a scheduler started one launcher on each node of a job that may have this size."""
    if size and size[1] == 1:
        return None
    return _slurm_step(size) or (_indexed_job() if size else None)


def _slurm_step(size: tuple[int, int] | None) -> Allocation | None:
    env = os.environ
    try:
        nodes, tasks, task = (int(env[f"SLURM_{name}"]) for name in ("STEP_NUM_NODES", "STEP_NUM_TASKS", "PROCID"))
        hosts = expand_hosts(env["SLURM_STEP_NODELIST"])
        name = f"slurm-{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    except (KeyError, ValueError):
        return None
    if not hosts or "SLURM_PTY_PORT" in env:  # in a shell of `srun --pty`, no other node runs this command
        return None
    if size is None and tasks > nodes > 1:
        raise UsageError(
            f"srun started {tasks} launchers on {nodes} nodes; add --ntasks-per-node=1, "
            "or for one task per rank use `srun firstfault watch -- python SCRIPT`"
        )
    if not (size[0] <= tasks <= size[1] if size else nodes > 1):
        return None
    ports = tuple(_LOWEST_PORT + zlib.crc32(f"{name} {choice}".encode()) % _PORTS for choice in range(3))
    known = tuple(hosts) if tasks == nodes else ()
    return Allocation(node_rank=task, nodes=tasks, master=_address(hosts[0]), ports=ports, hosts=known, name=name)


def _indexed_job() -> Allocation | None:
    """Its pods are named `JOB-INDEX`, under the domain of a headless service if they have one."""
    index = os.environ.get("JOB_COMPLETION_INDEX", "")
    if not index.isdecimal():
        return None
    pod, dot, domain = socket.getfqdn().partition(".")
    job = pod.removesuffix(f"-{index}")
    return Allocation(node_rank=int(index), master=f"{job}-0{dot}{domain}" if job != pod else None)


def expand_hosts(hostlist: str) -> list[str]:
    """Slurm's `gpu[01-03,7],rack[1-2]n[1-4]`."""
    hosts = []
    for item in re.findall(r"(?:[^,\[]|\[[^]]*\])+", hostlist):
        pieces = re.split(r"\[([^]]*)\]", item)
        choices = [_numbers(piece) if position % 2 else [piece] for position, piece in enumerate(pieces)]
        hosts += ["".join(choice) for choice in itertools.product(*choices)]
    return hosts


def _numbers(ranges: str) -> list[str]:
    bounds = (text.partition("-") for text in ranges.split(","))
    return [str(n).zfill(len(low)) for low, _, high in bounds for n in range(int(low), int(high or low) + 1)]


def _address(node: str) -> str:
    """Slurm's name for a node need not be known to anything else."""
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        return _show("node", node).get("NodeAddr", node)
    return node


def _show(kind: str, name: str) -> dict[str, str]:
    command = ["scontrol", "--oneliner", "show", kind, name]
    for _ in range(3):  # Slurm signals a job more than once, and each time every process, this one too
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SLURM_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired):
            return {}
        if done.returncode >= 0:
            break
    return dict(reversed(re.findall(r"(\w+)=(\S*)", done.stdout.decode(errors="replace"))))


def why_stopped(began: float) -> SchedulerStop | None:
    """A scheduler sends the same signal whatever its reason."""
    if job := os.environ.get("SLURM_JOB_ID"):
        return slurm_reason(job, _show("job", job), time.time())
    deadline = os.environ.get("FIRSTFAULT_DEADLINE_SECONDS", "")
    if deadline.isdecimal() and (ran := time.time() - began) >= _MOST_OF_THE_DEADLINE * int(deadline):
        text = f"signalled after {ran:.0f} s, with FIRSTFAULT_DEADLINE_SECONDS={deadline}"
        return SchedulerStop(why="time-limit", text=text, stated=False, source="launcher")
    return None


def slurm_reason(job: str, shown: dict[str, str], now: float) -> SchedulerStop | None:
    """From `scontrol show job`, or failing that from the time at which the job was due to end."""
    state, reason = shown.get("JobState"), shown.get("Reason")
    text = " ".join(f"{key}={shown[key]}" for key in ("JobId", "JobState", "Reason", "TimeLimit") if key in shown)
    if state == "PREEMPTED" or shown.get("PreemptTime", "None") != "None":
        text = f"JobId={job} JobState={state} PreemptTime={shown.get('PreemptTime')}"
        return SchedulerStop(why="preempted", text=text, job=job, source="scontrol")
    if state == "TIMEOUT" or reason == "TimeLimit":
        return SchedulerStop(why="time-limit", text=text, job=job, source="scontrol")
    if state == "NODE_FAIL" or reason == "NodeDown":
        return SchedulerStop(why="node-failure", text=text, job=job, source="scontrol")
    end = os.environ.get("SLURM_JOB_END_TIME", "")
    if end.isdecimal() and abs(int(end) - now) < _NEAR_THE_END:
        text = f"signalled at the job's end time, {time.strftime('%H:%M:%S', time.localtime(int(end)))}"
        return SchedulerStop(why="time-limit", text=text, stated=False, job=job, source="SLURM_JOB_END_TIME")
    if state in ("CANCELLED", "COMPLETING"):  # while any of its processes runs, Slurm shows only the second
        return SchedulerStop(why="cancelled", text=text, stated=state == "CANCELLED", job=job, source="scontrol")
    return None
