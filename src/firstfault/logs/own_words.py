"""What our own launcher printed of findings. It speaks of losses, steps and errors, and is none of them."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from firstfault.events.base import Event
from firstfault.events.job import Stopping
from firstfault.events.logged import Finished
from firstfault.events.training import FINDING_FAMILIES, Finding
from firstfault.patterns import lazy

_MARK = "firstfault: "
LITERALS = (f"{_MARK}finding ", f"{_MARK}发现问题 ", f"{_MARK}--stop-on ", f"{_MARK}step ")

_ID = rf"((?:{'|'.join(FINDING_FAMILIES)})\.[\w-]+)"
_FINDING = lazy(rf"(?:finding|发现问题) {_ID}( \(likely\)|（很可能）)?(?:: |：)(.*)")
_DETAIL = lazy(r"  (?:where: |位置：|(?:fix: |建议：)(.*))")
_STOP = lazy(rf"--stop-on \w+\D*?{_ID}")
_FINISHED = ("the job finished, but ", "任务已结束，但训练有问题：")
_TAG = lazy(r" +([\w.-]+)[,，] ?(?:confirmed|likely|possible|已确认|很可能|有可能)$")
_STEP = lazy(r" +step \d+$")
_NO_EVIDENCE = ("What to do", "处理建议", "Also wrong", "训练中的其他问题")  # headings
_LONGEST_REPORT = 40  # rows


class OwnWords:
    def __init__(self) -> None:
        self._ids: set[str] = set()

    def take(self, texts: list[str]) -> dict[int, Event]:
        """Empties those rows. Returns what they told, by the index of the row."""
        told: dict[int, Event] = {}
        for index, text in enumerate(texts):
            if (margin := text.find(_MARK)) < 0:
                continue
            words, rows = text[margin + len(_MARK) :].rstrip(), [index]
            if found := _FINDING.match(words):
                self._ids.add(found[1])
                finding = Finding(id=found[1], values={"summary": found[3], "text": text.strip()})
                told[index] = replace(finding, confidence="likely") if found[2] else finding
            elif found := _DETAIL.match(words):
                latest = next((told[at] for at in (index - 1, index - 2) if at in told), None)
                if found[1] and isinstance(latest, Finding):
                    latest.values["fix"] = found[1]
            elif found := _STOP.match(words):
                told[index] = Stopping(reason="finding", finding=found[1])
            elif not words.startswith("step "):  # --status-every prints that of a job that hangs, too
                if words.startswith(_FINISHED):
                    told[index] = Finished(text=text.rstrip())
                rows = list(self._of_findings(index, [row[margin:] for row in texts[index : index + _LONGEST_REPORT]]))
            for row in rows:
                texts[row] = ""
        return told

    def _of_findings(self, start: int, rows: list[str]) -> Iterator[int]:
        """In a verdict. One on a crash keeps the rest, since it may be all that the log has of that crash."""
        tag = next((found[1] for row in rows[1:6] if (found := _TAG.match(row))), None)
        if tag is None:
            return
        whole, is_advice = tag in self._ids or rows[0].startswith(_FINISHED, len(_MARK)), False
        for at, row in enumerate(rows):
            if at and row[:1].strip():
                if rows[at - 1].strip():  # no heading, so the report is over
                    return
                is_advice = row.startswith(_NO_EVIDENCE)
                if not "".join(rows[at + 1 : at + 2]).startswith(" "):
                    return
            if whole or is_advice or _STEP.match(row):
                yield start + at
