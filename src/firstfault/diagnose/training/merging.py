"""Which findings are the same one, and which only follow from another."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from firstfault.events.training import Finding

Key = tuple[str, str]

_NUMERICS: Key = ("numerics", "")
_OF_THE_WEIGHTS = ("replicas", "optimizer")


def key(finding: Finding) -> Key:
    """A NaN spreads to every tensor and rank, so an attempt has one `numerics` finding: the earliest."""
    return _NUMERICS if finding.family == "numerics" else (finding.id, finding.subject)


def merged(findings: Iterable[Finding]) -> dict[Key, Finding]:
    """From several examiners. The one that hears the most ranks comes first."""
    alike: dict[Key, list[Finding]] = {}
    for finding in findings:
        alike.setdefault(key(finding), []).append(finding)
    return {name: _earliest(same) if name == _NUMERICS else same[0] for name, same in alike.items()}


def follows_from_nan(finding: Finding, others: Collection[Finding]) -> bool:
    """Weights that are NaN, or whose steps are all skipped, stand still and compare unequal."""
    began = _step(finding)
    return finding.family in _OF_THE_WEIGHTS and any(one.family == "numerics" and _step(one) <= began for one in others)


def _step(finding: Finding) -> float:
    return math.inf if finding.step is None else finding.step


def _earliest(findings: Sequence[Finding]) -> Finding:
    """Within a step, the loss comes before the gradients, and those before the weights of every rank."""
    first = min(findings, key=lambda finding: (_step(finding), "loss" not in finding.id, "gradient" not in finding.id))
    tied = [finding for finding in findings if (finding.id, finding.step) == (first.id, first.step)]
    if all(finding.rank == first.rank for finding in tied):
        return first
    ranks = {rank for finding in tied for rank in finding.ranks} if all(finding.ranks for finding in tied) else ()
    return replace(first, rank=None, ranks=tuple(sorted(ranks)))
