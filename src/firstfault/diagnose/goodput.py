"""Goodput: the share of a run's wall time that went to steps which were kept, and where the rest went.

Each attempt has three stretches: before its first step, from there to its last step, and after that. Ranks wait for
each other, so the job lost to a loader or a save what its slowest rank lost.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec.structs import replace

from firstfault.diagnose.kept_steps import kept_steps, step_count, was_cut_short
from firstfault.diagnose.scene import Scene
from firstfault.events.base import Event
from firstfault.events.job import Ended, Launched, Stopping
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.training import Steps
from firstfault.verdict import Goodput, TimeSpent

_SPENT = {"loader": "loader", "save": "saves", "compile": "compiling"}


def goodput(events: Iterable[Event], now: float | None = None) -> Goodput | None:
    """None for a log, and for a run that made fewer than two steps. `now` is for one that still runs."""
    scenes = programs(events)
    if not any(map(_trained, scenes)):
        return None
    starts = [min(launched.time or 0.0 for launched in scene.of(Launched)) for scene in scenes]
    seconds: defaultdict[str, float] = defaultdict(float)
    restarted, repeated = False, 0
    for scene, kept, start, following in zip(scenes, kept_steps(scenes), starts, [*starts[1:], None], strict=True):
        before, restarted = "restarts" if restarted else "startup", bool(following) and was_cut_short(scene)
        end = max(start, following or now or _end(scene))
        for part, spent in _spent(scene, start, end, before, "restarts" if restarted else "other").items():
            seconds[part] += spent
        count, stepping = step_count(scene), seconds.pop("steps", 0.0)
        lost = max(0, count - kept.steps)
        repeated += lost
        seconds["repeated"] += stepping * lost / (count or 1)
        seconds["kept" if kept.surely else "unknown"] += stepping * (count - lost) / (count or 1)
    parts = {part: round(spent, 3) for part, spent in seconds.items()}
    if not (wall := round(sum(parts.values()), 3)):
        return None
    return Goodput(
        share=round(seconds["kept"] / wall, 4),
        wall=wall,
        seconds=TimeSpent(**parts),
        repeated_steps=repeated,
        on_device=any(clock.on_device for scene in scenes for clock in scene.of(Steps)),
    )


def programs(events: Iterable[Event]) -> list[Scene]:
    """The attempts, oldest first. One whose ranks trained in several Pythons in turn is divided between these."""
    numbered: dict[int, list[Event]] = {}
    for event in events:
        numbered.setdefault(event.attempt, []).append(event)
    scenes = (Scene(numbered[number]) for number in sorted(numbered))
    return [part for scene in scenes if any(one.time for one in scene.of(Launched)) for part in _divided(scene)]


def _divided(scene: Scene) -> Iterator[Scene]:
    turns: list[dict[int | None, Steps]] = [{}]
    for clock in sorted((clock for clock in scene.of(Steps) if clock.count), key=lambda clock: clock.began or math.inf):
        if clock.rank in turns[-1]:
            turns.append({})
        turns[-1][clock.rank] = clock
    if len(turns) == 1:
        yield scene
        return
    launches = scene.of(Launched)
    rest = [event for event in scene.events if event.time and not isinstance(event, Steps | Launched)]
    for turn in turns[:-1]:
        end = max(clock.time or 0.0 for clock in turn.values())
        own = (event for event in rest if (event.time or 0.0) <= end)
        yield Scene([*launches, *turn.values(), *own, Ended(ok=True, time=end)])
        rest = [event for event in rest if (event.time or 0.0) > end]
        launches = [replace(launched, time=end) for launched in launches]
    yield Scene([*launches, *turns[-1].values(), *rest])


def _trained(scene: Scene) -> list[Steps]:
    """The clocks that have timed a step, by their counts."""
    clocks = (clock for clock in scene.of(Steps) if clock.began and clock.latest and clock.count > 1)
    return sorted(clocks, key=lambda clock: (clock.count, -(clock.rank or 0)))


def _end(scene: Scene) -> float:
    ends = scene.of(Ended)
    last = ends if len(ends) >= len(scene.of(Launched)) else [event for event in scene.events if event.line is None]
    return max(event.time or 0.0 for event in last)


def _spent(scene: Scene, start: float, end: float, before: str, after: str) -> Mapping[str, float]:
    """Seconds that add up to the attempt's. `before` and `after` name the time before and after its steps."""
    stalls = _stalls(scene, end)

    def stalled(since: float, until: float) -> float:
        return sum(max(0.0, min(until, last) - max(since, first)) for first, last in stalls)

    if not (clocks := _trained(scene)):
        return _shared_out(end - start, {"stalls": stalled(start, end)}, before)
    usual = clocks[len(clocks) // 2]
    began = min(max(start, usual.began or start), end)
    latest = min(max(began, usual.latest or began), end)
    during = {
        part: max(clock.spent.get(kind, 0.0) - clock.unfinished.get(kind, 0.0) for clock in clocks)
        for kind, part in _SPENT.items()
    }
    afterwards = {part: max(clock.unfinished.get(kind, 0.0) for clock in clocks) for kind, part in _SPENT.items()}
    # One rank's save is a pause for the others, and one stall may be both, so these overlap.
    elsewhere = max(sum(during.values()), stalled(began, latest), *map(_not_stepping, clocks))
    stepping = max(0.0, latest - began - elsewhere)
    first_step = stepping / (usual.count - 1)  # the clock begins at its end
    spent: defaultdict[str, float] = defaultdict(float)
    for stretch in (
        _shared_out(began - start, {"stalls": stalled(start, began), "steps": first_step}, before),
        _shared_out(latest - began, {"steps": stepping, **during, "stalls": stalled(began, latest)}, "other"),
        _shared_out(end - latest, {**afterwards, "stalls": stalled(latest, end)}, after),
    ):
        for part, seconds in stretch.items():
            spent[part] += seconds
    return spent


def _not_stepping(clock: Steps) -> float:
    return sum(clock.spent.values()) - sum(clock.unfinished.values()) + clock.paused


def _shared_out(seconds: float, claims: Mapping[str, float], rest: str) -> dict[str, float]:
    """Each claim in turn gets what it asks for, while there is time left."""
    given = {}
    for part, claim in claims.items():
        given[part] = max(0.0, min(claim, seconds))
        seconds -= given[part]
    return {**given, rest: seconds}


def _stalls(scene: Scene, end: float) -> list[tuple[float, float]]:
    """Those that were announced: from when the job stood still, until it moved or was stopped."""
    ends = sorted(event.time for event in (*scene.of(Resumed), *scene.of(Stopping)) if event.time)
    stalls: dict[float, float] = {}
    for snapshot in scene.of(Snapshot):
        if snapshot.time and snapshot.stalled_for:
            first = snapshot.time - snapshot.stalled_for
            well_in = first + snapshot.stalled_for / 10  # the stall before may have ended just as this one began
            last = next((time for time in ends if time > well_in), end)
            stalls[last] = min(first, stalls.get(last, first))
    return [(first, last) for last, first in stalls.items()]
