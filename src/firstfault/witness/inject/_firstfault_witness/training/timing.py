"""Finds where the time of a step goes, and tells the launcher for one run of whole steps after another.

The training thread only notes its totals as a step ends. The rest is done on the witness's own thread.
"""

from __future__ import annotations

from _thread import allocate_lock
from sys import _getframe
from time import monotonic, thread_time

from _firstfault_witness import identity, link, listener, procfs, stacks, transfers
from _firstfault_witness.training import clock, compiles, device_time, hooks, loaders, models, profiler
from _firstfault_witness.training.compiles import Recompiled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType
    from typing import Any

    from _firstfault_witness.training.framework import Framework

_SHORTEST, _LONGEST = 0.5, 120.0  # seconds of a window, which grows with the job
_GROWTH = 32
_QUICK_FOR = 20.0  # seconds, in which a short job needs every look
_LOOKS, _RAREST = 100, 0.7  # a longer job needs fewer looks a second, down to one in so many seconds
_WEIGHT = 1.0  # the most seconds that one look stands for; a longer gap may be a pause of the whole process
_SUSPECT = 0.15  # of the time in waits, above which each step is timed on the GPU
_PLACES = 8
_KEPT = 512


class _Totals:
    """As a step ended."""

    def __init__(self) -> None:
        now = clock.state
        self.step, self.at, self.backwards, self.spent = now.steps, now.ticked_at, now.backwards, now.spent.copy()
        self.epoch = now.began, now.thread  # totals from different ones cannot be compared
        self.cpu, self.transfers = thread_time(), transfers.made
        self.batches, self.probed = now.batches, device_time.state.totals
        self.spent["compile"], self.recompiles = Recompiled.seconds, Recompiled.steps


class _Looks:
    def __init__(self) -> None:
        self.count = 0
        self.blocked = 0.0
        self.seconds: dict[tuple[str, profiler.Lines], float] = {}

    def add(self, activity: str, lines: profiler.Lines, seconds: float) -> None:
        key = activity, lines if len(self.seconds) < _KEPT else ()
        self.seconds[key] = self.seconds.get(key, 0.0) + seconds

    def take_over(self, other: _Looks) -> None:
        self.count, self.blocked = self.count + other.count, self.blocked + other.blocked
        for (activity, lines), seconds in other.seconds.items():
            self.add(activity, lines, seconds)


class _State:
    def __init__(self) -> None:
        self.start: _Totals | None = None  # of the window
        self.latest: _Totals | None = None
        self.counted: _Totals | None = None  # the latest whose looks are in the window
        self.window = _Looks()
        self.step = _Looks()  # the one under way, which may never end: what follows the last step is not training
        self.began = self.looked_at = 0.0
        self.native_id = 0
        self.loop: set[CodeType] = set()
        self.role = ""
        self.replicas: int | None = None
        self.wants_role = self.wants_totals = True
        self.busy = allocate_lock()


_state = _State()


def watch_torch(torch: Any) -> None:
    compiles.watch_torch()
    _watch(lambda optimizer: device_time.of_torch(torch, optimizer))


def watch_paddle(paddle: Any) -> None:
    compiles.watch_paddle()
    _watch(lambda optimizer: device_time.of_paddle(paddle, optimizer))


def _watch(marker: device_time.Marker) -> None:
    if hooks.wanted("slow"):
        device_time.markers.append(marker)
        clock.at_tick.add(_tick, can_wait=True)
        clock.at_backward.add(_backward, can_wait=True)
        clock.at_glance.add(_glance)
        clock.at_exit.add(_finish)
        clock.at_fork.add(_forget)


def _tick(_: bool) -> None:
    """Once after each look is enough, and a short step is spared the cost."""
    if not _state.wants_totals:
        return
    before, totals = _state.latest, _Totals()
    if before is None or before.epoch != totals.epoch:
        _state.native_id, _state.start = procfs.thread_id(), totals
        _state.began = _state.looked_at = totals.at
        _state.window, _state.step = _Looks(), _Looks()
    _state.latest, _state.wants_totals = totals, False


