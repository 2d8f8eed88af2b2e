"""Runs the chosen checks over the readings of one attempt."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from firstfault.diagnose.training.check import Check, Standing
from firstfault.diagnose.training.numerics import NumericsCheck
from firstfault.diagnose.training.optimizer import OptimizerCheck
from firstfault.diagnose.training.replicas import ReplicasCheck
from firstfault.diagnose.training.resume import ResumeCheck
from firstfault.diagnose.training.sampling import SamplingCheck
from firstfault.diagnose.training.slow import SlowCheck
from firstfault.events.base import Event
from firstfault.events.training import FINDING_FAMILIES, Finding, Reading, Steps

_CHECKS: dict[str, type[Check]] = {
    "numerics": NumericsCheck,
    "replicas": ReplicasCheck,
    "optimizer": OptimizerCheck,
    "resume": ResumeCheck,
    "sampling": SamplingCheck,
    "slow": SlowCheck,
}


class Examiner:
    def __init__(self, families: Collection[str], earlier: Sequence[Event] = ()) -> None:
        self._checks = [_CHECKS[family]() for family in FINDING_FAMILIES if family in families]
        self._earlier = earlier
        self._clocks: dict[int, Steps] = {}

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Steps):
            self._clocks[reading.rank or 0] = reading
        for check in self._checks:
            check.add(reading)

    def findings(self, world_size: int | None, *, ended: bool = False, finished: bool = False) -> list[Finding]:
        standing = Standing(
            clocks=self._clocks, world_size=world_size, ended=ended, finished=finished, earlier=self._earlier
        )
        return [finding for check in self._checks for finding in check.findings(standing)]
