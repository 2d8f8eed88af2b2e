"""The monitor that runs the training checks, and prints and records what they find.

Among several nodes, the leader alone decides what has been found. The others print and record what it publishes.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from firstfault import log
from firstfault.agent.monitors.api import Live, Monitor
from firstfault.diagnose.training.merging import Key, follows_from_nan, key, merged
from firstfault.events.training import Finding, Reading

if TYPE_CHECKING:
    from firstfault.diagnose.training.programs import Programs

_INTERVAL = 0.5


class TrainingMonitor(Monitor):
    def __init__(self, live: Live) -> None:
        self._live, self._link = live, live.coordinator.training
        self._programs: Programs | None = None
        self._hosts: dict[int | None, str | None] = {}  # by rank
        self._own: list[Finding] = []  # by the readings that reach this node
        self._has_followed = False
        self._seen_at: dict[Key, float] = {}
        self._found: dict[Key, Finding] = {}

    def tick(self) -> float:
        self._look(ended=False)
        return _INTERVAL

    def finish(self) -> None:
        self._look(ended=True)

    def _look(self, *, ended: bool) -> None:
        readings = self._live.take_readings()
        readings = self._link.masked(readings) if self._live.options.training_checks else ()
        (self._follow if self._link.follows else self._lead)(readings, ended=ended)

    def _follow(self, readings: Sequence[Reading], *, ended: bool) -> None:
        link, self._has_followed = self._link, True
        self._examine(readings, ended=ended)
        link.send(readings, self._own, last=ended)
        if ended and not self._live.stopping:
            link.await_leader()
        self._admit(link.published(), last=True, relayed=True)

    def _lead(self, readings: Sequence[Reading], *, ended: bool) -> None:
        link = self._link
        if ended:
            link.await_followers(hurried=self._live.stopping)
        self._admit(link.published(), last=False, relayed=True)  # by an earlier leader
        readings, elsewhere = link.receive(readings, last=ended)
        self._examine(readings, ended=ended)
        self._admit(self._settled(merged([*self._own, *elsewhere]), ended=ended), last=ended, relayed=False)
        link.publish(list(self._found.values()), last=ended)

    def _examine(self, readings: Sequence[Reading], *, ended: bool) -> None:
        live = self._live
        if readings and self._programs is None:
            from firstfault.diagnose.training.examiner import Examiner
            from firstfault.diagnose.training.programs import Programs

            self._programs = Programs(
                partial(Examiner, live.options.training_checks, live.earlier_events(), log.swallowed)
            )
        if self._programs and (readings or ended):
            for reading in readings:
                self._hosts[reading.rank] = reading.host
                self._programs.add(reading)
            finished = ended and not live.stopping and not any(rank.code for rank in live.ranks())
            found = self._programs.findings(live.world_size, ended=ended, finished=finished)
            # One rank may load a checkpoint for all, so only a node that has heard it can tell that none did.
            found = [one for one in found if not (self._has_followed and one.family == "resume")]
            self._own = [replace(one, host=one.host or self._hosts.get(one.rank)) for one in found]

    def _settled(self, findings: dict[Key, Finding], *, ended: bool) -> list[Finding]:
        """A node that has not been heard yet may have had the fault earlier, or may show that it is none."""
        now, wait = time.monotonic(), 0.0 if ended else self._link.settling
        self._seen_at = {name: self._seen_at.get(name, now) for name in findings}
        return [
            finding
            for name, finding in findings.items()
            if now - self._seen_at[name] >= wait
            if name in self._found or not follows_from_nan(finding, findings.values())
        ]

    def _admit(self, findings: Iterable[Finding], *, last: bool, relayed: bool) -> None:
        """Only the `last` word on a finding brings it up to date, since its numbers change all the time."""
        news = []
        for latest in findings:
            known = self._found.get(key(latest))
            finding = replace(latest, time=latest.time or (known.time if known else time.time()))
            if known is None or (last and known != finding and known.id == finding.id):
                self._found[key(finding)] = finding
                self._live.record(finding)
            if known is None:
                news.append(finding)
        for finding in news:
            if key(finding) not in self._printed_before:
                self._live.show_finding(finding, relayed=relayed)
            if finding.family in self._live.options.stop_on:
                self._live.stop_on(finding)

    @cached_property
    def _printed_before(self) -> set[Key]:
        """A mistake in the script is the same one after a restart. A NaN is a new one."""
        earlier = self._live.earlier_events()
        return {key(one) for one in earlier if isinstance(one, Finding) and one.family != "numerics"}
