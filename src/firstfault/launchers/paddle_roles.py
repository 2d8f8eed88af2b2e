"""The workers that paddle.distributed.launch would start in its parameter-server and RPC modes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from firstfault.launchers.paddle import PaddleJob, PaddleSpec, Share
from firstfault.launchers.spec import Placement, WorkerSpec


class RpcJob(PaddleJob):
    def _variables(self, placement: Placement, local_rank: int) -> dict[str, object]:
        rank = placement.first_rank + local_rank
        return {
            "PADDLE_MASTER_ENDPOINT": f"{placement.master_addr}:{placement.master_port}",
            "PADDLE_WORKER_ENDPOINT": placement.endpoints[rank],
            "PADDLE_TRAINER_ID": rank,
            "PADDLE_TRAINERS_NUM": placement.world_size,
        }

    def _log_name(self, placement: Placement, local_rank: int) -> str:
        return f"workerlog.{placement.first_rank + local_rank}"


class Roles(Struct, frozen=True, kw_only=True):
    """Of this node."""

    servers: int
    trainers: int
    ports: tuple[int, ...] = ()  # if lists were given: Gloo's, then those of the trainers and the servers
    with_gloo: str = "1"


class ServerJob(PaddleJob):
    """A trainer's rank is its id, and the servers take the ranks after the last trainer's."""

    def __init__(self, spec: PaddleSpec, roles: Roles) -> None:
        super().__init__(replace(spec, workers=roles.trainers))
        self._roles = roles
        self._scratch = os.path.join(os.environ.get("TMPDIR") or "/tmp", f"paddle-gloo-{os.urandom(6).hex()}")

    def offer(self) -> Share:
        roles = self._roles
        return Share("", roles.trainers, roles.servers, roles.ports or self._free_ports(roles.trainers + roles.servers))

    def place_among(self, shares: Sequence[Share], index: int) -> Placement:
        servers = [f"{share.address}:{port}" for share in shares for port in share.ports[1 + share.workers :]]
        return replace(
            super().place_among(shares, index),
            servers=tuple(servers),
            first_server=sum(share.servers for share in shares[:index]),
        )

    def workers(self, placement: Placement, attempt: int) -> list[WorkerSpec]:
        trainers = super().workers(placement, attempt)
        return [*(self._server(placement, attempt, index) for index in range(self._roles.servers)), *trainers]

    def _server(self, placement: Placement, attempt: int, index: int) -> WorkerSpec:
        number = placement.first_server + index
        variables = self._role_variables(placement, "PSERVER", placement.servers[number])
        route = self._route(attempt, f"serverlog.{index}", shown=not self.spec.workers and not index)
        return WorkerSpec(
            rank=len(placement.endpoints) + number,
            local_rank=self.spec.workers + index,
            command=self.command,
            environment=self._environment(variables, None),
            stdout=route,
            stderr=route,
            serves=True,
        )

    def _variables(self, placement: Placement, local_rank: int) -> dict[str, object]:
        rank = placement.first_rank + local_rank
        return self._role_variables(placement, "TRAINER", placement.endpoints[rank]) | {"PADDLE_TRAINER_ID": rank}

    def _role_variables(self, placement: Placement, role: str, endpoint: str) -> dict[str, object]:
        address, _, port = endpoint.rpartition(":")
        first_server = (*placement.servers, endpoint)[0].rpartition(":")[0]
        return {
            "TRAINING_ROLE": role,
            "PADDLE_ROLE": role,
            "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(placement.servers),
            "PADDLE_TRAINER_ENDPOINTS": ",".join(placement.endpoints),
            "PADDLE_TRAINERS_NUM": len(placement.endpoints),
            "PADDLE_PORT": port,
            "POD_IP": address,
            "PADDLE_WITH_GLOO": self._roles.with_gloo,
            "PADDLE_GLOO_RENDEZVOUS": 3,
            "PADDLE_GLOO_FS_PATH": self._scratch,
            "PADDLE_GLOO_HTTP_ENDPOINT": f"{first_server}:{placement.master_port}",
        } | ({} if self._roles.ports else {"PADDLE_NNODES": placement.nodes})
