"""The monitor that runs the training checks, and prints and records what they find."""

from __future__ import annotations

from typing import TYPE_CHECKING

from firstfault.agent.monitors.api import Live, Monitor
from firstfault.events.training import Finding

if TYPE_CHECKING:
    from firstfault.diagnose.training.examiner import Examiner

_INTERVAL = 0.5


class TrainingMonitor(Monitor):
    def __init__(self, live: Live) -> None:
        self._live = live
        self._examiner: Examiner | None = None
        self._found: dict[str, Finding] = {}

    def tick(self) -> float:
        self._examine(ended=False)
        return _INTERVAL

    def finish(self) -> None:
        self._examine(ended=True)

    def _examine(self, *, ended: bool) -> None:
        live, readings = self._live, self._live.take_readings()
        if readings and self._examiner is None:
            from firstfault.diagnose.training.examiner import Examiner

            self._examiner = Examiner(live.options.training_checks, live.earlier_events())
        if self._examiner is None:
            return
        for reading in readings:
            self._examiner.add(reading)
        finished = ended and not live.stopping and not any(rank.code for rank in live.ranks())
        for finding in self._examiner.findings(live.world_size, ended=ended, finished=finished):
            known = self._found.get(finding.id)
            if known is None or (ended and known != finding):
                self._found[finding.id] = finding
                live.record(finding)
            if known is None:
                self._announce(finding)

    def _announce(self, finding: Finding) -> None:
        from firstfault import catalogue
        from firstfault.diagnose import findings

        cause = findings.worded(finding, frozenset(), catalogue.load(), self._live.options.lang)
        self._live.notify(f"{cause.id}: {cause.summary}")
