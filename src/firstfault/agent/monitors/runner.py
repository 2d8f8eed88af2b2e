"""Runs each monitor on a thread of its own, so that one that blocks or breaks holds up nothing else."""

from __future__ import annotations

import threading
from collections.abc import Callable
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Literal

from firstfault import log
from firstfault.agent.monitors.api import Live, Monitor
from firstfault.agent.notices import Notices
from firstfault.rendezvous.api import RendezvousParameters

Stage = Literal["collect", "finish"]

# Named, not imported: loading them then costs the job's start nothing, and cannot break it.
_ALWAYS = {
    "sensors": "Sensors",
    "stall": "StallMonitor",
    "status": "Status",
    "linger": "LingerMonitor",
    "training": "TrainingMonitor",
}


class Monitors:
    def __init__(self, live: Live, notices: Notices, wake: Callable[[], None]) -> None:
        self._live = live
        self._notices = notices
        self._wake = wake
        self._orders: dict[str, SimpleQueue[Stage]] = {}
        self._owed: dict[Stage, set[str]] = {}
        self._gone: set[str] = set()

    def start(self, parameters: RendezvousParameters) -> None:
        for name, kind in _ALWAYS.items():
            self._start(name, kind)
        if parameters.max_nodes > 1:
            self._start("nodes", "NodeMonitor", parameters.node_timeout)

    def resume(self) -> None:
        """The attempt goes on, so there will be evidence to collect again."""
        self._owed.pop("collect", None)

    def begin(self, stage: Stage) -> None:
        """Does nothing the second time."""
        if stage not in self._owed:
            self._owed[stage] = set(self._orders)
            for orders in self._orders.values():
                orders.put(stage)

    def done(self, stage: Stage) -> bool:
        return self._owed[stage] <= self._gone

    def is_running(self, name: str) -> bool:
        return name in self._orders and name not in self._gone

    def _start(self, name: str, kind: str, *arguments: object) -> None:
        self._orders[name] = SimpleQueue()
        with log.suppress(RuntimeError):  # the limit on processes is reached
            threading.Thread(target=self._run, args=(name, kind, arguments), name=name, daemon=True).start()
            return
        self._gone.add(name)

    def _run(self, name: str, kind: str, arguments: tuple[object, ...]) -> None:
        with self._notices.harmless(f"{name} monitor"):
            monitor = getattr(import_module(f"firstfault.agent.monitors.{name}"), kind)(self._live, *arguments)
            monitor.start()
            self._follow_orders(name, monitor)
        self._gone.add(name)
        self._wake()

    def _follow_orders(self, name: str, monitor: Monitor) -> None:
        pause: float | None = 0.0
        while True:
            try:
                stage = self._orders[name].get(timeout=pause)
            except Empty:
                pause = max(0.0, monitor.tick())
                continue
            if stage == "finish":
                monitor.finish()
                return
            monitor.collect()
            self._owed.get(stage, set()).discard(name)
            self._wake()
