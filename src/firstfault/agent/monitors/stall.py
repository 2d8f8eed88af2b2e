"""The monitor that notices a job standing still, says who waits for whom, and ends it only after --hang-timeout."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import partial
from math import inf

from msgspec.structs import replace

from firstfault import units
from firstfault.agent.monitors.api import Live, Monitor
from firstfault.agent.monitors.flight import Dumps
from firstfault.agent.monitors.probing import Prober
from firstfault.cluster.api import Look
from firstfault.diagnose.detectors.hang import standstill, words
from firstfault.diagnose.detectors.hang.activity import has_queued_work, is_at_a_prompt
from firstfault.diagnose.detectors.hang.calls import innermost_call
from firstfault.diagnose.detectors.hang.progress import Change, Tracker
from firstfault.diagnose.detectors.hang.ranks import Ranks
from firstfault.diagnose.detectors.hang.straggler import Straggler, Stragglers
from firstfault.events.stall import ProcessState, Resumed, Snapshot, packed
from firstfault.events.training import Finding
from firstfault.language import tr

_LOOKS_PER_THRESHOLD = 10
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 3.0
# A loop that spends nine tenths of its time on one line is seen elsewhere in one of 40 looks, 98 times in 100.
_BURST_LOOKS, _BURST_SECONDS, _BURST_PAUSE = 40, 1.5, 0.02
# Of a group's timeout. Its clock starts when a call is queued, which may be well before the job stands still.
_BEFORE_TIMEOUT = 0.4
_RAS_TIMEOUT = 12.0  # NCCL waits up to 10 s for a process that is frozen
_SUSPENDED = 5.0  # seconds late, past which we were not running ourselves, as when a scheduler suspends the job


class StallMonitor(Monitor):
    """One node watches for all. The others only look, since their ranks may be waiting for work elsewhere."""

    def __init__(self, live: Live, look: Look | None = None) -> None:
        self._live = live
        self._prober = Prober(live)
        self._look = partial(live.coordinator.survey, own=look or self._prober.look)
        self._dumps = Dumps(live.folder)
        self._tracker = Tracker()
        self._last_alive: dict[int, ProcessState] = {}
        self._silent: set[int] = set()  # ranks whose stack the last look could not read
        self._stragglers = Stragglers()
        options = live.options
        self._threshold = min(options.stall_after, options.hang_timeout or options.stall_after)
        self._pause = min(max(self._threshold / _LOOKS_PER_THRESHOLD, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        self._looked_at = time.monotonic()
        self._quiet = 0.0  # seconds since the last progress
        self._still_lately = False  # at the last look, not counting ranks that have ended since
        self._reported: float | None = None  # when the stall that we announced began
        self._stopped = False  # by us, with the evidence already recorded
        self._collected = False
        self._secured: Sequence[ProcessState] = ()  # a deep look, taken while the backend had not yet given up
        self._at_prompt = 0.0  # seconds for which a debugger has held the job since it last moved

    def start(self) -> None:
        self._looked_at = time.monotonic()

    def tick(self) -> float:
        if self._ending:
            return self._pause
        change = self._note(self._look(False))
        if not self._live.coordinator.watches_job:
            self._quiet = 0.0
            return self._pause
        if straggler := self._stragglers.update(self._tracker.states, change.moved):
            self._name(straggler)
        if debugged := self._quiet and next(filter(is_at_a_prompt, self._tracker.states.values()), None):
            self._wait_at_prompt(debugged)
        elif self._quiet and (self._must_report() or self._must_stop()):
            if states := self._confirmed(change):
                self._act(states)
        elif self._must_secure():
            self._secured = self._look(True)
            self._note(self._secured)
        return self._pause

    def collect(self) -> None:
        self._collected = True
        if not (self._stopped or self._live.coordinator.hung):
            states = self._prober.look(True) if self._was_still() else self._prober.hurried_look()
            if self._secured:
                self._record(self._secured)
            self._record([self._as_last_seen(state) for state in states])
        self._dumps.let_finish(expected=len(self._live.ranks()))
        timed_out = self._record_dumps()
        if (self._stopped or timed_out) and self._live.coordinator.watches_job:
            self._ask_nccl()

    def finish(self) -> None:
        self._record_dumps()
        if not self._collected and not any(rank.code for rank in self._live.ranks()):
            self._resume()

    @property
    def _ending(self) -> bool:
        return self._stopped or self._live.stopping

    def _say(self, text: str) -> None:
        self._live.notify(text)
        self._live.coordinator.announce(text)

    def _note(self, states: Sequence[ProcessState]) -> Change:
        now = time.monotonic()
        seconds, self._looked_at = min(now - self._looked_at, self._pause + _SUSPENDED), now
        change = self._tracker.update(states, max(seconds, self._pause))
        ranks = self._tracker.states
        silent_before, self._silent = self._silent, {one.rank for one in states if not (one.threads or one.helper)}
        for state in states:
            # A look that could not read a stack does not replace one that could, if the rank may just be dying, or
            # during a stall.
            outdates = state.threads or (self._reported is None and state.rank in silent_before)
            if not state.helper and state.state != "X" and (outdates or state.rank not in self._last_alive):
                self._last_alive[state.rank] = state
        alive = any(state.state != "X" for state in ranks.values())
        self._still_lately = not change.moved or (change.ended and self._still_lately)
        self._quiet = self._quiet + seconds if alive and not (change.moved or change.ended) else 0.0
        # A rank that fails in its wait moves too, so the job goes on only if one that stays has moved.
        if not change.ended and any(not ranks[rank].leaving for rank in change.moved):
            self._resume()
        return change

    def _wait_at_prompt(self, state: ProcessState) -> None:
        """A person is at work there, so the clock does not run."""
        before, self._at_prompt, self._quiet = self._at_prompt, self._at_prompt + self._quiet, 0.0
        if before < self._threshold <= self._at_prompt:
            lang, where = self._live.options.lang, words.place(state.frames)
            rank = f"rank {state.rank}" + (where and f" ({where})")
            self._say(tr(lang, f"{rank} is in a debugger, and the job waits", f"{rank} 停在调试器里，任务在等待"))

    def _must_secure(self) -> bool:
        """NCCL's watchdog aborts every rank, the stuck one too, and may do so before a stall is due to be told."""
        states = self._tracker.states.values()
        if not self._quiet or self._secured or self._reported is not None:
            return False
        timeouts = (group.timeout for state in states for group in state.groups if group.timeout and group.asynchronous)
        return self._quiet >= _BEFORE_TIMEOUT * min(timeouts, default=inf)

    def _must_report(self) -> bool:
        return self._reported is None and self._quiet >= self._threshold

    def _must_stop(self) -> bool:
        limit = self._live.options.hang_timeout
        return limit is not None and self._quiet >= limit and not self._starting()

    def _starting(self) -> bool:
        """Whether ranks have yet to join. A lone process that is not joining anything has no such phase."""
        witnessed = [state for state in self._tracker.states.values() if state.witnessed]
        states = [state for state in witnessed if not state.joined]
        joining = [state for state in witnessed if innermost_call(state.frames)[0] == "join"]
        # One that has destroyed its groups may join anew, unless the others still need it in the old ones.
        if any(not state.joined for state in joining) or (joining and not Ranks(witnessed, None).graph.operations):
            return True
        several = max(len(self._tracker.states), self._live.world_size or 0) > 1
        return several and any(state.state != "X" for state in states)

    def _confirmed(self, change: Change) -> Sequence[ProcessState]:
        """A deep look, or nothing if a closer look shows progress after all."""
        deadline = time.monotonic() + _BURST_SECONDS
        for _ in range(_BURST_LOOKS if change.busy else 0):
            time.sleep(_BURST_PAUSE)
            self._note(self._look(False))
            if not self._quiet:
                return ()
            if time.monotonic() > deadline:
                break
        states = self._look(True)
        self._note(states)
        return states if self._quiet and not self._ending else ()

    def _act(self, states: Sequence[ProcessState]) -> None:
        lang, stop = self._live.options.lang, self._must_stop()
        if self._reported is None:
            self._reported = time.monotonic() - self._quiet
            job = Ranks(states, self._live.world_size)
            situation, quiet = words.sentence(job, standstill.read(job), lang), units.duration(self._quiet, lang)
            if self._starting():
                text = tr(lang, f"start-up has stood still for {quiet}: ", f"启动阶段已停滞 {quiet}：")
            else:
                text = tr(lang, f"no progress for {quiet}: ", f"已有 {quiet}没有进展：")
            self._say(text + situation)
        self._record(states)
        if stop:
            self._stopped = True
            self._live.stop("hang")

    def _resume(self) -> None:
        self._secured, self._at_prompt = (), 0.0
        if self._reported is not None:
            lang = self._live.options.lang
            length, self._reported = units.duration(time.monotonic() - self._reported, lang), None
            self._live.record(Resumed())
            self._say(tr(lang, f"the job is moving again, after {length}", f"任务已恢复运行，共停滞 {length}"))

    def _name(self, straggler: Straggler) -> None:
        slow = (event for event in self._live.history() if isinstance(event, Finding) and event.family == "slow")
        if any(straggler.rank in (finding.rank, *finding.ranks) for finding in slow):
            return
        lang, rank, share = self._live.options.lang, straggler.rank, f"{straggler.share:.0%}"
        text = tr(
            lang,
            f"rank {rank} is slowing the job: the others wait for it {share} of the time",
            f"rank {rank} 在拖慢训练：其他 rank 有 {share} 的时间在等它",
        )
        where = words.place(straggler.frames)
        self._say(text + (where and tr(lang, f", mostly while it is at {where}", f"，它多数时候位于 {where}")))

    def _was_still(self) -> bool:
        """Whether the failure may be a timeout, in which case the evidence is worth some seconds."""
        return self._reported is not None or self._still_lately

    def _as_last_seen(self, state: ProcessState) -> ProcessState:
        """Under `watch`, the other launcher may kill the ranks after a timeout before we can look at them."""
        dying = state.state in ("R", "S") and state.witnessed and not state.threads
        vanished = (state.state == "X" or dying) and not (state.helper or state.leaving)
        return self._last_alive.get(state.rank, state) if vanished and self._was_still() else state

    def _record(self, states: Sequence[ProcessState]) -> None:
        stalled_for = time.monotonic() - self._reported if self._reported is not None else None
        kept = packed(replace(state, last_output="") for state in states)
        self._live.record(Snapshot(processes=kept, stalled_for=stalled_for, world_size=self._live.world_size))

    def _record_dumps(self) -> bool:
        for event in (events := self._dumps.read()):
            self._live.record(event)
        return bool(events)

    def _ask_nccl(self) -> None:
        """Only for an attempt that is lost: the query can crash a rank that is setting up a communicator."""
        states = self._tracker.states.values()
        in_a_call = (state for state in states if innermost_call(state.frames)[0] in ("join", "collective", "exchange"))
        if not all(map(has_queued_work, in_a_call)):
            return
        if any("nccl" in group.backend for state in states for group in state.groups):
            from firstfault.agent.monitors import ras

            if report := ras.ask([rank.pid for rank in self._live.ranks() if rank.alive], _RAS_TIMEOUT):
                self._live.record(report)
