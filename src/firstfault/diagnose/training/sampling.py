"""The `sampling` findings."""

from __future__ import annotations

from firstfault.diagnose.training.check import Check


class SamplingCheck(Check):
    pass
