"""The workers that torchrun would start: their commands and their environment."""

from __future__ import annotations

import os
import socket
from pathlib import Path
from string import Template

from msgspec import Struct

from firstfault.launchers import ports
from firstfault.launchers.devices import listed, nccl_errors_variable
from firstfault.launchers.spec import STDERR, STDOUT, Placement, Policy, WorkerSpec
from firstfault.launchers.torchrun_logs import LogSpec, TorchLogs, pass_on_error_file


class Rendezvous(Struct, frozen=True, kw_only=True):
    """How the nodes meet."""

    backend: str = "static"
    run_id: str = "none"
    min_nodes: int = 1
    max_nodes: int = 1
    node_rank: int | None = None
    host: str | None = None  # the endpoint's, or on the static backend the master's; None if not given
    port: int | None = None
    spare_ports: tuple[int, ...] = ()  # for when a port that we chose ourselves is taken
    hosts: tuple[str, ...] = ()  # by node rank, if a scheduler names them
    local_addr: str | None = None
    settings: dict[str, str] = {}


class TorchSpec(Struct, frozen=True, kw_only=True):
    python: str
    program: tuple[str, ...]  # all that comes before the script's arguments
    arguments: tuple[str, ...]
    workers: int
    role: str = "default"
    virtual_local_rank: bool = False
    agent_store: bool = True  # if not, rank 0 opens the store
    cpus: tuple[frozenset[int], ...] = ()
    signals_to_handle: str = ""
    rendezvous: Rendezvous = Rendezvous()
    logs: LogSpec = LogSpec()
    policy: Policy = Policy()


class TorchJob:
    mode = "run"

    def __init__(self, spec: TorchSpec) -> None:
        self.spec = spec
        self.command = (*spec.program, *spec.arguments)
        self.policy = spec.policy
        self._logs = TorchLogs(spec.logs, spec.rendezvous.run_id)
        self._nccl_errors = nccl_errors_variable(spec.python)
        self._reserved: socket.socket | None = None
        self._error_files: dict[int, Path] = {}

    def place(self) -> Placement:
        given = self.spec.rendezvous
        static = given.backend == "static"
        if static and given.port:
            self._reserved = self._reserved or ports.reserve_given(given.port, "--master-port")
        else:
            self._reserved = ports.reserve()  # a new one for each attempt, so that no old address can be read
        address = (given.host if static and given.port else given.local_addr) or "127.0.0.1"
        port = self._reserved.getsockname()[1]
        return Placement(world_size=self.spec.workers, master_addr=address, master_port=port)

    def workers(self, placement: Placement, attempt: int) -> list[WorkerSpec]:
        return [self._worker(placement, attempt, local_rank) for local_rank in range(self.spec.workers)]

    def close(self, culprit: int | None, code: int) -> None:
        if (own_file := os.environ.get("TORCHELASTIC_ERROR_FILE")) and culprit in self._error_files:
            pass_on_error_file(self._error_files[culprit], own_file, code)
        self._logs.remove_if_empty()

    def _worker(self, placement: Placement, attempt: int, local_rank: int) -> WorkerSpec:
        spec, rank = self.spec, placement.first_rank + local_rank
        folder = self._logs.folder(attempt, local_rank)
        if folder:
            self._error_files[rank] = folder / "error.json"
        template = os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[${role_name}${local_rank}]:"
        prefix = Template(template).safe_substitute(role_name=spec.role, local_rank=local_rank, rank=rank)
        arguments = (Template(argument).safe_substitute(local_rank=local_rank) for argument in spec.arguments)
        own = self._variables(placement, local_rank)
        own["TORCHELASTIC_ERROR_FILE"] = self._error_files[rank] if folder else ""
        if placement.agent_store:  # for the witness, which lets a script open a store of its own at another port
            own |= {
                "FIRSTFAULT_STORE_PORT": placement.master_port,
                "FIRSTFAULT_STORE_RUN": own["TORCHELASTIC_ERROR_FILE"],
            }
        defaults = {self._nccl_errors: "1"} | ({"OMP_NUM_THREADS": "1"} if spec.workers > 1 else {})
        return WorkerSpec(
            rank=rank,
            local_rank=local_rank,
            command=(*spec.program, *arguments),
            environment={**defaults, **os.environ, **{name: str(value) for name, value in own.items()}},
            stdout=self._logs.route(STDOUT, folder, local_rank, prefix),
            stderr=self._logs.route(STDERR, folder, local_rank, prefix),
            cpus=spec.cpus[local_rank] if spec.cpus else None,
        )

    def _variables(self, placement: Placement, local_rank: int) -> dict[str, object]:
        spec, rank = self.spec, placement.first_rank + local_rank
        variables: dict[str, object] = {
            "RANK": rank,
            "WORLD_SIZE": placement.world_size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": spec.workers,
            "GROUP_RANK": placement.node_rank,
            "GROUP_WORLD_SIZE": placement.nodes,
            "ROLE_NAME": spec.role,
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": placement.world_size,
            "MASTER_ADDR": placement.master_addr,
            "MASTER_PORT": placement.master_port,
            "TORCHELASTIC_RUN_ID": spec.rendezvous.run_id,
            "TORCHELASTIC_RESTART_COUNT": placement.restarts,
            "TORCHELASTIC_MAX_RESTARTS": spec.policy.max_restarts,
            "TORCHELASTIC_SIGNALS_TO_HANDLE": spec.signals_to_handle,
            "TORCHELASTIC_USE_AGENT_STORE": placement.agent_store,
        }
        if spec.virtual_local_rank:
            visible = listed("CUDA_VISIBLE_DEVICES")
            variables |= {"LOCAL_RANK": 0, "CUDA_VISIBLE_DEVICES": visible[local_rank] if visible else local_rank}
        return variables
