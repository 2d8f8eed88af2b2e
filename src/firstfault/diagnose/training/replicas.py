"""The `replicas` findings: data-parallel copies that have parted and do not meet again, and the likely reason."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from firstfault import units
from firstfault.diagnose.training import values
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.training import Finding, Reading
from firstfault.events.weights import Copies

# Kernels that round differently leave a gap too. It counts beyond these shares of how far the weights have moved
# meanwhile, and of their size.
_OF_THE_MOVEMENT, _OF_THE_SIZE = 1e-3, 1e-6
# Steps for which copies must stay apart. Local SGD parts them on purpose, under `no_sync` or with no wrapper.
_APART, _APART_IF_BYPASSED, _APART_IF_LOCAL, _APART_AT_THE_END = 12, 32, 1024, 32
_UNPAIRED = 16  # inspections that wait for a rank that is behind
_MOST_MODELS = 4096
_HASHES = 2048

Round = Mapping[int, Copies]  # one inspection, by rank


class ReplicasCheck(Check):
    def __init__(self) -> None:
        self._models: dict[tuple[str, int], _Model] = {}

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Copies):
            key = reading.model, reading.turn
            if key not in self._models and len(self._models) >= _MOST_MODELS:
                del self._models[next(iter(self._models))]
            self._models.setdefault(key, _Model()).add(reading)

    def findings(self, standing: Standing) -> Iterable[Finding]:
        turns = Counter(name for name, _ in self._models)
        found = (model.finding(standing.ended, turns[name] > 1) for (name, _), model in self._models.items())
        return [finding for finding in found if finding][:1]


class _Model:
    def __init__(self) -> None:
        self._names: Sequence[str] = ()
        self._rounds: dict[int, dict[int, Copies]] = {}
        self._heard: dict[int, int] = {}  # the latest count of each rank
        self._base: Round | None = None  # the latest round at which the copies were alike, or else the first
        self._base_gap = 0.0
        self._alike = False  # at the base
        self._parted: Round | None = None
        self._latest: Round | None = None
        self._shared_gradients = 0  # rounds at which all ranks had the same, which only averaging brings about
        self._meets_again = False
        self._hashes: dict[int, int] = {}  # of the sentinel since the copies parted, each with its rank
        self._found: Finding | None = None

    def add(self, reading: Copies) -> None:
        if self._found or self._meets_again:
            return
        self._names = reading.names or self._names
        self._heard[reading.rank or 0] = reading.count
        self._rounds.setdefault(reading.count, {})[reading.rank or 0] = reading

    def finding(self, ended: bool, in_turns: bool) -> Finding | None:
        """A round is compared once every rank that is heard from has passed it."""
        passed = min(self._heard.values(), default=0)
        for count in sorted(self._rounds):
            copies = self._rounds[count]
            is_whole = len(copies) == next(iter(copies.values())).size
            has_waited = len(self._rounds) > (2 if count <= passed and len(self._heard) > 1 else _UNPAIRED)
            if not (is_whole or has_waited or ended):
                break
            del self._rounds[count]
            if len(copies) > 1 and not (self._found or self._meets_again):
                self._compare(dict(sorted(copies.items())))
        if self._parted and self._latest and not (self._found or self._meets_again):
            self._found = self._judge(self._parted, self._latest, ended, in_turns)
        return self._found

    def _compare(self, copies: Round) -> None:
        first = _first(copies)
        gradients = {one.gradient for one in copies.values()}
        self._shared_gradients += len(gradients) == 1 and bool(first.gradient) and len(first.weights) > 2
        gap = max(
            min(math.dist(first.weights, one.weights), math.dist(first.stepped, one.stepped)) for one in copies.values()
        )
        moved = math.dist(first.weights, _first(self._base).weights) if self._base else 0.0
        if gap - self._base_gap <= max(_OF_THE_MOVEMENT * moved, _OF_THE_SIZE * math.hypot(*first.weights)):
            self._meets_again = self._parted is not None and self._alike
            self._base, self._base_gap, self._alike, self._parted = copies, gap, True, None
        elif self._parted is None:
            self._base, self._parted = self._base or copies, copies
        self._latest = copies
        if self._parted and first.sentinel in _differing(copies):
            self._follow_trails(copies, _parted_at(self._parted))

    def _follow_trails(self, copies: Round, parted_at: int) -> None:
        """At any count, since ranks whose counts are out of step would still hold the same weights."""
        sides = _sides(copies)
        for rank in (sides[0][0], sides[-1][0]):
            for count, digest in copies[rank].trail:
                if count >= parted_at:
                    self._meets_again |= self._hashes.setdefault(digest, rank) != rank
        for digest in list(self._hashes)[:-_HASHES]:
            del self._hashes[digest]

    def _judge(self, parted: Round, latest: Round, ended: bool, in_turns: bool) -> Finding | None:
        reason = _reason(parted) if _first(parted).wrapped else self._reason_without_wrapper(parted, latest)
        patience = {
            "forward-bypasses-wrapper": _APART_IF_BYPASSED,
            "always-no-sync": _APART_IF_LOCAL,
            "not-wrapped": _APART_IF_LOCAL,
            "part-not-wrapped": _APART_IF_BYPASSED,
        }.get(reason, _APART)
        if reason == "gradients-differ" and not _first(parted).wrapped:
            patience = _APART_IF_LOCAL
        # Copies can be seen to meet only at every step, and federated training makes a new optimizer for each round.
        if patience == _APART_IF_LOCAL and (in_turns or not _first(latest).trail):
            return None
        apart = _first(latest).count - _first(parted).count
        if not reason or apart < (min(patience, _APART_AT_THE_END) if ended else patience):
            return None
        return self._describe(reason, parted, latest)

    def _reason_without_wrapper(self, parted: Round, latest: Round) -> str:
        """Ranks may hold different shards or different models. They are replicas only if they behave as such."""
        if self._shared_gradients > 1:
            return _reason(parted)
        first = _first(latest)
        all_differ = len(_differing(latest)) == len(first.weights) and len(latest) == first.size
        alone = all(one.sharded_data and not one.touched and one.rates == first.rates for one in latest.values())
        if first.beside:
            return "part-not-wrapped" if self._alike and alone and len(latest) == first.size else ""
        return "not-wrapped" if self._alike and all_differ and alone and first.sentinel is not None else ""

    def _describe(self, reason: str, parted: Round, latest: Round) -> Finding:
        first, differing, sides = _first(parted), _differing(parted), _sides(latest)
        if reason == "parameters-outside-wrapper":
            differing = [at for at in differing if at in first.outside]
        odd = [rank for side in sides[1:] for rank in side] if 2 * len(sides[0]) > len(latest) else []
        base, parting = _first(self._base or parted), _parted_at(parted) - 1  # the count whose step parted them
        exact = parting <= base.count or (first.sentinel in differing and parting in dict(first.trail))
        names = [self._names[at] for at in differing[:3] if at < len(self._names)]
        rates = {one.rates: rank for rank, one in reversed(list(parted.items()))}
        known = {
            "names": values.names(names, len(differing)),
            "count": str(len(_differing(latest))),
            "total": str(len(first.weights)),
            "after": "" if exact else str(base.step - 1),
            "checked_at": str(_first(latest).step),
            "sides": " | ".join(units.spans(side) for side in sides[:4]) + " | ..." * (len(sides) > 4),
            "odd": units.spans(odd),
            "rates": "; ".join(
                f"rank {rank}: {', '.join(map(values.number, one))}"
                for one, rank in sorted(rates.items(), key=lambda pair: pair[1])[:3]
            )
            if len(rates) > 1
            else "",
        }
        return Finding(
            id=f"replicas.{reason}",
            confidence="confirmed" if first.wrapped else "likely",
            rank=odd[0] if len(odd) == 1 else None,
            ranks=tuple(odd),
            step=max(1, first.step - first.count + parting),
            values=known,
            frames=first.frames,
        )


def _first(copies: Round) -> Copies:
    return next(iter(copies.values()))


def _differing(copies: Round) -> list[int]:
    columns = zip(*(one.weights for one in copies.values()), strict=False)
    return [at for at, digests in enumerate(columns) if len(set(digests)) > 1]


def _sides(copies: Round) -> list[list[int]]:
    """The ranks that hold equal copies, the most first."""
    counts = Counter(one.weights for one in copies.values())
    sides: dict[tuple[float, ...], list[int]] = {weights: [] for weights, _ in counts.most_common()}
    for rank, one in copies.items():
        sides[one.weights].append(rank)
    return list(sides.values())


def _parted_at(copies: Round) -> int:
    """The first count at which the copies were seen to differ."""
    hashes: dict[int, set[int]] = {}
    for one in copies.values():
        for count, digest in one.trail:
            hashes.setdefault(count, set()).add(digest)
    return min((count for count, seen in hashes.items() if len(seen) > 1), default=_first(copies).count)


def _reason(copies: Round) -> str:
    readings, first = list(copies.values()), _first(copies)
    if not all(one.synced for one in readings):
        return "always-no-sync" if any(one.no_sync for one in readings) else "forward-bypasses-wrapper"
    if set(first.outside).intersection(_differing(copies)):
        return "parameters-outside-wrapper"
    if len({one.rates for one in readings}) > 1:
        return "rates-differ"
    return "gradients-differ" if len({one.gradient for one in readings}) > 1 else "weights-differ"
