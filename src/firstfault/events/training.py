"""How the training goes: the step clock, and what the training checks have found."""

from __future__ import annotations

import time
from typing import Literal

from msgspec.structs import replace

from firstfault.events.base import Event, Frame

FINDING_FAMILIES = ("numerics", "replicas", "optimizer", "resume", "sampling", "slow")  # worst first

Curve = tuple[tuple[int, float], ...]  # a step, and the mean over the steps since the point before


class Reading(Event, frozen=True, kw_only=True):
    """What a witness tells the training checks. Not stored unless its class says so, and any one may be lost."""


class Steps(Reading, frozen=True, kw_only=True):
    """One rank's step clock. The totals are since its start; the curves hold only what is new. Stored."""

    count: int = 0  # steps that have ended; the one under way is the next
    began: float | None = None  # when the first step ended, since that one is mostly start-up
    latest: float | None = None  # when the latest one ended
    spent: dict[str, float] = {}  # seconds of the training thread since `began`: loader, save and compile
    unfinished: dict[str, float] = {}  # the part of `spent` that came after `latest`
    paused: float = 0.0  # seconds by which a few steps were far longer than the others, beyond `spent`
    on_device: bool = False  # the CPU runs ahead, so its waits need not be the accelerator's
    seconds: Curve = ()  # of a step
    loader_waits: Curve = ()  # seconds in a step
    losses: Curve = ()  # those that are finite
    rates: Curve = ()

    def advanced_to(self, count: int) -> Steps:
        """With a later count. The new steps are taken to have been as long as the others."""
        latest = self.latest
        if self.began and latest and self.count > 1:
            latest = min(time.time(), latest + (latest - self.began) / (self.count - 1) * (count - self.count))
        totals = Steps(began=self.began, spent=self.spent, paused=self.paused, on_device=self.on_device)
        return replace(totals, count=count, latest=latest)


class ClockStopped(Reading, frozen=True, kw_only=True):
    """From the launcher: the script of this rank has gone on from that pid to another Python. Stored."""

    failed: bool = False


class Finding(Event, frozen=True, kw_only=True):
    """Something is wrong with the training. `rank` is its origin, if that is a single rank.

    A later one with the same id and subject brings an earlier one up to date.
    """

    id: str  # in the catalogue, whose templates take the values
    subject: str = ""  # sets apart findings of one id that need a fix each, such as those of two loaders
    confidence: Literal["confirmed", "likely"] = "confirmed"
    ranks: tuple[int, ...] = ()  # those that the summary speaks of; none for the whole job
    step: int | None = None
    values: dict[str, str] = {}  # names and numbers, in no language
    frames: tuple[Frame, ...] = ()  # a stack that holds the user's line, outermost first

    @property
    def family(self) -> str:
        return self.id.partition(".")[0]
