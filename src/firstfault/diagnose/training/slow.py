"""The `slow` findings: one avoidable thing takes much of the time.

Each rank tells of its steps in windows. A loss of time counts only as far as it comes back in three of them, so that
one evaluation, save, stall or pause is no finding, however long it is.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from statistics import median_high

from msgspec import Struct, structs

from firstfault import units
from firstfault.catalogue.frames import is_user_code
from firstfault.diagnose.training.check import Check, Standing
from firstfault.events.base import Frame
from firstfault.events.timing import Timing
from firstfault.events.training import Finding, Reading

_SHARE = 0.3
_SECONDS = 3.0
# A toy model's step is so short that a quick loader is much of it. That matters only once it has added up.
_SECONDS_A_STEP, _SECONDS_A_BATCH, _SECONDS_IN_A_TOY = 0.01, 0.003, 60.0
_RECURS = 3
_RECOMPILES = 5  # a last short batch, an evaluation and a shape that turns dynamic each take one
_RECOMPILES_SO_FAR = 16  # torch gives up on a function after 8, and a set of bucket sizes runs out
_SHORT_EPOCH = 50  # batches, beside which starting the workers takes long
_MORE_WORK = 1.25  # of a straggler, against a rank that waits for it
_DEVIATIONS = 4.0  # between their shares of looks that found them waiting
# While the job runs, the loss must have lasted for a tenth of the job, within these bounds, and after its warm-up.
_WARM_UP, _SHORTEST_SPAN, _LONGEST_SPAN = 10.0, 30.0, 600.0
_WINDOWS, _IN_DETAIL = 128, 32  # of each rank; up to four hours

_STRAGGLER = "slow.straggler"
_IDS = {"loader": "slow.loader", "save": "slow.saving", "compile": "slow.recompiling"}

Measure = Callable[[Timing], float]


class Span:
    """The latest windows of one rank."""

    def __init__(self, windows: Sequence[Timing], *, ended: bool) -> None:
        self.windows = windows
        self.ended = ended
        self.seconds = self.total(lambda window: window.seconds)
        self.steps = sum(window.steps for window in windows)
        self.batches = sum(window.batches for window in windows)
        self.has_workers = windows[-1].workers > 0
        self.on_device = any(window.on_device for window in windows)

    def total(self, measure: Measure) -> float:
        return sum(map(measure, self.windows))

    def share(self, measure: Measure) -> float:
        return min(1.0, self.total(measure) / self.seconds)

    def error(self, measure: Measure) -> float:
        """The standard error of a share that the looks give. Two are added, so that a few which agree prove nothing."""
        looks = self.total(lambda window: window.looks)
        share = (self.share(measure) * looks + 1) / (looks + 2)
        return math.sqrt(share * (1 - share) / (looks + 2))

    def recurring(self, measure: Measure) -> tuple[float, float]:
        """The seconds lost and the seconds in all, once the largest losses are cut to the size of one that recurs."""
        losses = list(map(measure, self.windows))
        most = heapq.nlargest(_RECURS, losses)[-1] if len(losses) >= _RECURS else 0.0
        excess = sum(max(0.0, loss - most) for loss in losses)
        return sum(losses) - excess, max(self.seconds - excess, 1e-9)

    def matters(self, lost: float, seconds: float) -> bool:
        is_toy = lost < max(_SECONDS_A_STEP * self.steps, _SECONDS_A_BATCH * self.batches)
        return lost >= max(_SECONDS_IN_A_TOY if is_toy else _SECONDS, _SHARE * seconds)

    def lasts(self, measure: Measure) -> bool:
        """It is still there in the later half of the steps, so it is no warm-up; and it is no hiccup just begun."""
        middle = self.windows[0].first + self.steps / 2
        later = [window for window in self.windows if window.first + window.steps > middle]
        earlier = [window for window in self.windows if window.first <= middle]
        halves = (later,) if self.ended else (earlier, later)
        return all(sum(map(measure, half)) >= _SHARE / 2 * sum(one.seconds for one in half) for half in halves)

    def places(self, activity: str | None = None) -> Counter[tuple[Frame, ...]]:
        """Seconds by the script's innermost line."""
        found: Counter[tuple[Frame, ...]] = Counter()
        for place in (place for window in self.windows for place in window.places):
            if activity in (None, place.activity):
                line = tuple(frame for frame in place.frames if is_user_code(frame.file))[-1:]
                found[line] += place.seconds  # type: ignore[assignment]
        return found

    def probed(self, kind: str) -> float | None:
        """The part, as a share of the whole."""
        pairs = [pair for window in self.windows if (pair := window.probed.get(kind)) and pair[0] > 0]
        wholes, parts = sum(pair[0] for pair in pairs), sum(pair[1] for pair in pairs)
        return min(1.0, parts / wholes) if len(pairs) >= _RECURS else None

    @cached_property
    def role(self) -> str | int:
        replicas = self.windows[-1].replicas
        return Counter(window.role for window in self.windows).most_common(1)[0][0] if replicas is None else replicas

    @cached_property
    def waiting(self) -> float:
        lost, seconds = self.recurring(_waited)
        return min(1.0, lost / seconds)

    @cached_property
    def work(self) -> float:
        """Seconds a step. Time in the queue for a CPU is left out: on a busy machine, ranks take turns being late."""
        return self.total(lambda window: window.cpu + window.blocked) / self.steps


