"""Plots of the step clock, with the attempts end to end, and the bar of goodput. Coordinates are per cent."""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from statistics import median

from msgspec import Struct

from firstfault import units
from firstfault.diagnose import goodput
from firstfault.diagnose.kept_steps import step_count
from firstfault.diagnose.scene import Scene
from firstfault.events.base import Event
from firstfault.events.training import Curve, Finding, Steps
from firstfault.language import Lang, tr
from firstfault.report import training
from firstfault.report.html.moments import culprits
from firstfault.report.html.plots import Line, Mark
from firstfault.verdict import Goodput, Verdict

_COLUMNS = 200
_MOST_RESTARTS = 30  # that get a line; more would hide the curves
_MOST_FLAGS = 6
_ROOM_FOR_A_LABEL = 7.0
_WIDE = 30  # the largest value over the usual one, from which a linear scale shows nothing but the largest
_FARTHEST = 1000  # times the first or the usual value. An explosion beyond it would flatten all that came before
_LARGEST = 1e300  # sums of larger values would overflow
_TOP = 12.0  # left free for labels


class Flag(Struct, frozen=True):
    """A finding or the first fault, at its step."""

    at: float
    tone: str
    label: str
    text: str


class Chart(Struct, frozen=True, kw_only=True):
    title: str
    bands: list[str]  # polygons from the least value to the greatest
    lines: list[Line]
    legend: list[tuple[str, str]]
    levels: list[Mark]
    remark: str


class Slice(Struct, frozen=True):
    part: str
    label: str
    at: float
    width: float


class Bar(Struct, frozen=True):
    share: str
    slices: list[Slice]
    caveats: list[str]


class Training(Struct, frozen=True, kw_only=True):
    caption: str
    bar: Bar | None
    charts: list[Chart]
    ticks: list[Mark]
    restarts: list[Mark]
    flags: list[Flag]


class _Attempt(Struct, frozen=True):
    scene: Scene
    clocks: list[Steps]
    before: int  # steps of the earlier attempts

    @property
    def number(self) -> int:
        return self.scene.events[0].attempt + 1


class _Column(Struct, frozen=True):
    at: float
    low: float
    usual: float
    high: float


def draw(verdict: Verdict, events: Sequence[Event], lang: Lang) -> Training | None:
    scenes = goodput.programs(events)
    counts = list(map(step_count, scenes))
    if not (total := sum(counts)):
        return None
    befores = accumulate(counts, initial=0)
    attempts = [_Attempt(scene, scene.of(Steps), before) for scene, before in zip(scenes, befores, strict=False)]
    painter = _Painter(attempts, total, culprits(verdict.cause or next(iter(verdict.findings), None)), lang)
    charts = list(painter.all())
    if not (charts or verdict.goodput):
        return None
    en, zh = f"{total} steps", f"共 {total} 个 step"
    if (number := len({one.number for one in attempts})) > 1:
        en, zh = f"{en} in {number} attempts, drawn end to end", f"{number} 次尝试{zh}，首尾相接绘制"
    return Training(
        caption=tr(lang, en, zh),
        bar=_bar(verdict.goodput, lang) if verdict.goodput else None,
        charts=charts,
        ticks=[Mark(painter.x(step), f"step {step}" if step == total else str(step)) for step in _ticks(total)],
        restarts=list(painter.restarts()),
        flags=painter.flags(verdict),
    )


