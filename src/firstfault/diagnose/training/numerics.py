"""The `numerics` findings."""

from __future__ import annotations

from firstfault.diagnose.training.check import Check


class NumericsCheck(Check):
    pass
