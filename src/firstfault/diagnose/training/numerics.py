"""The `numerics` findings: where NaN or Inf began, once it has stayed; and a loss scaler that skips every step."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal

from firstfault.diagnose.training import values
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.training import Finding, Reading
from firstfault.events.weights import Numerics, Streak

# Steps in a row. A script may skip a bad batch, or go back to a checkpoint, and a scaler needs to find its scale.
_STAYS, _STAYS_AT_THE_END = 10, 3
_SKIPS, _SKIPS_AT_THE_END = 25, 20
_ALL_HAVE_SPOKEN = 50
_SCALE_IS_STUCK = 10
_EXPLODED = 1000  # times the first loss


class NumericsCheck(Check):
    def __init__(self) -> None:
        self._ranks: dict[int, Numerics] = {}
        self._found: Finding | None = None

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Numerics):
            self._ranks[reading.rank or 0] = reading

    def findings(self, standing: Standing) -> Iterable[Finding]:
        self._found = self._found or self._not_finite(standing) or self._skipping(standing)
        return [self._found] if self._found else []

    def _not_finite(self, standing: Standing) -> Finding | None:
        longest = max((_lasted(one, standing.ended) for one in self._ranks.values()), default=0)
        if longest < _STAYS:
            return None
        streaks = (streak for one in self._ranks.values() for streak in (one.loss, one.weights) if streak)
        latest = max((streak.since for streak in streaks), default=0)
        silent = (clock for rank, clock in standing.clocks.items() if rank not in self._ranks)
        if not standing.ended and longest < _ALL_HAVE_SPOKEN and any(one.count < latest + _STAYS for one in silent):
            return None
        return _origin(self._ranks)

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


def _lasted(reading: Numerics, ended: bool) -> int:
    """Weights that are not finite when the run ends have stayed so, however late that began."""
    if ended and (reading.weights or reading.sampled or (reading.loss and reading.loss.length >= _STAYS_AT_THE_END)):
        return _STAYS
    return max((streak.length for streak in (reading.loss, reading.weights, reading.sampled) if streak), default=0)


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
