"""Where Paddle's training loop calls the step clock. Paddle has no hooks for this, so its methods are wrapped."""

from __future__ import annotations

from _firstfault_witness.taps import OnLookup, disguise, hide_frame
from _firstfault_witness.training import clock, hooks
from _firstfault_witness.training.framework import Framework

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Paddle(Framework):
    def rates(self, optimizer: Any) -> list[float | None]:
        return [float(optimizer.get_lr())]


_framework = Paddle()
_depth = 0
_ended = hooks.guarded(clock.step_ended)


def watch_paddle(paddle: Any) -> None:
    OnLookup(paddle.optimizer.Optimizer, "_create_multi_tensor_dict", hooks.guarded(_made))
    OnLookup(paddle.Tensor, "backward", hooks.guarded(lambda loss: clock.backward_begins(_framework, None)))


def _made(optimizer: Any) -> None:
    clock.optimizer_made()
    original = type(optimizer).step
    if hasattr(original, "_ours"):
        return

    def step(self: Any, *arguments: Any, **keywords: Any) -> Any:
        global _depth
        if not _depth:
            clock.before_step(_framework, self, False)
        _depth += 1
        try:
            result = original(self, *arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            _depth -= 1
        if not _depth:
            _ended(_framework, self)
        return result

    disguise(step, original, "step")
    vars(step).update(_ours=True)
    type(optimizer).step = step
