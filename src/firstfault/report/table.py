"""The table of ranks. Where they do not all fit, those that stand out are listed and the rest share one row."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median, median_low

from msgspec import Struct

from firstfault import units
from firstfault.events.status import NodeStatus, RankStatus
from firstfault.language import Lang, tr
from firstfault.report import training
from firstfault.report.safe import printable
from firstfault.report.wrapping import cells, clip, clip_start

_STATES_ZH = {
    "starting": "启动中",
    "running": "运行中",
    "waiting": "等待通信",
    "io": "等待 I/O",
    "stopped": "已暂停",
    "leaving": "退出中",
    "done": "已完成",
    "failed": "失败",
    "ended": "已结束",
    "silent": "无消息",
}
_GAP = "  "
_LEAST_OUTPUT = 16
_LEAST_RATE = (1 << 20) / 60


class _Row(Struct, frozen=True):
    label: str
    host: str
    status: RankStatus


class _Column(Struct, frozen=True):
    title: str
    texts: list[str]
    right: bool = False
    worth: int = 9  # on a narrow terminal the least worthy go first

    @property
    def width(self) -> int:
        return max(map(cells, (self.title, *self.texts)))


def overview(nodes: Sequence[NodeStatus], lang: Lang) -> str:
    """`8 ranks: 7 running, 1 stopped; memory 12 GiB of 32 GiB`, the memory being the fullest node's."""
    states = Counter(rank.state for node in nodes for rank in node.ranks)
    count, size = sum(states.values()), max((node.world_size or 0 for node in nodes), default=0)
    shown = f"{count}/{size}" if size > count else str(count)
    ranks = tr(lang, f"{shown} rank{'' if shown == '1' else 's'}", f"{shown} 个 rank")
    if len(nodes) > 1:
        ranks = tr(lang, f"{ranks} on {len(nodes)} nodes", f"{len(nodes)} 个节点，{ranks}")
    each = tr(lang, ", ", "，").join(f"{n} {_state_name(state, lang)}" for state, n in states.most_common())
    line = f"{ranks}{tr(lang, ': ', '：')}{each}" if each else ranks
    measured = [node for node in nodes if node.memory_used is not None and node.memory_limit]
    if not measured or not any(rank.memory for node in nodes for rank in node.ranks):
        return line
    node = max(measured, key=lambda node: (node.memory_used or 0) / (node.memory_limit or 1))
    used, limit = units.size(node.memory_used or 0), units.size(node.memory_limit or 0)
    if len(nodes) == 1:
        return line + tr(lang, f"; host memory {used} of {limit}", f"；主机内存 {used} / {limit}")
    host = printable(node.host)
    return line + tr(lang, f"; fullest: {host}, {used} of {limit}", f"；内存最紧张：{host}，{used} / {limit}")


def progress(nodes: Sequence[NodeStatus], lang: Lang) -> list[str]:
    """The step clock, as the median of the ranks, and the goodput."""
    usual = _typical([rank for node in nodes for rank in node.ranks] or [RankStatus(rank=0, pid=0, state="")])
    facts = [
        tr(lang, en, zh).format(show(value))
        for value, show, en, zh in (
            (usual.steps, str, "step {}", "step {}"),
            (usual.step_time, training.short_time, "{} a step", "每步 {}"),
            (usual.loader_share, _percent, "loader wait {}", "等待数据 {}"),
            (usual.loss, training.number, "loss {}", "loss {}"),
            (usual.learning_rate, training.number, "learning rate {}", "学习率 {}"),
        )
        if value is not None
    ]
    found = [tr(lang, ", ", "，").join(facts)] if facts else []
    if goodput := next((node.goodput for node in nodes if node.goodput), None):
        found.append(training.goodput_line(goodput, lang))
    caveat = training.loader_caveat(lang)
    if any(node.on_device for node in nodes) and (usual.loader_share or 0) > 0.005 and caveat not in found[-1]:
        found.append(caveat)
    return found


def lines(nodes: Sequence[NodeStatus], lang: Lang, *, width: int, most: int | None, output: bool = True) -> list[str]:
    """The column titles, then at most `most` rows."""
    rows = [_Row(str(rank.rank), printable(node.host), rank) for node in nodes for rank in node.ranks]
    rows.sort(key=lambda row: row.status.rank)
    if not rows:
        return []
    if most is not None and len(rows) > most:
        rows = _folded(rows, max(0, most - 1), lang)
    columns = [column for column in _columns(rows, lang, hosts=len(nodes) > 1) if any(column.texts)]
    said = [_output(row.status, lang) if output else "" for row in rows]
    while sum(column.width + len(_GAP) for column in columns) > width and len(columns) > 2:
        columns.remove(min(reversed(columns), key=lambda column: column.worth))
    if any(said) and width - sum(column.width + len(_GAP) for column in columns) >= _LEAST_OUTPUT:
        columns.append(_Column(tr(lang, "LAST OUTPUT", "最近输出"), said))
    padded = [[_pad(text, column.width, column.right) for text in (column.title, *column.texts)] for column in columns]
    return [clip(_GAP.join(texts).rstrip(), width) for texts in zip(*padded, strict=True)]


def compact(node: NodeStatus, lang: Lang) -> list[str]:
    """For the job's log, which has its output already."""
    age, host = units.duration(node.time - node.started, lang), printable(node.host)
    title = tr(lang, f"status of {host} after {age}, ", f"{host} 已运行 {age}，") + overview([node], lang)
    above = [title, *progress([node], lang)]
    if node.findings:
        ids = (printable(finding.id) for finding in node.findings)
        above.append(tr(lang, "Found so far: ", "已发现的问题：") + ", ".join(ids))
    return [*above, *lines([node], lang, width=120, most=9, output=False)]


