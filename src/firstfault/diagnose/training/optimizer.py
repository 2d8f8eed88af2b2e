"""The `optimizer` findings: weights that should learn do not, or learn from the wrong gradients.

What a later stage of training could yet put right, such as a backbone that joins the optimizer after some epochs,
is reported only when the run has finished without it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from firstfault.diagnose.training import values
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.training import Finding, Reading
from firstfault.events.weights import Learning, Parameters

_SEEN = 3  # inspections that show the same
# Steps.
_FEW, _ENOUGH, _LONG, _VERY_LONG = 12, 32, 128, 1024
_MOST_OPTIMIZERS = 8  # of a rank
_LAST_STAGE = 0.9  # of the steps. What an optimizer saw before it was retired, another may have put right
_WORTH_TELLING = 0.01  # of the weights; a pretrained model often has a small head that is run and not used
_WOULD_SHOW = 0.03  # the rate times the steps; beside 1.0, the numbers of bf16 are 0.008 apart


class OptimizerCheck(Check):
    def __init__(self) -> None:
        self._ranks: dict[int, dict[int, Learning]] = {}
        self._changed: set[int] = set()
        self._found: dict[int, Finding] = {}

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Learning):
            optimizers = self._ranks.setdefault(reading.rank or 0, {})
            optimizers[reading.optimizer] = reading
            if len(optimizers) > _MOST_OPTIMIZERS:
                del optimizers[min(optimizers)]
            self._changed.add(reading.rank or 0)

    def findings(self, standing: Standing) -> Iterable[Finding]:
        """One mistake shows in several ways, so each rank gives only the most telling."""
        for rank in self._ranks if standing.ended else self._changed:
            optimizers = list(self._ranks[rank].values())
            faults = (fault for one in optimizers for fault in _faults(one, optimizers, standing.finished))
            if rank not in self._found and (fault := next(faults, None)):
                self._found[rank] = fault
        self._changed.clear()
        by_id: dict[str, list[int]] = {}
        for rank, finding in sorted(self._found.items()):
            by_id.setdefault(finding.id, []).append(rank)
        return [self._placed(ranks, standing) for ranks in by_id.values()]

    def _placed(self, ranks: list[int], standing: Standing) -> Finding:
        """Until the end, the other ranks may only be late in saying the same."""
        finding = self._found[ranks[0]]
        if not standing.ended or len(ranks) == len(self._ranks):
            return finding
        return replace(finding, ranks=tuple(ranks), rank=ranks[0] if len(ranks) == 1 else None)


def _faults(seen: Learning, optimizers: Sequence[Learning], finished: bool) -> Iterator[Finding]:
    to_the_end = finished and seen.latest >= _LAST_STAGE * max(one.latest for one in optimizers)
    yield from _not_stepped(seen, optimizers, to_the_end)
    yield from _not_held(seen, to_the_end)
    yield from _without_gradients(seen, optimizers, to_the_end)
    yield from _wrong_gradients(seen)
    yield from _without_rate(seen, optimizers, finished)
    yield from _unmoved(seen, finished)


def _finding(
    name: str, seen: Learning, those: Parameters | None = None, step: int | None = None, **known: str
) -> Finding:
    if those:
        known |= {"names": values.names(those.names, those.count), "steps": str(those.steps)}
        known |= {"count": str(those.count), "size": f"{those.size:,}"}
    return Finding(id=f"optimizer.{name}", step=step, values={"optimizer": seen.kind, **known}, frames=seen.frames)


def _not_stepped(seen: Learning, optimizers: Sequence[Learning], finished: bool) -> Iterator[Finding]:
    """Accumulation can be long, and a discriminator may start late."""
    if seen.unstepped and finished and seen.unstepped.steps >= _FEW:
        yield replace(_finding("never-stepped", seen, seen.unstepped, optimizer=""), frames=())
    still = seen.still
    waited = seen.backwards >= (_ENOUGH if finished else 8 * _VERY_LONG) and not any(one.count for one in optimizers)
    if waited and seen.training and still and still.size == seen.size:
        yield _finding("never-stepped", seen, still, backwards=str(seen.backwards))


def _not_held(seen: Learning, finished: bool) -> Iterator[Finding]:
    those = seen.unheld
    if those and those.steps >= _FEW:
        replaced = seen.orphans > 0 or seen.empty >= _SEEN  # it holds what these have taken the place of
        if replaced or finished or (those.size < seen.size and those.steps >= _VERY_LONG):
            finding = _finding("weights-in-no-optimizer", seen, those, orphans=str(seen.orphans or ""))
            yield finding if replaced else replace(finding, confidence="likely")
    # A larger model beside the one that is trained is more likely a teacher or a feature extractor.
    if seen.beside and finished and seen.beside.steps >= _ENOUGH and 2 * seen.beside.size < seen.size:
        yield replace(_finding("weights-in-no-optimizer", seen, seen.beside), confidence="likely")


def _without_gradients(seen: Learning, optimizers: Sequence[Learning], finished: bool) -> Iterator[Finding]:
    all_empty = all(one.empty >= _SEEN for one in optimizers if one.count or one is seen)
    if all_empty and seen.step - seen.empty_since >= _FEW and not seen.unheld:
        yield _finding("cleared-before-step", seen, step=seen.empty_since, checked_at=str(seen.step))
    if not finished:
        return
    still, unfed = seen.still, seen.unfed
    # A scheduler is often wound forward by empty steps, but those read no batches.
    if not seen.backwards and still and still.size == seen.size and seen.batches >= seen.count >= _ENOUGH:
        yield _finding("no-backward", seen, still)
    if unfed and seen.backwards and unfed.steps >= _ENOUGH and unfed.size >= _WORTH_TELLING * seen.size:
        yield replace(
            _finding("no-gradient", seen, unfed, share=values.percent(unfed.size, seen.size)), confidence="likely"
        )


def _wrong_gradients(seen: Learning) -> Iterator[Finding]:
    clearing = seen.clearing
    known = {"windows": str(clearing.windows), "optimizer": seen.kind}
    for name, count in (("never-cleared", clearing.stale), ("batches-discarded", clearing.discarded)):
        if count >= _SEEN and 3 * count >= 2 * clearing.windows and seen.count >= _FEW:
            known |= {"count": str(count), "names": ", ".join(clearing.names), "passes": str(clearing.passes)}
            yield Finding(id=f"optimizer.{name}", values=known, frames=clearing.frames)


def _without_rate(seen: Learning, optimizers: Sequence[Learning], finished: bool) -> Iterator[Finding]:
    """A rate that was never above zero may be a warm-up by epochs, or a way to freeze one model of several."""
    rates = seen.rates
    if not rates.peak and any(one.rates.peak for one in optimizers):
        return
    for_good = (
        rates.zero_run >= (_LONG if rates.zero < rates.rated else 2 * _VERY_LONG)
        and 4 * rates.zero_run >= 3 * rates.rated
    )
    mostly = (
        finished and rates.rated >= _ENOUGH and (2 * rates.zero > rates.rated or 5 * rates.faint >= 4 * rates.rated)
    )
    if seen.backwards and rates.faint_since and (for_good or mostly):
        known = {"rate": values.number(rates.rate), "peak": values.number(rates.peak), "steps": str(rates.rated)}
        yield _finding(
            "rate-is-zero", seen, None, rates.faint_since, share=values.percent(rates.faint, rates.rated), **known
        )


def _unmoved(seen: Learning, finished: bool) -> Iterator[Finding]:
    """During a warm-up nothing may move. In 32 bits a few weights never do, such as a bias before a norm."""
    rates = seen.rates
    if 2 * rates.peak_at > seen.count or 2 * rates.faint > rates.rated:
        return
    most = seen.stuck if seen.stuck and 2 * seen.stuck.size > seen.size else None
    those = most or (seen.rounded if rates.peak * seen.count >= _WOULD_SHOW else None)
    if those and those.steps >= (_ENOUGH if finished else _LONG):
        rate, share = values.number(rates.peak if rates.rated else None), values.percent(those.size, seen.size)
        yield _finding("weights-never-change", seen, those, rate=rate, share=share)
