"""Follows each optimizer: all of its parameters at a few steps, and one of them at every step where that is cheap.

The steps of inspection depend only on the count and the number of tensors, so data-parallel ranks choose the same.
Long steps get more, which a rank that has not chosen them leaves unpaired.
"""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from _operator import mul
from _weakref import ref
from time import monotonic

from _firstfault_witness.training import clock, hooks, lull, models, readback
from _firstfault_witness.training.framework import SAMPLE
from _firstfault_witness.training.hooks import Moment

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _firstfault_witness.training.framework import Framework
    from _firstfault_witness.training.readback import Values

_MOST_FOLLOWED = 6  # optimizers; some scripts have one for each parameter
_MOST_EVER = 32  # the first steps of each are dear, and a sweep may train thousands of small models
_MOST_MODULES = 10_000  # and a few for each of the optimizer's tensors. With more alive, no census is taken
_MOST_READ = 1024  # tensors in one inspection
_FEW, _SEVERAL = 32, 128  # tensors
_LOOK_EVERY = 16  # steps; inspections fall on multiples of it, once close attention has ended
_CLOSE_IF_FEW = 512  # the first steps. A larger model's first inspections use up that time, and it gets _LOOK_EVERY
_FACTORS = [1 + (index * 0.6180339887) % 1 for index in range(SAMPLE)]  # unequal, so that changes do not cancel


class Item:
    """One parameter in one inspection. `member` is there only until the values are asked for."""

    __slots__ = (
        "dimensions",
        "gradient",
        "has_gradient",
        "key",
        "member",
        "name",
        "rate",
        "size",
        "tensor",
        "trainable",
        "weight",
    )

    def __init__(self, tensor: Any, facts: tuple[bool, int, int], member: Any, name: str, rate: float | None) -> None:
        self.tensor, self.member, self.key, self.name, self.rate = tensor, member, id(tensor), name, rate
        self.trainable, self.size, self.dimensions = facts
        self.has_gradient = False
        self.weight: float | None = None  # a digest, as is the next; not finite if any value is not
        self.gradient: float | None = None  # 0 if all its values are


class Inspection:
    def __init__(self, followed: Followed, census: dict[int, models.Member]) -> None:
        self.followed = followed
        self.count = followed.count
        self.step = clock.state.steps + 1
        self.frames = hooks.here()
        self.census = census
        self.rates: list[float | None] = []
        self.held: list[Item] = []
        self.others: list[Item] = []  # that a check has added, to have them read too
        self.complete = True  # no parameter of the optimizer is of a kind that cannot be read
        self.when_read = Moment()


class Followed:
    """An optimizer. The checks keep what they learn of it in `notes`."""

    def __init__(self, optimizer: Any, number: int) -> None:
        self.optimizer = ref(optimizer, partial(_optimizers.pop, id(optimizer)))
        self.number = number
        self.kind = type(optimizer).__name__
        self.count = 0  # of the steps that it has begun
        self.active = False
        self.tensors = 0
        self.sentinel: tuple[int, int, int] | None = None  # the parameter's group, place and id
        self.closure = False
        self.closely = True  # the checks are called at each step
        self.needed: set[str] = set()  # by the checks that want close attention for now
        self.next_look = 1  # the next count at which they are called
        self.looked = False  # in the latest step
        self.timed = 0, monotonic()  # a count, and when its step ended
        self.is_slow = False
        self.notes: dict[str, Any] = {}

    def is_due(self, count: int) -> bool:
        often = self.is_slow or self.needed
        if self.tensors <= _FEW:
            gap = min(64, 1 << max(0, count.bit_length() - 3))
        elif self.tensors <= _SEVERAL:
            gap = min(64 if often else 256, 1 << count.bit_length() - 1)
        else:
            return count in (1, 4, 16, 64, 256) or count % (64 if often else 512) == 0
        return count % gap == 0

    def plan(self) -> None:
        """At the end of a step in which the checks were called. They also see the step before an inspection."""
        count, (then, at) = self.count, self.timed
        if count % _LOOK_EVERY == 0:
            self.timed = count, monotonic()
            self.is_slow = self.timed[1] - at > lull.LONG_STEP * (count - then)
        early = count < (_CLOSE_IF_FEW if self.tensors <= _FEW else _LOOK_EVERY)
        self.closely = early or self.is_slow or bool(self.needed)
        upcoming = count + _LOOK_EVERY - count % _LOOK_EVERY
        self.next_look = count + 1 if self.closely else max(count + 1, upcoming - self.is_due(upcoming))

    def sentinel_of(self, framework: Framework, optimizer: Any) -> Any:
        if self.sentinel is None:
            return None
        group, place, key = self.sentinel
        groups = framework.groups(optimizer)
        found = groups[group][place] if group < len(groups) and place < len(groups[group]) else None
        return found if id(found) == key else None


# Each is given the framework first.
inspecting = Moment()  # with the `Inspection`, before its values are asked for
step_begins = Moment()  # with the `Followed` and the optimizer, as is the next
step_ends = Moment()
backward_begins = Moment()  # if the checks are to be called at the coming step

_optimizers: dict[int, Followed] = {}


