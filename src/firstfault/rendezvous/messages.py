"""All that launchers say to each other. Each message is one line of JSON, checked against these types."""

from __future__ import annotations

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from firstfault.events.cluster import RendezvousFailed
from firstfault.events.job import StopReason
from firstfault.events.stall import ProcessState
from firstfault.events.status import NodeStatus
from firstfault.language import Lang
from firstfault.record.codec import json_line
from firstfault.verdict import Verdict

PROTOCOL = 2

# Addresses end up in the workers' environment, so they can hold nothing but an address.
Address = Annotated[str, Meta(pattern=r"\A[\w.:%-]{0,255}\Z")]
Name = Annotated[str, Meta(max_length=300)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Count = Annotated[int, Meta(ge=0, le=1 << 20)]
Sequel = Literal["end", "restart", "regroup"]


class Node(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A launcher, as it introduces itself for one attempt."""

    part: Name = ""  # of the run folder; no two launchers have the same
    host: Name = ""
    address: Address = ""  # if the user gave none, the leader fills in the one that it sees
    rank: Count | None = None  # the node rank that it asks for
    workers: Count = 0
    servers: Count = 0
    ports: tuple[Port, ...] = ()  # one for a store, then one for each worker and each server that needs one
    size: tuple[Count, Count] = (1, 1)  # of the job, in nodes, as it was told
    attempt: Count = 0
    restarts: Count = 0
    job: Name = ""  # the name that the launchers agreed on, once they have


class Door(Struct, frozen=True):
    """Where a leader listens."""

    addresses: tuple[Address, ...]
    ports: tuple[Port, ...]


class Message(Struct, frozen=True, omit_defaults=True, tag_field="firstfault", tag=str.lower):
    pass


class Ping(Message, frozen=True):
    mark: float
    heard: int  # messages so far


class Pong(Message, frozen=True):
    mark: float
    time: float
    heard: int


class WayBack(Message, frozen=True):
    """Where to dial, and what to say there, if this connection breaks."""

    port: Port
    key: Name


class Resume(Message, frozen=True):
    key: Name
    heard: int


class Greeting(Message, frozen=True):
    """The leader speaks first, so that we never write to a stranger's port."""

    protocol: int


class Join(Message, frozen=True):
    token: str
    node: Node


class Waiting(Message, frozen=True):
    state: RendezvousFailed
    final: bool = False  # the leader has given up


class Standby(Message, frozen=True):
    """The job is full; wait for a place."""


class Roster(Message, frozen=True):
    nodes: tuple[Node, ...]  # by node rank
    leader: Count


class Look(Message, frozen=True):
    number: int
    deep: bool


class Seen(Message, frozen=True):
    number: int
    states: tuple[ProcessState, ...]  # packed


class Statuses(Message, frozen=True):
    nodes: tuple[NodeStatus, ...]


class Say(Message, frozen=True):
    text: str


class Idle(Message, frozen=True):
    """All of this node's ranks have succeeded."""


class Over(Message, frozen=True):
    """The job has succeeded; nobody waits for anybody any more."""


class Stop(Message, frozen=True):
    reason: StopReason


class Collected(Message, frozen=True):
    """To the leader: this node has its evidence. From it: all have, so the ranks may be signalled."""


class Report(Message, frozen=True):
    part: Name
    events: str  # lines of JSON, on the job's clock
    leaving: bool = False  # its launcher was told to stop


class Decision(Message, frozen=True, kw_only=True):
    sequel: Sequel
    reports: tuple[Report, ...] = ()  # those that bear on the verdict
    verdict: Verdict | None = None
    lang: Lang = "en"
    code: Annotated[int, Meta(ge=1, le=255)] = 1
    dismissed: int | None = None  # the node that takes no part in the sequel


def encode(message: Message) -> bytes:
    return json_line(message)


_DECODER = msgspec.json.Decoder(
    Ping | Pong | WayBack | Resume | Greeting | Join | Waiting | Standby | Roster
    | Look | Seen | Statuses | Say | Idle | Over | Stop | Collected | Report | Decision
)  # fmt: skip


def decode(line: bytes) -> Message | None:
    try:
        message: Message = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return message
