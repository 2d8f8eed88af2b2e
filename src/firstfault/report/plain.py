"""The verdict as JSON and as one line, and the words that every format shares."""

from __future__ import annotations

import re

from msgspec import json

from firstfault import units
from firstfault.events.training import FINDING_FAMILIES
from firstfault.language import Lang, tr
from firstfault.report.safe import UNSEEN, printable, rewritten, without_credentials
from firstfault.report.wrapping import clip
from firstfault.verdict import Attempt, Cause, Confidence, Consequence, Evidence, Location, Verdict

# Ranks, clocks, loggers and C++ source positions that stand before a message.
_PREAMBLE = re.compile(r"^(?:.{0,200}\]:? (?=.{16}))?\s*(?:what\(\):|[A-Z]+:[\w.]+:)?")
_UNRECOGNISED = "exception.unrecognised"
_ASIDE = 120  # cells for a second fault in the one line
_HEADINGS = {
    "evidence": ("Evidence", "证据"),
    "fixes": ("What to do", "处理建议"),
    "alternatives": ("It could also be", "其他可能"),
    "consequences": ("Not the cause", "并非根因"),
    "other_failures": ("Other failures", "其他故障"),
    "findings": ("Also wrong", "训练中的其他问题"),
    "attempts": ("Earlier attempts", "之前的尝试"),
    "notes": ("Notes", "备注"),
}


def to_json(verdict: Verdict) -> bytes:
    """UTF-8, ending in a newline."""
    return json_bytes(rewritten(verdict, without_credentials))


def json_bytes(data: object) -> bytes:
    # JSON allows C1 and bidi controls as they are, and it too gets printed on terminals.
    text = json.format(json.encode(data), indent=2).decode()
    return UNSEEN.sub(_json_escape, text).encode() + b"\n"


def _json_escape(found: re.Match[str]) -> str:
    digits = found[0].encode("utf-16-be").hex()
    return "".join(f"\\u{digits[at : at + 4]}" for at in range(0, len(digits), 4))


def one_line(verdict: Verdict, lang: Lang) -> str:
    """The headline with the cause's id and confidence, and no `firstfault:` before it."""
    main = subject(verdict)
    line = headline(verdict, lang) + (f" [{tr(lang, '; ', '；').join(tags(main, lang))}]" if main else "")
    for section, causes in (("other_failures", other_failures(verdict)), ("findings", other_findings(verdict))):
        if causes:
            first = clip(printable(causes[0].summary), _ASIDE) + (f" (+{len(causes) - 1})" if causes[1:] else "")
            line += tr(lang, f"; {heading(section, lang).lower()}: {first}", f"；{heading(section, lang)}：{first}")
    return printable(line)


def subject(verdict: Verdict) -> Cause | None:
    """What a report gives the evidence and the fixes for: the first fault, or else the worst finding."""
    return verdict.cause or next(iter(verdict.findings), None)


def other_findings(verdict: Verdict) -> tuple[Cause, ...]:
    main = subject(verdict)
    return tuple(finding for finding in verdict.findings if finding != main) if verdict.cause else verdict.findings[1:]


def announcement(finding: Cause, lang: Lang) -> list[str]:
    """The lines that a running job prints. `logs/own_words.py` knows them."""
    where = [*whereabouts(finding, lang), *([place(finding.location)] if finding.location else [])]
    doubt = tr(lang, " (likely)", "（很可能）") * (finding.confidence != "confirmed")
    lines = [tr(lang, f"finding {finding.id}{doubt}: ", f"发现问题 {finding.id}{doubt}：") + finding.summary]
    lines += [tr(lang, "  where: ", "  位置：") + tr(lang, ", ", "，").join(where)] if where else []
    lines += [tr(lang, "  fix: ", "  建议：") + fix for fix in finding.fixes[:1]]
    return list(map(printable, lines))


def is_all_clear(verdict: Verdict) -> bool:
    return verdict.status == "ok" and not verdict.findings and not verdict.other_failures


def headline(verdict: Verdict, lang: Lang) -> str:
    if cause := verdict.cause:
        unnamed = cause.rank is not None and not re.search(r"ranks? \d", cause.summary)
        return f"rank {cause.rank}: {cause.summary}" if unnamed else cause.summary
    finished = verdict.status == "ok"
    if verdict.findings:
        but = tr(lang, "the job finished, but ", "任务已结束，但训练有问题：")
        but = but if finished else tr(lang, "no process died, but ", "没有进程异常退出，但训练有问题：")
        return but + re.sub("^the job ", "it " if finished else "the job ", verdict.findings[0].summary)
    if verdict.other_failures and finished:
        return tr(lang, "the last run finished, but an earlier one failed", "最后一次运行已正常结束，但之前有运行失败")
    if verdict.other_failures:
        en = "the last run shows no failure and no end, but an earlier one failed"
        return tr(lang, en, "最后一次运行未见故障，也未见结束，但之前有运行失败")
    if finished:
        return tr(lang, "the job finished, and no failure was found", "任务已正常结束，未发现故障")
    return tr(lang, "no failure was found, and no sign that the job finished", "未发现故障，但也没有任务结束的迹象")


