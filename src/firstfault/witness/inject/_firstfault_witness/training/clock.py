"""The step clock, and the moments of the training loop at which the checks are called.

A step ends when the leading optimizer has stepped, or a loss scaler has skipped it. Any optimizer that steps twice
while the leader does not takes the lead. With no optimizer, each batch is a step, or else each backward pass.
A step that is captured in a CUDA graph ends at each replay.
"""

from __future__ import annotations

import os
from _thread import get_ident
from collections import deque
from math import isfinite
from os import SEEK_CUR, SEEK_SET, lseek
from time import monotonic, time

from _firstfault_witness import endings, link, listener, replays, stacks
from _firstfault_witness.training.hooks import Moment, guarded
from _firstfault_witness.training.pauses import Pauses

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SEND_EVERY = 1.0  # seconds
_POINTS = 64  # of a curve, for each doubling of the steps
_UNSENT = 512
_TELLING = 16  # steps; another file may well be at a lower offset

# Those with arguments are given the `Framework` first.
before_backward = Moment()  # before it is counted
at_backward = Moment()  # about to begin, with the loss, or None if it is not one number
at_optimizer = Moment()  # one is being made
before_step = Moment()  # with the outermost optimizer, and whether it runs the backward pass itself, in a closure
after_step = Moment()  # with the outermost optimizer; the clock has not moved yet
at_tick = Moment()  # a step has ended, and is counted; with whether a scaler kept the optimizer from being called
at_request = Moment()  # the script begins to wait for a batch
at_spend = Moment()  # with the kind and the seconds that `spend` has counted
at_glance = Moment()  # on the witness's own thread, some five times a second. It must not call the framework
at_exit = Moment()  # the last chance to send a reading; there is none after a kill or a crash
at_fork = Moment()  # in the child, which starts with a clock at zero


