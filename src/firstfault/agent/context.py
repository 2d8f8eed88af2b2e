"""What the supervisor keeps from the first attempt to the last."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import TYPE_CHECKING

from firstfault import log, units
from firstfault.agent.monitors.flight import flight_environment, recorder_environment
from firstfault.agent.notices import Notices
from firstfault.agent.options import Options
from firstfault.events.base import Event
from firstfault.events.job import Signalled
from firstfault.host.processes import is_stopped
from firstfault.language import tr
from firstfault.launchers.spec import Policy, WorkerSpec
from firstfault.process import children
from firstfault.process.event_loop import EventLoop, Signals
from firstfault.process.guard import PASSED_ON
from firstfault.process.handle import ProcessHandle
from firstfault.process.output.relay import Relay
from firstfault.record.recorder import Recorder
from firstfault.witness.server import WitnessServer

if TYPE_CHECKING:
    from firstfault.agent.monitors.metrics import MetricsFile


class Listener:
    """Whoever runs the current attempt. Called on the main thread."""

    def witnessed(self, event: Event) -> None:
        """A witness reported; the event has a pid but no rank yet."""

    def reaped(self, pid: int, code: int) -> None:
        """A worker or an adopted orphan ended."""

    def pass_on(self, number: int) -> None:
        """We got a signal that is meant for the job."""


class Context:
    def __init__(self, options: Options, policy: Policy) -> None:
        self.options = options
        self.policy = policy
        self.notices = Notices(options.lang)
        self.loop = EventLoop(partial(self.notices.harmless, "supervisor"))
        self.recorder = Recorder(options.run_dir, self.notices.cannot_write)
        self.run_folder = self.recorder.part.parent if self.recorder.part else None
        self.relay = Relay(self.notices.console, self.notices.cannot_write)
        self.witnesses = WitnessServer(
            self._hear_witness, debug=options.debug, warn=self.notices.warn, checks=options.training_checks
        )
        self.metrics = self._metrics_file(options.metrics_file) if options.metrics_file else None
        self.listener = Listener()
        self._waking: set[ProcessHandle] = set()
        self.signalled: Signalled | None = None  # the first signal that ends the job
        self.warned_at: float | None = None  # when we last passed on SIGUSR1 or SIGUSR2
        self.has_findings = False  # in any attempt
        self.orphaned = False  # the launcher was killed
        self.hurried = False  # Ctrl-C was pressed twice
        self.shares_console = bool(self.recorder.header.job)  # with the other tasks of an `srun` or `mpirun`

    def listen_for_signals(self, lifeline: int, handled: Collection[int]) -> None:
        Signals(self.loop, lifeline, handled, self._hear_signal, self._hear_orphaned)

    def wake(self) -> None:
        """From any thread: have the main thread look again at what it waits for."""
        self.loop.post(lambda: None)

    def in_background(self, work: Callable[[], None], name: str) -> None:
        """On a thread, once the job is under way."""

        def start() -> None:
            with log.suppress(RuntimeError):  # the job has used up the limit on processes
                threading.Thread(target=work, name=name, daemon=True).start()

        self.loop.later(0.5, start)

    @property
    def told_to_stop(self) -> bool:
        return self.signalled is not None or self.orphaned

    def witnessed_environment(self, worker: WorkerSpec) -> dict[str, str]:
        """The worker's own, with what our witness and NCCL's Flight Recorder need."""
        environment = dict(worker.environment)
        with self.notices.harmless("witness"):
            environment |= self.witnesses.environment(worker.environment)
            if self.recorder.part:
                environment |= flight_environment(str(self.recorder.part), worker.environment)
            if self.options.hang_timeout or self.options.debug:
                environment |= recorder_environment(worker.environment)
        return environment

    def wait_until(self, done: Callable[[], object], timeout: float | None = None, poll: float | None = None) -> bool:
        """Act on whatever happens meanwhile. `poll` is for a condition whose change would not wake us."""
        deadline = None if timeout is None else time.monotonic() + timeout
        self.catch_up()
        while not done():
            left = None if deadline is None else deadline - time.monotonic()
            if left is not None and left <= 0:
                return False
            self.catch_up(min((wait for wait in (left, poll) if wait is not None), default=None))
        return True

    def catch_up(self, timeout: float | None = 0) -> None:
        self.loop.wait(timeout)
        for pid, code in children.reap():
            self.listener.reaped(pid, code)
        self._wake_side_processes()

    def hear_witnesses_out(self, timeout: float = 1.0) -> None:
        """Take in all that the witnesses have written so far."""
        self.witnesses.drain(timeout)
        self.catch_up()

    def close_record(self) -> None:
        """Nothing that the job writes from now on is recorded."""
        self.relay.close()
        self.run_folder = self.recorder.close()

    def flush_output(self, *, last: bool) -> None:
        """Wait for the output to be taken."""

        def hurried() -> bool:
            self.catch_up()
            return self.told_to_stop

        if lost := self.relay.flush(hurried, last=last):
            en = f"{units.size(lost)} of the job's output was dropped, as it could not be written"
            self.notices.say(tr(self.options.lang, en, f"作业输出中有 {units.size(lost)} 无法写出，已被丢弃"))
            if last:
                self.relay.flush(hurried, last=True)

    def _metrics_file(self, path: str) -> MetricsFile:
        from firstfault.agent.monitors.metrics import MetricsFile

        return MetricsFile(path, self.recorder, self.notices)

    def _wake_side_processes(self) -> None:
        """One that was stopped would hold the job up. Not at once: a scheduler may be about to suspend us too."""
        for side in set(children.side_processes) - self._waking:
            if is_stopped(side.pid):
                self._waking.add(side)
                self.loop.later(1.0, partial(self._wake, side))

    def _wake(self, side: ProcessHandle) -> None:
        self._waking.discard(side)
        side.send(signal.SIGCONT, "the job would wait for a stopped side process")

    def _hear_witness(self, event: Event) -> None:
        self.loop.post(partial(self._tell_listener, event))

    def _tell_listener(self, event: Event) -> None:
        with self.notices.harmless("witness"):
            self.listener.witnessed(event)

    def _hear_signal(self, event: Signalled) -> None:
        log.debug("got %s from pid %s", units.signal_name(event.signal), event.sender_pid)
        if event.signal == signal.SIGWINCH:
            self.relay.resize()
        elif event.signal in PASSED_ON:
            self.warned_at = time.monotonic()
            self.listener.pass_on(event.signal)
        elif self.signalled is None:
            self.signalled = event
        elif event.signal == signal.SIGINT:  # schedulers repeat SIGTERM, which must not cut a checkpoint short
            self.hurried = True

    def _hear_orphaned(self) -> None:
        self.orphaned = True
