"""How the training goes just now: the end of a rank's curves, and the findings so far."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from firstfault.diagnose.training.merging import key
from firstfault.events.base import Event
from firstfault.events.training import FINDING_FAMILIES, Curve, Finding, Steps

_RECENT = 20  # points, each of which stands for a second at most, or for one step
_LAG_ON_DEVICE = 64  # steps; a value is read from a GPU only once it has been computed


class Pace(Struct, frozen=True, kw_only=True):
    steps: int | None = None
    step_time: float | None = None
    loader_share: float | None = None
    loss: float | None = None
    learning_rate: float | None = None


def pace(clock: Steps) -> Pace:
    since = clock.seconds[-_RECENT - 1][0] if len(clock.seconds) > _RECENT else 1
    step_time, waited = _mean(clock.seconds, since), _mean(clock.loader_waits, since)
    return Pace(
        steps=clock.count,
        step_time=step_time,
        loader_share=min(1.0, waited / step_time) if step_time and waited is not None else None,
        loss=None if falls_behind(clock.losses, clock) else clock.losses[-1][1],
        learning_rate=clock.rates[-1][1] if clock.rates else None,
    )


def latest_findings(events: Sequence[Event]) -> list[Finding]:
    """Of the last attempt, worst first."""
    attempt = max((event.attempt for event in events), default=0)
    found = {key(event): event for event in events if isinstance(event, Finding) and event.attempt == attempt}
    return sorted(found.values(), key=lambda finding: FINDING_FAMILIES.index(finding.family))


def falls_behind(curve: Curve, clock: Steps) -> bool:
    """A loss that has turned NaN adds no points, and the last finite one must not pass for the present one."""
    reached = clock.seconds[-4:][0][0] if clock.seconds else 0
    return not curve or curve[-1][0] < reached - _LAG_ON_DEVICE * clock.on_device


def _mean(curve: Curve, since: int) -> float | None:
    total, steps = 0.0, 0
    for step, value in curve[-2 * _RECENT :]:
        if step > since:
            total, steps, since = total + value * (step - since), steps + step - since, step
    return total / steps if steps else None
