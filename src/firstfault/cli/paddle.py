"""`firstfault paddle`: the flags of paddle.distributed.launch, turned into a job."""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import msgspec

from firstfault.agent.main import launch
from firstfault.agent.options import Options
from firstfault.check import quick
from firstfault.cli import paddle_flags
from firstfault.cli.flags import JobParser, UnknownFlag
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
from firstfault.launchers.interpreter import choose_python, find_program, require_program, require_script
from firstfault.launchers.paddle import PaddleJob, PaddleSpec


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
    args = _read(parser, argv)
    if not args.rest:
        parser.error("no script was given")
    options = options_from(args)
    python = choose_python(args.python, "paddle")
    if reasons := list(_needs_stock_launcher(parser, args)):
        return _hand_over(parser, args, options, python, reasons)
    job = _job(args, python)
    notes = list(_warnings(parser, args, job.spec, options.lang))
    warnings = quick.warnings(options.lang, notes, ranks=job.spec.workers, nodes=job.spec.meeting.max_nodes)
    return launch(job, options, warnings)


def _read(parser: JobParser, argv: list[str]) -> argparse.Namespace:
    with contextlib.suppress(UnknownFlag):
        return parser.read(argv, paddle_flags.variable_wins)
    from firstfault.cli.handover import learn_newer_flags

    learn_newer_flags(parser, argv, "paddle")
    args = parser.read(argv, paddle_flags.variable_wins, skip_unknown=True)
    # Paddle's launcher skips an unknown flag if it has a master, unless that makes the flag's value the script.
    script = args.rest[0] if args.rest else ""
    if parser.skipped and not (paddle_flags.has_master(args) and (os.path.isfile(script) or find_program(script))):
        raise parser.skipped[0]
    return args


def _needs_stock_launcher(parser: JobParser, args: argparse.Namespace) -> Iterator[str]:
    yield from (flag.partition("=")[0] for flag in parser.flags_of("newer"))
    yield from (f"--{name}" for name in paddle_flags.LEGACY if name in parser.given)
    yield from (f"--{name}" for name in ("legacy", "auto_tuner_json", "enable_gpu_log") if getattr(args, name))
    if args.auto_parallel_config and _tuner_run_mode(args.auto_parallel_config) != "run_only":
        yield "--auto_parallel_config (tuner)"
    if args.rest[0] == "run_check":
        yield "run_check"


def _hand_over(parser: JobParser, args: argparse.Namespace, options: Options, python: str, reasons: list[str]) -> int:
    from firstfault.cli.handover import hand_over

    if "port_range" in parser.given:
        os.environ["PORT_RANGE"] = ":".join(map(str, args.port_range))
    if args.fixed_port is not None:
        os.environ["FLAGS_FIXED_PORT"] = str(args.fixed_port)
    words = (*parser.flags_of("stock", "legacy", "newer"), *args.rest)
    return hand_over("paddle", python, words, reasons=reasons, args=args, options=options, policy=policy_from(args))


def _job(args: argparse.Namespace, python: str) -> PaddleJob:
    spec = _spec(args, python)
    roles = paddle_flags.roles(args, spec.meeting)
    if not roles and args.run_mode != "rpc":
        return PaddleJob(spec)
    from firstfault.launchers.paddle_roles import RpcJob, ServerJob

    return ServerJob(spec, roles) if roles else RpcJob(spec)


def _spec(args: argparse.Namespace, python: str) -> PaddleSpec:
    command = _command(python, *args.rest)
    found = devices.paddle_devices(python)
    # These two modes give their workers no device, so the stock launcher does not check the list.
    unchecked = paddle_flags.is_parameter_server(args) or args.run_mode == "rpc"
    if not unchecked and not set(args.devices) <= set(found.labels):
        found = _confirmed(python, args.devices, found)
    workers = args.nproc_per_node or len(args.devices or found.labels) or 1
    selected = () if unchecked else _selected(args.devices, found, workers)
    variables = {"PADDLE_AUTO_CLUSTER": str(int(args.auto_cluster_config))}
    if args.auto_parallel_config:
        variables |= {"PADDLE_AUTO_PARALLEL_CONFIG": args.auto_parallel_config, "PADDLE_AUTO_PARALLEL_STAGE": "run"}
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
            policy_from(args),
            workers_signal=signal.SIGTERM,
            max_restarts=restarts if args.max_restart is None else args.max_restart,
        ),
    )


def _command(python: str, script: str, *arguments: str) -> tuple[str, ...]:
    if not script.endswith((".py", ".pyxes")):
        require_program(script)
        return script, *arguments
    require_script(script)
    if script.endswith(".pyxes"):
        return python, script, *arguments
    coverage = ("-m", "coverage", "run", "--branch", "-p") if os.environ.get("WITH_COVERAGE") == "ON" else ()
    return python, "-u", *coverage, script, *arguments


def _confirmed(python: str, wanted: tuple[str, ...], found: Devices) -> Devices:
    """Device files can mislead, so Paddle itself is asked before a device is refused."""
    with contextlib.suppress(UsageError):
        found = devices.ask_paddle(python)
    if unknown := [label for label in wanted if label not in found.labels]:
        seen = f"the visible ones are {','.join(found.labels)}" if found.labels else "none is visible"
        raise UsageError(f"device {unknown[0]} was asked for, but {seen}; `firstfault check` says more")
    return found


def _selected(wanted: tuple[str, ...], found: Devices, workers: int) -> tuple[int, ...]:
    """The positions of the workers' devices among the visible ones."""
    if not (wanted or found.present) and len(found.labels) < workers:
        return ()  # a stray variable on a machine with no such device
    return tuple(map(found.labels.index, wanted or found.labels))


def _tuner_run_mode(path: str) -> object:
    import json  # as Paddle reads it, with NaN allowed

    try:
        return json.loads(Path(path).read_bytes()).get("tuner_run_mode")
    except (OSError, ValueError, AttributeError) as error:
        raise UsageError(f"--auto_parallel_config {path} is not a readable JSON object ({error})") from None


def _warnings(parser: JobParser, args: argparse.Namespace, spec: PaddleSpec, lang: Lang) -> Iterator[str]:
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
    for unknown in parser.skipped:
        en = f"skipped, as in Paddle's launcher: {unknown}"
        yield tr(lang, en, f"已忽略未知参数（与 Paddle 自带的 launch 一致）：{unknown}")
    if paddle_flags.is_unlisted(args):
        en = "no address in --ips is this machine's, so it is node 0, as in Paddle's launcher; --rank says otherwise"
        yield tr(lang, en, "--ips 里没有本机地址，按 0 号节点启动（与 Paddle 自带的 launch 一致）；可用 --rank 指定")
    if 0 < len(spec.selected) < spec.workers and not args.oversubscribe:
        yield devices.sharing_warning(spec.workers, len(spec.selected), spec.devices.kind, lang)
    if not (args.nnodes or args.ips) and spec.meeting.max_nodes == 1:
        yield from unspanned_step(lang)
    if args.log_level.upper() != "INFO":
        en = "--log_level has no effect here: it filters the stock launcher's own log, and we print none"
        yield tr(lang, en, "--log_level 在这里无效：它只过滤原启动器自己的日志，而 firstfault 不打印这类日志")
