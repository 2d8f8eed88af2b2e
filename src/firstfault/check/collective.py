"""Runs the all-reduce under our own launcher, so that the ordinary verdict names a rank that crashes or hangs."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from firstfault import api, units
from firstfault.agent.options import Options
from firstfault.check import advice, nodes
from firstfault.check.framework import PAYLOAD
from firstfault.check.limits import Child
from firstfault.check.measures import NAME, STAGES, Measures, Progress
from firstfault.check.plan import Plan, Target
from firstfault.checklist import Item
from firstfault.errors import InputError
from firstfault.language import tr
from firstfault.record import reading
from firstfault.verdict import Cause

_NOTICE = "firstfault: "
_LAUNCHERS_SAY = 30.0  # seconds more, in which the launcher can itself give up on a missing node and name it
# These are meant for the user's own job: ours must not restart, alert anyone or write among its logs.
_NOT_OURS = (
    *(f"FIRSTFAULT_{name.upper()}" for name in (*Options.__struct_fields__, "preload", "pass_local_rank")),
    *(f"PET_{name}" for name in ("MAX_RESTARTS", "MODULE", "NO_PYTHON", "RUN_PATH", "LOG_DIR", "REDIRECTS", "TEE")),
    *(f"PADDLE_{name}" for name in ("MAX_RESTART", "LOG_DIR", "NPROC_PER_NODE", "RUN_MODE", "AUTO_PARALLEL_CONFIG")),
    "TORCHELASTIC_ERROR_FILE",
    # These would hand the check's job to torchrun.
    "PET_EVENT_LOG_HANDLER",
    *(f"TORCHELASTIC_{name}" for name in ("ENABLE_FILE_TIMER", "HEALTH_CHECK_PORT", "UNINTERRUPTIBLE_STATE_TIMEOUT")),
)


class AllReduce:
    def __init__(
        self, target: Target, plan: Plan, folder: Path, ranks: int, gpu: bool, card: nodes.Card | None
    ) -> None:
        """With a card, the nodes first hold a roll call."""
        self._target, self._plan, self._gpu = target, plan, gpu
        self._stage_limit = max(plan.timeout, 2 * (plan.hang_timeout or 0))
        self._arrival = plan.join_timeout or plan.timeout
        self._folder = folder / f"{target.framework}-job"
        self._folder.mkdir()
        if card:
            (self._folder / "card.json").write_bytes(msgspec.json.encode(card))
        environment = {name: value for name, value in os.environ.items() if name not in _NOT_OURS}
        environment["OMP_NUM_THREADS"] = "1"  # so that ranks on nodes of different sizes compute alike
        self.child = Child(self._command(ranks), environment, self._folder / "console.log")

    def _command(self, ranks: int) -> list[str]:
        target, plan = self._target, self._plan
        # The roll call takes the store's port first, and must work on a node whose torch does not.
        launcher = ("run", "--no-agent-store") if target.framework == "torch" else ("paddle", "--log_dir=")
        own = {
            "nproc-per-node": ranks,
            "python": target.python,
            "run-dir": self._folder / "run",
            "lang": plan.lang,
            "hang-timeout": plan.hang_timeout or plan.timeout / 2,
            "join-timeout": self._arrival,
            "shutdown-timeout": 3,
        }
        flags = (f"--{name}={value}" for name, value in own.items())
        arguments = (target.framework, self._folder, "gpu" if self._gpu else "cpu", self._stage_limit)
        script = map(str, (PAYLOAD / "all_reduce.py", *arguments))
        return [sys.executable, "-m", "firstfault", *launcher, *target.flags, *flags, *script]

    def items(self, notify: Callable[[str], None]) -> Iterator[Item]:
        code = self._wait(notify)
        progress = self._progress()  # before the ranks are stopped
        self.child.stop()
        framework, lang = self._target.framework, self._plan.lang
        roll = nodes.read(self._folder / "nodes.json")
        if roll:
            yield from nodes.items(roll, [rank.rank for rank in progress], framework, lang)
        if code != 0:
            yield self._failure(progress, overdue=code is None)
        elif all(rank.stage == "meet" for rank in progress):
            yield skipped(framework, self._plan)
        else:
            yield from Measures(progress, roll, framework, lang).items(self._gpu)

    def _wait(self, notify: Callable[[str], None]) -> int | None:
        """Each stage that a rank enters starts the clock anew. The launcher ends a hang that comes after joining."""
        seen: list[Progress] = []
        lines: list[str] = []
        since, told = self.child.started, 0
        while (code := self.child.wait(time.monotonic() + 0.5)) is None:
            if (progress := self._progress()) != seen:
                seen, since = progress, time.monotonic()
            elif not seen:
                # Who has arrived. Lines are held for one turn, so that the launcher's last words are not among them.
                for line in lines[told:]:
                    notify(line)
                told = len(lines)
                lines = [line for line in self._notices() if not line.startswith(("warning", "警告"))]
            if time.monotonic() - since > (self._stage_limit if seen else self._arrival + _LAUNCHERS_SAY):
                break
        return code

    def _notices(self) -> list[str]:
        return [line.removeprefix(_NOTICE) for line in self.child.output().splitlines() if line.startswith(_NOTICE)]

    def _progress(self) -> list[Progress]:
        found = (msgspec.json.decode(path.read_bytes(), type=Progress) for path in self._folder.glob("rank*.json"))
        return sorted(found, key=lambda progress: progress.rank)

    def _cause(self) -> Cause | None:
        with contextlib.suppress(InputError):  # a launch that was refused leaves no record
            return api.conclude(reading.load(self._folder / "run"), self._plan.lang).cause
        return None

    def _failure(self, progress: list[Progress], *, overdue: bool) -> Item:
        cause, framework = self._cause(), self._target.framework
        if cause and not (overdue and cause.family == "killed"):  # that would only be our own doing
            hosts = (cause.host,) if cause.host and self._target.nodes > 1 else ()
            item = advice.failure(NAME, framework, cause.summary, cause)
            return msgspec.structs.replace(item, rank=cause.rank, hosts=hosts)
        if overdue:
            return self._overdue(progress)
        said = self._notices() or self.child.output().strip().splitlines() or ["?"]
        return Item(NAME, "fail", said[-1][:400], "rendezvous.init-failed", framework=framework)

    def _overdue(self, progress: list[Progress]) -> Item:
        framework, lang = self._target.framework, self._plan.lang
        waited = units.duration(self._stage_limit if progress else self._arrival, lang)
        if not progress:
            en, zh = f"the nodes did not all arrive in {waited}", f"{waited}内节点没有到齐"
            last = "".join(f": {line}" for line in self._notices()[-2:-1])
            return Item(NAME, "fail", tr(lang, en, zh) + last, "rendezvous.nodes-missing", framework=framework)
        stage = min((rank.stage for rank in progress), key=STAGES.index)
        behind = [rank.rank for rank in progress if rank.stage == stage]
        id, en, zh = {
            "import": ("install.import-hangs", f"importing {framework}", f"导入 {framework} "),
            "reduce": ("hang.no-progress", "the all-reduce", " all-reduce "),
            "done": ("hang.no-progress", "exiting", "退出"),
        }.get(stage, ("rendezvous.stuck-joining", "joining the job", "加入作业"))
        who = units.ranks(behind, lang)
        summary = tr(lang, f"{who} did not finish {en} in {waited}", f"{who} 在 {waited}内没有完成{zh}")
        return Item(NAME, "fail", summary, id, framework=framework, rank=behind[0] if len(behind) == 1 else None)


def skipped(framework: str, plan: Plan) -> Item:
    summary = tr(plan.lang, "not run, because of the failures above", "因上面的失败项而未运行")
    return Item(NAME, "skip", summary, framework=framework)
