"""`firstfault check`: either launcher's flags for meeting other nodes, turned into a plan."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from itertools import pairwise

from firstfault import redact
from firstfault.check.inspection import inspect
from firstfault.check.plan import Plan, Target
from firstfault.checklist import Checklist, Item, worst
from firstfault.cli import paddle_flags, torch_flags
from firstfault.cli.flags import JobParser, one_of, seconds
from firstfault.cli.own_flags import add_own, unspanned_step
from firstfault.cli.reporting import emit
from firstfault.errors import UsageError
from firstfault.language import default_lang
from firstfault.launchers.interpreter import choose_python
from firstfault.launchers.ports import split_endpoint
from firstfault.report import checklist, plain, safe
from firstfault.report.text import terminal

_FRAMEWORKS = ("torch", "paddle")
_TIMEOUT = 120.0
_DESCRIPTION = """\
Test whether this machine or cluster is fit to train, ending with a real all-reduce. Exits 1 on a failure.
--nproc-per-node, --nnodes and the flags for meeting other nodes are those of `run` or of `paddle`."""


class _Dialect(JobParser):
    """The two launchers' flags collide, so each has a parser, and the flags that were given choose between them."""

    def __init__(self, framework: str) -> None:
        super().__init__(
            "check",
            usage="[flags] [flags for meeting other nodes]",
            description=_DESCRIPTION,
            example="firstfault check --nnodes 2 --node-rank 0 --master-addr node-a --master-port 29500",
        )
        self.framework = framework
        add_own(self, "--framework", "torch|paddle", "default: whichever is installed", one_of(*_FRAMEWORKS))
        add_own(self, "--python", "PATH", "the job's interpreter")
        add_own(self, "--format", "text|json", "default: text", one_of("text", "json"))
        add_own(self, "--timeout", "S", f"the time limit of each step (default {_TIMEOUT:.0f})", seconds)
        add_own(self, "--join-timeout", "S", "the wait for other nodes (default: --timeout)", seconds)
        add_own(self, "--hang-timeout", "S", "for a stalled all-reduce (default: half of --timeout)", seconds)
        add_own(self, "--lang", "en|zh", "language of the report (default: the locale)", one_of("en", "zh"))
        self._not_passed_on = {*self._dests.values(), "nproc_per_node"}
        (torch_flags.add_rendezvous if framework == "torch" else paddle_flags.add_meeting)(self)

    def refusal(self, word: str) -> UsageError | None:
        try:
            self._resolve(word.partition("=")[0])
        except UsageError as error:
            return error
        return None

    def meeting_flags(self, argv: Sequence[str], nodes: int) -> tuple[str, ...]:
        """The launcher that we start is no Slurm task's own command, so it must be told to span the step."""
        flags = self._split(list(argv))[0] + ([] if "nnodes" in self.given else [f"--nnodes={nodes}"])
        return tuple(flag for flag in flags if self._dests[flag.partition("=")[0]] not in self._not_passed_on)


def main(argv: list[str]) -> int:
    plan, as_json = plan_from(argv)
    redact.remember(os.environ, argv)
    width, colour = terminal(sys.stdout)

    def show(item: Item) -> None:
        if not as_json:
            emit("\n".join(checklist.lines(item, plan.lang, width=width, colour=colour)))

    items = inspect(plan, show, lambda news: print(f"firstfault: {safe.printable(news)}", file=sys.stderr))
    result = Checklist(status=worst(items), host=os.uname().nodename, checks=tuple(items))
    if as_json:
        emit(plain.json_bytes(safe.rewritten(result, safe.without_credentials)))
    else:
        emit("\n" + checklist.conclusion(result, plan.lang))
    return int(result.status == "fail")


