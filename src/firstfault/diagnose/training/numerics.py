"""The `numerics` findings: where NaN or Inf began, once it has stayed; and a loss scaler that skips every step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

from msgspec.structs import replace

from firstfault.diagnose.training import values
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.training import Finding, Reading
from firstfault.events.weights import Numerics, Streak

# Steps in a row. A script may skip a bad batch, or go back to a checkpoint, and a scaler needs to find its scale.
_STAYS, _STAYS_AT_THE_END = 10, 3
_SKIPS, _SKIPS_AT_THE_END = 25, 20
_ALL_HAVE_SPOKEN = 1000
_SCALE_IS_STUCK = 10
_LAG = 1.0  # seconds by which values from a GPU may trail its count of steps
_EXPLODED = 1000  # times the first loss


class NumericsCheck(Check):
    def __init__(self) -> None:
        self._ranks: dict[int, Numerics] = {}
        self._found: Finding | None = None
        self._stayed_at: float | None = None
        self._longest = 0

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Numerics):
            self._ranks[reading.rank or 0] = reading

    def findings(self, standing: Standing) -> Iterable[Finding]:
        longest = max(map(_length, self._ranks.values()), default=0)
        self._longest = max(self._longest, longest)
        if self._found is None and self._has_stayed(longest, standing):
            self._found = _origin(self._ranks)
        self._found = self._found or self._skipping(standing)
        lasted = {"lasted": str(self._longest)} if self._longest >= _STAYS_AT_THE_END else {}
        return [replace(self._found, values=self._found.values | lasted)] if self._found else []

    def _has_stayed(self, longest: int, standing: Standing) -> bool:
        """And every rank has had time to say that it was first."""
        if standing.ended:  # weights that are not finite by then have stayed so, however late that began
            return longest >= _STAYS_AT_THE_END or any(one.weights or one.sampled for one in self._ranks.values())
        if longest < _STAYS:
            self._stayed_at = None
            return False
        self._stayed_at = self._stayed_at or max(one.time or 0 for one in self._ranks.values())
        began = max(streak.since for one in self._ranks.values() for streak in _streaks(one))
        silent = [clock for rank, clock in standing.clocks.items() if rank not in self._ranks and clock.count]
        return longest >= _ALL_HAVE_SPOKEN or not any(
            clock.count < began + _STAYS_AT_THE_END or (clock.on_device and (clock.time or 0) < self._stayed_at + _LAG)
            for clock in silent
        )

    def _skipping(self, standing: Standing) -> Finding | None:
        stuck = {rank: one for rank, one in self._ranks.items() if _skips_for_good(one, standing.ended)}
        for reading in list(stuck.values())[:1]:
            assert reading.skips
            return Finding(
                id="numerics.scaler-skips-every-step",
                step=reading.skips.since,
                values={"count": str(reading.skips.length), "scale": values.number(reading.scale)},
                frames=reading.frames,
            )
        return None


def _streaks(reading: Numerics) -> list[Streak]:
    return [streak for streak in (reading.loss, reading.weights, reading.sampled) if streak]


def _length(reading: Numerics) -> int:
    return max((streak.length for streak in _streaks(reading)), default=0)


def _skips_for_good(reading: Numerics, ended: bool) -> bool:
    """While the scale is large and still falls, the scaler may yet find one that fits."""
    skips = reading.skips
    if skips is None or skips.length < (_SKIPS_AT_THE_END if ended else _SKIPS):
        return False
    falling = skips.latest - reading.scale_fell_at < _SCALE_IS_STUCK
    return ended or not falling or (reading.scale or 0) <= 1


def _origin(ranks: Mapping[int, Numerics]) -> Finding:
    """In one step the loss comes before the gradients, and those before the weights."""
    kinds: tuple[Literal["loss", "gradient", "weights", "sampled"], ...] = ("loss", "gradient", "weights", "sampled")
    begun: list[tuple[int, int, int, Streak]] = [
        (streak.since, order, rank, streak)
        for rank, reading in ranks.items()
        for order, kind in enumerate(kinds)
        if (streak := getattr(reading, kind))
    ]
    # A rank's own gradient is not read at every step, so an overflow that a scaler skipped long ago may still stand.
    spoiled_at = min(one[0] for one in begun if kinds[one[1]] != "gradient")
    begun = [one for one in begun if one[3].latest >= spoiled_at - 1]
    step, order, rank, streak = min(begun, key=lambda one: one[:3])
    first = tuple(sorted(one[2] for one in begun if one[:2] == (step, order)))
    kind, reading = kinds[order], ranks[rank]
    later = [one[0] for one in begun if one[1] == 0 and one[2] not in first]
    known = {
        "value": streak.value,
        "last_loss": values.number(reading.last_loss),
        "first_loss": values.number(reading.first_loss),
        "others_at": str(min(later)) if later else "",
        "names": values.names(reading.names, reading.parameters),
        "after": str(reading.sound_at) if kind == "sampled" else "",
    }
    if reading.first_loss and abs(reading.last_loss or 0) > _EXPLODED * max(abs(reading.first_loss), 1):
        return Finding(id="numerics.loss-exploded", step=step, values=known, frames=reading.frames)
    # Averaged gradients spoil every rank's weights at once, so only a rank's own numbers point to it.
    alone = len(first) == 1 and (kind in ("loss", "gradient") or len(ranks) == 1)
    return Finding(
        id={"loss": "numerics.loss-turned-nan", "gradient": "numerics.gradient-turned-nan"}.get(
            kind, "numerics.weights-turned-nan"
        ),
        rank=rank if alone else None,
        ranks=first,
        step=step,
        values=known,
        frames=reading.frames,
    )
