"""A pod's place in an Indexed Job, and whether the Job's deadline ended it."""

from __future__ import annotations

import os
import socket
import time

from firstfault.events.cluster import SchedulerStop
from firstfault.launchers.allocation import Allocation

_MOST_OF_THE_DEADLINE = 0.9  # Kubernetes also counts the time to schedule the pod and pull its image


def allocation() -> Allocation | None:
    """The Job's pods are named `JOB-INDEX`, under the domain of a headless service if they have one."""
    index = os.environ.get("JOB_COMPLETION_INDEX", "")
    if not index.isdecimal():
        return None
    pod, dot, domain = socket.getfqdn().partition(".")
    job = pod.removesuffix(f"-{index}")
    return Allocation(node_rank=int(index), master=f"{job}-0{dot}{domain}" if job != pod else None)


def why_stopped(began: float) -> SchedulerStop | None:
    deadline = os.environ.get("FIRSTFAULT_DEADLINE_SECONDS", "")
    if deadline.isdecimal() and (ran := time.time() - began) >= _MOST_OF_THE_DEADLINE * int(deadline):
        text = f"signalled after {ran:.0f} s, with FIRSTFAULT_DEADLINE_SECONDS={deadline}"
        return SchedulerStop(why="time-limit", text=text, stated=False, source="launcher")
    return None
