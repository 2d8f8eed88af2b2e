"""A stand-in that sees a call's arguments and its end, and leaves the call's warnings where they were.

The name of this file is what does that: `stacklevel` passes over frames whose file has `importlib` and `_bootstrap` in
its name. So a warning of `torch.load` still points at the script's line, and is still shown once for each line.
"""

from __future__ import annotations

from sys import _getframe
from types import FunctionType, MethodType

from _firstfault_witness.taps import _StandIn, hide_frame, keep_from_compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FAILED: Any = object()


class Call:
    def __init__(self, caller: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.caller = caller  # the name of its module
        self.arguments, self.keywords = arguments, keywords
        self.result = FAILED

    def argument(self, position: int | None, *names: str) -> Any:
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[name] for name in names if self.keywords.get(name) is not None), None)


class Followed(_StandIn):
    """Calls `begin(call)` and `end(call)` around a function or a method. Neither may raise anything of its own."""

    def __init__(self, owner: Any, name: str, begin: Callable[[Call], None], end: Callable[[Call], None]) -> None:
        self._end = end
        super().__init__(owner, name, begin)
        if isinstance(owner, type):
            self.__module__, self._name = self.__wrapped__.__module__, self.__wrapped__.__qualname__

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and type(self.__wrapped__) is FunctionType
        return MethodType(self, instance) if binds else self

    def __call__(*arguments: Any, **keywords: Any) -> Any:  # `self` may be the name of one of the keywords
        self, call = arguments[0], Call(_caller(), arguments[1:], keywords)
        try:
            self._notice(call)
            call.result = self.__wrapped__(*call.arguments, **keywords)
            return call.result
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            self._end(call)


def _caller() -> object:
    frame = _getframe(1).f_back
    return frame and frame.f_globals.get("__name__")


keep_from_compiler(Followed.__call__, Followed.__get__, Call.__init__, _caller)
