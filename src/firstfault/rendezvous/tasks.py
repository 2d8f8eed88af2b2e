"""One `watch` for each task of an `srun` or `mpirun`. They need not meet: they have numbers, and share a run folder."""

from __future__ import annotations

import os
from pathlib import Path

from msgspec.structs import replace

from firstfault.cluster.api import Coordinator, Membership
from firstfault.cluster.channel import Channel, job_secret
from firstfault.cluster.coordinator import StoreCoordinator
from firstfault.cluster.messages import Node
from firstfault.cluster.stores.folder import FolderStore
from firstfault.rendezvous.api import RendezvousHandler, RendezvousInfo, Tell


class TasksHandler(RendezvousHandler):
    def __init__(self, run: Path, job: str, task: str) -> None:
        self._channel = Channel(FolderStore(run), f"{job}/", job_secret(job))
        self._task = task

    def next_rendezvous(self, me: Node, tell: Tell) -> RendezvousInfo:
        count = os.environ.get("OMPI_COMM_WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS", "")
        if not (count.isdecimal() and self._task.isdecimal() and int(self._task) < int(count)):
            return RendezvousInfo(Coordinator())
        index = int(self._task)
        nodes = tuple(replace(me if task == index else Node(), part=str(task)) for task in range(int(count)))
        return RendezvousInfo(StoreCoordinator(Membership(nodes, index), self._channel, None))
