"""A run as another terminal sees it, from the status that each of its nodes publishes."""

from __future__ import annotations

import contextlib
import shlex
import time
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault import units
from firstfault.events.status import JOB_STATUS_FILE, STATUS_FILE, NodeStatus, RankStatus
from firstfault.language import Lang, tr
from firstfault.record import reading
from firstfault.report import table
from firstfault.report.safe import printable, rewritten
from firstfault.report.wrapping import clip, wrap

T = TypeVar("T")

_SILENT_AFTER = 30.0  # seconds behind the other nodes, or behind our own clock
_OVER = ("done", "failed", "ended")


class View(Struct, frozen=True, kw_only=True):
    """The JSON of `top`."""

    schema: int = 1
    run: str
    running: bool
    nodes: tuple[NodeStatus, ...]


def look(run: Path) -> View:
    running = reading.is_alive(run)  # first, so that a run which has ended shows its last word
    nodes = _nodes(run, running)
    newest = max((node.time for node in nodes), default=0.0)
    current = (node if running and newest - node.time < _SILENT_AFTER else _stale(node, running) for node in nodes)
    return View(run=str(run), running=running, nodes=tuple(current))


def _nodes(run: Path, running: bool) -> list[NodeStatus]:
    """While the job runs, what the launchers relay comes first: it is all on one clock."""
    own = _published(run, STATUS_FILE, NodeStatus)
    lists = _published(run, JOB_STATUS_FILE, list[NodeStatus])
    relayed = max(lists, key=lambda nodes: max((node.time for node in nodes), default=0.0), default=[])
    nodes = (*own, *relayed) if running else (*relayed, *own)
    distinct = {(node.host, *(rank.pid for rank in node.ranks)): node for node in nodes}
    return sorted(distinct.values(), key=lambda node: [rank.rank for rank in node.ranks[:1]])


def _published(run: Path, name: str, kind: type[T]) -> list[T]:
    found = []
    for content in reading.published(run, name):
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # cut short by a crash or a full disk
            found.append(msgspec.json.decode(content, type=kind))
    return found


def _stale(node: NodeStatus, running: bool) -> NodeStatus:
    """Old figures must not pass for live ones."""

    def unknown(rank: RankStatus) -> RankStatus:
        state = "silent" if running else "ended"
        return RankStatus(
            rank=rank.rank,
            pid=rank.pid,
            state=state,
            location=rank.location,
            last_output=rank.last_output,
            steps=rank.steps,
        )

    return replace(node, ranks=tuple(rank if rank.state in _OVER else unknown(rank) for rank in node.ranks))


def to_json(view: View) -> str:
    return msgspec.json.encode(rewritten(view, printable)).decode()


def screen(view: View, lang: Lang, *, width: int, height: int | None) -> tuple[list[str], list[str]]:
    """The lines above the table, and the table. With a height, they fit it together."""
    above = [_title(view, lang), *([table.overview(view.nodes, lang)] if view.nodes else [])]
    above = [line for text in (*above, *table.progress(view.nodes, lang)) for line in wrap(text, width)]
    above += _findings(view, lang, width, None if height is None else max(1, (height - len(above)) // 3))
    most = None if height is None else max(2, height - len(above) - 3)
    return above, table.lines(view.nodes, lang, width=width, most=most)


def _findings(view: View, lang: Lang, width: int, most: int | None) -> list[str]:
    """In full if there is room, or else a line for each, or else only their ids."""
    found = max((node.findings for node in view.nodes), key=len, default=())  # every node hears of all
    texts = [printable(f"{finding.id}: {tr(lang, finding.summary, finding.summary_zh)}") for finding in found]
    whole = [f"{'  ' if at else '! '}{line}" for text in texts for at, line in enumerate(wrap(text, width - 2))]
    if most is None or len(whole) <= most:
        return whole
    if len(texts) > most:
        texts[most - 1 :] = [printable(", ".join(finding.id for finding in found[most - 1 :]))]
    return [clip(f"! {text}", width) for text in texts]


def _title(view: View, lang: Lang) -> str:
    run = printable(view.run)
    if not view.running:
        explain = f"`firstfault explain {shlex.quote(run)}`"
        return tr(lang, f"This run has ended. For its verdict: {explain}", f"这次运行已结束。查看结论：{explain}")
    if not view.nodes:
        return tr(lang, f"{run}: starting; no status yet", f"{run}：正在启动，还没有状态")
    newest = max(view.nodes, key=lambda node: node.time)
    age, quiet = units.duration(newest.time - newest.started, lang), time.time() - newest.time
    title = tr(lang, f"{run}: running for {age}", f"{run}：已运行 {age}")
    if quiet < _SILENT_AFTER:
        return title
    ago = units.duration(quiet, lang)
    return title + tr(lang, f", but these figures are {ago} old", f"，但以下数据是 {ago}前的")


def follow(run: Path, lang: Lang) -> None:
    """Redraw the terminal until the run ends."""
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    console = Console()
    with Live(console=console, screen=True, auto_refresh=False) as display:
        while (view := look(run)).running:
            above, rows = screen(view, lang, width=console.width, height=console.height)
            texts = [*map(Text, above), Text(), *(Text(row, "" if n else "bold") for n, row in enumerate(rows))]
            display.update(Text("\n", no_wrap=True).join(texts), refresh=True)
            time.sleep(1)
