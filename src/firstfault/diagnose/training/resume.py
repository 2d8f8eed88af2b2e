"""The `resume` findings: a restart that began from scratch, or without the optimizer's state."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence

from firstfault.diagnose.training import lineage
from firstfault.diagnose.training.check import Check, Standing
from firstfault.diagnose.training.lineage import OPENING, Lineage, Match, Point
from firstfault.events.base import Event
from firstfault.events.checkpoints import Loaded, Restored, Saved, TrainingState
from firstfault.events.job import Ended, Launched
from firstfault.events.training import Finding, Reading, Steps

_KEPT = 32  # readings of each kind and rank


class ResumeCheck(Check):
    def __init__(self) -> None:
        self._events: list[Event] = []
        self._counts: Counter[object] = Counter()
        self._restart: _Restart | None = None

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Loaded | Restored) or (isinstance(reading, TrainingState) and reading.after != "save"):
            self._counts[type(reading), reading.rank] += 1
            if self._counts[type(reading), reading.rank] <= _KEPT:
                self._events.append(reading)
                self._restart = None

    def findings(self, standing: Standing) -> Iterable[Finding]:
        if self._restart is None:
            self._restart = _Restart(standing.earlier, self._events)
        restart = self._restart
        clock = standing.clocks.get(restart.lineage.rank or 0)
        steps = clock.count if clock else 0
        if restart.finding and (steps >= restart.certain_at or standing.finished):
            yield restart.finding


class _Restart:
    """The start of this attempt, beside the earlier ones."""

    def __init__(self, earlier: Sequence[Event], events: Sequence[Event]) -> None:
        self._states = [event for event in events if isinstance(event, TrainingState)]
        self._earlier, self._events = _of_this_job(earlier, self._states), events
        self.lineage: Lineage = lineage.trace(self._earlier, {state.rank for state in self._states})
        own = [state for state in self._states if state.rank == self.lineage.rank]
        matches = [(state, match) for state in own if (match := self.lineage.match(state, events))]
        resumed = [(state, match) for state, match in matches if not match.point.is_root]
        self.certain_at = OPENING
        self.finding = self._without_state(resumed) if resumed else self._from_scratch(matches)

    def _from_scratch(self, matches: Sequence[tuple[TrainingState, Match]]) -> Finding | None:
        # A buffer with weights alone is most often a copy of the best ones, which never reaches a disk.
        saved = [point for point in self.lineage.points if point.save and (point.save.path or point.save.optimizer)]
        last_save = saved[-1].save if saved else None
        for state, match in matches:
            for point in reversed(saved):
                if point.save and point.save is last_save and point.root is match.point.root:
                    if not self._is_sure(state, match, point):
                        return None
                    # What came before that optimizer, such as a search for the rate, comes before the resume too.
                    self.certain_at += point.began
                    return self._scratch_finding(state, match, point, point.save)
        return None

    def _is_sure(self, state: TrainingState, match: Match, point: Point) -> bool:
        restores = lineage.applied(self._events)
        loaded = any(isinstance(event, Loaded) for event in self._events)
        if self._may_have_resumed_after(state):
            return False
        in_vain = bool(restores) and all(restore.matched == 0 for restore in restores)
        if self.lineage.unfollowed_save and not in_vain:  # the next stage may begin from it, with a new model
            lost_state = point.state.has_state and not state.has_state
            if restores or not (match.how == "same" or (lost_state and not loaded)):
                return False
        if match.how != "unrelated" or in_vain:
            return True
        # Weights drift far in a long job, so they may be those of a checkpoint that we have no digest of.
        trained = {event.attempt for event in self._earlier if isinstance(event, Steps) and event.count > 1}
        heard = {
            event.attempt for event in self._earlier if isinstance(event, TrainingState) and event.rank == state.rank
        }
        return not (loaded and self.lineage.has_gaps) and trained <= heard

    def _may_have_resumed_after(self, first: TrainingState) -> bool:
        """Whether a later load left weights that cannot be placed. torch takes a step of its own before it loads."""
        loaded_later = any(isinstance(event, Loaded) and event.step > first.step for event in self._events)
        return any(
            (state.rank, state.layout) == (first.rank, first.layout)
            and (state.after == "restore" or (loaded_later and state.step > first.step))
            and self.lineage.match(state, self._events) is None
            for state in self._states
        )

    def _scratch_finding(self, state: TrainingState, match: Match, point: Point, save: Saved) -> Finding:
        whole = bool(save.path) and (not point.state.has_state or self._optimizer_save(save) is not None)
        values = {**_checkpoint(point, save), match.how: str(len(state.digests))}
        before = {(event.path, event.frames) for event in self._earlier_loads(point)}
        loads = [event for event in self._events if isinstance(event, Loaded)]
        new = [load for load in loads if (load.path, load.frames) not in before]
        restores = [each for each in lineage.applied(self._events) if new and (each.time or 0) >= (new[0].time or 0)]
        frames = save.frames
        if not new:
            values |= {"not_read": "yes", "read_instead": next((load.path for load in loads if load.weights), "")}
        elif unmatched := next((restore for restore in restores if restore.matched == 0), None):
            values |= {"no_key": "yes", "given_key": unmatched.first_unexpected, "wanted_key": unmatched.first_missing}
            frames = unmatched.frames
        else:
            load = next((load for load in new if load.weights), new[0])
            values |= {"overwritten" if restores else "not_applied": "yes", "read": load.path}
            frames = restores[0].frames if restores else load.frames
        return Finding(
            id="resume.from-scratch",
            confidence="confirmed" if whole and match.how != "unrelated" else "likely",
            step=state.step + 1,
            values=values,
            frames=frames,
        )

    def _earlier_loads(self, point: Point) -> list[Loaded]:
        """Those that training first began with, such as of pretrained weights."""
        return [event for event in self._earlier if isinstance(event, Loaded) and event.attempt == point.root.attempt]

    def _without_state(self, resumed: Sequence[tuple[TrainingState, Match]]) -> Finding | None:
        for state, match in {state.optimizer: (state, match) for state, match in resumed}.values():
            point, save = match.point, match.point.save
            if not (save and point.state.has_state and point.state.optimizer_type == state.optimizer_type):
                continue
            state_save = self._optimizer_save(save)
            if save.step > point.state.step and not (state_save or self._is_routine(save)):
                continue  # it ended a stage, perhaps, and the next has an optimizer of its own
            twins = {
                other.rank: other for other in self._states if _kind(other) == _kind(state) and other.step >= state.step
            }
            empty = sorted(rank or 0 for rank, other in twins.items() if not other.has_state)
            if empty:
                self.certain_at += state.step
                return self._state_finding(state, match, save, state_save, empty if len(empty) < len(twins) else [])
        return None

    def _state_finding(
        self, state: TrainingState, match: Match, save: Saved, state_save: Saved | None, ranks: Sequence[int]
    ) -> Finding:
        values = {**_checkpoint(match.point, save), "optimizer": state.optimizer_type}
        own = [event for event in self._events if not ranks or event.rank in ranks]
        # accelerate restores each optimizer from itself, so a restore alone shows nothing.
        read = any(isinstance(event, Loaded) and event.optimizer for event in own)
        restores = [event for event in own if read and isinstance(event, Restored) and event.part == "optimizer"]
        frames = next((restore.frames for restore in lineage.applied(self._events)), state.frames)
        if ranks and not restores:
            values["some_ranks"] = "yes"
        elif restores:
            values["replaced"], frames = "yes", restores[-1].frames
        elif state_save:
            values |= {"not_loaded": "yes", "state_path": state_save.path}
        else:
            values["not_saved"], frames = "yes", save.frames
        return Finding(
            id="resume.optimizer-state-lost",
            confidence="confirmed" if match.how == "same" else "likely",
            rank=ranks[0] if len(ranks) == 1 else None,
            ranks=tuple(ranks),
            step=state.step + 1,
            values=values,
            frames=frames,
        )

    def _optimizer_save(self, save: Saved) -> Saved | None:
        """The one of that step which holds an optimizer's state."""
        saves = (event for event in reversed(self._earlier) if isinstance(event, Saved) and event.optimizer)
        return next((other for other in saves if (other.attempt, other.step) == (save.attempt, save.step)), None)

    def _is_routine(self, save: Saved) -> bool:
        """Whether training has gone on after a save from the same line."""
        return any(point.save and point.save.frames == save.frames for point in self.lineage.points)


def _of_this_job(earlier: Sequence[Event], states: Sequence[TrainingState]) -> Sequence[Event]:
    """A command that is watched may run several jobs in turn. A success ends one, and so do other arguments."""
    if not any(isinstance(event, Launched) and event.mode == "watch" for event in earlier):
        return earlier
    arguments = {state.rank: state.arguments for state in states}
    ends = [event for event in earlier if isinstance(event, Ended)]
    over = {ended.attempt for ended in ends} - {ended.attempt for ended in ends if not ended.ok}
    starts = (event for event in earlier if isinstance(event, TrainingState) and event.after == "start")
    over |= {state.attempt for state in starts if arguments.get(state.rank, state.arguments) != state.arguments}
    last = max(over, default=-math.inf)
    return [event for event in earlier if event.attempt > last]


def _kind(state: TrainingState) -> tuple[int, str, int]:
    """Equal for the optimizers of data-parallel ranks."""
    return state.optimizer, state.optimizer_type, state.layout


def _checkpoint(point: Point, save: Saved) -> dict[str, str]:
    steps = point.steps - max(0, point.state.step - save.step)
    return {"path": save.path, "saved_step": str(steps)}
