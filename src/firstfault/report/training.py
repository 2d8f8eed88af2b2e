"""The words for the step clock and for goodput, which every format shares."""

from __future__ import annotations

from msgspec import structs

from firstfault import units
from firstfault.language import Lang, tr
from firstfault.verdict import Goodput

_PARTS = {
    "kept": ("steps that were kept", "有效训练"),
    "startup": ("start-up", "启动"),
    "compiling": ("compiling", "编译"),
    "loader": ("loader", "等待数据"),
    "saves": ("saves", "保存"),
    "stalls": ("stalls", "停滞"),
    "restarts": ("restarts", "重启"),
    "repeated": ("lost or repeated steps", "丢失或重跑的 step"),
    "unknown": ("steps that may have been lost", "不确定是否保留的 step"),
    "other": ("other", "其他"),
}
_LEAST_SHARE = 0.005


def parts(goodput: Goodput, lang: Lang) -> list[tuple[str, str, float]]:
    """The field, the label and the share of each part that is large enough to show."""
    shares = {name: seconds / goodput.wall for name, seconds in structs.asdict(goodput.seconds).items()}
    return [(name, tr(lang, *label), shares[name]) for name, label in _PARTS.items() if shares[name] > _LEAST_SHARE]


def share(goodput: Goodput, lang: Lang) -> str:
    wall, known = units.duration(goodput.wall, lang), f"{goodput.share:.0%}"
    if goodput.seconds.unknown <= _LEAST_SHARE * goodput.wall:
        return tr(lang, f"{known} of {wall}", f"{known}（共 {wall}）")
    most = f"{goodput.share + goodput.seconds.unknown / goodput.wall:.0%}"
    if not goodput.seconds.kept:
        return tr(lang, f"unknown, at most {most} of {wall}", f"未知，最多 {most}（共 {wall}）")
    return tr(lang, f"{known} to {most} of {wall}", f"{known} 至 {most}（共 {wall}）")


def goodput_line(goodput: Goodput, lang: Lang) -> str:
    """`Goodput: 62% of 3 min. The rest: loader 20%, start-up 18%.`"""
    rest = sorted((part for part in parts(goodput, lang) if part[0] not in ("kept", "unknown")), key=lambda p: -p[2])
    listed = tr(lang, ", ", "，").join(f"{label} {part:.0%}" for _, label, part in rest)
    sentences = [
        tr(lang, "Goodput: {}.", "有效训练时间占比：{}。").format(share(goodput, lang)),
        listed and tr(lang, f"The rest: {listed}.", f"其余时间：{listed}。"),
        *caveats(goodput, lang),
    ]
    return tr(lang, " ", "").join(filter(None, sentences))


def caveats(goodput: Goodput, lang: Lang) -> list[str]:
    shown, found = {name for name, _, _ in parts(goodput, lang)}, []
    if "unknown" in shown:
        en = "It is not known which steps a checkpoint kept."
        found.append(tr(lang, en, "无法确定哪些 step 已通过 checkpoint 保留。"))
    if "loader" in shown and goodput.on_device:
        found.append(loader_caveat(lang))
    return found


def loader_caveat(lang: Lang) -> str:
    en = "The loader's share is the CPU's wait, during which the GPU may be busy."
    return tr(lang, en, "等待数据的时间按 CPU 统计，期间 GPU 未必空闲。")


def short_time(seconds: float) -> str:
    """`23.4 ms` or `1.5 s`, the same in both languages."""
    if seconds < 0.9995:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 100 else f"{seconds:.0f} s"


def number(value: float, digits: int = 4) -> str:
    """A loss or a learning rate: `2.314` or `3e-4`."""
    if not value or 0.001 <= abs(value) < 10**digits:
        return f"{value:.{digits}g}"
    mantissa, exponent = f"{value:.{min(digits, 3) - 1}e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"
