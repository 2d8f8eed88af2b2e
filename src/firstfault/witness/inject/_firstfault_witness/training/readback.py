"""Reads a few values of tensors without waiting for a GPU.

There a read is a small copy on the device, in the stream that the script is using. Ten times a second the copies are
sent to pinned memory together, each in its own stream, and an event is polled at later steps. Callbacks are called in
the order of their reads.
"""

from __future__ import annotations

from _thread import get_ident
from collections import deque
from time import monotonic, sleep

from _firstfault_witness import facts, replays
from _firstfault_witness.training import clock, hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Optional, Tuple

    from _firstfault_witness.training.framework import Framework

    Values = List[Optional[List[float]]]  # for each tensor; None for one that could not be read
    Route = Tuple[object, object]  # a stream and a type of number

_SEND_EVERY = 0.1  # seconds
_MOST_WAITING = 4096  # reads; beyond these, a GPU is so far behind that further ones are dropped
_LAST_WAIT = 0.25  # seconds, as the process exits


class _Read:
    def __init__(self, values: list[Any], callback: Callable[[Values], object]) -> None:
        self.values = values
        self.callback = callback
        self.copies: list[tuple[Route, Any, list[tuple[int, int]]]] = []  # with each view's index and size


class _Shipment:
    def __init__(self, framework: Framework, reads: list[_Read]) -> None:
        self.reads = reads
        by_route: dict[Route, list[Any]] = {}
        for read in reads:
            for route, copy, _ in read.copies:
                by_route.setdefault(route, []).append(copy)
        sent = {route: framework.send_home(copies, route[0]) for route, copies in by_route.items()}
        self.parcels = {route: parcel for route, parcel in sent.items() if parcel is not None}

    def has_arrived(self) -> bool:
        return all(arrived() for _, arrived in self.parcels.values())

    def deliver(self) -> None:
        numbers = {route: parcel.tolist() for route, (parcel, _) in self.parcels.items()}
        taken = dict.fromkeys(numbers, 0)
        for read in self.reads:
            arrived = [(route, views) for route, _, views in read.copies if route in numbers]
            for route, views in arrived:
                for index, size in views:
                    read.values[index] = numbers[route][taken[route] : taken[route] + size]
                    taken[route] += size
            if len(arrived) == len(read.copies):
                _call(read.callback, read.values)


class _State:
    framework: Framework | None = None  # whose tensors are on a GPU
    unsent: deque[_Read] = deque()  # backward has a thread of its own, which reads too
    shipments: deque[_Shipment] = deque()
    waiting = 0
    sent_at = 0.0
    thread = 0  # that polled last
    broken = False


def read(framework: Framework, tensors: list[Any], callback: Callable[[Values], object]) -> None:
    """The callback may come at once, at a later step, or never. None among the tensors gives None."""
    try:
        if _State.waiting > _MOST_WAITING or not _is_safe(framework):
            return
        values: list[Any] = []
        places: dict[tuple[object, object], list[int]] = {}
        for tensor in tensors:
            value = None if tensor is None else framework.sample(tensor)
            if value is not None and type(value) is not list:
                places.setdefault(framework.place(value), []).append(len(values))
            values.append(value)
        if places or _State.waiting:
            _queue(framework, _Read(values, callback), places)
            return
    except Exception as error:
        _stop(error)
        return
    _call(callback, values)


def _is_safe(framework: Framework) -> bool:
    """The framework tells of a capture in the current stream only, but a query would spoil one in any stream."""
    return not (_State.broken or replays.is_capturing() or facts.gpu_failed()) and framework.may_read()


def _queue(framework: Framework, read: _Read, places: dict[tuple[object, object], list[int]]) -> None:
    for (device, kind), indices in places.items():
        views = [read.values[index] for index in indices]
        sizes = [(index, view.shape[0]) for index, view in zip(indices, views)]
        read.copies.append(((framework.stream(device), kind), framework.joined(views), sizes))
        for index in indices:
            read.values[index] = None  # a view would keep the whole tensor alive
    if _State.framework is None:
        _State.framework, clock.state.on_device = framework, True
        clock.at_tick.add(_poll, can_wait=True)
        clock.at_backward.add(_poll_between_steps, can_wait=True)
        clock.at_fork.add(_forget)
    _State.unsent.append(read)
    _State.waiting += 1


def _poll(_: object = None) -> None:
    _State.thread = get_ident()
    _advance(send=monotonic() - _State.sent_at >= _SEND_EVERY)


def _poll_between_steps(*_: object) -> None:
    """A loop whose optimizer never steps would otherwise never be heard from."""
    if not clock.state.steps or clock.state.backwards - clock.state.backwards_at_tick > 64:
        _poll()


def _advance(send: bool) -> bool:
    """Whether there is more to come."""
    framework, unsent, shipments = _State.framework, _State.unsent, _State.shipments
    try:
        if framework is None or not (shipments or (send and unsent)) or not _is_safe(framework):
            return False
        if send and unsent:
            _State.sent_at = monotonic()
            shipments.append(_Shipment(framework, [unsent.popleft() for _ in range(len(unsent))]))
        while shipments and shipments[0].has_arrived():
            shipment = shipments.popleft()
            shipment.deliver()
            _State.waiting -= len(shipment.reads)
    except Exception as error:
        _stop(error)
    return _State.waiting > 0


def finish() -> None:
    """Deliver the last steps' values, unless the GPU is far behind or hangs. Nothing more is queued behind a hang.

    Another thread may be ending the process because the training thread is stuck in the driver, and holds its lock.
    """
    deadline = monotonic() + _LAST_WAIT
    while _State.thread == get_ident() and _advance(send=not _State.shipments) and monotonic() < deadline:
        sleep(0.001)


def _call(callback: Callable[[Values], object], values: Values) -> None:
    try:
        callback(values)
    except Exception as error:
        hooks.give_up(callback, error)


def _stop(error: Exception) -> None:
    """The GPU is full or has failed. Its error is sticky, and so reaches the script's next call too."""
    hooks.give_up(read, error)
    _State.broken, _State.waiting = True, 0
    _State.unsent.clear()
    _State.shipments.clear()


def _forget() -> None:
    """A forked child may not call CUDA, not even to free an event, so the queues stay as they are."""
    _State.broken, _State.waiting, _State.framework = True, 0, None
