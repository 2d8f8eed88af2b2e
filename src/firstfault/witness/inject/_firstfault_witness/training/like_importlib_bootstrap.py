"""A stand-in that sees a call's arguments and its end, and leaves the call's warnings where they were.

The name of this file is what does that: `stacklevel` passes over frames whose file has `importlib` and `_bootstrap` in
its name. So a warning of `torch.load` still points at the script's line, and is still shown once for each line.
"""

from __future__ import annotations

from sys import _getframe
from time import monotonic, thread_time
from types import FunctionType, MethodType

from _firstfault_witness.taps import hide_frame, keep_from_compiler

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

FAILED: Any = object()
_OWN = ("_original", "_begin", "_end", "_name", "_rested_at", "__module__", "__doc__")
_REST = 100  # times as long as a rationed stand-in has worked
_MOST_OWED = 25.0  # seconds of rest


class Call:
    def __init__(self, caller: object, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.caller = caller  # the name of its module
        self.arguments, self.keywords = arguments, keywords
        self.result = FAILED

    def argument(self, position: int | None, *names: str) -> Any:
        if position is not None and position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[name] for name in names if self.keywords.get(name) is not None), None)


class Followed:
    """Calls `begin(call)` and `end(call)` around a function or a method. Neither may raise anything of its own.

    Scripts patch these functions: they set `__defaults__`, copy `__dict__` with `functools.wraps`, and look for
    `__wrapped__`. So every attribute is read from the original and written to it.
    """

    def __init__(self, owner: Any, name: str, begin: Callable[[Call], None], end: Callable[[Call], None]) -> None:
        self._original, self._begin, self._end = getattr(owner, name), begin, end
        self._rested_at: float | None = None
        self.__doc__ = self._original.__doc__
        in_class = isinstance(owner, type)
        self.__module__ = owner.__module__ if in_class else owner.__name__
        self._name = f"{owner.__qualname__}.{name}" if in_class else name
        setattr(owner, name, self)

    def ration(self) -> None:
        """For a function that may be called for each of a million records: calls are let by once we cost too much."""
        self._rested_at = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OWN:
            object.__setattr__(self, name, value)
        else:
            setattr(self._original, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self._original, name)

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self._original.__dict__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self._original == other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self._name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and type(self._original) is FunctionType
        return MethodType(self, instance) if binds else self

    def __call__(*arguments: Any, **keywords: Any) -> Any:  # `self` may be the name of one of the keywords
        self, call = arguments[0], None
        try:
            if self._rested_at is not None and self._rested_at - monotonic() > _MOST_OWED:
                return self._original(*arguments[1:], **keywords)
            call = Call(_caller(), arguments[1:], keywords)
            self._tell(self._begin, call)
            call.result = self._original(*call.arguments, **keywords)
            return call.result
        except BaseException as error:
            hide_frame(error)
            raise
        finally:
            if call is not None:
                self._tell(self._end, call)

    def _tell(self, notice: Callable[[Call], None], call: Call) -> None:
        if self._rested_at is None:
            notice(call)
            return
        began = thread_time()
        notice(call)
        self._rested_at = max(self._rested_at, monotonic()) + _REST * (thread_time() - began)


def _caller() -> object:
    frame = _getframe(1).f_back
    return frame and frame.f_globals.get("__name__")


keep_from_compiler(Followed.__call__, Followed.__get__, Call.__init__, _caller)
