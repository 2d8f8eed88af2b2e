"""Where torch's training loop calls the step clock."""

from __future__ import annotations

import sys
from sys import _getframe

from _firstfault_witness.taps import OnLookup, disguise, hide_frame, keep_from_compiler
from _firstfault_witness.training import clock, hooks
from _firstfault_witness.training.framework import Framework

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Torch(Framework):
    def rates(self, optimizer: Any) -> list[float | None]:
        return [group["lr"] if isinstance(group.get("lr"), float) else None for group in optimizer.param_groups]


_framework = Torch()
_depth = 0


def watch_torch(torch: Any) -> None:
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(hooks.outside_compiler(_before))
    optimizers.register_optimizer_step_post_hook(hooks.outside_compiler(_after))
    OnLookup(optimizers.Optimizer, "_patch_step_function", hooks.outside_compiler(lambda _: clock.optimizer_made()))
    original, notice = torch.autograd._make_grads, hooks.outside_compiler(_backward)

    def make_grads(*arguments: Any, **keywords: Any) -> Any:
        try:
            made = original(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise
        if _getframe(1).f_code.co_name == "backward":
            notice(arguments[0])
        return made

    disguise(make_grads, original, "_make_grads")
    keep_from_compiler(make_grads)
    torch.autograd._make_grads = make_grads


def _backward(outputs: Any) -> None:
    clock.backward_begins(_framework, None)


def _before(optimizer: Any, arguments: Any, keywords: Any) -> None:
    global _depth
    _depth += 1
    if _depth == 1:
        clock.before_step(_framework, optimizer, False)


def _after(optimizer: Any, *_: object) -> None:
    global _depth
    _depth -= 1
    if not _depth:
        clock.step_ended(_framework, optimizer)
