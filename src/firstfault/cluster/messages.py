"""All that nodes tell each other. Whatever is read from a store is checked against these types."""

from __future__ import annotations

from typing import Annotated, Literal

from msgspec import Meta, Struct

from firstfault.events.job import StopReason
from firstfault.events.stall import ProcessState
from firstfault.events.training import Finding
from firstfault.language import Lang
from firstfault.verdict import Verdict

# Addresses end up in the workers' environment, so they can hold nothing but an address.
Address = Annotated[str, Meta(pattern=r"\A[\w.:%-]{0,255}\Z")]
Name = Annotated[str, Meta(max_length=300)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Count = Annotated[int, Meta(ge=0, le=1 << 20)]
NextAction = Literal["end", "restart", "regroup"]
Activity = Literal["idle", "waiting", "working"]  # of several ranks, the last that holds for any


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A launcher, as it introduces itself for one attempt."""

    part: Name = ""  # of the run folder; no two launchers have the same
    host: Name = ""
    address: Address = ""
    rank: Count | None = None  # the node rank that it asks for
    workers: Count = 0
    servers: Count = 0
    ports: tuple[Port, ...] = ()  # one for a store, then one for each worker and each server that needs one
    presence: Port = 0  # at which it listens for as long as it lives
    hosts_store: bool = False  # the one that the nodes talk through
    store_port: Port = 0  # to which that store moves, if rank 0 needs the one that they met at
    size: tuple[Count, Count] = (1, 1)  # of the job, in nodes, as it was told
    script: Name = ""  # a digest of it
    step: Name = ""  # of the scheduler, if that started it as one of several tasks
    attempt: Count = 0
    restarts: Count = 0
    job: Name = ""  # the name that the launchers agreed on, once they have


class NodeState(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A node's heartbeat. Where a leader's differs in meaning, it speaks for the whole job."""

    time: float = 0.0  # when it was written
    posts: dict[str, int] = {}  # the version of each
    succeeded: bool = False  # all its ranks have
    over: bool = False  # the job has succeeded
    stop: StopReason | None = None
    collected: bool = False  # it has its evidence; from the leader, all have, so the ranks may be signalled
    left: bool = False  # it takes no further part in this attempt
    look: int = 0  # the number of the leader's latest request for stacks
    deep: bool = False
    lingering: bool = False  # a rank has raised and lives on
    activity: Activity | None = None  # told only while a rank lingers somewhere
    trains: bool = False  # it will post its last `Observations`, or as the leader its last `Findings`
    taken: dict[int, int] = {}  # how many readings the leader has of each node that forwards them


class Observations(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """From a follower: its readings, and its own findings where those do not stand for them."""

    first: int = 0  # the number of the first of these readings; the leader has those before
    readings: tuple[str, ...] = ()  # each as JSON
    until: float | None = None  # the time up to which it has sent all readings; None if no more will come
    findings: tuple[Finding, ...] = ()
    last: bool = False


class Findings(Struct, frozen=True):
    """From the leader: those of the whole job."""

    findings: tuple[Finding, ...] = ()
    last: bool = False


class StackReply(Struct, frozen=True):
    look: int
    states: tuple[ProcessState, ...]  # packed


class Report(Struct, frozen=True):
    part: Name
    events: str = ""  # lines of JSON, on the job's clock
    leaving: bool = False  # its launcher was told to stop


class Decision(Struct, frozen=True, kw_only=True):
    action: NextAction
    notice: str = ""  # why
    reports: tuple[Report, ...] = ()  # those that bear on the verdict
    verdict: Verdict | None = None
    lang: Lang = "en"
    code: Annotated[int, Meta(ge=1, le=255)] = 1
    dismissed: int | None = None  # the node that takes no part in the next attempt
