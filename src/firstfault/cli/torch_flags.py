"""torchrun's flags, as of torch 2.13."""

from __future__ import annotations

import argparse
import math
import os
import re
import signal
import socket
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from firstfault.cli.flags import Convert, JobParser, integer, listing, node_range, one_of, seconds, whole
from firstfault.cli.own_flags import allocation
from firstfault.errors import UsageError
from firstfault.launchers.ports import split_endpoint
from firstfault.launchers.spec import STOP_SIGNALS
from firstfault.launchers.torchrun import Rendezvous
from firstfault.launchers.torchrun_logs import Streams

if TYPE_CHECKING:
    from firstfault.launchers.allocation import Allocation

_BACKENDS = ("static", "c10d", "etcd", "etcd-v2")  # any other is a plug-in
_CANNOT_BE_HANDLED = ("SIGKILL", "SIGSTOP", "SIGCHLD")


def add(parser: JobParser) -> None:
    add_rendezvous(parser)
    flag = partial(_flag, parser)
    flag("--max-restarts", convert=whole(0), default=0)
    flag("--monitor-interval", convert=seconds)  # we hear of an exit at once, so any interval is kept to
    flag("--role", default="default")
    flag("--module", "-m", convert=None)
    flag("--no-python", convert=None)
    flag("--run-path", convert=None)
    flag("--start-method", convert=one_of("spawn", "fork", "forkserver"), default="spawn")
    flag("--log-dir")
    flag("--redirects", "-r", convert=_streams, default=0)
    flag("--tee", "-t", convert=_streams, default=0)
    flag("--local-ranks-filter", convert=lambda text: frozenset(map(integer, listing(text))), default=frozenset())
    flag("--duplicate-stdout-filters", convert=_filters, default=())
    flag("--duplicate-stderr-filters", convert=_filters, default=())
    flag("--signals-to-handle", default=",".join(number.name for number in STOP_SIGNALS))
    flag("--virtual-local-rank", convert=None)
    flag("--event-log-handler", default="null")
    variable = "PET_SHUTDOWN_TIMEOUT" if "PET_SHUTDOWN_TIMEOUT" in os.environ else "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
    parser.flag("--shutdown-timeout", convert=seconds, default=30.0, variable=variable)
    parser.flag("--logs-specs")
    parser.flag("--numa-binding", convert=one_of("node", "socket", "exclusive", "core-complex"))
    parser.flag("--use-env", convert=None, origin="ours")  # torch.distributed.launch's


def add_rendezvous(parser: JobParser) -> None:
    flag = partial(_flag, parser)
    flag("--nnodes", convert=node_range)
    flag("--nproc-per-node", convert=lambda text: text if text.isidentifier() else whole(1)(text), default=1)
    flag("--rdzv-backend", default="static")
    flag("--rdzv-endpoint")
    flag("--rdzv-id")
    flag("--rdzv-conf", convert=_settings, default={})
    flag("--standalone", convert=None)
    flag("--node-rank", convert=integer)  # this and the port are checked only where they are used
    flag("--master-addr")
    flag("--master-port", convert=integer)
    flag("--local-addr")


def rendezvous(args: argparse.Namespace) -> Rendezvous:
    """Flags and their variables come first, and a scheduler fills in what they leave open."""
    allocated = None if args.standalone else allocation(args.nnodes)
    min_nodes, max_nodes = args.nnodes or ((allocated and allocated.nodes) or 1,) * 2
    static = args.rdzv_backend == "static"
    if args.standalone and min_nodes > 1:
        raise UsageError(f"--standalone is for one node, but --nnodes asks for {min_nodes}; leave one of them out")
    if args.standalone or (static and not args.rdzv_endpoint and args.master_port is None and max_nodes == 1):
        return Rendezvous(backend="c10d", run_id=_uuid(), local_addr=args.local_addr or _own_name())
    host, number = _endpoint(args)
    alone = max_nodes == 1
    given = Rendezvous(
        backend=args.rdzv_backend,
        run_id=args.rdzv_id or (_uuid() if args.rdzv_id == "" and alone else "none"),
        min_nodes=min_nodes,
        max_nodes=max_nodes,
        node_rank=args.node_rank,
        host=host,
        port=number,
        local_addr=args.local_addr or (_own_name() if alone and not static else None),
        settings=_with_whole_timeouts(args.rdzv_conf, args.rdzv_backend),
    )
    if allocated:
        given = _completed(given, allocated)
    if static and not 0 <= (given.node_rank or 0) < max_nodes:
        raise UsageError(f"--node-rank {given.node_rank} is outside a job of {max_nodes} node(s); check --nnodes")
    return given


