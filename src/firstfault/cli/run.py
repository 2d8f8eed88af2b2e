"""`firstfault run`: torchrun's flags, turned into a job."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Iterator

from msgspec.structs import replace

from firstfault.agent.main import launch
from firstfault.agent.options import Options
from firstfault.check import quick
from firstfault.cli import torch_flags
from firstfault.cli.flags import JobParser, UnknownFlag, listing
from firstfault.cli.own_flags import add_launching, add_own, add_shared, allocation, options_from, unspanned_step
from firstfault.errors import UsageError
from firstfault.language import Lang, tr
from firstfault.launchers import devices
from firstfault.launchers.interpreter import choose_python, has_torch_before, require_program, require_script
from firstfault.launchers.spec import Policy, Preload
from firstfault.launchers.torchrun import Rendezvous, TorchJob, TorchSpec
from firstfault.launchers.torchrun_logs import LogSpec

# Under torchrun the script runs in a child of `multiprocessing`, whose start method is then the script's default too.
_RUN_PATH = (
    "import multiprocessing, os, runpy, sys; del sys.argv[0]; sys.path[:] = map(os.path.abspath, sys.path); "
    "multiprocessing.set_start_method({method!r}); runpy.run_path(sys.argv[0], run_name='__main__')"
)


def main(argv: list[str]) -> int:
    parser = JobParser(
        "run",
        usage="[torchrun's flags] [flags] SCRIPT ...",
        description="Start a PyTorch job as torchrun does, and name its first fault.",
        example="firstfault run --nproc-per-node 8 train.py --lr 3e-4",
    )
    torch_flags.add(parser)
    add_launching(parser)
    add_own(parser, "--pass-local-rank", None, "add --local-rank=N, as torch.distributed.launch")
    add_own(parser, "--no-agent-store", None, argparse.SUPPRESS)
    add_own(parser, "--preload", "MODULES", "import these once, and fork the workers", listing)
    add_shared(parser)
    try:
        args = parser.read(argv)
    except UnknownFlag:
        from firstfault.cli.handover import learn_newer_flags

        learn_newer_flags(parser, argv, "torch")
        args = parser.read(argv)
    if not args.rest:
        parser.error("no script was given")
    options = options_from(args)
    python = choose_python(args.python, "torch", runs_script=not (args.no_python or args.run_path))
    if reasons := list(_needs_torchrun(parser, args)):
        return _hand_over(parser, args, options, python, reasons)
    spec = _spec(args, python)
    notes = list(_warnings(args, spec, options.lang))
    if args.numa_binding:
        spec = _bound(spec, args.numa_binding, notes, options.lang)
    warnings = quick.warnings(options.lang, notes, ranks=spec.workers, nodes=spec.rendezvous.max_nodes)
    return launch(TorchJob(spec), options, warnings, _preload(args, spec))


def _needs_torchrun(parser: JobParser, args: argparse.Namespace) -> Iterator[str]:
    """The flags and variables that only torchrun's own agent can honour."""
    yield from (flag.partition("=")[0] for flag in parser.flags_of("newer"))
    if args.logs_specs not in (None, "default"):
        yield f"--logs-specs {args.logs_specs}"
    if args.event_log_handler != "null":
        yield "--event-log-handler"
    if torch_flags.has_plugin_endpoint(args):
        yield f"--rdzv-backend {args.rdzv_backend}"
    if re.search(r"^-|\$(?:\$|\{?local_rank)", script := args.rest[0]):  # a flag for Python, or a script for each rank
        yield repr(script)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if args.virtual_local_rank and visible is not None and re.search(r"(?:^|,)\s*(?:-|,|$)", visible):
        yield f"--virtual-local-rank + CUDA_VISIBLE_DEVICES={visible!r}"  # it gives some rank no GPU
    for name in ("ENABLE_FILE_TIMER", "HEALTH_CHECK_PORT", "UNINTERRUPTIBLE_STATE_TIMEOUT"):
        if os.environ.get(f"TORCHELASTIC_{name}", "0") not in ("", "0"):
            yield f"TORCHELASTIC_{name}"


def _hand_over(parser: JobParser, args: argparse.Namespace, options: Options, python: str, reasons: list[str]) -> int:
    from firstfault.cli.handover import hand_over

    flags = parser.flags_of("stock", "newer")
    if not (args.standalone or torch_flags.has_plugin_endpoint(args)) and allocation(args.nnodes):
        flags += _place_flags(torch_flags.rendezvous(args))
    if has_torch_before(python, 2):  # it knows only underscores
        flags = [re.sub(r"^--([\w-]+)", lambda name: "--" + name[1].replace("-", "_"), flag) for flag in flags]
    if args.python and "PYTHON_EXEC" in os.environ:
        os.environ["PYTHON_EXEC"] = python
    words = (*flags, "--", args.rest[0], *_arguments(args, python))
    return hand_over("torch", python, words, reasons=reasons, args=args, options=options, policy=_policy(args))


