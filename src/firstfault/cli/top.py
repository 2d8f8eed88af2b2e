"""`firstfault top`: the ranks of a running job."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from pathlib import Path

from firstfault.cli import reporting
from firstfault.cli.parser import Parser
from firstfault.errors import InputError
from firstfault.language import default_lang
from firstfault.record import reading
from firstfault.report import top

_FORMATS = ("text", "json")
_PIPE_WIDTH = 160
_ROWS = 40


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    form = reporting.chosen_format(args, _FORMATS)
    run = Path(args.run) if args.run else _latest()
    view = top.look(run)
    if form == "json":
        reporting.emit(f"{top.to_json(view)}\n".encode())
        return 0
    terminal = sys.stdout.isatty() and os.environ.get("TERM") != "dumb"
    if terminal and view.running and not (args.once or args.all):
        with contextlib.suppress(KeyboardInterrupt):
            top.follow(run, args.lang)
        view = top.look(run)
    width, height = shutil.get_terminal_size() if terminal else (_PIPE_WIDTH, _ROWS)
    above, rows = top.screen(view, args.lang, width=width, height=None if args.all else height)
    reporting.emit("\n".join([*above, "", *rows]).rstrip())
    return 0


def _latest() -> Path:
    try:
        return reading.latest_run()
    except InputError:
        raise InputError("no run was found here; go to the job's working directory, or give its run folder") from None


def _parser() -> Parser:
    parser = Parser(
        "top",
        usage="[RUN] [options]",
        description="Show the ranks of a running job, until it ends or you press Ctrl-C.\n"
        "Each option has a variable: FIRSTFAULT_ONCE, FIRSTFAULT_ALL and so on.",
        example="firstfault top\n  firstfault top --format json .firstfault/slurm-1234.0",
    )
    add, switch = parser.add_argument, reporting.switch
    add("run", nargs="?", metavar="RUN", help="a run folder; default: the latest run")
    add("--once", action="store_true", default=switch("FIRSTFAULT_ONCE"), help="print the table and leave")
    add("--all", action="store_true", default=switch("FIRSTFAULT_ALL"), help="print every rank, once")
    add("--format", choices=_FORMATS, help="json prints every rank, once; default: text")
    add("--lang", choices=("en", "zh"), default=default_lang(), help="default: the locale")
    return parser
