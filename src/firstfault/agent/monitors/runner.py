"""Runs each monitor on a thread of its own, so that one that blocks or breaks holds up nothing else."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from importlib import import_module
from queue import Empty, SimpleQueue
from typing import Literal

from firstfault.agent.monitors.api import Live, Monitor
from firstfault.agent.notices import Notices

Stage = Literal["collect", "finish"]
Maker = Callable[[Live], Monitor]

# Named, not imported: loading them then costs the job's start nothing, and cannot break it.
MONITORS = {"sensors": "Sensors", "stall": "StallMonitor", "status": "Status"}


def _load(name: str, live: Live) -> Monitor:
    make: Maker = getattr(import_module(f"firstfault.agent.monitors.{name}"), MONITORS[name])
    return make(live)


class Monitors:
    def __init__(self, live: Live, notices: Notices, wake: Callable[[], None]) -> None:
        self._live = live
        self._notices = notices
        self._wake = wake
        self._makers: dict[str, Maker] = {name: partial(_load, name) for name in MONITORS}
        self._orders: dict[str, SimpleQueue[Stage]] = {name: SimpleQueue() for name in MONITORS}
        self._owed: dict[Stage, set[str]] = {}
        self._gone: set[str] = set()

    def add(self, name: str, make: Maker) -> None:
        """Before `start`. It takes the place of any monitor of that name."""
        self._makers[name], self._orders[name] = make, SimpleQueue()

    def start(self) -> None:
        for name in self._makers:
            try:
                threading.Thread(target=self._run, args=(name,), name=name, daemon=True).start()
            except RuntimeError:  # the limit on processes is reached
                self._gone.add(name)

    def begin(self, stage: Stage) -> None:
        """Does nothing the second time."""
        if stage not in self._owed:
            self._owed[stage] = set(self._makers)
            for orders in self._orders.values():
                orders.put(stage)

    def has_begun(self, stage: Stage) -> bool:
        return stage in self._owed

    def done(self, stage: Stage) -> bool:
        return self._owed[stage] <= self._gone

    def _run(self, name: str) -> None:
        with self._notices.harmless(f"{name} monitor"):
            monitor = self._makers[name](self._live)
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
            self._owed[stage].discard(name)
            self._wake()
