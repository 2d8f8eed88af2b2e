"""This node, as a coordinator sees it."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Sequence

from firstfault.agent.diagnosis import Diagnosis
from firstfault.agent.restarts import RestartPolicy
from firstfault.agent.workers.api import Workers
from firstfault.cluster.messages import Decision, Report
from firstfault.events.base import Event
from firstfault.events.stall import ProcessState

_WHEN_TOLD = 10.0  # seconds that we still wait for other nodes once we have been told to stop


class LocalNode:
    def __init__(self, workers: Workers, diagnosis: Diagnosis, restarts: RestartPolicy) -> None:
        self._workers, self._diagnosis, self._restarts = workers, diagnosis, restarts
        self._context = workers.group.context

    def wait(self, done: Callable[[], object], timeout: float) -> None:
        context, began = self._context, time.monotonic()

        def over() -> object:
            return done() or context.hurried or (context.told_to_stop and time.monotonic() - began > _WHEN_TOLD)

        context.wait_until(over, timeout)

    def wake(self) -> None:
        self._context.wake()

    def record(self, event: Event) -> None:
        self._workers.group.record(event)

    def notify(self, text: str) -> None:
        if not self._context.shares_console:  # where the node that sent it has printed it already
            self._workers.group.notify(text)

    def look(self, deep: bool) -> Sequence[ProcessState]:
        return self._workers.group.prober.look(deep)

    def report(self, nodes: int) -> Report:
        return self._diagnosis.report(self._workers.group.attempt, nodes)

    def decide(self, reports: Sequence[Report], leaving: Collection[int], lost: Collection[int]) -> Decision:
        return self._restarts.decide(self._workers.group, reports, leaving, lost)
