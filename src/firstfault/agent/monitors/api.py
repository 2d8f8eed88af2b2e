"""What a monitor may know of a running attempt, and may do about it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from firstfault.agent.options import Options
from firstfault.cluster.api import Coordinator
from firstfault.events.base import Event
from firstfault.events.job import StopReason
from firstfault.events.machine import Sample
from firstfault.events.training import Finding, Reading, Steps
from firstfault.events.witnessed import Answer, Group


class Rank(Struct, frozen=True, kw_only=True):
    """A rank on this node, as of now."""

    rank: int
    local_rank: int
    pid: int
    thread: int | None = None  # the one that stands for its main thread, as under Ray Train
    alive: bool = True
    code: int | None = None
    joined: bool = False  # it has set up its process group
    leaving: bool = False  # its main thread has ended
    raised: bool = False  # to the top, and the process lives on
    last_counts: tuple[Group, ...] = ()  # as it destroyed its process groups, or its main thread ended
    output_at: float | None = None  # time.monotonic() of its last output; under `watch`, of the command's
    last_output: str = ""  # its last line, if that was asked for, since masking it takes time; untrusted


class Live(Protocol):
    """Safe to call from any thread."""

    @property
    def options(self) -> Options: ...

    @property
    def folder(self) -> str | None:
        """This node's part of the run folder, if one could be made."""

    @property
    def world_size(self) -> int | None: ...

    @property
    def coordinator(self) -> Coordinator: ...

    @property
    def stopping(self) -> bool:
        """Whether it has been decided that the attempt must end."""

    @property
    def stranded(self) -> bool:
        """Whether the ranks here go on although another node has failed for good."""

    def ranks(self, *, with_output: bool = False) -> Sequence[Rank]:
        """Under `watch` this grows as ranks are found; a command with none stands as rank 0."""

    def samples(self) -> Sequence[Sample]:
        """This attempt's samples on this node, oldest first: the recent ones all, the older ones thinned."""

    def clocks(self) -> Mapping[int, Steps]:
        """The step clock of each rank here that has begun to train, with its curves since this attempt began."""

    def history(self) -> Sequence[Event]:
        """This node's events so far, of all attempts, without samples and output."""

    def take_readings(self) -> Sequence[Reading]:
        """Those that the witnesses here have sent since the last call. For the training monitor alone."""

    def earlier_events(self) -> Sequence[Event]:
        """Of the attempts before this one, with those that other nodes have reported."""

    def probe(self, pids: Collection[int], timeout: float, *, entries: bool = False) -> dict[int, Answer]:
        """Ask the witnesses in these processes. One that cannot answer in time is left out."""

    def record(self, event: Event) -> None:
        """Keep an event, filling in its host, time and attempt. Never blocks or raises."""

    def publish(self, name: str, content: bytes) -> None:
        """Replace a small file in `folder`. Never blocks or raises."""

    def notify(self, text: str) -> None:
        """Print `firstfault: text` among the job's output."""

    def show_finding(self, finding: Finding, *, relayed: bool) -> None:
        """Print it, unless it is `relayed` by a node that shares our console. Never raises."""

    def stop_on(self, finding: Finding) -> None:
        """End the job for good. That is its cause, unless another fault has ended the attempt already."""

    def stop(self, reason: StopReason) -> None:
        """End the attempt."""

    def stop_lingering(self, rank: int) -> None:
        """That rank has raised, does no work, and keeps the others waiting."""


class Monitor:
    """Made for one attempt with its `Live`, and run on a thread of its own. If it raises, it is dropped."""

    def start(self) -> None:
        """Called first. The ranks may be starting already, so nothing waits for it."""

    def tick(self) -> float:
        """Look once, and return the seconds until the next look."""
        raise NotImplementedError

    def collect(self) -> None:
        """The attempt is about to be stopped: record what will be gone afterwards, within a second or so."""

    def finish(self) -> None:
        """Every rank has ended: record the last readings."""
