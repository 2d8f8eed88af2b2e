"""Imports a framework in a child, where a crash or a hang is a finding."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from firstfault import api, units
from firstfault.check import advice, cuda
from firstfault.check.cuda import Facts
from firstfault.check.gpus import Survey
from firstfault.check.limits import Child
from firstfault.check.plan import Plan, Target
from firstfault.checklist import Item, Values
from firstfault.events.failure import Exited
from firstfault.events.job import Output
from firstfault.events.logged import Setting
from firstfault.language import tr
from firstfault.verdict import Evidence

PAYLOAD = Path(__file__).with_name("payload")
_FRAME = re.compile(r'^ +(File ".* in <module>)$', re.M)


class Probe:
    def __init__(self, target: Target, plan: Plan, folder: Path) -> None:
        self.target, self._plan = target, plan
        self._file = folder / f"{target.framework}.json"
        command = (target.python, str(PAYLOAD / "probe.py"), target.framework, str(self._file), str(plan.timeout))
        self.child = Child(command, os.environ, folder / f"{target.framework}.log")
        self.facts = Facts()
        self._code: int | None = None

    def finish(self) -> None:
        self._code = self.child.wait(self.child.started + self._plan.timeout)
        self.child.stop(grace=2)
        if self._file.exists():
            self.facts = msgspec.json.decode(self._file.read_bytes(), type=Facts)

    @property
    def installed(self) -> bool:
        return self.facts.stage != "absent"

    @property
    def sound(self) -> bool:
        return self._code == 0 and self.facts.stage == "done"

    def items(self, survey: Survey) -> Iterator[Item]:
        facts, name, python, lang = self.facts, self.target.framework, self.target.python, self._plan.lang
        if facts.stage in ("cuda", "nccl") or self.sound:
            build = f"CUDA {facts.cuda}" if facts.cuda else "ROCm" if facts.hip else "CPU"
            en = f"{facts.version}, {build} build, on Python {facts.python} ({python})"
            summary = tr(lang, en, f"{facts.version}，{build} 版，Python {facts.python}（{python}）")
            values: Values = {"version": facts.version, "python": python}
            yield Item("import", "pass", summary, framework=name, values=values)
        if facts.stage == "nccl" or self.sound:
            yield from cuda.agreement(name, facts, survey, self._plan)
        if self.sound:
            yield from cuda.transport(name, facts, lang)
        else:
            yield self._hang() if self._code is None else self._failure(self._code)

    def _stage(self) -> tuple[str, str]:
        """The item's name, and what the child was doing."""
        name, python, lang = self.target.framework, self.target.python, self._plan.lang
        return {
            "start": ("import", tr(lang, f"starting {python}", f"启动 {python} ")),
            "cuda": ("cuda", tr(lang, "starting CUDA", "初始化 CUDA ")),
            "nccl": ("nccl", tr(lang, "loading NCCL", "加载 NCCL ")),
            "done": ("import", tr(lang, f"exiting after `import {name}`", f"`import {name}` 之后退出")),
        }.get(self.facts.stage, ("import", tr(lang, f"`import {name}`", f"`import {name}` ")))

    def _failure(self, code: int) -> Item:
        (stage, doing), name, lang = self._stage(), self.target.framework, self._plan.lang
        output = self.child.output()
        last = output.strip().rpartition("\n")[2][:300]
        last_words = (Evidence("stderr", None, last),) if last else ()
        if code == 0:
            summary = tr(lang, f"{doing} ended the process, with exit code 0", f"{doing}时进程直接退出，退出码为 0")
            return Item(stage, "fail", summary, "unknown.silent-exit", framework=name, evidence=last_words)
        events = (
            Setting(tags=advice.tags(name)),
            Output(text=output, source="stderr", rank=0),
            Exited(code=code, rank=0),
        )
        cause = api.conclude(events, lang).cause
        assert cause is not None, "a process that exits non-zero has failed"
        what = cause.summary.replace("rank 0", "Python", 1)
        item = advice.failure(stage, name, tr(lang, f"{doing} failed: {what}", f"{doing}失败：{what}"), cause)
        quoted = tuple(quote for quote in item.evidence if quote.source == "stderr") or last_words
        return msgspec.structs.replace(item, evidence=(*quoted, *(self._where(output) if code < 0 else ())))

    def _hang(self) -> Item:
        (stage, doing), lang = self._stage(), self._plan.lang
        waited = units.duration(self._plan.timeout, lang)
        summary = tr(lang, f"{doing} did not finish in {waited}", f"{doing}在 {waited}内没有完成")
        id = "install.import-hangs" if stage == "import" else "gpu-hardware.not-responding"
        return Item(
            stage, "fail", summary, id, framework=self.target.framework, evidence=self._where(self.child.output())
        )

    @staticmethod
    def _where(output: str) -> tuple[Evidence, ...]:
        """The innermost module that was being imported. faulthandler writes the innermost frame first."""
        _, marker, stack = output.rpartition("(most recent call first):")
        found = _FRAME.search(stack) if marker else None
        return (Evidence("stack", None, found[1]),) if found and str(PAYLOAD) not in found[1] else ()
