"""The workers that paddle.distributed.launch would start in collective mode."""

from __future__ import annotations

import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from string import ascii_lowercase

import msgspec
from msgspec import Struct

from firstfault import log
from firstfault.errors import UsageError
from firstfault.launchers import ports
from firstfault.launchers.devices import Devices
from firstfault.launchers.spec import STDOUT, Placement, Policy, Route, WorkerSpec

_LONGEST_VARIABLE = 48000  # Paddle's own bound, well inside the kernel's


class Cluster(Struct, frozen=True, kw_only=True):
    """How the nodes meet."""

    master: str | None = None
    node_rank: int | None = None
    min_nodes: int = 1
    max_nodes: int = 1
    host: str | None = None
    hosts: tuple[str, ...] = ()  # by node rank, if a list or a scheduler names them
    ports: tuple[int, ...] = ()  # then the nodes meet at node 0, at the first of these that is free
    start_port: int | None = None  # with --ips
    job_id: str = "default"
    sort_ip: bool = False
    elastic_level: int = -1
    elastic_timeout: float = 30.0

    @property
    def by_etcd(self) -> bool:
        return (self.master or "").startswith("etcd://")


class Share(Struct, frozen=True):
    """One node's part of an attempt."""

    address: str
    workers: int
    servers: int
    ports: tuple[int, ...]  # one for the store, then one for each worker and each server


class PaddleSpec(Struct, frozen=True, kw_only=True):
    python: str
    command: tuple[str, ...]
    workers: int
    devices: Devices = Devices()
    selected: tuple[int, ...] = ()  # positions in the list of visible devices
    log_dir: str = "log"  # empty for no files
    log_overwrite: bool = False
    variables: dict[str, str] = {}  # that flags add for every worker
    port_range: tuple[int, int] = (35100, 64000)
    fixed_port: int | None = None
    meeting: Cluster = Cluster()
    policy: Policy = Policy()


