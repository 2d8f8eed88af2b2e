"""From a job to its way of meeting. Each is imported only if it is needed, so that a job on one node starts soon."""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec.structs import replace

from firstfault import log
from firstfault.cluster.api import Coordinator
from firstfault.cluster.messages import Node
from firstfault.cluster.stores.tcp_store import TorchSide
from firstfault.errors import UsageError
from firstfault.launchers.interpreter import package_folder
from firstfault.launchers.paddle import PaddleJob
from firstfault.launchers.spec import Job
from firstfault.launchers.torchrun import TorchJob
from firstfault.rendezvous.api import RendezvousHandler, RendezvousInfo, Tell, Timeouts


def handler_for(job: Job, timeouts: Timeouts, no_store: Callable[[str], None]) -> RendezvousHandler:
    """`no_store` hears why torch's store cannot be served."""
    if isinstance(job, TorchJob):
        spec, given = job.spec, job.spec.rendezvous
        if given.max_nodes > 1 and given.backend != "static":
            from firstfault.rendezvous.dynamic import DynamicHandler

            return DynamicHandler(spec, timeouts, TorchSide(spec.python, whole=True, failed=no_store))
        serves = spec.agent_store and _has_torch(spec.python)
        side = TorchSide(spec.python, whole=False, failed=no_store) if serves else None
        if given.max_nodes == 1:
            return _Standalone(job, side)
        from firstfault.rendezvous.static import torch_handler

        return torch_handler(spec, timeouts, side)
    assert isinstance(job, PaddleJob)
    if job.spec.meeting.max_nodes == 1:
        return _Standalone(job, None)
    from firstfault.rendezvous.paddle import paddle_handler

    return paddle_handler(job, timeouts)


def _has_torch(python: str) -> bool:
    """Without it, as when a script of the job's finds another Python, rank 0 opens the store."""
    with log.suppress(UsageError, OSError):
        folder = package_folder(python, "torch")
        return folder is not None and any(name.startswith("_C.") for name in os.listdir(folder))
    return False


class _Standalone(RendezvousHandler):
    def __init__(self, job: Job, side: TorchSide | None) -> None:
        self._job, self._side = job, side

    def next_rendezvous(self, me: Node, tell: Tell) -> RendezvousInfo:
        placement = self._job.place()
        if self._side and not self._side.broken:
            self._side.serve(placement.master_port)
            placement = replace(placement, agent_store=True)
        return RendezvousInfo(Coordinator(), placement)

    def shutdown(self, *, for_all: bool) -> None:
        if self._side:
            self._side.close()
