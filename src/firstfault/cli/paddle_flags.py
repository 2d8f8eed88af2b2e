"""The flags of paddle.distributed.launch, as of Paddle 3.3."""

from __future__ import annotations

import argparse
import os
import re
from typing import TYPE_CHECKING

from msgspec.structs import replace

from firstfault.cli.flags import JobParser, boolean, integer, listing, node_range, port, seconds, whole
from firstfault.cli.own_flags import allocation
from firstfault.errors import UsageError
from firstfault.launchers.paddle import Cluster
from firstfault.launchers.ports import split_endpoint

if TYPE_CHECKING:
    from firstfault.launchers.allocation import Allocation
    from firstfault.launchers.paddle_roles import Roles

# Those of the launcher of Paddle 2.2 and before, which the stock one falls back on.
LEGACY = (
    "workers", "worker_num", "heter_workers", "heter_worker_num", "heter_devices", "coordinators", "coordinator_num",
    "http_port", "elastic_server", "elastic_pre_hook", "np", "scale", "force", "cluster_topo_path",
    "rank_mapping_path", "enable_auto_mapping",
)  # fmt: skip


def add(parser: JobParser) -> None:
    add_meeting(parser)
    flag = parser.flag
    flag("--log_dir", default="log", variable="PADDLE_LOG_DIR")
    flag("--log_level", default="INFO", variable="PADDLE_LOG_LEVEL")
    flag("--log_overwrite", convert=boolean, default=False, variable="PADDLE_LOG_OVERWRITE")
    flag("--run_mode", variable="PADDLE_RUN_MODE")
    flag("--server_num", convert=whole(0), variable="PADDLE_SERVER_NUM")
    flag("--trainer_num", convert=whole(0), variable="PADDLE_TRAINER_NUM")
    flag("--with_gloo", default="1", variable="PADDLE_WITH_GLOO")
    flag("--max_restart", convert=lambda text: max(0, integer(text)), variable="PADDLE_MAX_RESTART")
    flag("--auto_parallel_config", variable="PADDLE_AUTO_PARALLEL_CONFIG")
    flag("--auto_cluster_config", convert=boolean, default=False, variable="PADDLE_AUTO_CLUSTER")
    flag("--enable_gpu_log", convert=boolean)
    flag("--auto_tuner_json")
    flag("--legacy", convert=boolean)
    flag("--backend", origin="legacy")
    # Paddle has only the variables for these two.
    flag("--port_range", convert=_port_range, default=(35100, 64000), variable="PORT_RANGE", origin="ours")
    flag("--fixed_port", convert=port, variable="FLAGS_FIXED_PORT", origin="ours")
    for name in LEGACY:
        flag(f"--{name}", origin="legacy")


def add_meeting(parser: JobParser) -> None:
    flag = parser.flag
    flag("--master", variable="PADDLE_MASTER")
    flag("--rank", convert=integer, variable="PADDLE_RANK" if "PADDLE_RANK" in os.environ else "PADDLE_TRAINER_ID")
    flag("--nnodes", convert=_node_range, variable="PADDLE_NNODES")
    flag("--nproc_per_node", convert=whole(0), variable="PADDLE_NPROC_PER_NODE")
    names = ("--devices", "--gpus", "--npus", "--xpus", "--selected_gpus", "--selected_xpus")
    flag(*names, convert=listing, default=(), variable="PADDLE_DEVICES")
    flag("--host", variable="POD_IP")
    flag("--ips", convert=listing, default=(), variable="PADDLE_IPS")
    flag("--start_port", convert=port, default=6070, variable="PADDLE_START_PORT")
    flag("--job_id", default="default", variable="PADDLE_JOB_ID")
    flag("--sort_ip", convert=boolean, default=False, variable="PADDLE_SORT_IP")
    flag("--servers", convert=listing, default=(), variable="PADDLE_SERVERS_ENDPOINTS")
    flag("--trainers", convert=listing, default=(), variable="PADDLE_TRAINERS_ENDPOINTS")
    flag("--gloo_port", convert=port, default=6767, variable="PADDLE_GLOO_PORT")
    flag("--elastic_level", convert=integer, default=-1, variable="PADDLE_ELASTIC_LEVEL")
    flag("--elastic_timeout", convert=seconds, default=30.0, variable="PADDLE_ELASTIC_TIMEOUT")


def variable_wins(variable: str) -> bool:
    """Over its flag: Paddle's do, and ours do not."""
    return not variable.startswith("FIRSTFAULT_")


