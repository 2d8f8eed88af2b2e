"""One self-contained page: no script, no request, and a policy that would forbid both if our escaping ever failed."""

from __future__ import annotations

import re
from base64 import b64encode
from collections.abc import Sequence
from datetime import datetime, timezone
from functools import partial
from hashlib import sha256
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup, escape
from msgspec import Struct

from firstfault import units
from firstfault.diagnose.identify import attempts
from firstfault.diagnose.scene import Scene
from firstfault.events.base import Event
from firstfault.events.job import Launched
from firstfault.language import Lang, tr
from firstfault.report import plain, why
from firstfault.report.html import curves, excerpts, graph, plots, stacks, timeline
from firstfault.report.personal import shareable
from firstfault.report.safe import rewritten
from firstfault.verdict import Verdict
from firstfault.version import __version__

_HERE = Path(__file__).parent
_LONGEST_TEXT = 4000  # above a plot's longest line of points


class _Content(Struct, frozen=True, kw_only=True):
    """Everything on the page that came from the input, in one piece so that none of it escapes masking."""

    verdict: Verdict
    facts: list[tuple[str, str]]
    command: str
    timeline: timeline.Timeline | None
    plots: plots.Plots | None
    training: curves.Training | None
    stacks: list[stacks.Stack]
    excerpts: list[excerpts.Excerpt]


def render(
    verdict: Verdict, events: Sequence[Event], lang: Lang, *, logs: Sequence[str] = (), keep_personal: bool = False
) -> str:
    """`logs` are the paths that the events were read from, for the lines around each quote."""
    scene = Scene(attempts.split(events)[-1])
    content = _Content(
        verdict=verdict,
        facts=_facts(verdict, scene, lang),
        command=next((" ".join(launched.command) for launched in scene.of(Launched)), ""),
        timeline=timeline.timeline(verdict, scene, lang),
        plots=plots.plots(verdict.cause, scene, lang),
        training=curves.draw(verdict, events, lang),
        stacks=stacks.stacks(verdict.cause, scene, lang),
        excerpts=excerpts.excerpts(verdict, scene, logs),
    )
    content = rewritten(shareable(content, keep_personal=keep_personal), lambda text: text[:_LONGEST_TEXT])

    style = (_HERE / "page.css").read_text(encoding="utf-8")
    environment = Environment(
        loader=FileSystemLoader(_HERE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["prose"] = _prose
    environment.globals.update(lang=lang, tr=partial(tr, lang), plain=plain, why=why, tone=graph.tone)
    return environment.get_template("page.html").render(
        content=content,
        # Drawn from the masked verdict: a credential that was first cut to fit its box would not be recognised.
        graph=graph.draw(content.verdict.reasoning, lang) if content.verdict.reasoning else None,
        style=Markup(style),
        style_hash=b64encode(sha256(style.encode()).digest()).decode(),
        footer=f"firstfault {__version__} · {plain.masking_note(lang, keep_personal=keep_personal)}",
    )


def _facts(verdict: Verdict, scene: Scene, lang: Lang) -> list[tuple[str, str]]:
    cause, launches = verdict.cause, scene.of(Launched)
    started = min((launched.time for launched in launches if launched.time), default=None)
    ranks, nodes = len(timeline.all_ranks(scene)), max((launched.nodes for launched in launches), default=1)
    facts = []
    if ranks:
        size = tr(lang, f"{ranks} on {nodes} nodes", f"{ranks} 个，{nodes} 个节点") if nodes > 1 else str(ranks)
        facts.append((tr(lang, "Ranks", "rank 数"), size))
    if started:
        facts.append((tr(lang, "Started", "启动于"), f"{datetime.fromtimestamp(started, timezone.utc):%F %T} UTC"))
    if started and cause and cause.time:
        facts.append((tr(lang, "Failed after", "故障前运行"), units.duration(cause.time - started, lang)))
    if cause and cause.exit_code is not None:
        facts.append((tr(lang, "Exit code", "退出码"), str(cause.exit_code)))
    if cause and cause.retry:
        facts.append((tr(lang, "A restart", "重启"), tr(lang, "may succeed", "可能成功")))
    return facts


def _prose(text: str) -> Markup:
    """Text in which only `code` keeps a meaning."""
    pieces = re.split("`([^`]+)`", text)
    return Markup().join(Markup("<code>%s</code>") % p if at % 2 else escape(p) for at, p in enumerate(pieces))