class Loss(Struct, frozen=True):
    seconds: float
    share: float
    measured: bool  # and not inferred from the stack alone


class SlowCheck(Check):
    def __init__(self) -> None:
        self._windows: dict[int, deque[Timing]] = defaultdict(lambda: deque(maxlen=_WINDOWS))
        self._elapsed: dict[int, float] = defaultdict(float)
        self._due = _WARM_UP + _SHORTEST_SPAN
        self._found: dict[str, Finding] = {}

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Timing) and reading.steps > 0 and reading.seconds > 0:
            windows = self._windows[reading.rank or 0]
            windows.append(reading)
            if len(windows) > _IN_DETAIL:
                windows[-_IN_DETAIL] = _abridged(windows[-_IN_DETAIL])
            self._elapsed[reading.rank or 0] += reading.seconds

    def findings(self, standing: Standing) -> Iterable[Finding]:
        elapsed = max(self._elapsed.values(), default=0.0)
        if elapsed and (standing.ended or elapsed >= self._due):
            self._due = elapsed + min(elapsed / 10, _LONGEST_SPAN / 10)
            for length, ended in _lengths(elapsed, ended=standing.ended):
                for finding in _examine(self._spans(length, ended=ended)):
                    known = self._found.get(finding.id)
                    if not self._is_told(finding) and (known is None or (length == elapsed and _agree(known, finding))):
                        self._found[finding.id] = finding
        return list(self._found.values())

    def _is_told(self, finding: Finding) -> bool:
        """A rank that is late for its loader or its saves is one fault, whichever side of it showed first."""
        return any(
            _STRAGGLER in (known.id, finding.id) and known.id != finding.id and _agree(known, finding)
            for known in self._found.values()
        )

    def _spans(self, length: float, *, ended: bool) -> dict[int, Span]:
        newest = max(windows[-1].time or 0.0 for windows in self._windows.values())
        spans = {}
        for rank, windows in self._windows.items():
            if ended or newest - (windows[-1].time or 0.0) <= length / 2:  # or else it has left the training
                spans[rank] = Span(_latest(windows, length), ended=ended)
        return spans


def _abridged(window: Timing) -> Timing:
    """With only the first place of each activity."""
    first = {place.activity: place for place in reversed(window.places)}
    return structs.replace(window, places=tuple(first.values()))


def _agree(one: Finding, other: Finding) -> bool:
    return one.ranks == other.ranks


def _lengths(elapsed: float, *, ended: bool) -> Iterator[tuple[float, bool]]:
    """The spans to examine, longest first, and whether each is a final account."""
    if ended:
        yield elapsed, True
        yield elapsed / 2, True
    length, shortest = elapsed - _WARM_UP, min(max(_SHORTEST_SPAN, elapsed / 10), _LONGEST_SPAN)
    while length >= shortest:
        yield length, False
        length = 0.0 if length == shortest else max(length / 4, shortest)


