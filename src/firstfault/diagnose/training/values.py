"""The values of a finding, written the same way in every family and both languages."""

from __future__ import annotations

from collections.abc import Sequence


def number(value: float | None) -> str:
    return "" if value is None else f"{value:.3g}"


def names(first: Sequence[str], count: int) -> str:
    """`head.weight, head.bias (+4)`."""
    shown = first[:3]
    return ", ".join(shown) + (f" (+{count - len(shown)})" if shown and count > len(shown) else "")


def percent(part: float, whole: float) -> str:
    share = 100 * part / whole
    return f"{share:.0f}%" if share >= 1 else f"{share:.1g}%"
