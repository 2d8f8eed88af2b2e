"""Whether gradients are cleared when they should be: once between two steps, before the first backward pass.

The gradients of a few parameters are read after one step, and again as each backward pass begins until the next.
"""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from math import isfinite
from sys import _getframe

from _firstfault_witness.training import clock, hooks, inspection, readback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

    from _firstfault_witness.training.framework import Framework
    from _firstfault_witness.training.inspection import Followed, Inspection
    from _firstfault_witness.training.readback import Values

_PROBES = 8
_MOST_PASSES = 256


class _Window:
    """From the end of one step to the start of the next."""

    def __init__(self, followed: Followed, places: list[tuple[int, int]]) -> None:
        self.followed = followed
        self.places = places  # of the probes among the optimizer's groups
        self.addresses: dict[int, int] = {}  # of their gradients after the step, by the parameter's id
        self.keys: list[int] = []
        self.digests: list[list[float | None]] = []  # after the step, and then at each backward pass; 0 if cleared
        self.sites: set[int] = set()
        self.batches: list[int] = []  # how many had been asked for, at each backward pass
        self.frames: list[dict[str, Any]] = []
        self.steps = clock.state.steps
        self.begun = inspection.steps_begun()
        self.shared = False  # another optimizer has stepped meanwhile, or a scaler has skipped a step
        self.hidden = False  # the gradients are added up where we do not look


class Tally:
    def __init__(self) -> None:
        self.windows = self.stale = self.discarded = self.passes = 0
        self.names: list[str] = []
        self.frames: list[dict[str, Any]] = []

    def fields(self) -> dict[str, Any]:
        return vars(self).copy()


_open: dict[int, _Window] = {}


def start() -> None:
    inspection.step_ends.add(_step_ends)
    inspection.inspecting.add(_inspecting)
    inspection.backward_begins.add(_backward)


def tally_of(followed: Followed) -> Tally:
    tally: Tally = followed.notes.setdefault("clearing", Tally())
    return tally


def _step_ends(framework: Framework, followed: Followed, optimizer: Any) -> None:
    _open.pop(followed.number, None)
    if followed.is_due(followed.count + 1):
        groups = framework.groups(optimizer)
        places = [(group, place) for group, tensors in enumerate(groups) for place in range(len(tensors))]
        fed = [
            (group, place)
            for group, place in inspection.spread(places, 8 * _PROBES)
            if _gradient(framework, groups[group][place]) is not None
        ]
        window = _open[followed.number] = _Window(followed, inspection.spread(fed, _PROBES))
        probes = [groups[group][place] for group, place in window.places]
        window.keys = [id(probe) for probe in probes]
        window.hidden = any(map(framework.accumulates_elsewhere, probes))
        window.addresses = {id(probe): framework.address(framework.gradient(probe)) for probe in probes}
        _read(framework, window, optimizer)


def _gradient(framework: Framework, parameter: Any) -> Any:
    return framework.gradient(parameter) if framework.describe(parameter) else None


def _backward(framework: Framework, _: object) -> None:
    for number, window in list(_open.items()) if _open else ():
        optimizer = window.followed.optimizer()
        if optimizer is None or len(window.batches) >= _MOST_PASSES:
            del _open[number]
            continue
        window.frames = window.frames or hooks.here()
        window.sites.add(_site())
        window.batches.append(clock.state.batches)
        _read(framework, window, optimizer)


def _site() -> int:
    lines = []
    frame: FrameType | None = _getframe()
    while frame is not None:
        lines.append((id(frame.f_code), frame.f_lineno))
        frame = frame.f_back
    return hash(tuple(lines))


def _read(framework: Framework, window: _Window, optimizer: Any) -> None:
    groups = framework.groups(optimizer)
    present = [
        groups[group][place] if group < len(groups) and place < len(groups[group]) else None
        for group, place in window.places
    ]
    gradients = [framework.gradient(one) if id(one) == key else None for one, key in zip(present, window.keys)]
    readback.read(framework, gradients, partial(_note, window, [gradient is None for gradient in gradients]))


def _note(window: _Window, cleared: list[bool], values: Values) -> None:
    window.digests.append([0.0 if gone else inspection.digest(one) for gone, one in zip(cleared, values)])


def _inspecting(framework: Framework, seen: Inspection) -> None:
    window = _open.pop(seen.followed.number, None)
    if window is None or not window.batches:
        return
    # A gradient that the script assigns is a new tensor; one that backward adds to stays where it is.
    kept = {
        item.key
        for item in seen.held
        if item.key in window.addresses and item.member is not None and item.has_gradient
        if framework.address(framework.gradient(item.tensor)) == window.addresses[item.key]
    }
    window.shared = inspection.steps_begun() > window.begun + 1 or clock.state.steps > window.steps + 1
    seen.when_read.add(partial(_judge, seen, window, kept))


def _judge(seen: Inspection, window: _Window, kept: set[int]) -> None:
    if len(window.digests) != len(window.batches) + 1:
        return
    items = {item.key: item for item in seen.held if item.key in window.addresses}
    stale, thrown_away, telling = [], True, False
    for key, (left, *found) in zip(window.keys, zip(*window.digests)):
        item = items.get(key)
        if item is None or not left or not isfinite(left) or None in found:
            continue
        telling = True
        thrown_away &= not any(found)
        if key in kept and found[0] == left and all(found) and item.gradient not in (None, found[-1]):
            stale.append(item.name)
    if not telling:
        return
    tally = tally_of(seen.followed)
    new_batches = len(set(window.batches)) == len(window.batches) > 1
    tally.windows += 1
    if stale:
        tally.stale += 1
        tally.names, tally.frames = stale[:4] if len(stale) < len(items) else [], window.frames
    elif thrown_away and new_batches and len(window.sites) == 1 and not (window.shared or window.hidden):
        tally.discarded += 1
        tally.passes, tally.frames = len(window.batches), window.frames
