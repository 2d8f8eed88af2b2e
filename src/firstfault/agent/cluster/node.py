"""What one node of a job keeps from the first attempt to the last."""

from __future__ import annotations

from dataclasses import dataclass

from firstfault.agent.cluster.reports import Ledger
from firstfault.agent.context import Context
from firstfault.agent.restarts import Restarts
from firstfault.agent.workers.starter import Starter
from firstfault.launchers.spec import Job
from firstfault.rendezvous.meeting import Meeting


@dataclass
class Node:
    context: Context
    job: Job
    meeting: Meeting
    starter: Starter
    restarts: Restarts
    ledger: Ledger
    attempt: int = 0  # the same on all nodes, once they have met
    name: str = ""  # of the job, once they have met
    closes_job: bool = False  # it led the last attempt, and no other is to come
