"""Reads a few values of tensors without waiting for a GPU.

There a read is a small copy on the device, in the script's own stream. The copies are sent to pinned memory together,
ten times a second, and an event is polled at later steps. Callbacks are called in the order of their reads.
"""

from __future__ import annotations

from collections import deque
from time import monotonic

from _firstfault_witness import facts
from _firstfault_witness.training import clock, hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, List, Optional

    from _firstfault_witness.training.framework import Framework

    Values = List[Optional[List[float]]]  # for each tensor; None for one that could not be read

_SEND_EVERY = 0.1  # seconds
_MOST_WAITING = 4096  # reads; beyond these, a GPU is so far behind that further ones are dropped


class _Read:
    def __init__(self, values: list[Any], callback: Callable[[Values], object]) -> None:
        self.values = values
        self.callback = callback
        self.copies: list[tuple[object, Any, list[tuple[int, int]]]] = []  # device, tensor, each view's index and size


class _Shipment:
    """It keeps the copies on the device alive, since the allocator knows only the stream that made them."""

    def __init__(self, framework: Framework, reads: list[_Read]) -> None:
        self.reads = reads
        by_device: dict[object, list[Any]] = {}
        for read in reads:
            for device, copy, _ in read.copies:
                by_device.setdefault(device, []).append(copy)
        self.parcels = {device: framework.send_home(framework.joined(copies)) for device, copies in by_device.items()}

    def has_arrived(self) -> bool:
        return all(arrived() for _, arrived in self.parcels.values())

    def deliver(self) -> None:
        numbers = {device: parcel.tolist() for device, (parcel, _) in self.parcels.items()}
        taken = dict.fromkeys(numbers, 0)
        for read in self.reads:
            for device, _, views in read.copies:
                for index, size in views:
                    read.values[index] = numbers[device][taken[device] : taken[device] + size]
                    taken[device] += size
            _call(read.callback, read.values)


class _State:
    framework: Framework | None = None  # whose tensors are on a GPU
    unsent: deque[_Read] = deque()  # backward has a thread of its own, which reads too
    shipments: deque[_Shipment] = deque()
    waiting = 0
    sent_at = 0.0
    broken = False


def read(framework: Framework, tensors: list[Any], callback: Callable[[Values], object]) -> None:
    """The callback may come at once, at a later step, or never. None among the tensors gives None."""
    if _State.broken or _State.waiting > _MOST_WAITING or facts.gpu_failed() or not framework.may_read():
        return
    try:
        values = [None if tensor is None else framework.sample(tensor) for tensor in tensors]
        places: dict[tuple[object, object], list[int]] = {}
        for index, value in enumerate(values):
            if value is not None and type(value) is not list:
                places.setdefault(framework.place(value), []).append(index)
        if places or _State.waiting:
            _queue(framework, _Read(values, callback), places)
            return
    except Exception as error:
        _stop(error)
        return
    _call(callback, values)


def _queue(framework: Framework, read: _Read, places: dict[tuple[object, object], list[int]]) -> None:
    for (device, _), indices in places.items():
        views = [read.values[index] for index in indices]
        sizes = [(index, view.shape[0]) for index, view in zip(indices, views)]
        read.copies.append((device, framework.joined(views), sizes))
        for index in indices:
            read.values[index] = None  # a view would keep the whole tensor alive
    if _State.framework is None:
        _State.framework, clock.state.on_device = framework, True
        clock.at_tick.add(_poll)
        clock.at_backward.add(_poll_between_steps)
        clock.at_fork.add(_forget)
    _State.unsent.append(read)
    _State.waiting += 1


def _poll(_: object = None) -> None:
    """At the end of a step, whose stream has waited for the forward and backward passes."""
    framework, now = _State.framework, monotonic()
    if framework is None or not _State.waiting or facts.gpu_failed() or not framework.may_read():
        return
    try:
        if _State.unsent and now - _State.sent_at >= _SEND_EVERY:
            _State.sent_at = now
            _State.shipments.append(_Shipment(framework, [_State.unsent.popleft() for _ in range(len(_State.unsent))]))
    except Exception as error:
        _stop(error)
    collect()


def _poll_between_steps(*_: object) -> None:
    """A loop whose optimizer never steps would otherwise never be heard from."""
    if clock.state.backwards - clock.state.backwards_at_tick > 64:
        _poll()


def collect() -> None:
    """Deliver what has arrived."""
    framework, shipments = _State.framework, _State.shipments
    if framework is None or facts.gpu_failed() or not framework.may_read():
        return
    try:
        while shipments and shipments[0].has_arrived():
            shipment = shipments.popleft()
            shipment.deliver()
            _State.waiting -= len(shipment.reads)
    except Exception as error:
        _stop(error)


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
