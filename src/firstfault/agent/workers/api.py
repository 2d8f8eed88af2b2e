"""What the agent asks of a job's ranks, however they came to run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

from firstfault.agent.context import Context, Listener
from firstfault.agent.worker_group import Worker, WorkerGroup
from firstfault.cluster.messages import Decision
from firstfault.launchers.spec import Placement
from firstfault.process import children
from firstfault.process.handle import ProcessHandle


class Workers(Listener, ABC):
    """For the main thread only."""

    mode: str
    command: tuple[str, ...]
    ours_to_stop = False  # when they can no longer succeed; if not, that is left to whoever started them

    def __init__(self, context: Context) -> None:
        self._context = context
        self.group = WorkerGroup(context, 0, None)  # of the current attempt
        self.under_way: Callable[[WorkerGroup], None] = lambda _: None  # hears of each new group once it runs

    @abstractmethod
    def start(self, attempt: int, placement: Placement | None) -> None: ...

    @abstractmethod
    def finished(self) -> bool:
        """Whether there is nothing more to wait for. After a failure, the group has a reason to stop."""

    @abstractmethod
    def running(self) -> Sequence[ProcessHandle]:
        """Those that a stop signals, and waits for."""

    @abstractmethod
    def terminate(self, number: int, why: str) -> float:
        """Returns the seconds that they get beyond the shutdown timeout."""

    @abstractmethod
    def end(self, ok: bool) -> bool:
        """Complete the attempt's record. Returns whether it succeeded after all."""

    def processes(self) -> Sequence[int]:
        """All that belong to the job here."""
        return children.remaining()

    def leftovers(self) -> Iterable[ProcessHandle]:
        """What is stopped after a failure, besides the ranks."""
        return children.handles(children.remaining())

    def stop_lingering(self, worker: Worker) -> None:
        self.group.must_stop("rank-lingers")

    def close(self, failure: Decision | None) -> int:
        """The job is over. Returns the exit code."""
        return failure.code if failure else 0

    def part(self, failure: Decision | None) -> None:
        """After our last words."""
