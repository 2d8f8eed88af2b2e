"""Prints the verdict: as soon as it is known, and once in full."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator

from firstfault.agent.context import Context
from firstfault.host.processes import working_directory
from firstfault.verdict import Cause, Verdict

_MAY_FOLLOW = ("unknown", "killed", "hang", "network", "rendezvous")  # from the failure of another node


class Announcer:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._shown: object = None  # the gist of the last verdict that was printed in full

    def show(self, verdict: Verdict, *, in_full: bool = True) -> None:
        """One that has been shown already gets one line, so that the log still ends with it."""
        context, lang = self._context, self._context.options.lang
        with context.notices.harmless("report"):
            from firstfault.report.plain import one_line
            from firstfault.report.text import render, terminal

            faults = [(_mark(cause), cause.rank, cause.confidence) for cause in _causes(verdict)]
            ids = [one.id for one in verdict.consequences], [one.id for one in verdict.findings]
            gist = faults, ids, len(verdict.attempts)
            if not in_full or gist == self._shown:
                context.notices.say(one_line(verdict, lang))
                return
            self._shown = gist
            width, colour = terminal(sys.stderr)
            run = context.run_folder
            folder = str(run).removeprefix(working_directory() + os.sep) if run else None
            context.notices.show(render(verdict, lang, width=width, colour=colour, run=folder))

    def alert(self, verdict: Verdict) -> None:
        with self._context.notices.harmless("alert"):
            from firstfault.agent.alerts import send

            send(verdict, self._context.options, self._context.notices.warn)


def is_news(own: Verdict | None, told: Verdict | None) -> bool:
    """Whether a node that went on after the job's verdict has since failed of something that it does not name."""
    if not own or not own.cause or own.cause.family in _MAY_FOLLOW:
        return False
    return not told or _mark(own.cause) not in map(_mark, _causes(told))


def _causes(verdict: Verdict) -> Iterator[Cause]:
    return filter(None, (verdict.cause, *verdict.other_failures))


def _mark(cause: Cause) -> tuple[str, int]:
    """The same for one fault on any rank."""
    return cause.id, cause.location.line if cause.location else 0
