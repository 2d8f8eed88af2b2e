"""The `replicas` findings."""

from __future__ import annotations

from firstfault.diagnose.training.check import Check


class ReplicasCheck(Check):
    pass
