"""The step clocks of a part: one `Steps` for each process that trained, with its latest totals and thinned curves.

A witness sends only the new points of its curves. They are appended to the file as they come, and from time to time
the file is rewritten with one line for each clock. Readers join the lines.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from firstfault.events.base import Event
from firstfault.events.training import Curve, Steps
from firstfault.record import codec, layout
from firstfault.record.files import MirroredFile

POINTS = 320  # of a curve, once it is thinned
_EARLIER_POINTS = 4096  # shared by the clocks that have stopped, for each kind of curve
_WHOLE_ATTEMPTS = 4  # the latest ones keep every rank's clock, and the others only their first rank's
_LEAST_APPENDED = 64 << 10  # bytes, before the file is worth rewriting
_CURVES = ("seconds", "loader_waits", "losses", "rates")

_Key = tuple[int, int | None, int | None]


class StepLog:
    """Its owner holds the lock."""

    def __init__(self) -> None:
        self.file = MirroredFile(layout.STEPS)
        self._clocks: dict[_Key, Steps] = {}
        self._room = _LEAST_APPENDED

    def add(self, steps: Steps) -> None:
        _join_into(self._clocks, steps)
        line = codec.encode(steps)
        self._room -= len(line)
        if self._room >= 0:
            self.file.append(line)
            return
        self._clocks = {_key(clock): clock for clock in _compacted(self.clocks())}
        content = b"".join(map(codec.encode, self._clocks.values()))
        self.file.replace(content)
        self._room = max(_LEAST_APPENDED, len(content))

    def clocks(self) -> list[Steps]:
        """In the order in which they began."""
        return list(self._clocks.values())


def joined(events: Iterable[Event]) -> list[Steps]:
    clocks: dict[_Key, Steps] = {}
    for event in events:
        if isinstance(event, Steps):
            _join_into(clocks, event)
    return list(clocks.values())


def abridged(events: Sequence[Event], nodes: int) -> list[Event]:
    """For the other nodes: every rank's totals, but only one rank's curves, and coarser in a larger job.

    That is the first rank with a loss, which in a pipeline only the last stage has.
    """
    clocks = [event for event in events if isinstance(event, Steps)]
    first = min((clock.rank or 0 for clock in [clock for clock in clocks if clock.losses] or clocks), default=0)
    points = max(8, POINTS // (1 if any(not clock.rank for clock in clocks) else nodes))
    return [
        thinned(event, points if (event.rank or 0) == first else 0) if isinstance(event, Steps) else event
        for event in events
    ]


def thinned(steps: Steps, points: int) -> Steps:
    return replace(steps, **{name: _thinned(getattr(steps, name), points) for name in _CURVES})


def _key(steps: Steps) -> _Key:
    """Under `watch`, the command may start a rank again within one attempt of ours."""
    return steps.attempt, steps.rank, steps.pid


def _join_into(clocks: dict[_Key, Steps], new: Steps) -> None:
    old = clocks.get(_key(new))
    if old and old.began == new.began:  # or else the witness has set its clock back to zero
        curves = {name: getattr(old, name) + getattr(new, name) for name in _CURVES}
        new = replace(new if new.count >= old.count else old, **curves)
    clocks[_key(new)] = new


def _compacted(clocks: Sequence[Steps]) -> list[Steps]:
    attempt = max(clock.attempt for clock in clocks)
    first_ranks: dict[int, int] = {}
    for clock in clocks:
        first_ranks[clock.attempt] = min(clock.rank or 0, first_ranks.get(clock.attempt, clock.rank or 0))
    later: Counter[int | None] = Counter()
    kept = []
    for clock in reversed(clocks):
        age = max(attempt - clock.attempt, later[clock.rank])
        later[clock.rank] += 1
        if age < _WHOLE_ATTEMPTS or (clock.rank or 0) == first_ranks[clock.attempt]:
            kept.append((clock, age))
    earlier = min(POINTS, _EARLIER_POINTS // max(1, sum(age > 0 for _, age in kept)))
    return [thinned(clock, earlier if age else POINTS) for clock, age in reversed(kept)]


def _thinned(curve: Curve, points: int) -> Curve:
    """The last points stay as they are, since a fault is near them. The rest become means over equal runs of steps."""
    if len(curve) <= points:
        return curve
    if points < 2:
        return ()
    cut = len(curve) - max(1, points // 8)
    old, recent = curve[:cut], curve[cut:]
    # Widths that double keep to one grid, so thinning again and again blurs nothing further.
    width = 1 << (max(step for step, _ in old) // (points - len(recent))).bit_length()
    runs: dict[int, tuple[int, int, float]] = {}
    before = 0
    for step, value in old:
        weight, before = max(1, step - before), step
        _, steps, mean = runs.get((step - 1) // width, (0, 0, 0.0))
        share = weight / (steps + weight)
        runs[(step - 1) // width] = step, steps + weight, mean * (1 - share) + value * share
    return (*((step, float(f"{mean:.5g}")) for step, _, mean in runs.values()), *recent)
