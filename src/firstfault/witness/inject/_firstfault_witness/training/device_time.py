"""Times some steps on the GPU's own clock, since a wait of the CPU may be hidden behind queued kernels.

Events are recorded on the training thread, and read at a later step once they have completed. Nothing waits.
"""

from __future__ import annotations

from collections import deque

from _firstfault_witness import facts, replays
from _firstfault_witness.training import clock

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Optional

    Mark = Callable[[], Any]  # records an event on the current stream, and returns it
    Marker = Callable[[Any], Optional[Mark]]  # for the GPU that holds an optimizer's parameters

_EVERY = 0.25  # seconds between timed steps, unless the CPU has been waiting much
_MARKS = 24  # in a step
_UNREAD = 8  # steps


class _Step:
    """From one call of the optimizer, when the gradients have been averaged, to the next."""

    def __init__(self, mark: Mark, first: Any) -> None:
        self.mark = mark
        self.events = [first]
        self.waits: list[tuple[str, float, int]] = []  # with the CPU's seconds, and the event that follows
        self.backward = 0  # the event before it


class State:
    def __init__(self) -> None:
        self.step: _Step | None = None
        self.unread: deque[_Step] = deque()
        self.due = 0.0
        self.eager = False  # time every step
        self.totals: dict[str, tuple[float, float]] = {}  # as `probed` in the launcher's `Timing`


state = State()
markers: list[Marker] = []


def watch() -> None:
    clock.before_step.add(_before_step, can_wait=True)
    clock.at_fork.add(_forget)


def of_torch(torch: Any, optimizer: Any) -> Mark | None:
    groups = getattr(optimizer, "param_groups", None) or [{}]
    device = next((parameter.device for parameter in groups[0].get("params", ())), None)
    if device is None or device.type != "cuda":
        return None

    def mark() -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(device))
        return event

    return mark


def of_paddle(paddle: Any, optimizer: Any) -> Mark | None:
    first = next(iter(getattr(optimizer, "_parameter_list", None) or ()), None)
    place = getattr(next(iter(first["params"]), None) if isinstance(first, dict) else first, "place", None)
    # Paddle makes events for its current device only.
    if place is None or not place.is_gpu_place() or paddle.device.get_device() != f"gpu:{place.gpu_device_id()}":
        return None

    def mark() -> Any:
        event = paddle.device.Event(enable_timing=True)
        event.record()
        return event

    return mark


def _is_safe() -> bool:
    """An event would become part of a graph that is being captured, and a query would spoil the capture."""
    return not (replays.captured or facts.gpu_failed())


def _before_step(_: object, optimizer: Any, *__: object) -> None:
    step, now = state.step, clock.state.ticked_at
    is_due = now >= state.due or state.eager
    if step is None and not is_due:
        return
    if step is not None and not step.backward and len(step.events) < _MARKS:  # the second of two optimizers
        return
    state.step, last = None, None
    for moment, action in _HOOKS:
        moment.remove(action)
    if not _is_safe():
        return
    if step is not None and step.backward:
        last = step.mark()
        step.events.append(last)
        state.unread.append(step)
    while state.unread and all(event.query() for event in reversed(state.unread[0].events)):
        _read(state.unread.popleft())
    if is_due and len(state.unread) < _UNREAD:
        state.due = now + _EVERY
        mark = next(filter(None, (marker(optimizer) for marker in markers)), None)
        if mark is not None:
            state.step = _Step(mark, mark() if last is None else last)
            for moment, action in _HOOKS:
                moment.add(action)


def _mark(*_: object) -> int:
    """The new event's number, or 0. Once backward has begun, there is no telling how much is queued before a wait."""
    step = state.step
    if step is None or step.backward or len(step.events) >= _MARKS or not _is_safe():
        return 0
    step.events.append(step.mark())
    return len(step.events) - 1


def _spent(kind: str, seconds: float) -> None:
    number = _mark()
    if number and state.step is not None:
        state.step.waits.append((kind, seconds, number))


def _backward(*_: object) -> None:
    step = state.step
    if step is not None and not step.backward and _is_safe():
        step.backward = len(step.events)
        step.events.append(step.mark())


def _read(step: _Step) -> None:
    """The GPU passes the event before a wait when it runs out of work, and the one after when the wait is over."""

    def between(first: int, second: int) -> float:
        return max(0.0, float(step.events[first].elapsed_time(step.events[second])) / 1000)

    _add("lead", between(0, -1), between(0, step.backward))
    for kind, seconds, number in step.waits:
        _add(kind, seconds, min(seconds, between(number - 1, number)))


def _add(kind: str, whole: float, part: float) -> None:
    before = state.totals.get(kind, (0.0, 0.0))
    state.totals = {**state.totals, kind: (before[0] + whole, before[1] + part)}


def _forget() -> None:
    """A forked child may not touch the GPU, even to free an event."""
    _inherited.append((state.step, state.unread))
    vars(state).update(vars(State()))


_inherited: list[object] = []
_HOOKS: tuple[tuple[Any, Callable[..., object]], ...] = (
    (clock.at_tick, _mark),
    (clock.at_request, _mark),
    (clock.at_spend, _spent),
    (clock.at_backward, _backward),
)
