"""The loss of each step, and for how long the loss, the gradients or the weights have been NaN or Inf."""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref
from math import isfinite

from _firstfault_witness import link
from _firstfault_witness.training import clock, hooks, inspection, lull, readback

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from _firstfault_witness.training.framework import Framework
    from _firstfault_witness.training.inspection import Followed, Inspection
    from _firstfault_witness.training.readback import Values

_REPORTED_LENGTHS = (1, 3, 10, 25, 50, 100)  # of a streak; and every 1,000 steps
_NAMES = 4
_MOST_SCALERS = 8


class _Streak:
    """The steps up to the latest in which something was not finite. A step is bad if any value in it is."""

    def __init__(self) -> None:
        self.since = self.latest = 0
        self.value = ""
        self.previous = 0, 0  # the streak that a finite value has ended

    def add(self, step: int, value: float) -> bool:
        """Whether the launcher should hear of it."""
        if isfinite(value):
            ended = 0 < self.latest < step
            if ended:
                self.previous, self.since, self.latest = (self.since, self.latest), 0, 0
            return ended
        if not self.since:
            since, latest = self.previous
            self.since = since if latest == step - 1 and latest else step  # only a part of this step was finite
            self.value = self.value if self.since < step else "NaN" if value != value else "Inf"
        is_new, self.latest = step > self.latest, step
        length = step - self.since + 1
        return is_new and (length in _REPORTED_LENGTHS or length % 1000 == 0)

    def fields(self) -> dict[str, Any] | None:
        return {"since": self.since, "latest": self.latest, "value": self.value} if self.since else None


class _State:
    def __init__(self) -> None:
        self.loss, self.gradient, self.weights, self.skips = _Streak(), _Streak(), _Streak(), _Streak()
        self.sampled = _Streak()  # the weights in inspections
        self.sound_at = 0
        self.names: list[str] = []
        self.parameters = 0
        self.frames: list[dict[str, Any]] = []
        self.step, self.sum = 0, 0.0  # of the losses so far in that step
        self.first: float | None = None
        self.last: float | None = None  # the latest finite loss
        self.scale: float | None = None
        self.scale_fell_at = 0
        self.round: object = None
        self.steps_at_round = 0
        self.reported = False
        self.leader: tuple[Framework, Followed] | None = None


class _GradientTap:
    """On the sentinel, for one backward pass. torch's hook lives in a node that we must not keep alive."""

    def __init__(self) -> None:
        self.notice: Any = None
        self.followed: Followed | None = None
        self._remove: Callable[[], object] | None = None

    def put_on(self, framework: Framework, _: object) -> None:
        self.remove()
        followed = self.followed
        optimizer = followed.optimizer() if followed is not None and followed.closely else None
        parameter = None if followed is None or optimizer is None else followed.sentinel_of(framework, optimizer)
        if parameter is not None and framework.may_read():
            self._remove = framework.on_gradient(parameter, self.notice)

    def remove(self) -> None:
        if self._remove is not None:
            self._remove()
            self._remove = None


_state, _tap = _State(), _GradientTap()
_scalers: list[Any] = []


def start() -> None:
    lull.losses = []
    clock.at_backward.add(_backward, can_wait=True)
    clock.at_exit.add(_finish)
    clock.at_fork.add(_forget)
    if hooks.wanted("numerics"):
        inspection.step_ends.add(_step_ends)
        inspection.inspecting.add(_inspecting)
        inspection.backward_begins.add(_tap.put_on)


def latest_loss() -> float | None:
    return _state.last


def scaler_made(scaler: Any) -> None:
    _scalers[:] = [*(one for one in _scalers[-_MOST_SCALERS:] if one() is not None), ref(scaler)]
    clock.before_backward.add(_count_skipped_step)


def _in_use(framework: Framework) -> list[tuple[Any, Any]]:
    scales = ((scaler, framework.scale(scaler)) for scaler in [one() for one in _scalers] if scaler is not None)
    return [(scaler, scale) for scaler, scale in scales if scale is not None]


def _count_skipped_step(framework: Framework) -> None:
    """torch's scaler skips most optimizers by not calling them. The script counts that as a step, so we do too."""
    for scaler, _ in _in_use(framework)[-1:]:
        current = framework.round_of(scaler)
        if current is not _state.round:
            if _state.round is not None and clock.state.steps == _state.steps_at_round:
                readback.read(framework, [], partial(_skipped, clock.state.steps + 1, True))
                clock.tick(skipped=True)
            _state.round, _state.steps_at_round = current, clock.state.steps


def _catch_up() -> None:
    if lull.losses:
        losses, lull.losses = lull.losses, []
        for step, loss in losses:
            _loss_read(step, [[loss]])


def _backward(framework: Framework, loss: Any) -> None:
    _catch_up()
    if loss is None:
        return
    step = clock.state.steps + 1
    if step <= 2 or (_state.loss.since and step - _state.loss.since <= 2):
        _state.frames = hooks.here()
    scales = [scale for _, scale in _in_use(framework)] if _scalers else ()
    readback.read(framework, [loss, *scales], partial(_loss_read, step))


