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
from _firstfault_witness.training import lull
from _firstfault_witness.training.hooks import Moment, guarded
from _firstfault_witness.training.pauses import Pauses

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_SEND_EVERY = 1.0  # seconds
_POINTS = 64  # of a curve, for each doubling of the steps
_UNSENT = 512
_MOST_PASSES = 256  # backward passes in one step of a lull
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
in_each_step = [before_backward, at_backward, before_step, after_step, at_tick, at_request, at_spend]


class Curve:
    """Means over runs of steps, which grow longer as the job does."""

    def __init__(self) -> None:
        self._points: deque[tuple[int, float]] = deque(maxlen=_UNSENT)
        self._sum, self._count, self._step, self._since = 0.0, 0, 0, 0.0

    def add(self, step: int, value: float, steps: int = 1) -> None:
        self._sum, self._count, self._step = self._sum + value * steps, self._count + steps, step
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
        self.backward_thread = 0  # that began the first backward pass
        self.ticked_at = 0.0  # by `monotonic`
        self.began: float | None = None
        self.spent: dict[str, float] = {}
        self.pauses = Pauses()
        self.curves = {name: Curve() for name in ("seconds", "loader_waits", "losses", "rates")}
        self.leader = 0
        self.followers: set[int] = set()  # that have stepped since the leader did
        self.crowded_at = 0  # the latest step in which more than one optimizer was called
        self.booked = 0, 0.0  # the latest step that is in the curves, and when it ended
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
    state.backward_thread = state.backward_thread or get_ident()
    framework.threaded = framework.threaded or state.backward_thread != get_ident()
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
        state.crowded_at = state.steps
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
    if state.steps - state.crowded_at > 1 and not replays.captured and all(map(Moment.can_wait, in_each_step)):
        lull.steps = min([lull.LONGEST, *[limit() for limit in lull.limits]])


def begins_in_lull(optimizer: Any) -> bool:
    """If so, `ends_in_lull` takes the place of `step_ended`."""
    if lull.steps > 0 and id(optimizer) == state.leader and not replays.captured:
        lull.begun += 1
        return True
    lull.steps = 0
    return False


def ends_in_lull() -> None:
    now = monotonic()
    if now - state.ticked_at > lull.LONG_STEP:  # it may hold a pause
        lull.steps = 0
        _guarded_tick()
        return
    lull.steps = lull.steps and lull.steps - 1
    state.steps += 1
    state.ticked_at, state.backwards_at_tick = now, state.backwards
    _publish()


def backward_in_lull(framework: Any, output: Any) -> bool:
    """Whether that was all. A loss that is on a GPU, or is not finite, takes the usual way."""
    loss = 0.0 if lull.losses is None else framework.number(output)
    if state.backwards - state.backwards_at_tick > _MOST_PASSES or get_ident() != state.backward_thread:
        lull.steps = 0
    if loss is None or not isfinite(loss) or not lull.steps:
        return False
    state.backwards += 1
    if lull.losses is not None:
        lull.losses.append((state.steps + 1, loss))
    return True


def tick(skipped: bool = False) -> None:
    if replays.put_off(_guarded_tick):
        return
    now, before = monotonic(), state.ticked_at
    state.steps += 1
    state.ticked_at, state.thread, state.backwards_at_tick = now, get_ident(), state.backwards
    if state.began is None:
        state.began = time()
        _begin()
    else:
        _book(state.steps - 1, before)
        _book(state.steps, now)
        state.pauses.step_ended(now - before, state.on_device)
    state.booked = state.steps, now
    _publish()
    at_tick(skipped)
    if now - state.sent_at > 2 * _SEND_EVERY:  # our thread is not there to do it
        send()


_guarded_tick = guarded(tick)


def _book(step: int, ended: float) -> None:
    """Put the steps up to this one into the curves: itself, or those of a lull."""
    steps, seconds = step - state.booked[0], ended - state.booked[1]
    if steps <= 0:
        return
    state.curves["seconds"].add(step, seconds / steps, steps)
    waited = state.spent.get("loader")
    if waited is not None:
        share = steps / (state.steps - state.booked[0])
        state.curves["loader_waits"].add(step, (waited - state.loader_at_tick) * share / steps, steps)
        state.loader_at_tick += (waited - state.loader_at_tick) * share
    state.booked = step, ended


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
        _book(state.steps, state.ticked_at)
        for curve in state.curves.values():
            curve.close()
        send()


def _forget() -> None:
    if state.counter is not None:
        state.counter.close()
    has_optimizer, lull.steps = state.has_optimizer, 0
    vars(state).update(vars(State()), has_optimizer=has_optimizer)
    at_fork()
