"""The verdict for a terminal or the end of a job's log, in at most 30 rows.

Every item is laid out in full, and rows are then granted in the order of `_CLAIMS` until none is left.
The reasoning, and the failures of further jobs, come on top of those rows.
"""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TextIO

from msgspec import Struct

from firstfault.language import Lang, tr
from firstfault.report import plain, training, why_text
from firstfault.report.safe import printable, rewritten
from firstfault.report.wrapping import cells, clip, clip_start, head, wrap
from firstfault.verdict import Verdict

MOST_ROWS = 30
_NARROWEST, _WIDEST = 24, 110
_PREFIX = "firstfault: "
_WHOLE = 0  # all of the item or none: half a fix would mislead
_LONGEST = MOST_ROWS * _WIDEST  # more of one text than this can never be shown

_LISTS = ("fixes", "details", "evidence", "other_failures", "findings", "alternatives", "consequences", "notes")
_OF_JOBS = ("other_failures", "findings", "notes")
_ROWS_OF_A_JOB = 4

# Section, item, rows. An item that comes twice gets a short form early, and the rest if there is room.
_CLAIMS = (
    ("headline", 0, 4),
    ("tag", 0, 2),
    ("location", 0, 2),
    ("evidence", 0, 2),
    ("fixes", 0, 2),
    ("other_failures", 0, 1),
    ("findings", 0, 1),
    ("more", 0, _WHOLE),
    ("more", 1, _WHOLE),
    ("tag", 1, _WHOLE),
    ("tag", 2, _WHOLE),
    ("evidence", 0, 3),
    ("fixes", 0, 6),
    ("other_failures", 0, 2),
    ("findings", 0, 2),
    ("other_failures", 1, 2),
    ("details", 0, 2),
    ("alternatives", 0, 2),
    ("fixes", 0, _WHOLE),
    ("fixes", 1, _WHOLE),
    ("other_failures", 2, 2),
    ("findings", 1, 2),
    ("findings", 2, 2),
    ("consequences", 0, 2),
    ("details", 0, 5),
    ("details", 1, 3),
    ("notes", 0, 3),
    ("evidence", 1, 2),
    ("attempts", 0, 1),
    ("fixes", 2, _WHOLE),
    ("details", 2, 3),
    ("evidence", 2, 2),
    ("consequences", 1, 2),
    ("goodput", 0, _WHOLE),
    *((section, index, _WHOLE) for index in range(8) for section in _LISTS),
    *(("attempts", index, _WHOLE) for index in range(4)),
)
_HEAD = ("headline", "tag", "location")
_UNTITLED = ("details", "goodput", "more")
_BOLD, _DIM, _CODE = "1", "2", "36"
_STATUS_COLOURS = {"failed": "1;31", "ok": "1;32", "inconclusive": "1;33"}


class _Item(Struct, frozen=True):
    label: str  # with its padding; the later lines hang under its end
    lines: list[str]


def terminal(stream: TextIO) -> tuple[int, bool]:
    """The width to lay out for, and whether to use colour."""
    try:
        columns = os.get_terminal_size(stream.fileno()).columns
    except (OSError, ValueError):
        return 100, False
    # The old Windows console prints colour codes as they are; Windows Terminal says who it is.
    able = os.environ.get("TERM") != "dumb" and (os.name != "nt" or "WT_SESSION" in os.environ)
    return columns or 100, able and not os.environ.get("NO_COLOR")