def _backward(framework: Framework, _: object) -> None:
    """Unless they are replicas, ranks that begin their backward pass at different lines have different roles."""
    if not _state.wants_role:
        return
    _state.wants_role = False
    if _runs_ahead():
        device_time.watch()
    stack = profiler.walk(_getframe(1))
    loop = {code for part, code, _, _ in stack if part == "script"}
    if (not _state.loop or not loop <= _state.loop) and len(_state.loop) < _KEPT:
        _state.loop |= loop
        _state.role = "".join([f"{code.co_name}:{line}" for code, line in profiler.lines(stack)[-1:]])
        groups = [framework.members(wrapper) for wrapper, _ in models.wrappers()[:1]]
        _state.replicas = next((min(group) for group in groups if group and len(group) > 1), None)


def _runs_ahead() -> bool:
    return clock.state.on_device or "ccl" in identity.backend()


def _glance() -> None:
    now = monotonic()
    listener.hurried = _state.latest is not None and now - _state.began < _QUICK_FOR
    if _state.latest is None or now - _state.looked_at < min((now - _state.began) / _LOOKS, _RAREST):
        return
    seconds, _state.looked_at = min(now - _state.looked_at, _WEIGHT), now
    _close(min(max(_SHORTEST, (now - _state.began) / _GROWTH), _LONGEST))
    seen = profiler.look(clock.state.thread, _state.native_id, _state.loop)
    if seen is not None:
        activity, asleep, lines = seen
        _state.step.add(activity, lines, seconds)
        _state.step.count += 1
        _state.step.blocked += seconds if asleep and activity != "wait" else 0.0
    _state.wants_totals = True


def _finish() -> None:
    _close(0.0)


def _close(length: float) -> None:
    """Ends the window at the latest step, if it is that long by then."""
    start, end = _state.start, _state.latest
    if start is None or end is None or not _state.busy.acquire(False):
        return
    try:
        if end is not _state.counted:
            _state.window.take_over(_state.step)
            _state.step, _state.counted = _Looks(), end
        if end.at - start.at > length and start.epoch == end.epoch:
            looks, _state.window, _state.start = _state.window, _Looks(), end
            if clock.state.has_optimizer or end.backwards > start.backwards:  # or else it only reads or predicts
                link.send("timing", _reading(start, end, looks))
            _state.wants_role = True
            waits = sum(end.spent.values())
            lately = (waits - sum(start.spent.values())) / (end.at - start.at)
            device_time.state.eager = max(lately, waits / (end.at - _state.began)) > _SUSPECT
    finally:
        _state.busy.release()


def _reading(start: _Totals, end: _Totals, looks: _Looks) -> dict[str, Any]:
    spent = {kind: round(seconds - start.spent.get(kind, 0.0), 4) for kind, seconds in end.spent.items()}
    seen: dict[str, float] = {}
    for (activity, _), seconds in looks.seconds.items():
        seen[activity] = round(seen.get(activity, 0.0) + seconds, 4)
    places = sorted([item for item in looks.seconds.items() if item[0][1]], key=lambda item: -item[1])[:_PLACES]
    recompiles = end.recompiles - start.recompiles
    if recompiles:
        places.append((("compile", Recompiled.lines), spent["compile"]))
    return {
        "first": start.step + 1,
        "steps": end.step - start.step,
        "batches": end.batches - start.batches,
        "workers": getattr(loaders.state.training, "workers", 0),
        "into_epoch": getattr(loaders.state.training, "batches", 0),
        "seconds": round(end.at - start.at, 4),
        "cpu": round(end.cpu - start.cpu, 4),
        "spent": spent,
        "looks": looks.count,
        "seen": seen,
        "blocked": round(looks.blocked, 4),
        "places": [_place(activity, lines, seconds) for (activity, lines), seconds in places],
        "recompiles": recompiles,
        "reason": Recompiled.reason if recompiles else "",
        "role": _state.role,
        "replicas": _state.replicas,
        "pipelined": end.transfers > start.transfers,
        "on_device": _runs_ahead(),
        "probed": {kind: _growth(start.probed.get(kind, (0.0, 0.0)), pair) for kind, pair in end.probed.items()},
    }


def _growth(before: tuple[float, float], after: tuple[float, float]) -> list[float]:
    return [round(after[0] - before[0], 5), round(after[1] - before[1], 5)]


def _place(activity: str, lines: profiler.Lines, seconds: float) -> dict[str, Any]:
    frames = [stacks.place(code.co_filename, line, code.co_name) for code, line in lines]
    return {"activity": activity, "seconds": round(seconds, 4), "frames": frames}


def _forget() -> None:
    vars(_state).update(vars(_State()))