def _place_flags(place: Rendezvous) -> list[str]:
    """What the scheduler told us, since torchrun does not ask it."""
    from firstfault.host.addresses import endpoint

    flags = [f"--nnodes={place.min_nodes}:{place.max_nodes}", f"--rdzv-id={place.run_id}"]
    if place.backend == "static":
        flags.append(f"--node-rank={place.node_rank or 0}")
    if place.host and (port := place.port or (29500 if place.backend == "static" else None)):
        flags.append(f"--rdzv-endpoint={endpoint(place.host, port)}")
    elif place.host:
        flags.append(f"--rdzv-endpoint={place.host}")
    return flags


def _preload(args: argparse.Namespace, spec: TorchSpec) -> Preload | None:
    if not args.preload:
        return None
    if args.no_python or args.run_path or (os.path.isdir(args.rest[0]) and not args.module):
        raise UsageError("--preload needs a script file or -m MODULE, without --no-python or --run-path; leave it out")
    own = ("CUDA_VISIBLE_DEVICES",) if spec.virtual_local_rank else ()
    return Preload(modules=args.preload, program=spec.program, rank_variables=own)


def _spec(args: argparse.Namespace, python: str) -> TorchSpec:
    rendezvous = torch_flags.rendezvous(args)
    unshared = rendezvous.backend != "static" and os.environ.get("TORCH_DISABLE_SHARE_RDZV_TCP_STORE") == "1"
    return TorchSpec(
        python=python,
        program=_program(args, python),
        arguments=_arguments(args, python),
        workers=_workers(args, python),
        role=args.role,
        virtual_local_rank=args.virtual_local_rank,
        signals_to_handle=args.signals_to_handle,
        agent_store=not (args.no_agent_store or unshared),
        rendezvous=rendezvous,
        logs=LogSpec(
            log_dir=args.log_dir,
            redirects=args.redirects,
            tee=args.tee,
            shown=args.local_ranks_filter,
            stdout_filters=args.duplicate_stdout_filters,
            stderr_filters=args.duplicate_stderr_filters,
        ),
        policy=_policy(args),
    )


def _policy(args: argparse.Namespace) -> Policy:
    signals = torch_flags.stop_signals(args.signals_to_handle)[0]
    return Policy(stop_signals=signals, shutdown_timeout=args.shutdown_timeout, max_restarts=args.max_restarts)


def _arguments(args: argparse.Namespace, python: str) -> tuple[str, ...]:
    if not args.pass_local_rank or args.use_env:
        return tuple(args.rest[1:])
    return ("--local_rank" if has_torch_before(python, 2) else "--local-rank") + "=${local_rank}", *args.rest[1:]


def _program(args: argparse.Namespace, python: str) -> tuple[str, ...]:
    script = args.rest[0]
    if args.run_path:
        require_script(script)
        return python, "-u", "-c", _RUN_PATH.format(method=args.start_method), script
    if args.no_python and args.module:
        raise UsageError("--no-python and --module cannot go together: a module needs Python; leave one out")
    if args.no_python:
        require_program(script)
        return (script,)
    if args.module:
        return python, "-u", "-m", script
    require_script(script)
    return python, "-u", script


def _workers(args: argparse.Namespace, python: str) -> int:
    wanted: int | str = args.nproc_per_node
    workers = wanted if isinstance(wanted, int) else devices.torch_workers(python, wanted)
    visible = devices.listed("CUDA_VISIBLE_DEVICES")
    if args.virtual_local_rank and visible is not None and len(visible) < workers:
        raise UsageError(
            f"--virtual-local-rank needs {workers} entries in CUDA_VISIBLE_DEVICES, which has {len(visible)}"
        )
    return workers


def _bound(spec: TorchSpec, mode: str, notes: list[str], lang: Lang) -> TorchSpec:
    from firstfault.launchers import numa

    try:
        return replace(spec, cpus=tuple(numa.bind(spec.python, mode, spec.workers)))
    except numa.CannotBind as why:
        en = f"--numa-binding cannot be applied ({why}), so the ranks are not bound"
        notes.append(tr(lang, en, f"--numa-binding 未生效（{why}），本次不绑核"))
        return spec


def _warnings(args: argparse.Namespace, spec: TorchSpec, lang: Lang) -> Iterator[str]:
    """No flag is ignored in silence."""
    if args.node_rank and (args.standalone or args.rdzv_backend != "static"):
        yield tr(lang, "--node-rank has an effect only on the static backend", "--node-rank 只对 static 后端有效")
    if names := ", ".join(torch_flags.stop_signals(args.signals_to_handle)[1]):
        en = f"--signals-to-handle: {names} cannot be handled"
        yield tr(lang, en, f"--signals-to-handle：无法捕获 {names}，已忽略")
    may_share = isinstance(args.nproc_per_node, int) and not args.oversubscribe
    if may_share and (gpus := devices.torch_gpus_if_fewer(spec.python, spec.workers)):
        yield devices.sharing_warning(spec.workers, gpus, "gpu", lang)
    if not (args.nnodes or args.standalone) and spec.rendezvous.max_nodes == 1:
        yield from unspanned_step(lang)