def meeting(args: argparse.Namespace) -> Cluster:
    """Flags and their variables come first, and a scheduler fills in what they leave open."""
    master, size = _master_and_size(args)
    given = Cluster(
        master=master,
        node_rank=None if args.rank is None or args.rank < 0 else args.rank,
        min_nodes=size[0] if size else 1,
        max_nodes=size[1] if size else 1,
        host=args.host if "." in (args.host or "") else None,
        job_id=args.job_id,
        sort_ip=args.sort_ip,
        elastic_level=args.elastic_level,
        elastic_timeout=args.elastic_timeout,
    )
    if hosts := _listed_hosts(args):
        given = _among(given, hosts, args.gloo_port, "--servers and --trainers")
    elif args.ips and not master:
        given = replace(given, node_rank=0) if is_unlisted(args) else given
        given = replace(_among(given, args.ips, args.start_port, "--ips"), start_port=args.start_port)
    elif allocated := allocation(size):
        given = _completed(given, allocated, sized=size is not None)
    if given.master and not (given.ports or given.by_etcd or re.search(r":\d+\s*$", given.master)):
        if given.max_nodes > 1:
            raise UsageError(f"--master {given.master!r} has no port; write it as ip:port or etcd://ip:port")
        given = replace(given, master=None)  # one node never calls it
    if given.max_nodes > 1 and (given.node_rank or 0) >= given.max_nodes:
        raise UsageError(f"--rank {given.node_rank} is outside a job of {given.max_nodes} nodes; check --nnodes")
    return given


def has_master(args: argparse.Namespace) -> bool:
    return bool(_master_and_size(args)[0])


def is_unlisted(args: argparse.Namespace) -> bool:
    """Whether --ips lacks this machine. Paddle's launcher then takes it for the first, which it is behind NAT."""
    if len(args.ips) < 2 or has_master(args) or (args.rank is not None and args.rank >= 0) or args.host in args.ips:
        return False
    from firstfault.host.addresses import is_own

    return not any(map(is_own, args.ips))


def is_parameter_server(args: argparse.Namespace) -> bool:
    return bool(args.servers or args.trainers or args.server_num or args.trainer_num or args.run_mode == "ps")


def roles(args: argparse.Namespace, cluster: Cluster) -> Roles | None:
    """None unless it is a parameter-server job."""
    if not is_parameter_server(args):
        return None
    from firstfault.launchers.paddle_roles import Roles

    if not _listed_hosts(args):
        return Roles(servers=args.server_num or 1, trainers=args.trainer_num or 1, with_gloo=args.with_gloo)
    trainers, servers = (
        [number or 0 for host, number in _endpoints(args, flag) if host == cluster.host]
        for flag in ("trainers", "servers")
    )
    ports = (args.gloo_port, *trainers, *servers)
    return Roles(servers=len(servers), trainers=len(trainers), ports=ports, with_gloo=args.with_gloo)


def _master_and_size(args: argparse.Namespace) -> tuple[str | None, tuple[int, int] | None]:
    for variable in ("DISTRIBUTED_TRAINER_ENDPOINTS", "PADDLE_TRAINER_ENDPOINTS"):  # hosted platforms set these
        if endpoints := listing(os.environ.get(variable, "")):
            first = endpoints[0] if ":" in endpoints[0] else f"{endpoints[0]}:6768"
            nodes = len({endpoint.partition(":")[0] for endpoint in endpoints})
            return None if os.environ.get("PADDLE_LAUNCH_WITH_ARGS") == "1" else first, (nodes, nodes)
    return args.master, args.nnodes


def _endpoints(args: argparse.Namespace, flag: str) -> list[tuple[str, int | None]]:
    endpoints = [split_endpoint(endpoint, f"--{flag}") for endpoint in getattr(args, flag)]
    if not all(number for _, number in endpoints):
        raise UsageError(f"each of --{flag} needs a port; write them as ip:port,ip:port")
    return endpoints


def _listed_hosts(args: argparse.Namespace) -> tuple[str, ...]:
    """Trainers first, so that their ids follow the list."""
    if not (args.servers and args.trainers):
        return ()
    return tuple(dict.fromkeys(host for flag in ("trainers", "servers") for host, _ in _endpoints(args, flag)))


def _among(given: Cluster, hosts: tuple[str, ...], port: int, flag: str) -> Cluster:
    """The nodes meet at a port of the first host, which is left to the workers afterwards."""
    rank = 0 if len(hosts) == 1 else given.node_rank
    if rank is None:
        from firstfault.host.addresses import own_index

        rank = own_index(hosts, given.host, flag)
    host, count = hosts[min(rank, len(hosts) - 1)], len(hosts)
    return replace(
        given, master=None, node_rank=rank, min_nodes=count, max_nodes=count, host=host, hosts=hosts, ports=(port,)
    )


def _completed(given: Cluster, allocated: Allocation, *, sized: bool) -> Cluster:
    if allocated.nodes and not sized:
        given = replace(given, min_nodes=allocated.nodes, max_nodes=allocated.nodes)
    if given.node_rank is None and not given.by_etcd:
        given = replace(given, node_rank=allocated.node_rank, hosts=allocated.hosts)
    if not given.master and allocated.master:
        given = replace(given, master=allocated.master, ports=allocated.ports or (6768,))
    return given


def _node_range(text: str) -> tuple[int, int]:
    return (1, 1) if text.strip() in ("", "0") else node_range(text)


def _port_range(text: str) -> tuple[int, int]:
    low, _, high = text.partition(":")
    return port(low), whole(port(low), 65535)(high)
