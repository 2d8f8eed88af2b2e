"""Where torch's training loop calls the step clock and the checks."""

from __future__ import annotations

import sys
from sys import _getframe

from _firstfault_witness.taps import OnLookup, disguise, hide_frame, keep_from_compiler, when_imported
from _firstfault_witness.training import clock, hooks, inspection, lull, models, numerics
from _firstfault_witness.training.torch_framework import Torch
from _firstfault_witness.training.traced_steps import TracedSteps

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any


class _Steps:
    """An optimizer may step another inside its own step, as ZeRO does. Only the outermost counts."""

    def __init__(self, torch: Any, framework: Torch) -> None:
        self._framework = framework
        self._task = getattr(torch._C, "_current_graph_task_id", lambda: -1)
        self._depth = 0

    def before(self, optimizer: Any, arguments: Any, keywords: Any) -> None:
        if self._depth:  # or else an earlier step has raised
            self._depth = _steps_under_way() - 1
        self._depth += 1
        if self._depth > 1 or self._task() != -1:  # in a backward pass, the weights are only partly updated
            clock.state.crowded_at = clock.state.steps
        else:
            closure = arguments[1] if len(arguments) > 1 else keywords.get("closure")
            clock.before_step(self._framework, optimizer, callable(closure))

    def after(self, optimizer: Any, *_: object) -> None:
        self._depth = max(0, self._depth - 1)
        if not self._depth:
            clock.step_ended(self._framework, optimizer)

    def backward(self, outputs: Any) -> None:
        if self._task() != -1:  # activation checkpointing runs one backward pass inside another
            return
        is_loss = len(outputs) == 1 and self._framework.is_scalar(outputs[0])
        clock.backward_begins(self._framework, outputs[0] if is_loss else None)


def _steps_under_way() -> int:
    frame: FrameType | None = _getframe()
    count = 0
    while frame is not None:
        count += "profile_name" in frame.f_code.co_varnames and frame.f_code.co_filename.endswith("optimizer.py")
        frame = frame.f_back
    return max(1, count)


def watch_torch(torch: Any) -> None:
    framework, optimizers = Torch(torch), sys.modules["torch.optim.optimizer"]
    steps = _Steps(torch, framework)
    _watch_backward(torch.autograd, framework, hooks.outside_compiler(steps.backward))
    if not hasattr(optimizers, "register_optimizer_step_pre_hook"):  # before torch 2, batches are counted
        return

    def optimizer_made(optimizer: Any) -> None:
        models.use(framework)
        clock.optimizer_made()
        inspection.optimizer_made(optimizer)

    traced = TracedSteps(torch)
    optimizers.register_optimizer_step_pre_hook(traced.hook(steps.before, ends=False))
    optimizers.register_optimizer_step_post_hook(traced.hook(steps.after, ends=True))
    OnLookup(optimizers.Optimizer, "_patch_step_function", hooks.outside_compiler(optimizer_made))
    scalers = sys.modules.get("torch.amp.grad_scaler") or sys.modules["torch.cuda.amp.grad_scaler"]
    OnLookup(scalers.GradScaler, "_lazy_init_scale_growth_tracker", hooks.outside_compiler(numerics.scaler_made))
    if hooks.reads_tensors():
        _watch_models(torch, framework)


def _watch_backward(autograd: Any, framework: Torch, notice: Any) -> None:
    """This small function has returned when the backward pass begins, so no frame of ours is on its stack."""
    original = autograd._make_grads

    def make_grads(*arguments: Any, **keywords: Any) -> Any:
        try:
            made = original(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise
        if _getframe(1).f_code.co_name == "backward":
            outputs = arguments[0]
            if not (lull.steps and len(outputs) == 1 and clock.backward_in_lull(framework, outputs[0])):
                notice(outputs)
        return made

    disguise(make_grads, original, "_make_grads")
    keep_from_compiler(make_grads)
    autograd._make_grads = make_grads


def _watch_models(torch: Any, framework: Torch) -> None:
    """Unlike global forward hooks, these are not met in compiled code unless it builds a module."""
    modules = torch.nn.modules.module
    compiling = getattr(getattr(torch, "compiler", None), "is_compiling", None) or torch._utils.is_compiling

    def registered(module: Any, name: str, value: Any) -> None:
        if not compiling():
            models.module_made(module)

    modules.register_module_module_registration_hook(registered)
    modules.register_module_parameter_registration_hook(registered)
    OnLookup(modules.Module, "__setstate__", models.module_made)  # a copy, or a model that is loaded whole
    keep_from_compiler(registered, models.module_made)
    wrapper = torch.nn.parallel.DistributedDataParallel
    OnLookup(wrapper, "_ddp_init_helper", hooks.guarded(lambda made: models.wrapper_made(framework, made)))
    when_imported("deepspeed.runtime.engine", hooks.guarded(_watch_deepspeed))
    OnLookup(torch.utils.data.DistributedSampler, "__init__", models.sampler_made)


def _watch_deepspeed(engines: Any) -> None:
    """Its engine puts the model into its own table, where no registration hook sees it."""
    OnLookup(engines.DeepSpeedEngine, "_configure_distributed_model", models.module_made)
