"""The verdict. These types are the public JSON, so fields may be added but never renamed or removed."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

Status = Literal["failed", "ok", "inconclusive"]
Confidence = Literal["confirmed", "likely", "possible"]
Scope = Literal["local", "peer-lost", "peer-timeout", "external", "report", "sign"]
Fate = Literal["fatal", "survived", "unknown"]
Basis = Literal["observed", "stated", "inferred"]
GroundName = Literal["match", "fatality", "attribution", "uniqueness"]
Standing = Literal["first", "rival", "root", "effect", "aside"]


class Location(Struct, frozen=True):
    """The innermost frame in the user's own code."""

    file: str
    line: int
    function: str


class Evidence(Struct, frozen=True):
    """One line as it was found, or one reading of ours. A long line is cut around the match."""

    source: str
    line: int | None
    text: str


class Cause(Struct, frozen=True, kw_only=True):
    """A fault: what it was, where, how sure we are and what to do."""

    id: str
    family: str
    confidence: Confidence
    rank: int | None = None
    host: str | None = None
    summary: str  # one sentence that names the rank where it is known
    fixes: tuple[str, ...] = ()
    retry: bool = False  # may the same job succeed if it is simply started again?
    location: Location | None = None
    evidence: tuple[Evidence, ...] = ()
    details: tuple[str, ...] = ()  # short paragraphs that explain the summary
    ranks: tuple[int, ...] = ()  # every rank that had this same fault
    time: float | None = None  # seconds since the epoch
    exit_code: int | None = None  # the culprit's own, 128 + N for signal N
    step: int | None = None  # the optimizer step that was under way, counted from 1 in this attempt


class Consequence(Struct, frozen=True, kw_only=True):
    """An error that looks like a cause but only followed from it."""

    id: str
    ranks: tuple[int, ...] = ()
    summary: str
    evidence: tuple[Evidence, ...] = ()


class Attempt(Struct, frozen=True, kw_only=True):
    """One start of a job that was started several times."""

    number: int
    status: Status
    cause: Cause | None = None


class Reason(Struct, frozen=True):
    """A rule of the judge that applied."""

    rule: str  # such as `peer-lost`
    text: str  # what it says, in one sentence


class Observation(Struct, frozen=True, kw_only=True):
    """One error, or the same error on several ranks, and what the judge made of it."""

    number: int  # from 1
    id: str
    title: str
    ranks: tuple[int, ...] = ()
    count: int = 1  # of the errors that it stands for
    evidence: Evidence | None = None
    scope: Scope
    fate: Fate
    basis: Basis
    because: Reason  # for the fate
    standing: (
        Standing  # a `root` is unexplained, but came later or is another job's; an `aside` is survived, or a mere sign
    )


class Link(Struct, frozen=True):
    """One observation led to another."""

    cause: int
    effect: int
    because: Reason


class Ground(Struct, frozen=True):
    """One of the four things that confidence is the least of."""

    name: GroundName
    confidence: Confidence
    because: Reason


class Reasoning(Struct, frozen=True, kw_only=True):
    """How the judge came to its verdict on the attempt that the verdict is about."""

    observations: tuple[Observation, ...] = ()  # causes before their effects
    links: tuple[Link, ...] = ()
    grounds: tuple[Ground, ...] = ()  # empty unless there is a cause
    status: Reason  # why the attempt counts as failed, ok or inconclusive
    left_out: int = 0  # observations beyond those listed


class TimeSpent(Struct, frozen=True, kw_only=True):
    """Seconds, which add up to the wall time."""

    kept: float = 0.0  # in steps that were kept
    startup: float = 0.0  # before the first step
    compiling: float = 0.0  # after the first step
    loader: float = 0.0
    saves: float = 0.0
    stalls: float = 0.0
    restarts: float = 0.0  # from a failed attempt's last step to the next attempt's first
    repeated: float = 0.0  # in steps that no checkpoint kept, whether or not they have been made again yet
    unknown: float = 0.0  # in steps that may have been kept or repeated
    other: float = 0.0  # long pauses between steps, as for an evaluation, and the time after the last step


class Goodput(Struct, frozen=True, kw_only=True):
    """Where a run's wall time went, over all its attempts."""

    share: float  # `seconds.kept` of `wall`; the least that it can be, if some seconds are `unknown`
    wall: float
    seconds: TimeSpent
    repeated_steps: int = 0
    on_device: bool = False  # the CPU ran ahead of a GPU, which may have been busy while it waited for the loader


class Verdict(Struct, frozen=True, kw_only=True):
    """How the last attempt of a job ended, and its first fault if it failed."""

    schema: int = 1
    status: Status
    cause: Cause | None = None
    alternatives: tuple[Cause, ...] = ()  # other readings of the same evidence
    consequences: tuple[Consequence, ...] = ()
    other_failures: tuple[Cause, ...] = ()  # independent faults, or other jobs in the same input
    attempts: tuple[Attempt, ...] = ()  # empty unless there were several
    notes: tuple[str, ...] = ()  # what could not be read, and advice that belongs to no one cause
    findings: tuple[Cause, ...] = ()  # what is wrong with the training although no process died of it, worst first
    goodput: Goodput | None = None  # of a run folder whose job made steps
    reasoning: Reasoning | None = None  # only when asked for
