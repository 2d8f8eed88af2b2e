"""A rank's shell script may run several Pythons in turn. Each such program has a clock and an examiner of its own."""

from __future__ import annotations

from collections.abc import Callable

from firstfault.diagnose.training.examiner import Examiner
from firstfault.diagnose.training.merging import Key, key
from firstfault.events.training import ClockStopped, Finding, Reading

_MOST_PROGRAMS = 4  # that are examined at once; a rank that dies silently never leaves its program


class _Program:
    def __init__(self, examiner: Examiner) -> None:
        self.examiner = examiner
        self.pids: dict[int | None, int | None] = {}  # by rank
        self.left: set[int | None] = set()  # the ranks that have gone on
        self.failed = False


class Programs:
    def __init__(self, examiner: Callable[[], Examiner]) -> None:
        self._examiner = examiner
        self._running: list[_Program] = []
        self._of_the_ended: dict[Key, Finding] = {}

    def add(self, reading: Reading) -> None:
        program = next((one for one in self._running if (reading.rank, reading.pid) in one.pids.items()), None)
        if not isinstance(reading, ClockStopped):
            (program or self._enter(reading)).examiner.add(reading)
        elif program:
            program.left.add(reading.rank)
            program.failed |= reading.failed

    def findings(self, world_size: int | None, *, ended: bool = False, finished: bool = False) -> list[Finding]:
        """Those of earlier programs first."""
        found: list[Finding] = []
        for program in self._running.copy():
            gone = len(program.left) == len(program.pids)
            if gone or len(self._running) > _MOST_PROGRAMS:
                self._running.remove(program)
                for one in program.examiner.findings(world_size, ended=True, finished=gone and not program.failed):
                    self._of_the_ended.setdefault(key(one), one)
            else:
                found += program.examiner.findings(world_size, ended=ended, finished=finished and not program.failed)
        return [*self._of_the_ended.values(), *found]

    def _enter(self, reading: Reading) -> _Program:
        """A new process joins the latest program, unless some rank is already done with that one."""
        for program in self._running:
            if reading.rank in program.pids:
                program.left.add(reading.rank)
        if not self._running or self._running[-1].left:
            self._running.append(_Program(self._examiner()))
        self._running[-1].pids[reading.rank] = reading.pid
        return self._running[-1]
