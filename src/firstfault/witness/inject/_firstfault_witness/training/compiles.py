"""Times torch.compile and Paddle's `to_static`. Only a function that was compiled before counts as recompiled."""

from __future__ import annotations

import sys
from _thread import get_ident
from sys import _getframe
from time import monotonic

from _firstfault_witness import text
from _firstfault_witness.taps import WithArguments, disguise, hide_frame, when_imported
from _firstfault_witness.training import clock, hooks, profiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_REMEMBERED = 4096


class _State:
    depth = 0
    began = 0.0
    is_repeat = False
    compiled: set[object] = set()
    step = 0  # of the latest recompilation


class Recompiled:
    seconds = 0.0
    steps = 0  # in which it happened
    reason = ""
    lines: profiler.Lines = ()


def watch_torch() -> None:
    when_imported("torch._dynamo.callback", _watch_dynamo)


def watch_paddle() -> None:
    def translator(module: Any) -> None:
        _time(module, "OpcodeExecutorCache", "translate", lambda _, frame, *rest: frame.f_code)

    def programs(module: Any) -> None:
        _time(module, "ProgramCache", "_build_once", lambda cache, *rest: _program_of(cache))

    when_imported("paddle.jit.sot.opcode_translator.executor.executor_cache", translator)
    when_imported("paddle.jit.dy2static.program_translator", programs)


def _watch_dynamo(callback: Any) -> None:
    """Callbacks that are registered in the usual way are forgotten at `torch.compiler.reset`."""
    handler = getattr(callback, "callback_handler", None)
    if hasattr(handler, "run_start_callbacks") and hasattr(handler, "run_end_callbacks"):
        WithArguments(handler, "run_start_callbacks", hooks.guarded(_dynamo_begins))
        WithArguments(handler, "run_end_callbacks", hooks.guarded(lambda *_: _end()))


def _dynamo_begins(details: object = None) -> None:
    """An id such as `3/1` stands for the second compilation of function 3. Older releases give none."""
    function = str(getattr(details, "compile_id", "")).rpartition("/")[0]
    _begin((getattr(details, "callback_trigger", None), function))


def _program_of(cache: Any) -> object:
    return getattr(cache._recent_cache_key.function_spec.dygraph_function, "__code__", None)


def _time(module: Any, class_name: str, name: str, subject: Callable[..., object]) -> None:
    owner = getattr(module, class_name, None)
    original: Any = getattr(owner, name, None)
    if original is None:
        return
    begin, end = hooks.guarded(lambda *arguments: _begin(_subject(subject, arguments))), hooks.guarded(_end)

    def method(*arguments: Any, **keywords: Any) -> Any:
        begin(*arguments)
        try:
            return original(*arguments, **keywords)
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            end()

    disguise(method, original, name)
    setattr(owner, name, method)


def _subject(subject: Callable[..., object], arguments: tuple[object, ...]) -> object:
    try:
        return subject(*arguments)
    except AttributeError:  # a program that is built for export
        return None


def _begin(function: object) -> None:
    if clock.state.steps and get_ident() != clock.state.thread:
        return
    _State.depth += 1
    if _State.depth == 1:
        _State.began, _State.is_repeat = monotonic(), function in _State.compiled
        if len(_State.compiled) < _REMEMBERED:
            _State.compiled.add(function)


def _end() -> None:
    if not _State.depth or (clock.state.steps and get_ident() != clock.state.thread):
        return
    _State.depth -= 1
    if _State.depth:
        return
    seconds, step = monotonic() - _State.began, clock.state.steps
    clock.spend("compile", seconds)
    if step and _State.is_repeat:
        Recompiled.seconds += seconds
        Recompiled.steps += step != _State.step
        Recompiled.lines = profiler.lines(profiler.walk(_getframe(1)))
        Recompiled.reason = _torchs_reason() or Recompiled.reason
        _State.step = step


def _torchs_reason() -> str:
    """The guard that failed, without the source line after it or the value that it wanted, which may be a sample's."""
    context = getattr(sys.modules.get("torch._dynamo.utils"), "get_metrics_context", None)
    reason = getattr(context and context(), "_metrics", {}).get("recompile_reason") or ""
    guard, equals, _ = reason.partition(": ")[2].partition("\n")[0].partition(" #")[0].partition(" == ")
    return text.head(guard.strip() + (equals and " == ..."), 200)