def _ticks(total: int) -> list[int]:
    return sorted({0, total // 2, total})


def _bar(found: Goodput, lang: Lang) -> Bar:
    parts = training.parts(found, lang)
    starts = accumulate((share for _, _, share in parts), initial=0.0)
    slices = [
        Slice(part, f"{label} {share:.0%}", round(100 * start, 2), round(100 * share, 2))
        for (part, label, share), start in zip(parts, starts, strict=False)
    ]
    return Bar(training.share(found, lang), slices, training.caveats(found, lang))


class _Painter(Struct, frozen=True):
    attempts: Sequence[_Attempt]
    total: int
    blamed: frozenset[int]
    lang: Lang

    def x(self, step: int) -> float:
        return round(min(100.0, 100 * step / self.total), 2)

    def all(self) -> Iterator[Chart]:
        lang, on_device = self.lang, any(clock.on_device for one in self.attempts for clock in one.clocks)
        yield from self._chart(tr(lang, "Loss", "Loss"), lambda clock: clock.losses, training.number, from_zero=False)
        yield from self._chart(
            tr(lang, "Learning rate", "学习率"), lambda clock: clock.rates, training.number, linear=True
        )
        yield from self._chart(tr(lang, "Step time", "每步耗时"), lambda clock: clock.seconds, _time)
        title = tr(lang, "Loader wait in a step", "每步等待数据的时间")
        remark = tr(lang, "of the CPU; the GPU may be busy", "按 CPU 统计，GPU 未必空闲") if on_device else ""
        yield from self._chart(title, lambda clock: clock.loader_waits, _time, remark=remark)

    def restarts(self) -> Iterator[Mark]:
        """Of attempts that begin at the same step, only the last made any."""
        marks = {self.x(one.before): f"#{one.number}" * (one.number > 1) for one in self.attempts[1:]}
        places = list(marks)[-_MOST_RESTARTS:]
        for at, following in zip(places, [*places[1:], 100.0], strict=False):
            yield Mark(at, marks[at] if following - at >= _ROOM_FOR_A_LABEL else "")

    def flags(self, verdict: Verdict) -> list[Flag]:
        """The latest of each finding, and the first fault."""
        found = {finding.id: (one, finding) for one in self.attempts for finding in one.scene.of(Finding)}
        flags = [
            self._flag(one, finding.step, "error", finding.family, id)
            for id, (one, finding) in found.items()
            if finding.step is not None and not (verdict.cause and verdict.cause.id == id)
        ][:_MOST_FLAGS]
        if (cause := verdict.cause) and cause.step is not None:
            label = tr(self.lang, "first fault", "首个故障")
            flags.insert(0, self._flag(self.attempts[-1], cause.step, "fault", label, cause.id))
        return flags

    def _flag(self, attempt: _Attempt, step: int, tone: str, label: str, id: str) -> Flag:
        text = f"{id}: step {step}"
        if self.attempts[-1].number > 1:
            text += tr(self.lang, f" of attempt {attempt.number}", f"（第 {attempt.number} 次尝试）")
        return Flag(self.x(attempt.before + step), tone, label, text)

    def _chart(
        self,
        title: str,
        read: Callable[[Steps], Curve],
        show: Callable[[float], str],
        *,
        from_zero: bool = True,
        linear: bool = False,
        remark: str = "",
    ) -> Iterator[Chart]:
        drawn = [(one, [clock for clock in one.clocks if read(clock)]) for one in self.attempts]
        runs = [self._columns(one, list(map(read, clocks))) for one, clocks in drawn if clocks]
        columns = [column for run in runs for column in run]
        if len(columns) < 2:
            return
        scale = _scale(columns, from_zero=from_zero, linear=linear)

        def path(run: Sequence[_Column], field: str) -> str:
            points = [f"{column.at:.1f},{scale.y(getattr(column, field)):.1f}" for column in run]
            return " ".join(points if points[1:] else points * 2)  # a line's round ends make a dot

        ranks = {clock.rank or 0 for _, clocks in drawn for clock in clocks}
        name = units.ranks(ranks, self.lang)
        if len(ranks) > 1:
            name = tr(self.lang, f"median and range of {len(ranks)} ranks", f"{len(ranks)} 个 rank 的中位数和范围")
        lines, legend = [Line("peer", name, path(run, "usual")) for run in runs], [("peer", name)]
        last, clocks = drawn[-1]
        culprit = [clock for clock in clocks if clock.rank in self.blamed]
        if len(self.blamed) == len(culprit) == 1 < len(clocks):
            who = units.ranks(self.blamed, self.lang)
            if (own := path(self._columns(last, [read(culprit[0])]), "usual")) != lines[-1].points:
                lines.insert(0, Line("fault", who, own))
                legend.insert(0, ("fault", who))
        peak = max((value for column in columns for value in (column.low, column.high)), key=abs)
        remarks = (
            remark,
            tr(self.lang, "log scale", "对数坐标") if scale.unit else "",
            tr(self.lang, "reaches ", "峰值 ") + show(peak)
            if scale.unit and not scale.low <= peak <= scale.high
            else "",
        )
        spread = (run for run in runs if any(column.high > column.low for column in run))
        yield Chart(
            title=title,
            bands=[f"{path(run, 'high')} {path(run[::-1], 'low')}" for run in spread],
            lines=lines,
            legend=legend,
            levels=[Mark(round(scale.y(value), 2), show(value)) for value in scale.levels()],
            remark=tr(self.lang, "; ", "；").join(filter(None, remarks)),
        )

    def _columns(self, attempt: _Attempt, curves: Sequence[Curve]) -> list[_Column]:
        """Ranks close their points at different steps, so each is read at the steps of the one that got furthest."""
        columns: dict[int, list[_Column]] = {}
        for step, _ in max(curves, key=lambda curve: (curve[-1][0], len(curve))):
            covering = (curve[bisect_left(curve, (step,))][1] for curve in curves if step <= curve[-1][0])
            values = sorted(max(-_LARGEST, min(value, _LARGEST)) for value in covering) or [0.0]
            at = self.x(attempt.before + step)
            columns.setdefault(int(at * _COLUMNS / 100), []).append(_Column(at, values[0], median(values), values[-1]))
        return [
            _Column(
                near[-1].at,
                min(one.low for one in near),
                median(one.usual for one in near),
                max(one.high for one in near),
            )
            for near in columns.values()
        ]


class _Scale(Struct, frozen=True):
    low: float
    high: float
    unit: float = 0.0  # if set, the scale is logarithmic beyond this on either side of zero

    def y(self, value: float) -> float:
        low, high = self._bent(self.low), self._bent(self.high)
        return min(100.0, max(0.0, 100 - (100 - _TOP) * (self._bent(value) - low) / (high - low)))

    def levels(self) -> list[float]:
        middle = (self._bent(self.low) + self._bent(self.high)) / 2
        if self.unit:
            middle = math.copysign(math.exp(abs(middle) + math.log(self.unit)) - self.unit, middle)
            middle = float(f"{middle:.0e}")
        return [self.low, middle, self.high]

    def _bent(self, value: float) -> float:
        return math.copysign(math.log(abs(value) + self.unit) - math.log(self.unit), value) if self.unit else value


def _scale(columns: Sequence[_Column], *, from_zero: bool, linear: bool) -> _Scale:
    low, high = min(column.low for column in columns), max(column.high for column in columns)
    sizes = sorted(abs(column.usual) for column in columns if column.usual)
    usual = sizes[len(sizes) // 10] if sizes else 0.0  # an explosion may fill most of the plot
    if usual and not linear and max(-low, high) > _WIDE * usual and low < high:
        farthest = 10.0 ** math.ceil(math.log10(_FARTHEST * max(usual, abs(columns[0].usual))))
        return _Scale(max(low, -farthest), min(high, farthest), unit=(low if low > 0 else usual) / 2 or usual)
    low = min(low, 0.0) if from_zero else low
    span = max(high - low, max(-low, high) / 50) or 1.0
    step = 10.0 ** max(-300, math.floor(math.log10(span / 2)))
    low = math.floor(low / step) * step
    return _Scale(low, low + 2 * step * max(1, math.ceil(round((high - low) / step / 2, 6))))


def _time(seconds: float) -> str:
    return training.short_time(seconds) if seconds else "0"