class _State:
    made = 0
    followed = 0
    begun = 0
    lulled = 0  # of those, the ones in lulls
    latest: Followed | None = None  # to step


def start() -> None:
    clock.before_step.add(_before, can_wait=True)
    lull.limits.append(_patience)
    clock.at_backward.add(backward_begins)


def optimizer_made(optimizer: Any) -> Followed:
    if id(optimizer) not in _optimizers:
        _State.made += 1
        _optimizers[id(optimizer)] = Followed(optimizer, _State.made)
    return _optimizers[id(optimizer)]


def optimizers() -> list[tuple[Followed, Any]]:
    alive = ((followed, followed.optimizer()) for followed in list(_optimizers.values()))
    return [(followed, optimizer) for followed, optimizer in alive if optimizer is not None]


def digest(values: list[float] | None) -> float | None:
    """One number that moves with the values, so that two ranks' digests also tell how far apart they are."""
    return None if values is None else float(sum(map(mul, values, _FACTORS)))


def spread(items: list[Any], most: int) -> list[Any]:
    """Evenly, with the first and the last."""
    return items if len(items) <= most else [items[at * (len(items) - 1) // (most - 1)] for at in range(most)]


def steps_begun() -> int:
    """By all optimizers together."""
    return _State.begun


def catch_up() -> None:
    """With the steps of a lull, which are all of the optimizer that stepped before it."""
    missed, _State.lulled = lull.begun - _State.lulled, lull.begun
    if _State.latest is not None:
        _State.latest.count += missed
        _State.begun += missed


def _patience() -> int:
    latest = _State.latest
    return max(0, latest.next_look - latest.count - 1) if latest is not None and latest.active else lull.LONGEST


def _before(framework: Framework, optimizer: Any, closure: bool) -> None:
    followed = _optimizers.get(id(optimizer)) or optimizer_made(optimizer)
    catch_up()
    followed.count += 1
    _State.begun += 1
    _State.latest = followed
    if followed.count == 1 and _State.followed < _MOST_EVER and len(_optimizers) < 64:
        followed.active = sum(one.active for one in list(_optimizers.values())) < _MOST_FOLLOWED
        _State.followed += followed.active
    followed.looked = followed.active and followed.count >= followed.next_look
    if followed.looked:
        followed.closure = closure
        if not closure and followed.is_due(followed.count):
            inspect(framework, followed, optimizer)
        step_begins(framework, followed, optimizer)
        clock.after_step.add(_after)


def _after(framework: Framework, optimizer: Any) -> None:
    clock.after_step.remove(_after)
    followed = _optimizers.get(id(optimizer))
    if followed is None or not followed.looked:
        return
    if followed.closure and followed.is_due(followed.count):
        inspect(framework, followed, optimizer)
    step_ends(framework, followed, optimizer)
    followed.plan()
    soon = any(one.active and one.next_look == one.count + 1 for one in list(_optimizers.values()))
    (clock.at_backward.add if soon else clock.at_backward.remove)(backward_begins)


def inspect(framework: Framework, followed: Followed, optimizer: Any) -> None:
    if framework.threaded or not framework.may_read():
        return
    places = [
        (group, place, tensor)
        for group, tensors in enumerate(framework.groups(optimizer))
        for place, tensor in enumerate(tensors)
    ]
    followed.tensors = len(places)
    is_crowded = models.count() > _MOST_MODULES + 4 * len(places)
    inspection = Inspection(followed, {} if is_crowded else models.census(framework))
    inspection.rates = framework.rates(optimizer)
    sentinel, is_vector = None, False
    for group, place, tensor in spread(places, _MOST_READ):
        facts, member = framework.describe(tensor), inspection.census.get(id(tensor))
        if facts is None:
            inspection.complete = False
            continue
        name = member.name if member else f"param_groups[{group}][{place}]"
        item = Item(tensor, facts, member, name, inspection.rates[group])
        item.has_gradient = item.trainable and framework.gradient(tensor) is not None
        inspection.held.append(item)
        # The earliest bias or norm: its gradient is dense, and a NaN from any later layer flows into it.
        if item.has_gradient and item.size and not is_vector and (sentinel is None or item.dimensions == 1):
            sentinel, is_vector = (group, place, item.key), item.dimensions == 1
    if followed.sentinel_of(framework, optimizer) is None:
        followed.sentinel = sentinel
    inspecting(framework, inspection)
    items = inspection.held + inspection.others
    tensors = [item.tensor if item.trainable else None for item in items]
    gradients = [framework.gradient(item.tensor) if item.has_gradient else None for item in inspection.held]
    inspection.census = {}
    if framework.threaded:  # since this inspection began
        return
    for item in items:
        item.tensor = item.member = None
    readback.read(framework, tensors + gradients, partial(_read, inspection))


def _read(inspection: Inspection, values: Values) -> None:
    items = inspection.held + inspection.others
    for item, weights in zip(items, values):
        item.weight = digest(weights)
    for item, gradients in zip(inspection.held, values[len(items) :]):
        item.gradient = digest(gradients)
    when_read, inspection.when_read = inspection.when_read, Moment()  # whose actions refer back to the inspection
    when_read()
