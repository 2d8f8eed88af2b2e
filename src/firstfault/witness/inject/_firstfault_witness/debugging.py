"""--debug: checks indices before embedding and loss calls, and looks at what each module yields.

A check only reports. The call goes ahead unchanged, so a job that would have succeeded still does.
"""

from __future__ import annotations

import sys

from _firstfault_witness import facts, link, stacks, tensors
from _firstfault_witness.nonfinite import Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_REPORT_LIMIT = 20

_tracker = Tracker()
_reports = 0
_paddle_capturing: Callable[[], bool] = bool  # a CUDA graph, which reading a value would spoil


def watch_torch(torch: Any) -> None:
    compiling = _torch_compiling(torch)
    modes = getattr(torch._C, "_len_torch_dispatch_stack", int)

    def eager() -> bool:
        """Reading a value would break a graph that is being traced or captured."""
        if compiling() or torch._C._get_tracing_state() or modes():
            return False
        capturing = getattr(torch.cuda, "is_current_stream_capturing", bool)
        return not (torch.cuda.is_initialized() and capturing())

    def after_forward(module: Any, inputs: Any, output: Any) -> None:
        if eager():
            _try(_tracker.look, module, inputs, output)

    _check_functions(torch.nn.functional, eager)
    torch.nn.modules.module.register_module_forward_hook(after_forward)


def _torch_compiling(torch: Any) -> Callable[[], bool]:
    for owner in (getattr(torch, "compiler", None), torch._utils):
        if hasattr(owner, "is_compiling"):
            return owner.is_compiling  # type: ignore[no-any-return,union-attr]
    return bool


def watch_paddle(paddle: Any) -> None:
    """Paddle has no hook for all layers at once."""
    import functools

    global _paddle_capturing
    core = sys.modules.get("paddle.base.core") or sys.modules.get("paddle.fluid.core")
    _paddle_capturing = getattr(core, "is_cuda_graph_capturing", bool)
    call, eager = paddle.nn.Layer.__call__, paddle.in_dynamic_mode

    @functools.wraps(call)
    def call_and_look(self: Any, *inputs: Any, **keywords: Any) -> Any:
        output = call(self, *inputs, **keywords)
        if eager():
            _try(_tracker.look, self, (inputs, keywords), output)
        return output

    _check_functions(paddle.nn.functional, eager)
    paddle.nn.Layer.__call__ = call_and_look


def _check_functions(functional: Any, eager: Callable[[], bool]) -> None:
    for name in tensors.TABLES + tensors.LOSSES:
        if hasattr(functional, name):
            checked = _checked(name, getattr(functional, name), eager)
            checked.__module__ = functional.__name__  # where pickle will look for it
            setattr(functional, name, checked)


def _checked(name: str, original: Any, eager: Callable[[], bool]) -> Any:
    import functools
    import inspect

    signature = inspect.signature(original)

    def check(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        _try(lambda: _check_index(name, signature.bind(*arguments, **keywords)))

    def look(arguments: tuple[Any, ...], result: Any) -> None:
        if name in tensors.LOSSES:
            _try(_tracker.look_at_loss, name, arguments, result)

    def checked(*arguments: Any, **keywords: Any) -> Any:
        if not eager():
            return original(*arguments, **keywords)
        check(arguments, keywords)
        result = original(*arguments, **keywords)
        look(arguments, result)
        return result

    functools.update_wrapper(checked, original)
    # Both have TorchScript compile the original; torch 1 knows only the second way.
    vars(checked).update(__prepare_scriptable__=lambda: original)
    vars(checked).update(__script_if_tracing_wrapper=True, __original_fn=original)
    return checked


def _check_index(function: str, call: Any) -> None:
    global _reports
    call.apply_defaults()
    found = tensors.bad_index(function, call.arguments, gpu=True)
    if found is None:
        return
    places = stacks.of_frame(sys._getframe())
    module = facts.caller_name([frame for frame, _ in places], function)
    facts.checked.update(index=str(found[0]), size=str(found[1]), module=module)
    _reports += 1
    if _reports <= _REPORT_LIMIT:
        fields = {"index": found[0], "size": found[1], "module": module, "label": function in tensors.LOSSES}
        link.send("badindex", {**fields, "frames": stacks.describe(places)})


def _try(check: Callable[..., None], *arguments: object) -> None:
    """Sparse, batched and quantised tensors refuse some of what we ask, and a full GPU refuses all of it."""
    if facts.gpu_failed() or _paddle_capturing():
        return
    try:
        check(*arguments)
    except Exception as error:
        stacks.reraise_if_theirs(error)
        facts.read([], str(error) if isinstance(error, (RuntimeError, OSError)) else "")