def _columns(rows: Sequence[_Row], lang: Lang, *, hosts: bool) -> list[_Column]:
    def column(en: str, zh: str, text: Callable[[RankStatus], str], *, right: bool = True, worth: int = 9) -> _Column:
        return _Column(tr(lang, en, zh), [text(row.status) for row in rows], right, worth)

    return [
        _Column("RANK", [row.label for row in rows], right=True),
        _Column(tr(lang, "HOST", "节点"), [clip_start(row.host, 20) if hosts else "" for row in rows], worth=3),
        column("STATE", "状态", lambda s: _state(s, lang), right=False),
        column("STEP", "STEP", lambda s: "" if s.steps is None else str(s.steps), worth=6),
        column("TIME", "每步", lambda s: "" if s.step_time is None else training.short_time(s.step_time), worth=0),
        column("LOADER", "等数据", lambda s: _percent(s.loader_share), worth=4),
        column("LOSS", "LOSS", lambda s: "" if s.loss is None else training.number(s.loss), worth=3),
        column("CPU", "CPU", lambda s: _percent(s.cpu), worth=5),
        column("MEMORY", "内存", lambda s: _size(s.memory), worth=8),
        column("TREND", "趋势", lambda s: printable(s.memory_curve)[:8], right=False, worth=1),
        column("PER MIN", "每分钟", lambda s: _change(s.memory_rate), worth=4),
        column("GPU", "GPU", lambda s: "" if s.gpu is None else str(s.gpu), worth=2),
        column("USE", "利用率", lambda s: _percent(s.gpu_use), worth=7),
        column("GPU MEM", "显存", lambda s: _size(s.gpu_memory), worth=7),
        column("COLL/S", "通信/秒", lambda s: _rate(s.collectives_per_second), worth=4),
        column("LINE", "当前位置", lambda s: clip_start(_line(s), 28), right=False, worth=6),
    ]


def _pad(text: str, width: int, right: bool) -> str:
    gap = " " * (width - cells(text))
    return gap + text if right else text + gap


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def _size(count: float | None) -> str:
    return "" if count is None else units.size(count)


def _rate(rate: float | None) -> str:
    return "" if rate is None else f"{rate:.{0 if rate >= 100 else 1}f}"


def _change(rate: float | None) -> str:
    return "" if rate is None or abs(rate) < _LEAST_RATE else f"{'+' if rate > 0 else ''}{units.size(rate * 60)}"


def _line(status: RankStatus) -> str:
    return printable(f"{at.file.rpartition('/')[2]}:{at.line}") if (at := status.location) else ""


def _state_name(state: str, lang: Lang) -> str:
    return printable(tr(lang, state, _STATES_ZH.get(state, state)))[:12]


def _state(status: RankStatus, lang: Lang) -> str:
    name, code = _state_name(status.state, lang), status.exit_code
    return f"{name} ({units.signal_name(-code) if code < 0 else code})" if code else name


def _output(status: RankStatus, lang: Lang) -> str:
    text, age = printable(status.last_output).strip(), status.last_output_age or 0
    ago = units.duration(age, lang)
    return tr(lang, f"({ago} ago) {text}", f"（{ago}前）{text}") if text and age >= 30 else text


_FIGURES: dict[str, float] = {  # each with the least difference from the median that is worth a look
    "cpu": 0.5,
    "memory": 256 << 20,
    "memory_rate": 10 * _LEAST_RATE,
    "gpu_use": 0.2,
    "gpu_memory": 256 << 20,
    "collectives_per_second": 0.5,
    "steps": 10,
    "step_time": 0.05,
    "loader_share": 0.2,
    "loss": math.inf,  # ranks see different batches
    "learning_rate": 1e-12,
}


def _folded(rows: Sequence[_Row], keep: int, lang: Lang) -> list[_Row]:
    """The oddest ranks, oddest first, then one row of medians for the others."""
    typical = _typical([row.status for row in rows])
    states, places = Counter(_kind(row.status) for row in rows), Counter(row.status.location for row in rows)

    def oddness(row: _Row) -> tuple[float, ...]:
        status = row.status
        pairs = ((getattr(status, name), getattr(typical, name), least) for name, least in _FIGURES.items())
        far = max((abs(a - b) / max(abs(b) / 2, least) for a, b, least in pairs if None not in (a, b)), default=0.0)
        alone = places[status.location] == 1 and len(places) <= 4  # while all the others stand still
        return (-states[_kind(status)], max(far if far >= 1 else 0, alone), -status.rank)

    order = sorted(rows, key=oddness, reverse=True)
    rest = order[keep:]
    label = tr(lang, f"{len(rest)} more", f"其余 {len(rest)}")
    return [*order[:keep], _Row(label, tr(lang, "(median)", "（中位数）"), _typical([row.status for row in rest]))]


def _kind(status: RankStatus) -> tuple[str, int | None]:
    return status.state, status.exit_code


def _typical(ranks: Sequence[RankStatus]) -> RankStatus:
    figures = {name: [value for rank in ranks if (value := getattr(rank, name)) is not None] for name in _FIGURES}
    state, code = Counter(map(_kind, ranks)).most_common(1)[0][0]
    place = Counter(rank.location for rank in ranks).most_common(1)[0][0]
    medians = {name: (median_low if name == "steps" else median)(values) for name, values in figures.items() if values}
    return RankStatus(rank=-1, pid=0, state=state, exit_code=code, location=place, **medians)