def has_plugin_endpoint(args: argparse.Namespace) -> bool:
    """Only the backend's plug-in knows how to read an endpoint such as a URL."""
    plain = re.fullmatch(r"(?:[\w.-]*|\[[\w:.%]+\])(?::\d+)?", (args.rdzv_endpoint or "").strip())
    return args.rdzv_backend not in _BACKENDS and not args.standalone and not plain


def stop_signals(text: str) -> tuple[tuple[signal.Signals, ...], list[str]]:
    """And the names that cannot be handled, over which torchrun too only warns."""
    bad = [name for name in listing(text) if name not in signal.Signals.__members__ or name in _CANNOT_BE_HANDLED]
    return tuple(signal.Signals[name] for name in listing(text) if name not in bad), bad


def _endpoint(args: argparse.Namespace) -> tuple[str | None, int | None]:
    if args.rdzv_conf.get("store_type") == "file":
        return args.rdzv_endpoint, None
    if args.rdzv_endpoint:
        return split_endpoint(args.rdzv_endpoint, "--rdzv-endpoint")
    if args.rdzv_backend != "static":
        return None, None
    if not 0 <= (args.master_port or 0) <= 65535:
        raise UsageError(f"--master-port {args.master_port} is not a port; give one from 0 to 65535")
    return args.master_addr and args.master_addr.strip().strip("[]"), args.master_port


def _own_name() -> str | None:
    """torchrun's MASTER_ADDR on one node. A script may give it to other machines, as torchft's replicas do."""
    from firstfault.host.addresses import is_own

    name = socket.getfqdn()
    return name if is_own(name) else None


def _completed(given: Rendezvous, allocated: Allocation) -> Rendezvous:
    if given.host and given.node_rank is not None:  # it works under torchrun, on a port that the script may know
        return given
    if given.run_id == "none" and allocated.name and not given.host:
        given = replace(given, run_id=allocated.name)
    if given.node_rank is None:
        given = replace(given, node_rank=allocated.node_rank, hosts=allocated.hosts)
    if given.backend == "static" or (given.backend == "c10d" and not given.host):
        ports = () if given.port else allocated.ports
        port = ports[0] if ports else given.port
        given = replace(given, host=given.host or allocated.master, port=port, spare_ports=ports[1:])
    return given


def _flag(parser: JobParser, *names: str, convert: Convert | None = str, default: object = None) -> None:
    parser.flag(*names, convert=convert, default=default, variable="PET_" + names[0][2:].upper().replace("-", "_"))


def _uuid() -> str:
    """Importing `uuid` would cost the start several milliseconds."""
    return "-".join(os.urandom(length).hex() for length in (4, 2, 2, 2, 6))


def _streams(text: str) -> Streams:
    if re.fullmatch(r"[0-3]", text):
        return int(text)
    if re.fullmatch(r"\d+:[0-3](,\d+:[0-3])*,?", text):
        return {int(rank): int(mask) for rank, _, mask in (pair.partition(":") for pair in listing(text))}
    raise argparse.ArgumentTypeError(
        f"{text!r} is not 0 (none), 1 (stdout), 2 (stderr), 3 (both) or a list like 0:1,1:3"
    )


def _filters(text: str) -> tuple[str, ...]:
    """Two commas stand for a literal one."""
    return tuple(part.replace("\0", ",") for part in text.replace(",,", "\0").split(",") if part)


def _settings(text: str) -> dict[str, str]:
    pairs = {key.strip(): value.strip() for key, _, value in (pair.partition("=") for pair in listing(text))}
    if not all(pairs) or not all(pairs.values()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list like join_timeout=900,is_host=1")
    return pairs


def _with_whole_timeouts(settings: dict[str, str], backend: str) -> dict[str, str]:
    """Only those that the backend reads are checked. Quotes stay: they hide a key from torchrun, and so from us."""
    if backend in ("static", "etcd"):
        keys: tuple[str, ...] = ("timeout",) if backend == "static" else ("timeout", "last_call_timeout")
    elif backend in _BACKENDS:
        keys = tuple(f"{step}_timeout" for step in ("join", "last_call", "close", "heartbeat", "read"))
    else:
        keys = ("join_timeout",)
    try:
        return settings | {key: str(math.ceil(seconds(settings[key]))) for key in keys if key in settings}
    except argparse.ArgumentTypeError as error:
        raise UsageError(f"--rdzv-conf: {error}; write it like {keys[0]}=900") from None