class PaddleJob:
    mode = "paddle"

    def __init__(self, spec: PaddleSpec) -> None:
        self.spec = spec
        self.command = spec.command
        self.policy = spec.policy
        self.pod = "".join(ascii_lowercase[byte % 26] for byte in os.urandom(6))
        self._reserved: socket.socket | None = None

    def place(self) -> Placement:
        given, share = self.spec.meeting, self.offer()
        if given.start_port is not None:
            self._reserved = self._reserved or ports.reserve_given(given.start_port, "--ips and --start_port")
        return self.place_among([msgspec.structs.replace(share, address=given.host or "127.0.0.1")], 0)

    def offer(self) -> Share:
        """Choose this node's ports for an attempt."""
        first, workers = self.spec.meeting.start_port, self.spec.workers
        own = self._free_ports(workers) if first is None else (first, *range(first, first + workers))
        return Share("", workers, 0, own)

    def place_among(self, shares: Sequence[Share], index: int) -> Placement:
        return Placement(
            node_rank=index,
            nodes=len(shares),
            first_rank=sum(share.workers for share in shares[:index]),
            world_size=sum(share.workers + share.servers for share in shares),
            master_addr=shares[0].address,
            master_port=shares[0].ports[0],
            endpoints=tuple(f"{one.address}:{port}" for one in shares for port in one.ports[1 : 1 + one.workers]),
        )

    def workers(self, placement: Placement, attempt: int) -> list[WorkerSpec]:
        if self.spec.log_dir:
            try:
                os.makedirs(self.spec.log_dir, exist_ok=True)
            except OSError as error:
                if not attempt:
                    problem = f"--log_dir {self.spec.log_dir} cannot be used: {error.strerror}; choose another"
                    raise UsageError(problem) from None
        return [self._worker(placement, attempt, local_rank) for local_rank in range(self.spec.workers)]

    def close(self, culprit: int | None, code: int) -> None:
        """Paddle's launcher leaves nothing to be done at the end."""

    def _free_ports(self, count: int) -> tuple[int, ...]:
        store, *own = ports.free_ports(count + 1, *self.spec.port_range)
        self._reserved = ports.reserve_given(store, "PORT_RANGE")
        if self.spec.fixed_port is not None:
            first = self.spec.fixed_port + (self.spec.meeting.node_rank or 0)
            own = list(range(first, first + count))
        return store, *own

    def _worker(self, placement: Placement, attempt: int, local_rank: int) -> WorkerSpec:
        rank = placement.first_rank + local_rank
        environment = self._environment(self._variables(placement, local_rank), rank)
        route = self._route(attempt, self._log_name(placement, local_rank), shown=not local_rank)
        return WorkerSpec(
            rank=rank, local_rank=local_rank, command=self.command, environment=environment, stdout=route, stderr=route
        )

    def _environment(self, variables: Mapping[str, object], trainer: int | None) -> dict[str, str]:
        own = {"POD_NAME": self.pod, "PADDLE_LOG_DIR": os.path.abspath(self.spec.log_dir)}
        own |= {name: str(value) for name, value in variables.items()}
        # The stock launcher's own import of Paddle sets this for the workers, and NumPy reads it too.
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        for proxy in ("http_proxy", "https_proxy"):  # ranks must reach each other directly
            if proxy in environment:
                environment[f"{proxy}_original"] = environment.pop(proxy)
        environment |= own
        if trainer is not None and (backup := self._back_up(own, trainer)):
            environment["PADDLE_BACKUP_ENV_PATH"] = backup
            limit = int(os.environ.get("PADDLE_ENV_LIMIT_LEN", _LONGEST_VARIABLE))
            if len(own.get("PADDLE_TRAINER_ENDPOINTS", "")) >= limit:
                environment.pop("PADDLE_TRAINER_ENDPOINTS", None)
        return environment

    def _variables(self, placement: Placement, local_rank: int) -> dict[str, object]:
        rank = placement.first_rank + local_rank
        return {
            "PADDLE_MASTER": f"{placement.master_addr}:{placement.master_port}",
            "PADDLE_NNODES": placement.nodes,
            "PADDLE_TRAINER_ID": rank,
            "PADDLE_GLOBAL_RANK": rank,
            "PADDLE_TRAINERS_NUM": placement.world_size,
            "PADDLE_GLOBAL_SIZE": placement.world_size,
            "PADDLE_RANK_IN_NODE": local_rank,
            "PADDLE_LOCAL_RANK": local_rank,
            "PADDLE_LOCAL_SIZE": self.spec.workers,
            "PADDLE_CURRENT_ENDPOINT": placement.endpoints[rank],
            "PADDLE_TRAINER_ENDPOINTS": ",".join(placement.endpoints),
            **self._device_variables(local_rank),
            **self.spec.variables,
        }

    def _device_variables(self, local_rank: int) -> dict[str, str]:
        spec = self.spec
        if not spec.selected:
            return {"PADDLE_DISTRI_BACKEND": "gloo"}
        own = spec.selected if spec.workers == 1 else [spec.selected[local_rank % len(spec.selected)]]
        plugin = {"PADDLE_DISTRI_BACKEND": "xccl", "PADDLE_XCCL_BACKEND": spec.devices.kind}
        return {f"FLAGS_selected_{spec.devices.kind}s": ",".join(map(str, own))} | (
            plugin if spec.devices.plugin else {}
        )

    def _back_up(self, variables: dict[str, str], rank: int) -> str | None:
        """Paddle looks here for a list too long for the environment. Only our own variables go in: no secrets."""
        if self.spec.log_dir:
            path = Path(self.spec.log_dir, f"backup_env.{rank}.json").absolute()
            with log.suppress(OSError, UnicodeEncodeError):
                path.write_bytes(msgspec.json.encode(variables))
                return str(path)
        return None

    def _log_name(self, placement: Placement, local_rank: int) -> str:
        return f"workerlog.{local_rank}"

    def _route(self, attempt: int, name: str, *, shown: bool) -> Route:
        if not self.spec.log_dir:
            return Route(console=STDOUT)
        file = os.path.join(self.spec.log_dir, name)
        if self.spec.log_overwrite and not attempt:
            with log.suppress(OSError):
                os.truncate(file, 0)
        return Route(console=STDOUT if shown else None, file=file)
