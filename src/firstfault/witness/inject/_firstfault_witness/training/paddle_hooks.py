"""Where Paddle's training loop calls the step clock and the checks. It has no hooks, so its methods are wrapped."""

from __future__ import annotations

import sys
from sys import _getframe

from _firstfault_witness.taps import InClass, OnLookup, disguise, hide_frame, when_imported
from _firstfault_witness.training import clock, hooks, inspection, lull, models, numerics
from _firstfault_witness.training.paddle_framework import Paddle

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Callable

# Fleet's wrappers that update the weights without calling the `step` of the optimizer inside them.
_STEPPING_WRAPPERS = {
    "meta_optimizers.dygraph_optimizer.dygraph_sharding_optimizer": (
        "DygraphShardingOptimizer",
        "DygraphShardingOptimizerV2",
    ),
    "utils.mix_precision_utils": ("MixPrecisionOptimizer",),
}


class _ScriptsMethod(InClass):
    """A wrapper in the script's own class would be pickled with it."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__wrapped__ if instance is None else self._notice.__get__(instance, owner)


class _Steps:
    """One optimizer's step may call its base class's, or another's. Only the outermost counts."""

    def __init__(self, paddle: Any, framework: Paddle) -> None:
        self._framework = framework
        self._is_eager = paddle.in_dynamic_mode
        self._depth = 0
        self._ended = hooks.guarded(clock.step_ended)

    def optimizer_made(self, optimizer: Any) -> None:
        if not self._is_eager():  # a static graph steps inside the executor
            return
        models.use(self._framework)
        clock.optimizer_made()
        inspection.optimizer_made(optimizer)
        for name in ("step", "minimize"):
            # In the class that defines it, so that the script can still replace it there.
            owner = next(cls for cls in type(optimizer).__mro__ if name in vars(cls))
            original = vars(owner)[name]
            if type(original).__name__ != "function" or original.__globals__ is globals():
                continue
            if owner.__module__.startswith("paddle."):
                setattr(owner, name, self._counting(name, original))
            else:
                _ScriptsMethod(owner, name, self._counting(name, original))

    def watch_wrappers(self, module: Any) -> None:
        for name in _STEPPING_WRAPPERS[module.__name__.partition(".fleet.")[2]]:
            owner = getattr(module, name, None)
            if owner is not None:
                owner.step = self._counting("step", owner.step)

    def _counting(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def method(optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
            lulled = not self._depth and clock.begins_in_lull(optimizer)
            counts = not (self._depth or lulled) and self._is_eager()
            inner = optimizer
            while counts and getattr(inner, "__dict__", {}).get("_inner_opt") is not None:
                inner = inner._inner_opt
            if counts:
                clock.before_step(self._framework, inner, name == "step" and bool(arguments or keywords))
            self._depth += 1
            try:
                result = original(optimizer, *arguments, **keywords)
            except BaseException as error:
                hide_frame(error)
                raise
            finally:
                self._depth -= 1
            if counts:
                self._ended(self._framework, inner)
            elif lulled:
                clock.ends_in_lull()
            return result

        disguise(method, original, name)
        return method

    def backward(self, output: Any) -> None:
        if not (lull.steps and clock.backward_in_lull(self._framework, output)) and self._is_eager():
            clock.backward_begins(self._framework, output if self._framework.is_scalar(output) else None)

    def backward_of(self, outputs: Any) -> None:
        """Recomputation runs one backward pass inside another."""
        frame: FrameType | None = _getframe()
        while frame is not None:
            if frame.f_code.co_name == "backward" and frame.f_globals.get("__name__", "").startswith("paddle."):
                return
            frame = frame.f_back
        self.backward(outputs[0] if isinstance(outputs, (list, tuple)) and len(outputs) == 1 else outputs)


def watch_paddle(paddle: Any) -> None:
    core = sys.modules.get("paddle.base.core") or sys.modules["paddle.fluid.core"]
    framework = Paddle(paddle, core)
    steps = _Steps(paddle, framework)
    OnLookup(paddle.optimizer.Optimizer, "_create_multi_tensor_dict", hooks.guarded(steps.optimizer_made))
    OnLookup(paddle.optimizer.AdamW, "__init__", hooks.guarded(steps.optimizer_made))  # it skips its base class's
    OnLookup(paddle.Tensor, "backward", hooks.guarded(steps.backward))
    _watch_autograd(paddle.autograd, hooks.guarded(steps.backward_of))
    for name in _STEPPING_WRAPPERS:
        when_imported("paddle.distributed.fleet." + name, hooks.guarded(steps.watch_wrappers))
    OnLookup(paddle.amp.AmpScaler, "__init__", hooks.guarded(numerics.scaler_made))
    if hooks.reads_tensors():
        _watch_models(paddle, core, framework)


def _watch_autograd(autograd: Any, notice: Callable[[Any], None]) -> None:
    """Fleet's pipeline calls this function instead of a tensor's method."""
    original = autograd.backward

    def backward(*arguments: Any, **keywords: Any) -> Any:
        notice(arguments[0] if arguments else keywords.get("tensors"))
        try:
            return original(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise

    disguise(backward, original, "backward")
    autograd.backward = sys.modules[original.__module__].backward = backward  # type: ignore[attr-defined]


def _watch_models(paddle: Any, core: Any, framework: Paddle) -> None:
    OnLookup(paddle.nn.Layer, "__init__", models.module_made)
    OnLookup(paddle.nn.Layer, "__setstate__", models.module_made)
    OnLookup(paddle.DataParallel, "init_reducer", hooks.guarded(lambda made: models.wrapper_made(framework, made)))
    OnLookup(paddle.io.DistributedBatchSampler, "__init__", models.sampler_made)

    def will_sync(reducer: object) -> None:
        for wrapper, _ in models.wrappers():
            if vars(wrapper).get("_reducer") is reducer:
                passes = framework.passes.setdefault(wrapper)
                passes["count"] = passes.get("count", 0) + 1

    original, notice = core.EagerReducer.prepare_for_backward, hooks.guarded(will_sync)

    def prepare(reducer: Any, *arguments: Any, **keywords: Any) -> Any:
        notice(reducer)
        try:
            return original(reducer, *arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise

    disguise(prepare, original, "prepare_for_backward")
    core.EagerReducer.prepare_for_backward = prepare
