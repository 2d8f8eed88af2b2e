"""After a failed attempt: start another, or say why not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from firstfault.agent import ending
from firstfault.agent.worker_group import WorkerGroup
from firstfault.events.base import Event
from firstfault.language import tr

if TYPE_CHECKING:
    from firstfault.diagnose.restarts import Failure
    from firstfault.verdict import Cause


class Restarts:
    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._previous: Failure | None = None
        self.spent = 0
        self.said = ""  # of the last decision

    @property
    def cause(self) -> Cause | None:
        """Of the last attempt that was judged here."""
        return self._previous.cause if self._previous else None

    def grant(self, group: WorkerGroup, events: Sequence[Event]) -> bool:
        """Spend a restart on the attempt that these events are of, unless it would be in vain."""
        context, lang = group.context, group.options.lang
        if context.told_to_stop or self.spent >= self._budget:
            return False
        what = tr(lang, "the job failed", "作业失败")
        with ending.judging(context):
            from firstfault.api import failure_of
            from firstfault.diagnose.restarts import is_futile
            from firstfault.report.safe import printable

            previous, self._previous = self._previous, failure_of(events, lang, group.options.causes)
            if previous and group.options.restart == "by-cause" and is_futile(previous, self._previous):
                en = "not restarting: the same fault came twice with no progress between (--restart always overrides)"
                zh = "不再重启：同一错误连续出现两次，期间没有任何进展（用 --restart always 可强制重启）"
                self._say(group, tr(lang, en, zh))
                return False
            if self._previous.cause:
                what = printable(self._previous.cause.summary).rstrip(".。")
        self.spent += 1
        en, zh = f"restart {self.spent} of {self._budget}: {what}", f"第 {self.spent}/{self._budget} 次重启：{what}"
        self._say(group, tr(lang, en, zh))
        return True

    def _say(self, group: WorkerGroup, text: str) -> None:
        self.said = text
        group.notify(text)
