"""`firstfault watch`: the verdict for a command that starts its own ranks."""

from __future__ import annotations

from firstfault.agent.main import watch
from firstfault.check import quick
from firstfault.cli.flags import JobParser
from firstfault.cli.own_flags import add_shared, add_shutdown_timeout, options_from, policy_from
from firstfault.launchers.interpreter import require_program


def main(argv: list[str]) -> int:
    parser = JobParser(
        "watch",
        usage="[flags] -- COMMAND ...",
        description="Run any launcher or script, name its first fault, and keep its exit code.",
        example="firstfault watch --hang-timeout 900 -- deepspeed train.py",
    )
    add_shared(parser)
    add_shutdown_timeout(parser)
    args = parser.read(argv)
    if not args.rest:
        parser.error("no command was given after --")
    require_program(args.rest[0])
    options = options_from(args)
    return watch(tuple(args.rest), options, policy_from(args), quick.warnings(options.lang))