def plan_from(argv: list[str]) -> tuple[Plan, bool]:
    """And whether the result is wanted as JSON."""
    targets: list[Target] = []
    args = argparse.Namespace()
    for dialect in _dialects(argv):
        paddle = dialect.framework == "paddle"
        if paddle and targets and str(args.nproc_per_node).isidentifier():
            break  # only torch takes a word such as `gpu` for it
        args = dialect.read(argv, variables_win=paddle_flags.variable_wins if paddle else lambda _: False)
        if args.rest:
            dialect.error(f"{args.rest[0]!r} is not a flag, and the check takes no script")
        if args.timeout == 0:
            dialect.error("--timeout must be more than 0")
        if args.framework in (None, dialect.framework):
            targets.append((_paddle_target if paddle else _torch_target)(args, dialect, argv))
    if not targets:
        raise UsageError(f"those flags are for {dialect.framework}, not for --framework {args.framework}; drop either")
    # Where only one dialect's variables speak of other nodes, the job is of that framework.
    across = [target for target in targets if target.nodes > 1]
    plan = Plan(
        targets=tuple(across or targets),
        lang=args.lang or default_lang(),
        timeout=args.timeout or _TIMEOUT,
        join_timeout=args.join_timeout,
        hang_timeout=args.hang_timeout,
    )
    if not (across or args.nnodes):
        for hint in unspanned_step(plan.lang):
            print(f"firstfault: {hint}", file=sys.stderr)
    return plan, args.format == "json"


def _dialects(argv: list[str]) -> list[_Dialect]:
    dialects = [_Dialect(framework) for framework in _FRAMEWORKS]
    chooser = ""
    for before, word in pairwise(["--=", *argv]):
        if not word.startswith("--") or word == "--":
            if "=" in before or not before.startswith("--"):
                break  # no flag's value, so a script: reading refuses that
            continue
        refusals = [dialect.refusal(word) for dialect in dialects]
        if all(refusals):
            other = _Dialect(next(name for name in _FRAMEWORKS if name != dialects[0].framework))
            if chooser and not other.refusal(word):
                raise UsageError(
                    f"{chooser} is {dialects[0].framework}'s and {word} is {other.framework}'s; use one set"
                )
            raise min(filter(None, refusals), key=lambda error: "did you mean" not in str(error))
        if any(refusals):
            chooser, dialects = word, [it for it, refusal in zip(dialects, refusals, strict=True) if not refusal]
    return dialects


def _torch_target(args: argparse.Namespace, dialect: _Dialect, argv: list[str]) -> Target:
    meeting, wanted = torch_flags.rendezvous(args), args.nproc_per_node
    if isinstance(wanted, str) and wanted not in ("cpu", "gpu", "auto"):
        raise UsageError(f"--nproc-per-node {wanted!r} is not known here; give a number, or cpu, gpu or auto")
    alone = meeting.max_nodes == 1
    listens = alone or (meeting.backend == "static" and not meeting.node_rank)
    return Target(
        framework="torch",
        python=choose_python(args.python, "torch"),
        flags=("--standalone", "--nnodes=1") if alone else dialect.meeting_flags(argv, meeting.max_nodes),
        ranks=wanted if isinstance(wanted, int) and "nproc_per_node" in dialect.given else None,
        nodes=meeting.max_nodes,
        master=meeting.host or args.master_addr,
        ports=(meeting.port,) if meeting.port and listens and not meeting.spare_ports else (),
    )


def _paddle_target(args: argparse.Namespace, dialect: _Dialect, argv: list[str]) -> Target:
    meeting = paddle_flags.meeting(args)
    nodes = meeting.max_nodes
    ranks = args.nproc_per_node or len(args.devices) or None
    master, ports = None, []
    if meeting.master and not meeting.by_etcd:
        master, port = split_endpoint(meeting.master, "--master")
        ports = [port] if port and (nodes == 1 or meeting.node_rank == 0) else []
    elif meeting.start_port:
        ports = list(range(meeting.start_port, min(meeting.start_port + (ranks or 1), 65536)))
    own = (f"--devices={','.join(args.devices)}",) if args.devices else ()
    return Target(
        framework="paddle",
        python=choose_python(args.python, "paddle"),
        flags=(*own, "--nnodes=1") if nodes == 1 else dialect.meeting_flags(argv, nodes),
        ranks=ranks,
        devices=args.devices,
        nodes=nodes,
        master=master,
        ports=tuple(ports),
    )
