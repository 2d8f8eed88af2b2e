"""The `resume` findings."""

from __future__ import annotations

from firstfault.diagnose.training.check import Check


class ResumeCheck(Check):
    pass