def explanation(verdict: Verdict, lang: Lang) -> tuple[str, ...]:
    if main := subject(verdict):
        return main.details
    if verdict.status == "ok" or verdict.notes:
        return ()
    return (
        tr(
            lang,
            "The job may still be running, or this is only a part of its output. "
            "If it failed, give its stderr too, and the log of every node.",
            "任务可能仍在运行，或者这只是输出的一部分。如果任务确实失败了，请把 stderr 和每个节点的日志一并提供。",
        ),
    )


def heading(section: str, lang: Lang) -> str:
    return tr(lang, *_HEADINGS[section])


def sureness(confidence: Confidence, lang: Lang) -> str:
    return tr(lang, confidence, {"confirmed": "已确认", "likely": "很可能", "possible": "有可能"}[confidence])


def tag(cause: Cause, lang: Lang) -> str:
    name = cause.family if cause.id == _UNRECOGNISED else cause.id
    return name + tr(lang, ", ", "，") + sureness(cause.confidence, lang)


def tags(cause: Cause, lang: Lang) -> list[str]:
    where = tr(lang, ", ", "，").join(whereabouts(cause, lang))
    return list(filter(None, (tag(cause, lang), where, no_advice(cause, lang))))


def whereabouts(cause: Cause, lang: Lang) -> list[str]:
    """Its step, and the origin of a finding, unless the summary gives them."""
    parts = []
    named = re.search(rf"rank {cause.rank}(?!\d)", cause.summary) and (cause.host or "") in cause.summary
    if cause.family in FINDING_FAMILIES and cause.rank is not None and cause.exit_code is None and not named:
        rank = f"rank {cause.rank}"
        parts.append(tr(lang, f"{rank} on {cause.host}", f"{cause.host} 上的 {rank}") if cause.host else rank)
    if cause.step is not None and not re.search(rf"step {cause.step}(?!\d)|第 {cause.step} ", cause.summary):
        parts.append(f"step {cause.step}")
    return parts


def no_advice(cause: Cause, lang: Lang) -> str:
    """Words for an exception that the catalogue does not know, whose id tells the reader nothing; else empty."""
    if cause.id != _UNRECOGNISED:
        return ""
    return tr(lang, "no specific advice is known for this exception", "暂无针对该异常的具体建议")


def listed(cause: Cause) -> str:
    """A cause in a list of several."""
    return cause.summary if cause.id == _UNRECOGNISED else f"{cause.summary} [{cause.id}]"


def listed_finding(finding: Cause, lang: Lang) -> str:
    """One that is not the report's subject, with all that it takes to act on it."""
    facts = [finding.id, *whereabouts(finding, lang), *([place(finding.location)] if finding.location else [])]
    return " ".join([finding.summary, f"[{tr(lang, ', ', '，').join(facts)}]", *finding.fixes[:1]])


def place(location: Location) -> str:
    return f"{location.file}:{location.line}" + (f" ({location.function})" if location.function else "")


def origin(evidence: Evidence) -> str:
    return evidence.source if evidence.line is None else f"{evidence.source}:{evidence.line}"


def sufferers(consequence: Consequence, lang: Lang) -> str:
    """Its ranks, or failing those where it was seen."""
    if consequence.ranks:
        return units.ranks(consequence.ranks, lang)
    return origin(consequence.evidence[0]) if consequence.evidence else tr(lang, "the job", "任务")


def dismissal(consequence: Consequence, lang: Lang) -> str:
    """Why it is not the cause, after enough of its text for the reader to recognise it."""
    if not consequence.evidence or consequence.evidence[0].text in consequence.summary:
        return consequence.summary
    message = " ".join(_PREAMBLE.sub("", consequence.evidence[0].text).replace("`", "'").split())
    words = clip(re.split(r"(?<=.{20})(?<!e\.g)\. ", message)[0], 60)
    return tr(lang, f'"{words}": {consequence.summary}', f"“{words}”：{consequence.summary}")


def other_failures(verdict: Verdict) -> list[Cause]:
    """Less those that the list of attempts shows."""
    shown = {_mark(cause) for attempt in verdict.attempts[:-1] if (cause := attempt.cause)}
    return [cause for cause in verdict.other_failures if _mark(cause) not in shown]


def _mark(cause: Cause) -> object:
    """Without the details, to which a job's name may have been added."""
    return cause.id, cause.summary, cause.evidence


def earlier_attempts(verdict: Verdict, lang: Lang) -> list[tuple[str, str]]:
    """A label and an outcome for each, the latest first; neighbours that ended alike share a row."""
    rows: list[tuple[list[int], str]] = []
    for attempt in reversed(verdict.attempts[:-1]):
        outcome = _outcome(attempt, lang)
        if rows and rows[-1][1] == outcome:
            rows[-1][0].append(attempt.number)
        else:
            rows.append(([attempt.number], outcome))
    return [(f"#{units.spans(numbers)}", outcome) for numbers, outcome in rows]


def _outcome(attempt: Attempt, lang: Lang) -> str:
    return headline(Verdict(status=attempt.status, cause=attempt.cause), lang)


def masking_note(lang: Lang, *, keep_personal: bool) -> str:
    if keep_personal:
        return tr(lang, "credentials are masked", "凭据已脱敏")
    return tr(lang, "credentials, user names and addresses are masked", "凭据、用户名和地址已脱敏")
