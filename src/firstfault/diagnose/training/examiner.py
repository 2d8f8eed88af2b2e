"""Runs the chosen checks over the readings of one attempt."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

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
    def __init__(
        self, families: Collection[str], earlier: Sequence[Event] = (), broke: Callable[[Exception], None] | None = None
    ) -> None:
        """Given `broke`, a check that raises is reported to it and dropped, and the others go on."""
        self._broke = broke
        self._checks = [_CHECKS[family]() for family in FINDING_FAMILIES if family in families]
        self._earlier = earlier
        self._clocks: dict[int, Steps] = {}

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Steps):
            self._clocks[reading.rank or 0] = reading
        for check in self._checks:
            with self._guarded(check):
                check.add(reading)

    def findings(self, world_size: int | None, *, ended: bool = False, finished: bool = False) -> list[Finding]:
        standing = Standing(
            clocks=self._clocks, world_size=world_size, ended=ended, finished=finished, earlier=self._earlier
        )
        found: list[Finding] = []
        for check in self._checks:
            with self._guarded(check):
                found += check.findings(standing)
        return found

    @contextmanager
    def _guarded(self, check: Check) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._broke is None:
                raise
            self._checks = [other for other in self._checks if other is not check]
            self._broke(error)
