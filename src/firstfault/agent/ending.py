"""From the record to the verdict, and from the verdict to our last words and exit code."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from firstfault import units
from firstfault.agent.context import Context
from firstfault.agent.worker_group import WorkerGroup
from firstfault.events.failure import Exited
from firstfault.host.processes import working_directory
from firstfault.language import tr
from firstfault.verdict import Verdict

_JUDGING_LIMIT = 60  # seconds; a bug of ours must not hold a cluster's GPUs


def judge(context: Context) -> Verdict | None:
    """None if our diagnosis broke, which has then been said."""
    with judging(context):
        from firstfault.api import conclude

        return conclude(context.recorder.events(), context.options.lang, context.options.causes)
    return None


def culprit(group: WorkerGroup, verdict: Verdict | None) -> tuple[int | None, int]:
    """The rank at fault and the code to exit with. Without a verdict, the first rank that failed by itself."""
    if verdict and verdict.cause:
        return verdict.cause.rank, verdict.cause.exit_code or 1
    for event in group.context.recorder.events(group.attempt):
        if isinstance(event, Exited) and event.code and not event.stopped:
            return event.rank, units.shell_code(event.code)
    return None, 1


def sign_off(context: Context, verdict: Verdict | None) -> None:
    """Close the record, print the verdict of a failed job last, and wait for the output to be taken."""
    context.relay.close(kept_children=context.options.keep_children and not verdict)
    run = context.recorder.close()
    _flush(context, last=False)
    if verdict and verdict.status == "failed":
        _report(context, verdict, run)
    if _flush(context, last=True):
        _flush(context, last=True)
    context.parting()


def _flush(context: Context, *, last: bool) -> bool:
    """True if something was dropped, which has then been said."""

    def hurried() -> bool:
        context.catch_up()
        return context.told_to_stop

    if lost := context.relay.flush(hurried, last=last):
        en = f"{units.size(lost)} of the job's output was dropped, as it could not be written"
        context.notices.say(tr(context.options.lang, en, f"作业输出中有 {units.size(lost)} 无法写出，已被丢弃"))
    return bool(lost)


def _report(context: Context, verdict: Verdict, run: Path | None) -> None:
    with context.notices.harmless("report"):
        from firstfault.report.plain import one_line
        from firstfault.report.text import render, terminal

        if context.echoes and context.shares_console:
            context.notices.say(one_line(verdict, context.options.lang))
        else:
            width, colour = terminal(sys.stderr)
            shown = str(run).removeprefix(working_directory() + os.sep) if run else None
            context.notices.show(render(verdict, context.options.lang, width=width, colour=colour, run=shown))
    if not context.echoes:
        with context.notices.harmless("alert"):
            from firstfault.agent.alerts import send

            send(verdict, context.options, context.notices.warn)


@contextlib.contextmanager
def judging(context: Context) -> Iterator[None]:
    """Diagnosis that breaks, or never ends, costs one warning."""

    def give_up(*_: object) -> NoReturn:
        raise TimeoutError(f"it took over {_JUDGING_LIMIT} s")

    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(_JUDGING_LIMIT)
    try:
        with context.notices.harmless("diagnosis"):
            yield
    finally:
        signal.alarm(0)