def render(
    verdict: Verdict,
    lang: Lang,
    *,
    width: int = 100,
    colour: bool = False,
    run: str | Sequence[str] | None = None,
    several_jobs: bool = False,
) -> str:
    """The report, with no final newline. `run` is what `firstfault explain` must be given to say more."""
    width = max(_NARROWEST, min(width, _WIDEST))
    verdict = rewritten(verdict, lambda text: printable(text)[:_LONGEST])
    sections = _sections(verdict, lang, width, [run] if isinstance(run, str) else run or ())
    granted = _grant(sections, width)
    for name in _OF_JOBS if several_jobs else ():
        for index in range(len(sections[name])):
            granted[name, index] = max(granted[name, index], _ROWS_OF_A_JOB)
    mood = "inconclusive" if verdict.status == "ok" and not plain.is_all_clear(verdict) else verdict.status

    def paint(text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if colour and text.strip() else text

    out: list[str] = []
    for name, items in sections.items():
        shown = [_cut(item, granted[name, index], width) for index, item in enumerate(items) if granted[name, index]]
        if shown and name not in _HEAD:
            out.append("")
        if shown and name not in _HEAD + _UNTITLED:
            count = f" ({len(shown)}/{len(items)})" if len(shown) < len(items) else ""
            out.append(paint(plain.heading(name, lang), _BOLD) + paint(head(count, width - 16), _DIM))
        for item in shown:
            for number, line in enumerate(item.lines):
                label = " " * cells(item.label) if number else item.label
                if name == "headline":
                    out.append(paint(label, _STATUS_COLOURS[mood]) + paint(line, _BOLD))
                else:
                    out.append(paint(label, _DIM) + re.sub("`[^`]+`", lambda code: paint(code[0], _CODE), line))
    if verdict.reasoning:
        out += why_text.lines(verdict.reasoning, lang, width, paint)
    return "\n".join(out)


def _sections(verdict: Verdict, lang: Lang, width: int, paths: Sequence[str]) -> dict[str, list[_Item]]:
    cause = plain.subject(verdict)
    margin = " " * (len(_PREFIX) if width >= 60 else 2)
    room = width - len(margin)
    where = [tr(lang, "at ", "位置 ") + plain.place(cause.location)] if cause and cause.location else []
    quotes = [(plain.origin(quote), quote.text.strip()) for quote in cause.evidence] if cause else []
    echoes = [(plain.sufferers(echo, lang), plain.dismissal(echo, lang)) for echo in verdict.consequences]
    return {
        "headline": [_headline(verdict, lang, width)],
        "tag": [_item(margin, tag, width) for tag in plain.tags(cause, lang)] if cause else [],
        # One piece, so that a terminal or an editor can open it.
        "location": [_Item(margin, [clip_start(place, room + width)]) for place in where],
        "details": [_item("  ", paragraph, width) for paragraph in plain.explanation(verdict, lang)],
        "evidence": _table(quotes, width, commands=False),
        "fixes": [_item(f"  {number}. ", fix, width) for number, fix in enumerate(cause.fixes if cause else (), 1)],
        "alternatives": _table([(other.id, other.summary) for other in verdict.alternatives], width),
        "consequences": _table(echoes, width),
        "other_failures": [_item("  - ", plain.listed(other), width) for other in plain.other_failures(verdict)],
        "findings": [
            _item("  - ", plain.listed_finding(finding, lang), width) for finding in plain.other_findings(verdict)
        ],
        "attempts": _table(plain.earlier_attempts(verdict, lang), width),
        "notes": [_item("  ", note, width) for note in verdict.notes],
        "goodput": [_item("", training.goodput_line(verdict.goodput, lang), width)] if verdict.goodput else [],
        "more": list(_more(verdict, lang, paths)) if paths and not verdict.reasoning else [],
    }


def _headline(verdict: Verdict, lang: Lang, width: int) -> _Item:
    """People and scripts search logs for `firstfault:`, so that line runs on until it has named the rank."""
    text, room = plain.headline(verdict, lang), width - len(_PREFIX)
    first = next(wrap(text, room), "")
    rank = verdict.cause.rank if verdict.cause else None
    named = re.search(rf"rank {rank}(?!\d)\S?", text, re.A) or re.search(r"ranks? [\d-]+\S?", text, re.A)
    if named and len(first) < named.end() - 1:
        first = text[: named.end()]
    return _Item(_PREFIX, [first, *wrap(text.lstrip()[len(first) :], room)])


def _more(verdict: Verdict, lang: Lang, paths: Sequence[str]) -> Iterator[_Item]:
    given = shlex.join(map(printable, paths))
    command = f"firstfault explain {given if len(given) <= 160 else 'PATH...'}"
    if plain.subject(verdict):
        yield _Item(tr(lang, "More: ", "详情："), [f"{command} --format html -o report.html"])
    if verdict.cause.confidence != "confirmed" if verdict.cause else verdict.status == "inconclusive":
        yield _Item(tr(lang, "Why:  ", "依据："), [f"{command} --why"])


def _item(label: str, text: str, width: int, *, commands: bool = True) -> _Item:
    return _Item(label, list(wrap(text, width - cells(label), commands=commands)) or [""])


def _table(rows: Sequence[tuple[str, str]], width: int, *, commands: bool = True) -> list[_Item]:
    if width < 60:
        joined = (f"{clip_start(label, 24)}: {text}" if label else text for label, text in rows)
        return [_item("  ", text, width, commands=commands) for text in joined]
    labels = [clip_start(label, width // 4) for label, _ in rows]
    column = max(map(cells, labels), default=0) + 2
    return [
        _item("  " + label + " " * (column - cells(label)), text, width, commands=commands)
        for label, (_, text) in zip(labels, rows, strict=True)
    ]


def _heights(item: _Item, width: int) -> Iterator[int]:
    """The terminal folds a line that we may not break, and those rows count too."""
    return (max(1, -(-(cells(item.label) + cells(line)) // width)) for line in item.lines)


def _grant(sections: dict[str, list[_Item]], width: int) -> Counter[tuple[str, int]]:
    granted: Counter[tuple[str, int]] = Counter()
    left = MOST_ROWS
    for name, index, most in _CLAIMS:
        if index >= len(sections[name]) or (index and not granted[name, index - 1]):
            continue
        item = sections[name][index]
        rows = sum(_heights(item if most == _WHOLE else _cut(item, most, width), width))
        frame = 0 if granted[name, 0] or name in _HEAD else 1 if name in _UNTITLED else 2
        cost = frame + rows - granted[name, index]
        if rows > granted[name, index] and cost <= left:
            granted[name, index] = rows
            left -= cost
    return granted


def _cut(item: _Item, rows: int, width: int) -> _Item:
    kept: list[str] = []
    left = rows
    for line, height in zip(item.lines, _heights(item, width), strict=True):
        if height > left:
            break
        kept.append(line)
        left -= height
    if len(kept) == len(item.lines):
        return item
    last = kept.pop() if kept else item.lines[0]
    spent = sum(_heights(_Item(item.label, kept), width))
    own = min(rows - spent, next(_heights(_Item(item.label, [last]), width)))
    return _Item(item.label, [*kept, clip(last + " …", own * width - cells(item.label))])