def _latest(windows: deque[Timing], length: float) -> list[Timing]:
    found = []
    for window in reversed(windows):
        found.append(window)
        length -= window.seconds
        if length <= 0:
            break
    return found[::-1]


def _examine(spans: Mapping[int, Span]) -> list[Finding]:
    """Worst first."""
    found = [finding for kind in _IDS if (finding := _spending(kind, spans))]
    roles: dict[str | int, dict[int, Span]] = defaultdict(dict)
    for rank, span in spans.items():
        roles[span.role][rank] = span
    late = next(filter(None, map(_straggler, roles.values())), None)
    if late and not any(finding.ranks and set(late.ranks) <= set(finding.ranks) for finding in found):
        # What the other ranks spend is free, since they would only wait the longer.
        found = [late, *(finding for finding in found if not finding.ranks)]
    return sorted(found, key=lambda finding: -int(finding.values["share"].rstrip("%")))


def _spent(kind: str, scale: float, window: Timing) -> float:
    return scale * window.spent.get(kind, 0.0)


def _seen(activity: str, window: Timing) -> float:
    return min(window.seconds, window.seen.get(activity, 0.0))


def _waited(window: Timing) -> float:
    return _seen("wait", window)


def _measures(kind: str, span: Span) -> Iterator[tuple[Measure, bool]]:
    """Ways to tell the seconds that were lost, each with whether it is a measurement."""
    if kind == "compile":
        if span.total(lambda window: window.recompiles) >= (_RECOMPILES if span.ended else _RECOMPILES_SO_FAR):
            yield partial(_spent, kind, 1.0), True
    elif not span.on_device:
        timed, seen = partial(_spent, kind, 1.0), partial(_seen, kind)
        yield timed, True
        # The looks are few, so they speak only for what was not timed, and only beyond their error.
        if span.share(seen) - 2 * span.error(seen) >= max(_SHARE, span.share(timed)):
            yield seen, False
    elif (idle := span.probed(kind)) is not None:
        yield partial(_spent, kind, idle), True
    elif kind == "loader" and span.has_workers:  # if they kept up with the accelerator, their queue would be full
        yield partial(_spent, kind, 1.0), False


def _loss(kind: str, span: Span) -> Loss | None:
    for measure, measured in _measures(kind, span):
        # A compiler that has given up on a function stops by itself, but the time is gone.
        if span.matters(*span.recurring(measure)) and ((kind == "compile" and span.ended) or span.lasts(measure)):
            return Loss(span.total(measure), span.share(measure), measured)
    return None


def _spending(kind: str, spans: Mapping[int, Span]) -> Finding | None:
    losses = {rank: loss for rank, span in spans.items() if (loss := _loss(kind, span))}
    if not losses:
        return None
    worst = max(losses, key=lambda rank: (losses[rank].measured, losses[rank].share))
    span, loss = spans[worst], losses[worst]
    measure = partial(_spent, kind, 1.0) if loss.measured else partial(_seen, kind)

    def felt(one: Span) -> float:
        """On a GPU, only the part of the CPU's wait for which it was idle."""
        idle = one.probed(kind)
        return one.share(measure) * (1.0 if idle is None else idle)

    ranks = [rank for rank in sorted(spans) if felt(spans[rank]) >= felt(span) / 2]
    values = _values(span, loss.seconds, loss.share) | {"timed_rank": str(worst)}
    if kind == "compile":
        values["count"] = f"{span.total(lambda window: window.recompiles):.0f}"
        values["reason"] = next((window.reason for window in reversed(span.windows) if window.reason), "")
    elif kind == "loader":
        by_hand = span.total(partial(_spent, kind, 1.0)) < loss.seconds / 4
        values["by_hand" if by_hand else "workers" if span.has_workers else "no_workers"] = "yes"
        epoch = max(window.into_epoch for window in span.windows)
        if span.has_workers and 0 < epoch <= min(_SHORT_EPOCH, span.batches / _RECURS):
            values["short_epochs"] = str(epoch)
    if span.on_device and loss.measured and kind != "compile":
        values["on_host"] = units.duration(span.total(measure), "en")
    some = len(ranks) < len(spans)
    return Finding(
        id=_IDS[kind],
        confidence="confirmed" if loss.measured else "likely",
        rank=worst if len(ranks) == 1 else None,
        ranks=tuple(ranks) if some else (),
        values=values,
        frames=_commonest(span.places(kind)),
    )


