"""When the ranks communicate in the first steps: before the backward pass, as shards must, or only from it on."""

from __future__ import annotations

import sys

from _firstfault_witness import identity, paddle_groups, stacks
from _firstfault_witness.training import clock

STEPS = 3  # whose collectives are counted


class State:
    def __init__(self) -> None:
        self.calls: int | None = None  # collectives, when the latest step ended or its backward pass began
        self.in_forward: int | None = None  # the fewest between a step and the next backward pass
        self.averages = False  # there were some between a backward pass and the end of its step


state = State()


def start() -> None:
    clock.at_backward.add(_backward)
    clock.at_tick.add(_tick)
    clock.at_fork.add(_forget)


def _tick(_: bool) -> None:
    before, state.calls = state.calls, _collectives()
    state.averages = state.averages or (before is not None and before != state.calls)
    if clock.state.steps >= STEPS:
        clock.at_backward.remove(_backward)
        clock.at_tick.remove(_tick)


def _backward(*_: object) -> None:
    if clock.state.backwards == clock.state.backwards_at_tick + 1:
        before, state.calls = state.calls, _collectives()
        if before is not None and state.calls is not None:
            made = state.calls - before
            state.in_forward = made if state.in_forward is None else min(made, state.in_forward)


def _collectives() -> int | None:
    """That this rank has begun, in all groups. None with a backend that does not count them."""
    if not (identity.has_joined("torch") or identity.has_joined("paddle")):
        return None
    count: int = sum(group["enqueued"] for group in paddle_groups.read(False))
    world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
    for group in list(getattr(world, "pg_map", ())):
        try:
            count += group._get_sequence_number_for_group()
        except (RuntimeError, AttributeError) as error:
            stacks.reraise_if_theirs(error)
            return None
    return count


def _forget() -> None:
    vars(state).update(vars(State()))
    start()
