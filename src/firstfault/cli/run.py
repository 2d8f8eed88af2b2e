"""`firstfault run`: torchrun's flags, turned into a job."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator

from firstfault.agent.main import launch
from firstfault.check import quick
from firstfault.cli import torch_flags
from firstfault.cli.flags import JobParser, listing
from firstfault.cli.own_flags import add_launching, add_own, add_shared, options_from, unspanned_step
from firstfault.errors import UsageError
from firstfault.language import Lang, tr
from firstfault.launchers import devices
from firstfault.launchers.interpreter import choose_python, has_torch_before, require_program, require_script
from firstfault.launchers.spec import Policy, Preload
from firstfault.launchers.torchrun import TorchJob, TorchSpec
from firstfault.launchers.torchrun_logs import LogSpec

_RUN_PATH = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
_AGENT_VARIABLES = (
    "TORCHELASTIC_ENABLE_FILE_TIMER",
    "TORCHELASTIC_HEALTH_CHECK_PORT",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT",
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
    add_own(parser, "--preload", "MODULES", "import these once, and fork the workers", listing)
    add_shared(parser)
    args = parser.read(argv)
    if not args.rest:
        parser.error("no script was given")
    options = options_from(args)
    spec = _spec(args)
    idle = list(_without_effect(args, options.lang))
    if not (args.nnodes or args.standalone) and spec.rendezvous.max_nodes == 1:
        idle += unspanned_step(options.lang)
    warnings = quick.warnings(options.lang, idle, ranks=spec.workers, nodes=spec.rendezvous.max_nodes)
    return launch(TorchJob(spec), options, warnings, _preload(args, spec))


def _preload(args: argparse.Namespace, spec: TorchSpec) -> Preload | None:
    if not args.preload:
        return None
    if args.no_python or args.run_path or (os.path.isdir(args.rest[0]) and not args.module):
        raise UsageError("--preload needs a script file or -m MODULE, without --no-python or --run-path; leave it out")
    own = ("CUDA_VISIBLE_DEVICES",) if spec.virtual_local_rank else ()
    return Preload(modules=args.preload, program=spec.program, rank_variables=own)


def _spec(args: argparse.Namespace) -> TorchSpec:
    if args.logs_specs not in (None, "default"):
        raise UsageError(
            f"--logs-specs {args.logs_specs} is a torchrun plug-in; use `firstfault watch -- torchrun ...`"
        )
    python = choose_python(args.python, "torch")
    program = _program(args, python)
    workers = _workers(args, python)
    cpus = []
    if args.numa_binding:
        from firstfault.launchers import numa

        cpus = numa.bind(python, args.numa_binding, workers)
    local_rank = []
    if args.pass_local_rank and not args.use_env:
        local_rank = [("--local_rank" if has_torch_before(python, 2) else "--local-rank") + "=${local_rank}"]
    return TorchSpec(
        python=python,
        program=program,
        arguments=(*local_rank, *args.rest[1:]),
        workers=workers,
        role=args.role,
        virtual_local_rank=args.virtual_local_rank,
        cpus=tuple(cpus),
        signals_to_handle=",".join(number.name for number in args.signals_to_handle),
        rendezvous=torch_flags.rendezvous(args),
        logs=LogSpec(
            log_dir=args.log_dir,
            redirects=args.redirects,
            tee=args.tee,
            shown=args.local_ranks_filter,
            stdout_filters=args.duplicate_stdout_filters,
            stderr_filters=args.duplicate_stderr_filters,
        ),
        policy=Policy(
            stop_signals=args.signals_to_handle, shutdown_timeout=args.shutdown_timeout, max_restarts=args.max_restarts
        ),
    )


def _program(args: argparse.Namespace, python: str) -> tuple[str, ...]:
    script = args.rest[0]
    if args.run_path:
        require_script(script)
        return python, "-u", "-c", _RUN_PATH, script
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
    if isinstance(wanted, int) and not args.oversubscribe:
        devices.require_torch_gpus(python, workers)
    return workers


def _without_effect(args: argparse.Namespace, lang: Lang) -> Iterator[str]:
    """No flag is ignored in silence."""
    idle = [name for name in _AGENT_VARIABLES if os.environ.get(name, "0") not in ("", "0")]
    if args.event_log_handler != "null":
        idle.append("--event-log-handler")
    if args.run_path and args.start_method != "spawn":
        idle.append("--start-method")
    if idle:
        names = ", ".join(idle)
        en = f"{names} only steers torchrun's own agent and has no effect here; `firstfault watch -- torchrun` keeps it"
        yield tr(
            lang, en, f"{names} 只作用于 torchrun 自己的 agent，在这里无效；如需保留请用 `firstfault watch -- torchrun`"
        )
    if args.node_rank and (args.standalone or args.rdzv_backend != "static"):
        yield tr(lang, "--node-rank has an effect only on the static backend", "--node-rank 只对 static 后端有效")
