"""A job that only the stock launcher can run is handed to it, and watched."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Sequence
from itertools import pairwise, takewhile

from msgspec.structs import replace

from firstfault.agent.main import watch
from firstfault.agent.options import Options
from firstfault.check import quick
from firstfault.cli.flags import JobParser
from firstfault.errors import UsageError
from firstfault.language import tr
from firstfault.launchers.interpreter import ask, choose_python
from firstfault.launchers.spec import Policy

_MODULES = {"torch": "torch.distributed.run", "paddle": "paddle.distributed.launch"}
_NEED_OUR_LAUNCHER = ("preload", "restart", "join_timeout", "node_timeout")
_STOCK_FIRST = 5.0  # seconds, so that the stock launcher's own shutdown timeout ends before ours

# Paddle builds its parser inside a function, so we start the launcher and stop it as it begins to parse.
_FLAGS = """\
import argparse, runpy, {framework}.distributed
class Parsing(BaseException):
    pass
def stop(parser, *arguments, **keywords):
    raise Parsing(parser._actions)
argparse.ArgumentParser.parse_known_args = stop
try:
    runpy.run_module({module!r}, run_name="__main__")
except Parsing as parsing:
    answer = [[action.option_strings, action.nargs != 0] for action in parsing.args[0]]
"""


def learn_newer_flags(parser: JobParser, argv: Sequence[str], framework: str) -> None:
    """Add those of the installed launcher that we lack. This imports the framework, so it is for an unknown flag."""
    with contextlib.suppress(UsageError):  # with no launcher to ask, the flag stays unknown
        python = choose_python(_python_flag(argv), framework)
        code = _FLAGS.format(framework=framework, module=_MODULES[framework])
        for names, takes_value in ask(python, code, "list its launcher's flags"):
            if new := [name for name in names if not parser.knows(name)]:
                parser.flag(*new, convert=str if takes_value else None, origin="newer")


def hand_over(
    framework: str,
    python: str,
    words: Sequence[str],
    *,
    reasons: Sequence[str],
    args: argparse.Namespace,
    options: Options,
    policy: Policy,
) -> int:
    """`words` are the stock launcher's flags and the script; `reasons` name what we cannot do ourselves."""
    what, launcher = ", ".join(dict.fromkeys(reasons)), _MODULES[framework]
    en = f"only the stock launcher supports {what}, so `python -m {launcher}` runs this job and firstfault watches it"
    zh = f"{what} 只有原生启动器支持，本次改由 `python -m {launcher}` 启动，firstfault 负责监控和诊断"
    notes = [tr(options.lang, en, zh)]
    if idle := ", ".join(f"--{name.replace('_', '-')}" for name in _NEED_OUR_LAUNCHER if getattr(args, name, None)):
        notes.append(tr(options.lang, f"{idle} has no effect there", f"{idle} 因此不生效"))
    policy = replace(policy, shutdown_timeout=policy.shutdown_timeout + _STOCK_FIRST, max_restarts=0)
    return watch((python, "-m", launcher, *words), options, policy, quick.warnings(options.lang, notes))


def _python_flag(argv: Sequence[str]) -> str | None:
    """It may follow the unknown flag, beyond which the parser cannot read."""
    words = [half for word in takewhile(lambda word: not word.endswith(".py"), argv) for half in word.split("=", 1)]
    given = (value for name, value in pairwise(words) if name == "--python")
    return next(given, os.environ.get("FIRSTFAULT_PYTHON"))
