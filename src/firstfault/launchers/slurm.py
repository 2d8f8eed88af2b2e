"""A task's place in a Slurm step, and why Slurm is ending the job."""

from __future__ import annotations

import itertools
import os
import re
import socket
import subprocess
import time
import zlib

from msgspec import Struct

from firstfault import log
from firstfault.events.cluster import SchedulerStop
from firstfault.host.processes import program_name
from firstfault.language import Lang, tr
from firstfault.launchers.allocation import Allocation

_LOWEST_PORT, _PORTS = 20000, 9000  # below the kernel's ephemeral ports, and torch's defaults
_SLURM_TIMEOUT = 3.0
_NEAR_THE_END = 90.0  # Slurm looks at time limits twice a minute


class _Step(Struct, frozen=True):
    name: str
    nodes: int
    tasks: int
    task: int
    hosts: tuple[str, ...]


def allocation(size: tuple[int, int] | None) -> Allocation | None:
    """With no size given, only where every task is sure to run this command: a script may run it on just one."""
    if not (step := _step()):
        return None
    if not (size[0] <= step.tasks <= size[1] if size else step.tasks == step.nodes > 1 and _is_task_command()):
        return None
    return Allocation(
        node_rank=step.task,
        nodes=step.tasks,
        master=_address(step.hosts[0]),
        ports=tuple(_LOWEST_PORT + zlib.crc32(f"{step.name} {choice}".encode()) % _PORTS for choice in range(3)),
        hosts=step.hosts if step.tasks == step.nodes else (),
        name=step.name,
    )


def how_to_span(lang: Lang) -> str | None:
    """For a launcher that was given no size, and so runs alone in a step of several nodes."""
    if not (step := _step()) or step.nodes == 1:
        return None
    flag = f"--nnodes {step.nodes}"
    if step.tasks != step.nodes:
        flag = tr(lang, f"{flag}, and give srun --ntasks-per-node=1", f"{flag}，并给 srun 加上 --ntasks-per-node=1")
    en = f"running on this node only; to span the Slurm step's {step.nodes} nodes, add {flag} (--nnodes 1 hides this)"
    zh = f"本次只在当前节点运行；要使用 Slurm step 的全部 {step.nodes} 个节点，请加上 {flag}"
    return tr(lang, en, f"{zh}（加 --nnodes 1 可关闭此提示）")


def _step() -> _Step | None:
    env = os.environ
    try:
        nodes, tasks, task = (int(env[f"SLURM_{name}"]) for name in ("STEP_NUM_NODES", "STEP_NUM_TASKS", "PROCID"))
        hosts = expand_hosts(env["SLURM_STEP_NODELIST"])
        name = f"slurm-{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}"
    except (KeyError, ValueError):
        return None
    if not hosts or "SLURM_PTY_PORT" in env:  # in a shell of `srun --pty`, no other node runs this command
        return None
    return _Step(name, nodes, tasks, task, tuple(hosts))


def _is_task_command() -> bool:
    """Whether srun started this very process, and not a script that runs it."""
    return os.environ.get("SLURM_TASK_PID") == str(os.getpid()) or program_name(os.getppid()) == "slurmstepd"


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
    except OSError as error:
        log.swallowed(error)
        return _show("node", node).get("NodeAddr", node)
    return node


def _show(kind: str, name: str) -> dict[str, str]:
    command = ["scontrol", "--oneliner", "show", kind, name]
    for _ in range(3):  # Slurm signals a job more than once, and each time every process, this one too
        try:
            done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SLURM_TIMEOUT)
        except (OSError, subprocess.TimeoutExpired) as error:
            log.swallowed(error)
            return {}
        if done.returncode >= 0:
            break
    return dict(reversed(re.findall(r"(\w+)=(\S*)", done.stdout.decode(errors="replace"))))


def why_stopped(job: str) -> SchedulerStop | None:
    return stop_reason(job, _show("job", job), time.time())


def stop_reason(job: str, shown: dict[str, str], now: float) -> SchedulerStop | None:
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
