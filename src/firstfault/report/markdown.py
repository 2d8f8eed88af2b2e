"""The verdict as Markdown, to paste into a bug report."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

from firstfault import units
from firstfault.language import Lang, tr
from firstfault.report import plain, training, why
from firstfault.report.personal import shareable
from firstfault.verdict import Cause, Evidence, Ground, Observation, Reason, Reasoning, Verdict
from firstfault.version import __version__

# Our own `code`, and what a forge would turn into a link or a notification whatever the escaping.
_AS_CODE = re.compile(r"`([^`]+)`|((?:\b(?:https?|ftp)://|\bwww\.|(?<!\w)@\w|(?<!\w)#\d)[!#-'*-;=?-_a-~]*(?<![.,:;]))")
_MARKUP = re.compile(r"[\\`*\[\]<>&|~$#]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|^[-+=]")
_LIST_MARK = re.compile(r"^(\d+)([.)])(?= |$)")


def render(verdict: Verdict, lang: Lang, *, keep_personal: bool = False) -> str:
    verdict = shareable(verdict, keep_personal=keep_personal)
    blocks = [f"### firstfault: {prose(plain.headline(verdict, lang))}"]
    if main := plain.subject(verdict):
        blocks.append(" · ".join(_facts(main, lang)))
    blocks += map(prose, plain.explanation(verdict, lang))
    for name, body in _sections(verdict, lang):
        if body:
            blocks += [f"**{plain.heading(name, lang)}**", body]
    if verdict.goodput:
        blocks.append(prose(training.goodput_line(verdict.goodput, lang)))
    if verdict.reasoning:
        blocks += _reasoning(verdict.reasoning, lang)
    blocks.append(f"<sub>firstfault {__version__} · {plain.masking_note(lang, keep_personal=keep_personal)}</sub>")
    return "\n\n".join(blocks) + "\n"


def _facts(cause: Cause, lang: Lang) -> Iterator[str]:
    yield code(cause.id)
    yield plain.sureness(cause.confidence, lang)
    if lacking := plain.no_advice(cause, lang):
        yield lacking
    if len(cause.ranks) > 1:
        yield units.ranks(cause.ranks, lang)
    yield from map(prose, plain.whereabouts(cause, lang))
    if cause.location:
        yield code(plain.place(cause.location))
    if cause.exit_code is not None:
        yield tr(lang, f"exit code {cause.exit_code}", f"退出码 {cause.exit_code}")


def _sections(verdict: Verdict, lang: Lang) -> Iterator[tuple[str, str]]:
    if cause := plain.subject(verdict):
        yield "evidence", _quotes(cause.evidence)
        yield "fixes", "\n".join(f"{number}. {prose(fix)}" for number, fix in enumerate(cause.fixes, 1))
    yield "alternatives", _bullets(f"{code(other.id)}: {prose(other.summary)}" for other in verdict.alternatives)
    echoes = (f"{plain.sufferers(echo, lang)}: {plain.dismissal(echo, lang)}" for echo in verdict.consequences)
    yield "consequences", _bullets(map(prose, echoes))
    yield "other_failures", _bullets(map(_other_failure, plain.other_failures(verdict)))
    yield "findings", _bullets(_other_finding(finding, lang) for finding in plain.other_findings(verdict))
    yield "attempts", _bullets(f"{code(label)} {prose(end)}" for label, end in plain.earlier_attempts(verdict, lang))
    yield "notes", _bullets(map(prose, verdict.notes))


def _other_failure(cause: Cause) -> str:
    where = [origin for quote in cause.evidence[:1] if (origin := plain.origin(quote))]
    return f"{prose(cause.summary)} ({', '.join(map(code, [cause.id, *where]))})"


def _other_finding(finding: Cause, lang: Lang) -> str:
    lines = [
        *(code(quote.text.strip()) for quote in finding.evidence[:1] if quote.text.strip()),
        *map(prose, finding.fixes[:1]),
    ]
    return "\n  - ".join([f"{prose(finding.summary)} ({' · '.join(_facts(finding, lang))})", *lines])


def _reasoning(reasoning: Reasoning, lang: Lang) -> Iterator[str]:
    yield f"**{why.heading('status', lang)}**"
    yield _reason(reasoning.status)
    if reasoning.observations:
        yield f"**{why.heading('observations', lang)}**"
        yield "\n".join(line for seen in reasoning.observations for line in _observation(seen, lang))
    if reasoning.left_out:
        yield why.left_out(reasoning, lang)
    if reasoning.links:
        yield f"**{why.heading('links', lang)}**"
        yield "\n".join(_branch(branch, lang) for branch in why.tree(reasoning))
    if reasoning.grounds:
        yield f"**{why.confidence(reasoning, lang)}**"
        yield _bullets(_ground(ground, reasoning, lang) for ground in reasoning.grounds)


def _observation(seen: Observation, lang: Lang) -> Iterator[str]:
    yield f"- **({seen.number})** {prose(why.name(seen, lang))} · {why.remark(seen, lang)}"
    if quote := seen.evidence:
        yield "  - " + " ".join(code(text) for text in (plain.origin(quote), why.quoted(quote)) if text)
    yield f"  - {why.fate(seen, lang)}{why.colon(lang)}{_reason(seen.because)}"


def _branch(branch: why.Branch, lang: Lang) -> str:
    line = f"{'  ' * branch.depth}- **({branch.seen.number})** {prose(why.name(branch.seen, lang))}"
    return f"{line} · {_reason(branch.link.because)}" if branch.link else line


def _ground(ground: Ground, reasoning: Reasoning, lang: Lang) -> str:
    sure = plain.sureness(ground.confidence, lang)
    sure = f"**{sure}**" if ground in why.limits(reasoning) else sure
    return f"{why.ground(ground, lang)} · {sure} · {_reason(ground.because)}"


def _reason(reason: Reason) -> str:
    return f"{prose(reason.text)} ({code(reason.rule)})"


def _bullets(items: Iterable[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def _quotes(evidence: Sequence[Evidence]) -> str:
    lines = "\n".join(f"{plain.origin(quote)}: {quote.text.strip()}" for quote in evidence)
    fence = _fence(lines, 3)
    return f"{fence}text\n{lines}\n{fence}" if evidence else ""


def code(text: str) -> str:
    fence, pad = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{pad}{text}{pad}{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def prose(text: str) -> str:
    """One line of text in which only `code` keeps a meaning."""
    pieces = _AS_CODE.split(text.strip())
    out = _escaped(pieces[0])
    for at in range(1, len(pieces), 3):
        # Two spans that touched would read as one with a longer fence.
        out += " " * out.endswith("`") + code(pieces[at] or pieces[at + 1]) + _escaped(pieces[at + 2])
    return _LIST_MARK.sub(r"\1\\\2", out)


def _escaped(text: str) -> str:
    # A backtick is written as an entity, since even an escaped one can close a span.
    return _MARKUP.sub(lambda mark: "&#96;" if mark[0] == "`" else "\\" + mark[0], text)