def _loss_read(step: int, values: Values) -> None:
    if not values[0]:
        return
    loss, state = values[0][0], _state
    if len(values) > 1:
        scale = values[-1][0] if values[-1] else 0.0
        if state.scale is not None and scale < state.scale:
            state.scale_fell_at = step
        state.scale = scale if isfinite(scale) else None
        if loss == loss and not (isfinite(loss) and scale and len(values) == 2):
            return  # the scale may have made it overflow, and of several scalers we cannot tell which was used
        loss = loss / scale if scale else loss
    if step != state.step:
        _close_step()
        state.step = step
    state.sum += loss
    if isfinite(loss):
        state.last = loss
        state.first = loss if state.first is None else state.first
    if state.loss.add(step, loss):
        _report()


def _close_step() -> None:
    """Under accumulation each part is usually divided already, so their sum is the step's loss."""
    if _state.step and isfinite(_state.sum):
        clock.state.curves["losses"].add(_state.step, _state.sum)
    _state.step, _state.sum = 0, 0.0


def _step_ends(framework: Framework, followed: Followed, optimizer: Any) -> None:
    _tap.remove()
    if clock.state.leader not in (0, id(optimizer)):
        return
    state = _state
    state.leader = framework, followed
    is_open = any(streak.since for streak in (state.loss, state.weights, state.sampled, state.skips))
    (followed.needed.add if is_open else followed.needed.discard)("numerics")
    if followed.closely or _scalers:
        sentinel = followed.sentinel_of(framework, optimizer) if followed.closely else None
        tensors = [sentinel, framework.overflow(optimizer) if _scalers else None]
        readback.read(framework, tensors, partial(_weights_read, followed, clock.state.steps + 1))


def _weights_read(followed: Followed, step: int, values: Values) -> None:
    weights, overflow = values
    if weights is not None:
        total = sum(weights)
        if isfinite(total):
            followed.notes["was finite"] = True
        if "was finite" in followed.notes and _state.weights.add(step, total):  # -Inf from the start is a mask
            _report()
    if _scalers:
        _skipped(step, bool(overflow and overflow[0]))


def _skipped(step: int, skipped: bool, _: object = None) -> None:
    if step > _state.skips.latest + 1:  # the steps between were not looked at, and were not skipped as far as we know
        _state.skips.add(step - 1, 0.0)
    if _state.skips.add(step, float("inf") if skipped else 0.0) or (skipped and step % 10 == 0 and step < 10_000):
        _report()


def _inspecting(framework: Framework, seen: Inspection) -> None:
    followed = seen.followed
    if clock.state.leader not in (0, id(followed.optimizer())):
        return
    seen.when_read.add(partial(_inspected, seen))
    if followed.sentinel is not None and followed.sentinel[2] in seen.census and framework.world_size() > 1:
        _tap.notice = _tap.notice or hooks.outside_compiler(partial(_own_gradient, framework))
        _tap.followed = followed


def _own_gradient(framework: Framework, gradients: Any) -> None:
    """Once gradients are averaged, nothing tells which rank's was the first to be NaN."""
    readback.read(framework, [gradients[0]], partial(_gradient_read, clock.state.steps + 1))


def _gradient_read(step: int, values: Values) -> None:
    if values[0] is not None:
        _state.gradient.add(step, sum(values[0]))


def _inspected(seen: Inspection) -> None:
    finite = seen.followed.notes.setdefault("finite", set())
    read = [item for item in seen.held if item.weight is not None]
    spoiled = [item for item in read if not isfinite(item.weight or 0) and item.key in finite]
    finite.update([item.key for item in read if isfinite(item.weight or 0)])
    if not spoiled:
        _state.sound_at = seen.step - 1
    if spoiled or _state.sampled.since:
        _state.names, _state.parameters = [item.name for item in spoiled[:_NAMES]], len(spoiled)
        _state.sampled.previous = (0, 0)
        _state.sampled.add(seen.step, (spoiled[0].weight or 0) if spoiled else 0.0)
        _report()


def _report() -> None:
    state = _state
    streaks = {name: getattr(state, name).fields() for name in ("loss", "gradient", "weights", "sampled", "skips")}
    if hooks.wanted("numerics") and (state.reported or any(streaks.values())):
        state.reported = any(streaks.values())
        numbers = {"first_loss": state.first, "last_loss": state.last, "scale": state.scale}
        parameters = {"names": state.names, "parameters": state.parameters, "sound_at": state.sound_at}
        link.send(
            "numerics",
            {**streaks, **numbers, **parameters, "scale_fell_at": state.scale_fell_at, "frames": state.frames},
        )


def _look_last(framework: Framework, followed: Followed) -> None:
    """A script that skips each batch whose loss is NaN takes no step after the one that spoiled its weights."""
    optimizer = followed.optimizer()
    if optimizer is not None and not (followed.closely or clock.state.on_device):
        tensors = [followed.sentinel_of(framework, optimizer), None]
        readback.read(framework, tensors, partial(_weights_read, followed, clock.state.steps))


def _finish() -> None:
    _catch_up()
    if _state.leader is not None:
        _look_last(*_state.leader)
    readback.finish()
    _close_step()
    _report()
    _tap.remove()


def _forget() -> None:
    lull.losses = []
    vars(_state).update(vars(_State()))
