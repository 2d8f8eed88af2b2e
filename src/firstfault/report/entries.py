"""The catalogue for people to read: as a list, as one entry in full, and as a page of the manual."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import Struct

from firstfault.catalogue import advice, settings
from firstfault.catalogue.entry import FAMILIES, Entry, Fix, Role, Words
from firstfault.language import Lang, tr
from firstfault.report import markdown, plain
from firstfault.report.safe import printable, rewritten
from firstfault.report.wrapping import cells, clip, wrap
from firstfault.verdict import Confidence

_FAMILY_TITLES = {
    "host-oom": ("host RAM ran out", "主机内存耗尽"),
    "shm": ("shared memory ran out", "共享内存耗尽"),
    "gpu-oom": ("accelerator memory ran out", "显存耗尽"),
    "bad-index": ("an index, token id or label is outside its table", "索引、token id 或标签越界"),
    "gpu-error": ("a kernel or library call failed on the accelerator", "加速卡上的 kernel 或库调用失败"),
    "gpu-hardware": ("the accelerator is faulty", "加速卡硬件故障"),
    "device-config": ("the wrong device was chosen", "设备选择有误"),
    "install": ("a package, library or driver is missing or mismatched", "软件包、动态库或驱动缺失或不匹配"),
    "rendezvous": ("the job never assembled", "作业未能完成组网"),
    "network": ("the transport between live ranks failed", "rank 之间的通信链路故障"),
    "hang": ("ranks stopped meeting in collectives", "集合通信卡住"),
    "ddp-usage": ("DDP, FSDP or DataParallel was misused", "DDP、FSDP 或 DataParallel 用法有误"),
    "native-crash": ("native code crashed", "原生代码崩溃"),
    "killed": ("the job was ended from outside", "作业被外部终止"),
    "storage": ("a file system or OS limit was met", "文件系统问题或触及系统限制"),
    "checkpoint": ("a checkpoint cannot be saved or loaded", "checkpoint 无法保存或加载"),
    "data": ("a sample or batch cannot be read", "样本或 batch 无法读取"),
    "numerics": ("NaN, Inf or a collapsed loss scale", "NaN、Inf 或 loss scale 降到下限"),
    "launch-usage": ("the job was started wrongly", "启动方式有误"),
    "compile": ("compiling or building failed", "编译或构建失败"),
    "exception": ("any other error raised in the program", "程序抛出的其他异常"),
    "unknown": ("the input does not hold the cause", "输入中没有根因"),
    "replicas": ("data-parallel copies of the weights are no longer equal", "数据并行各副本的权重不再一致"),
    "optimizer": ("weights do not learn, or learn from stale gradients", "权重没有更新，或用了过期的梯度"),
    "sampling": ("ranks, loader workers or epochs see the same data", "不同的 rank、worker 或 epoch 读到相同的数据"),
    "resume": ("a restart began from scratch, or without the optimizer's state", "重启后从头训练，或丢了优化器状态"),
    "slow": ("much of the time goes to one avoidable thing", "大量时间耗在一件本可避免的事上"),
}


class Page(Struct, frozen=True, kw_only=True):
    """An entry in one language, with `<name>` where a verdict would give a value from the log."""

    id: str
    family: str
    title: str
    role: Role
    confidence: Confidence
    retry: bool
    deterministic: bool
    summary: str
    explanation: str
    fixes: tuple[str, ...]
    triggers: tuple[str, ...]
    holds: str


def pages(entries: Sequence[Entry], lang: Lang) -> list[Page]:
    return [rewritten(_page(entry, lang), printable) for entry in entries]


def in_order(entries: Sequence[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (FAMILIES.index(entry.family), entry.id))


def _page(entry: Entry, lang: Lang) -> Page:
    return Page(
        id=entry.id,
        family=entry.family,
        title=_sample(entry.title, lang),
        role=entry.role,
        confidence=entry.confidence,
        retry=entry.retry,
        deterministic=entry.deterministic,
        summary=_sample(entry.summary, lang),
        explanation=_sample(entry.explanation, lang) if entry.explanation else "",
        fixes=tuple(_setting(fix, lang) + _sample(fix, lang) + _comparison(fix, lang) for fix in entry.fixes),
        triggers=entry.triggers,
        holds=entry.holds,
    )


def _sample(words: Words, lang: Lang) -> str:
    usual = advice.spellings(settings.settled(()))
    return words.fill(lang, {name: f"<{name}>" for name in words.names()} | usual | {"who": "rank N"})


def _setting(fix: Fix, lang: Lang) -> str:
    """When a fix is shown, as in `(paddle and windows; except docker) `."""
    wanted, barred = (", ".join(tags).replace("+", tr(lang, " and ", " 且 ")) for tags in (fix.wanted, fix.barred))
    unknown = fix.needs[1:] if fix.needs.startswith("!") else ""
    parts = (
        wanted,
        barred and tr(lang, f"except {barred}", f"{barred} 除外"),
        unknown and tr(lang, f"if <{unknown}> is unknown", f"<{unknown}> 未知时"),
    )
    return f"({tr(lang, '; ', '；').join(filter(None, parts))}) " if any(parts) else ""


def _comparison(fix: Fix, lang: Lang) -> str:
    """After the words, since it can be longer than they are."""
    return fix.holds and tr(lang, f" (Shown if `{fix.holds}`.)", f"（仅当 `{fix.holds}` 时显示）")


def _nature(page: Page, lang: Lang) -> str:
    if page.role == "consequence":
        return tr(lang, "a consequence, never the first fault", "连带错误，不会是根因")
    if page.role == "sign":
        return tr(lang, "a warning sign, not a failure", "预警信号，本身不是故障")
    retry = tr(lang, "; a restart may succeed", "；重启后可能成功") if page.retry else ""
    if page.deterministic:
        retry = tr(lang, "; deterministic, so restarts end early", "；必现错误，会提前停止重启")
    return tr(lang, "confidence: ", "置信度：") + plain.sureness(page.confidence, lang) + retry


def listing(found: Sequence[Page], lang: Lang, width: int) -> Iterator[str]:
    column = min(max(len(page.id) for page in found), 40)
    for family, members in groupby(found, lambda page: page.family):
        yield f"{family}: {tr(lang, *_FAMILY_TITLES[family])}"
        for page in members:
            label = f"  {page.id:{column}}  "
            yield label + clip(page.title, max(width - len(label), 24))
        yield ""
    yield tr(lang, "`firstfault causes ID` shows one in full.", "用 `firstfault causes ID` 查看某一条的详情。")


def in_full(page: Page, lang: Lang, width: int) -> Iterator[str]:
    def hanging(label: str, text: str) -> Iterator[str]:
        for number, line in enumerate(wrap(text, max(min(width, 100) - cells(label), 20))):
            yield (" " * cells(label) if number else label) + line

    yield f"{page.id}: {page.title}"
    yield f"  {_nature(page, lang)}"
    for paragraph in filter(None, (page.summary, page.explanation)):
        yield ""
        yield from hanging("  ", paragraph)
    if page.fixes:
        yield from ("", plain.heading("fixes", lang))
        for number, fix in enumerate(page.fixes, 1):
            yield from hanging(f"  {number}. ", fix)
    if page.triggers:
        yield from ("", _seen_as(lang), *(f"  {trigger}" for trigger in page.triggers))
    if page.holds:
        yield from ("", *hanging("", _only_if(page, lang)))


def _only_if(page: Page, lang: Lang) -> str:
    return tr(lang, f"It applies only if `{page.holds}`.", f"仅当 `{page.holds}` 时适用。")


def _seen_as(lang: Lang) -> str:
    return tr(lang, "Seen in a log as", "日志特征")


def manual(found: Sequence[Page], lang: Lang) -> Iterator[str]:
    """Markdown blocks."""
    families = {family: list(members) for family, members in groupby(found, lambda page: page.family)}
    yield tr(lang, "# Causes", "# 故障原因目录")
    yield tr(
        lang,
        "Generated from the catalogue. `<name>` stands for a value from the log, or for an option as the job's "
        "trainer spells it. A fix that begins with a condition, such as (slurm), is shown only when that is met. "
        "`firstfault causes WORDS` searches the same entries.",
        "本页由原因目录自动生成。`<name>` 表示取自日志的值，或某个参数在所用训练框架中的写法。"
        "以 (slurm) 等条件开头的建议只在条件满足时显示。"
        "`firstfault causes 关键词` 可以搜索这些条目。",
    )
    rows = (f"| [{name}](#{name}) | {tr(lang, *_FAMILY_TITLES[name])} | {len(of)} |" for name, of in families.items())
    yield "\n".join(
        [tr(lang, "| Family | Meaning | Entries |", "| 类别 | 含义 | 条目数 |"), "| --- | --- | --- |", *rows]
    )
    for family, members in families.items():
        yield f"## {family}"
        for page in members:
            yield from _manual_entry(page, lang)


def _manual_entry(page: Page, lang: Lang) -> Iterator[str]:
    yield f"### {page.id}"
    yield f"**{markdown.prose(page.title)}** ({_nature(page, lang)})"
    yield f"> {markdown.prose(page.summary)}"
    if page.explanation:
        yield markdown.prose(page.explanation)
    if page.fixes:
        yield "\n".join(f"{number}. {markdown.prose(fix)}" for number, fix in enumerate(page.fixes, 1))
    if page.triggers:
        yield f"{_seen_as(lang)}: {', '.join(markdown.code(trigger.strip()) for trigger in page.triggers)}"
    if page.holds:
        yield markdown.prose(_only_if(page, lang))