class Curve:
    """Means over runs of steps, which grow longer as the job does."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, float]] = deque(maxlen=_UNSENT)
        self._sum, self._count, self._step, self._since = 0.0, 0, 0, 0.0

    def add(self, step: int, value: float) -> None:
        self._sum, self._count, self._step = self._sum + value, self._count + 1, step
        if self._count * _POINTS >= step or state.ticked_at - self._since >= _SEND_EVERY:
            self.close()

    def is_due(self, step: int) -> bool:
        """For a value that changes so smoothly that a sample will do."""
        return (step - self._step) * _POINTS >= step or state.ticked_at - self._since >= _SEND_EVERY

    def close(self) -> None:
        if self._count and isfinite(self._sum):
            self._points.append((self._step, self._sum / self._count))
        self._sum, self._count, self._since = 0.0, 0, state.ticked_at

    def take(self) -> list[tuple[int, float]]:
        points = [self._points.popleft() for _ in range(len(self._points))]
        return [(step, float(f"{mean:.5g}")) for step, mean in points]


class State:
    def __init__(self) -> None:
        self.steps = 0  # that have ended
        self.backwards = 0  # that have begun
        self.batches = 0  # that have been asked for
        self.has_optimizer = False
        self.on_device = False
        self.thread = 0  # that ended the latest step
        self.ticked_at = 0.0  # by `monotonic`
        self.began: float | None = None
        self.spent: dict[str, float] = {}
        self.pauses = Pauses()
        self.curves = {name: Curve() for name in ("seconds", "loader_waits", "losses", "rates")}
        self.leader = 0
        self.followers: set[int] = set()  # that have stepped since the leader did
        self.backwards_at_tick = 0
        self.loader_at_tick = 0.0
        self.sent: int | None = None  # the count that the launcher has; None until training begins
        self.sent_at = 0.0
        self.counter: link.Descriptor | None = None


state = State()


def start() -> None:
    if _glance not in listener.glances:
        listener.glances.append(_glance)
        endings.last_words.append(_finish)
        os.register_at_fork(after_in_child=_forget)


def spend(kind: str, seconds: float) -> None:
    """Time that the training thread gave to the `loader`, to a `save`, or to `compile`."""
    if state.steps and get_ident() == state.thread:
        state.spent[kind] = state.spent.get(kind, 0.0) + seconds
        state.pauses.spend(kind, seconds)
        at_spend(kind, seconds)


def batch_requested() -> None:
    """By the script itself, from the outermost loader."""
    if not state.has_optimizer and state.batches and (not state.backwards or state.backwards > state.backwards_at_tick):
        tick()
    state.batches += 1
    at_request()
    if state.has_optimizer:
        _begin()


def backward_begins(framework: Any, loss: Any) -> None:
    before_backward(framework)
    if not (state.has_optimizer or state.batches) and state.backwards:
        tick()
    state.backwards += 1
    _begin()
    at_backward(framework, loss)


def optimizer_made() -> None:
    """Batches that were counted before it came were not training, unless a backward pass followed them."""
    if not state.has_optimizer and not state.backwards and state.steps:
        state.steps, state.began, state.spent, state.loader_at_tick = 0, None, {}, 0.0
        state.curves, state.pauses = {name: Curve() for name in state.curves}, Pauses()
        _publish()
    state.has_optimizer = True
    at_optimizer()


def step_ended(framework: Any, optimizer: Any) -> None:
    after_step(framework, optimizer)
    number = id(optimizer)
    if state.leader and number != state.leader and number not in state.followers:
        state.followers.add(number)
        return
    if state.leader and number != state.leader:
        tick()  # its earlier step was one too
    state.leader = number
    state.followers.clear()
    tick()
    curve = state.curves["rates"]
    rates = framework.rates(optimizer) if curve.is_due(state.steps) else None
    if rates and None not in rates:
        curve.add(state.steps, max(rates))
        curve.close()


def tick(skipped: bool = False) -> None:
    if replays.put_off(_replayed_step):
        return
    now, before = monotonic(), state.ticked_at
    state.steps += 1
    state.ticked_at, state.thread, state.backwards_at_tick = now, get_ident(), state.backwards
    if state.began is None:
        state.began = time()
        _begin()
    else:
        waited = state.spent.get("loader")
        state.curves["seconds"].add(state.steps, now - before)
        state.pauses.step_ended(now - before, state.on_device)
        if waited is not None:
            state.curves["loader_waits"].add(state.steps, waited - state.loader_at_tick)
            state.loader_at_tick = waited
    _publish()
    at_tick(skipped)
    if now - state.sent_at > 2 * _SEND_EVERY:  # our thread is not there to do it
        send()


_replayed_step = guarded(tick)


def send() -> None:
    state.sent, state.sent_at = state.steps, monotonic()
    latest = time() - (state.sent_at - state.ticked_at) if state.steps else None
    totals = {"count": state.steps, "began": state.began, "latest": latest, "spent": state.spent.copy()}
    curves = {name: curve.take() for name, curve in state.curves.items()}
    link.send("steps", {**totals, **curves, **state.pauses.fields(), "on_device": state.on_device})


def _begin() -> None:
    """The count is kept as the offset of a file that the launcher has open too, so it outlives a kill."""
    if state.sent is None:
        state.sent = -1
        try:
            state.counter = link.keep(os.open(__file__, os.O_RDONLY))
        except OSError as error:
            stacks.reraise_if_theirs(error)
        if state.counter is not None:
            link.send("counter", {}, state.counter.number)


def _publish() -> None:
    """The script may have put a file of its own in that place. Our last count is a far cheaper sign than its inode."""
    counter, steps = state.counter, state.steps
    if counter is None:
        return
    try:
        if (steps > _TELLING and lseek(counter.number, 0, SEEK_CUR) == steps - 1) or counter.is_ours():
            lseek(counter.number, steps, SEEK_SET)
            return
    except OSError as error:
        stacks.reraise_if_theirs(error)
    state.counter = None  # or the count would one day meet the offset of the script's file


def _glance() -> None:
    at_glance()
    if state.sent not in (None, state.steps) and monotonic() - state.sent_at >= _SEND_EVERY:
        send()


def _finish() -> None:
    at_exit()
    if state.sent is not None:
        for curve in state.curves.values():
            curve.close()
        send()


def _forget() -> None:
    if state.counter is not None:
        state.counter.close()
    has_optimizer = state.has_optimizer
    vars(state).update(vars(State()), has_optimizer=has_optimizer)
    at_fork()