def _straggler(spans: Mapping[int, Span]) -> Finding | None:
    """Among ranks of one role. The stages of a healthy pipeline wait for each other all the time."""
    if len(spans) < 2 or any(window.pipelined for span in spans.values() for window in span.windows):
        return None
    on_device = any(span.on_device for span in spans.values())
    usual, delays = _late_devices(spans) if on_device else _late_hosts(spans)
    if not delays:
        return None
    worst = max(delays, key=delays.__getitem__)
    span, others = spans[worst], spans[usual]
    values = _values(span, delays[worst] * span.seconds, delays[worst])
    values |= {"timed_rank": str(worst), "other_rank": str(usual)}
    if on_device:
        values |= {"lead": f"{span.probed('lead'):.0%}", "other_lead": f"{others.probed('lead'):.0%}"}
    else:
        values |= {"work": _milliseconds(span.work), "other_work": _milliseconds(others.work)}
        values |= {"waiting": f"{span.share(_waited):.0%}", "other_waiting": f"{others.share(_waited):.0%}"}
    return Finding(
        id=_STRAGGLER,
        confidence="likely" if on_device else "confirmed",
        rank=worst if len(delays) == 1 else None,
        ranks=tuple(sorted(delays)),
        values=values,
        frames=_commonest(span.places() - others.places()),
    )


def _late_hosts(spans: Mapping[int, Span]) -> tuple[int, dict[int, float]]:
    """A rank that waits as most do, and for each that it waits for, the share of the time."""
    _, usual = median_high((span.waiting, rank) for rank, span in spans.items())
    waiter, delays = spans[usual], {}
    if not waiter.lasts(_waited):
        return usual, {}
    for rank, span in spans.items():
        delay = waiter.waiting - span.share(_waited)
        if (
            waiter.matters(delay * waiter.recurring(_waited)[1], waiter.recurring(_waited)[1])
            and span.work >= _MORE_WORK * waiter.work
            and delay >= _DEVIATIONS * math.hypot(waiter.error(_waited), span.error(_waited))
        ):
            delays[rank] = delay
    return usual, delays


def _late_devices(spans: Mapping[int, Span]) -> tuple[int, dict[int, float]]:
    """The same by how long each accelerator takes from the averaged gradients to the next backward pass.

    Only of replicas is it known that they meet in the backward pass.
    """
    leads = {rank: lead for rank, span in spans.items() if (lead := span.probed("lead")) is not None}
    if len(leads) < 2 or any(span.windows[-1].replicas is None for span in spans.values()):
        return 0, {}
    usual = sorted(leads, key=leads.__getitem__)[(len(leads) - 1) // 2]

    def delay(window: Timing) -> float:
        step, lead = window.probed.get("lead", (0.0, 0.0))
        return window.seconds * max(0.0, min(1.0, lead / step) - leads[usual]) if step else 0.0

    late = [rank for rank in leads if leads[rank] - leads[usual] >= _SHARE]
    late = [rank for rank in late if spans[rank].matters(*spans[rank].recurring(delay)) and spans[rank].lasts(delay)]
    return usual, {rank: leads[rank] - leads[usual] for rank in late}


def _values(span: Span, lost: float, share: float) -> dict[str, str]:
    last = span.windows[-1]
    return {
        "share": f"{share:.0%}",
        "lost": units.duration(lost, "en"),
        "span": units.duration(span.seconds, "en"),
        "first": str(span.windows[0].first),
        "last": str(last.first + last.steps - 1),
        "each": _milliseconds(lost / span.steps),
        "step_time": _milliseconds(span.seconds / span.steps),
    }


def _milliseconds(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.{0 if seconds >= 0.01 else 1}f} ms"


def _commonest(places: Counter[tuple[Frame, ...]]) -> tuple[Frame, ...]:
    return next((frames for frames, _ in places.most_common() if frames), ())
