"""`firstfault paddle`: the flags of paddle.distributed.launch, turned into a job."""

from __future__ import annotations

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from firstfault.agent.main import launch
from firstfault.check import quick
from firstfault.cli import paddle_flags
from firstfault.cli.flags import JobParser
from firstfault.cli.own_flags import (
    add_launching,
    add_shared,
    add_shutdown_timeout,
    options_from,
    policy_from,
    unspanned_step,
)
from firstfault.errors import UsageError
from firstfault.language import Lang, tr
from firstfault.launchers import devices
from firstfault.launchers.devices import Devices
from firstfault.launchers.interpreter import choose_python, require_program, require_script
from firstfault.launchers.paddle import PaddleJob, PaddleSpec

_USE_WATCH = "use `firstfault watch -- python -m paddle.distributed.launch ...`"


def main(argv: list[str]) -> int:
    parser = JobParser(
        "paddle",
        usage="[Paddle's flags] [flags] SCRIPT ...",
        description="Start a Paddle job as paddle.distributed.launch does, and name its first fault.",
        example="firstfault paddle --gpus 0,1,2,3 train.py --epochs 10",
    )
    paddle_flags.add(parser)
    add_launching(parser)
    add_shared(parser)
    add_shutdown_timeout(parser)
    args = parser.read(argv, variables_win=lambda variable: not variable.startswith("FIRSTFAULT_"))
    if not args.rest:
        parser.error("no script was given")
    if stock_only := sorted(name for name in paddle_flags.STOCK_ONLY if getattr(args, name)):
        raise UsageError(f"--{stock_only[0]} needs Paddle's own launcher; {_USE_WATCH}")
    options = options_from(args)
    job, idle = _job(args), list(_warnings(parser, args, options.lang))
    if not (args.nnodes or args.ips) and job.spec.meeting.max_nodes == 1:
        idle += unspanned_step(options.lang)
    warnings = quick.warnings(options.lang, idle, ranks=job.spec.workers, nodes=job.spec.meeting.max_nodes)
    return launch(job, options, warnings)


def _job(args: argparse.Namespace) -> PaddleJob:
    spec = _spec(args)
    roles = paddle_flags.roles(args, spec.meeting)
    if not roles and args.run_mode != "rpc":
        return PaddleJob(spec)
    from firstfault.launchers.paddle_roles import RpcJob, ServerJob

    return ServerJob(spec, roles) if roles else RpcJob(spec)


def _spec(args: argparse.Namespace) -> PaddleSpec:
    python = choose_python(args.python, "paddle")
    command = _command(python, *args.rest)
    found = devices.paddle_devices(python)
    workers, selected = _workers(args, found)
    variables = {"PADDLE_AUTO_CLUSTER": args.auto_cluster_config} | _auto_parallel(args.auto_parallel_config)
    if args.backend not in (None, "auto"):
        variables["PADDLE_DISTRI_BACKEND"] = args.backend
    meeting = paddle_flags.meeting(args)
    restarts = 3 if meeting.by_etcd and meeting.elastic_level > 0 else 0  # where Paddle's default has an effect
    return PaddleSpec(
        python=python,
        command=command,
        workers=workers,
        devices=found,
        selected=selected,
        log_dir=args.log_dir,
        log_overwrite=args.log_overwrite,
        variables=variables,
        port_range=args.port_range,
        fixed_port=args.fixed_port,
        meeting=meeting,
        policy=msgspec.structs.replace(
            policy_from(args), max_restarts=restarts if args.max_restart is None else args.max_restart
        ),
    )


def _command(python: str, script: str, *arguments: str) -> tuple[str, ...]:
    if script == "run_check":
        raise UsageError("for Paddle's `run_check`, use `firstfault check --framework paddle`")
    if not script.endswith((".py", ".pyxes")):
        require_program(script)
        return script, *arguments
    require_script(script)
    if script.endswith(".pyxes"):
        return python, script, *arguments
    coverage = ("-m", "coverage", "run", "--branch", "-p") if os.environ.get("WITH_COVERAGE") == "ON" else ()
    return python, "-u", *coverage, script, *arguments


def _workers(args: argparse.Namespace, found: Devices) -> tuple[int, tuple[int, ...]]:
    """How many, and the positions of their devices among the visible ones."""
    wanted = args.devices or found.labels
    if unknown := [label for label in wanted if label not in found.labels]:
        seen = f"the visible ones are {','.join(found.labels)}" if found.labels else "none is visible"
        raise UsageError(f"device {unknown[0]} was asked for, but {seen}; `firstfault check` says more")
    workers = args.nproc_per_node or len(wanted) or 1
    if 0 < len(wanted) < workers and not args.oversubscribe:
        if found.present or args.devices:
            raise devices.too_few(workers, len(wanted), found.kind, "--nproc_per_node")
        wanted = ()  # a stray variable on a machine with no such device
    return workers, tuple(map(found.labels.index, wanted))


def _auto_parallel(path: str | None) -> dict[str, str]:
    if path is None:
        return {}
    try:
        config = msgspec.json.decode(Path(path).read_bytes(), type=dict)
    except (OSError, msgspec.DecodeError) as error:
        raise UsageError(f"--auto_parallel_config {path} is not a readable JSON object ({error})") from None
    if config.get("tuner_run_mode") != "run_only":
        raise UsageError(f'the tuner needs Paddle\'s own launcher; set "tuner_run_mode" to "run_only", or {_USE_WATCH}')
    return {"PADDLE_AUTO_PARALLEL_CONFIG": path, "PADDLE_AUTO_PARALLEL_STAGE": "run"}


def _warnings(parser: JobParser, args: argparse.Namespace, lang: Lang) -> Iterator[str]:
    """No flag is ignored in silence."""
    if names := ", ".join(parser.overridden):
        en = f"{names} in the environment overrides the flag, as in Paddle's launcher"
        yield tr(lang, en, f"环境变量 {names} 覆盖了命令行参数（与 Paddle 自带的 launch 一致）")
    if args.elastic_level >= 0 and not (args.master or "").startswith("etcd://"):
        en = "--elastic_level has an effect only with --master etcd://...; --max_restart works without it"
        yield tr(lang, en, "--elastic_level 只在 --master etcd://... 时有效；--max_restart 不依赖 etcd")
    if bool(args.servers) != bool(args.trainers):
        en = "--servers and --trainers are used only if both are given, as in Paddle's launcher"
        yield tr(lang, en, "--servers 和 --trainers 必须同时给出才会生效（与 Paddle 自带的 launch 一致）")
    if args.enable_gpu_log:
        en = "--enable_gpu_log writes no file here: see GPU use with `firstfault top` or --status-every"
        yield tr(
            lang, en, "--enable_gpu_log 在这里不生成文件：GPU 使用情况请用 `firstfault top` 或 --status-every 查看"
        )
    if args.log_level.upper() != "INFO":
        en = "--log_level has no effect here: it filters the stock launcher's own log, and we print none"
        yield tr(lang, en, "--log_level 在这里无效：它只过滤原启动器自己的日志，而 firstfault 不打印这类日志")
