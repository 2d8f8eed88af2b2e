"""The optimizer step that was under way when a fault came, by the ranks' step clocks."""

from __future__ import annotations

from firstfault.diagnose.scene import Scene
from firstfault.diagnose.symptom import Symptom
from firstfault.events.failure import Crashed, Exited, Raised
from firstfault.events.training import ClockStopped, Steps
from firstfault.events.witnessed import Leaving


def step_of(fault: Symptom, rank: int | None, scene: Scene) -> int | None:
    """Given the rank at fault. With none, it is the step that all the ranks concerned were in."""
    clocks = {clock.rank: clock for clock in sorted(scene.of(Steps), key=lambda clock: clock.time or 0.0)}
    if not clocks:
        return None
    event = fault.event
    if isinstance(event, Raised | Crashed) and event.pid and not event.helper and event.rank == rank:
        # Another Python of the same script has no part in this clock.
        concerned = [clock for clock in clocks.values() if clock.pid == event.pid]
    elif rank is not None or fault.ranks:
        concerned = [clocks[one] for one in (fault.ranks if rank is None else (rank,)) if one in clocks]
    else:
        # An unknown rank may be one whose clock is not here, or one that had not begun to train.
        concerned = list(clocks.values()) if fault.scope in ("external", "peer-timeout") else []
    # A script that has run to its end is in no step, unless it has left the others waiting in one.
    done = [one for one in scene.of(Leaving) if not one.code and fault.family != "hang"]
    stopped = {(one.rank, one.pid) for one in (*scene.of(ClockStopped), *done)}
    if any((clock.rank, clock.pid) in stopped for clock in concerned):
        return None
    # A rank that is lost with its launcher leaves a count that is some steps old.
    ended = {one.rank for kind in (Exited, Raised, Crashed) for one in scene.of(kind)}
    counts = [clock.count for clock in concerned if fault.family == "hang" or not ended.isdisjoint((clock.rank, None))]
    return min(counts) + 1 if counts and max(counts) - min(counts) <= 1 else None
