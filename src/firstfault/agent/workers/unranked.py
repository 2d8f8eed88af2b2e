"""Under `watch`, the readings of processes that are not known to be ranks."""

from __future__ import annotations

from collections import deque

from firstfault.agent.worker_group import WorkerGroup
from firstfault.events.training import Reading, Steps
from firstfault.host.processes import is_alive

_MOST_PROCESSES, _MOST_READINGS = 64, 128


class Unranked:
    """They are kept until their process is enrolled. While there is no rank, one process that trains stands for it."""

    def __init__(self) -> None:
        self._kept: dict[int, list[Reading]] = {}
        self._failed: deque[int] = deque(maxlen=_MOST_PROCESSES)
        self._trainer: int | None = None

    def add(self, reading: Reading, group: WorkerGroup) -> None:
        pid = reading.pid or 0
        kept = self._kept.setdefault(pid, [])
        if len(kept) < _MOST_READINGS:
            kept.append(reading)
        if group.stand_in and not group.members:
            if isinstance(reading, Steps) and pid != self._trainer:
                self.retire(group)
                self._trainer = self._trainer or pid
            if pid == self._trainer:
                self.hand_over(pid, group.stand_in.rank, group)
        if len(self._kept) > _MOST_PROCESSES:
            del self._kept[next((one for one in self._kept if not is_alive(one)), pid)]

    def hand_over(self, pid: int, rank: int, group: WorkerGroup) -> None:
        if self._trainer != pid:
            self._stop_trainer(group)
        for reading in self._kept.pop(pid, ()):
            group.read(reading, rank)

    def failed(self, pid: int) -> None:
        self._failed.append(pid)

    def retire(self, group: WorkerGroup) -> None:
        """Another Python has appeared, so the one that trained may be done."""
        if self._trainer and not is_alive(self._trainer):
            self._stop_trainer(group)

    def _stop_trainer(self, group: WorkerGroup) -> None:
        if self._trainer and group.stand_in:
            group.stop_clock(group.stand_in.rank, self._trainer, failed=self._trainer in self._failed)
            self._trainer = None
