"""Ways to learn that something is being called or imported, without appearing in its traceback.

An ordinary wrapper stays on the stack while the real function runs. These do their work while Python is
still looking the function up, and have returned before it is called.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _operator import getitem
from _weakref import ref

from _firstfault_witness import link, stacks, text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable

COMPILED_METHODS = ("instancemethod", "builtin_function_or_method")  # their types, by the release of pybind11


def quietly(function: Callable[..., object]) -> Callable[..., None]:
    """A bug of ours becomes a line for the launcher, never an exception in the job."""

    def guarded(*arguments: object) -> None:
        try:
            function(*arguments)
        except (RecursionError, MemoryError):
            return
        except Exception as error:
            stacks.reraise_if_theirs(error)
            try:
                problem = f"{function.__name__} failed: {type(error).__name__}: {error}"
                link.send("trouble", {"text": text.head(problem, 300)})
            except Exception:
                return

    return guarded


class Tap:
    """Takes the place of `owner.name`, and passes for it with `inspect`, `mock`, `repr`, `==` and `pickle`."""

    def __init__(self, owner: Any, name: str, notice: Callable[..., Any]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self.__module__ = getattr(owner, "__name__", "")
        self.__doc__ = self.__wrapped__.__doc__
        self._name = name
        self._notice = notice
        setattr(owner, name, self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __eq__(self, other: object) -> bool:
        return self is other or bool(self.__wrapped__ == other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __deepcopy__(self, _: object) -> Tap:
        return self

    def __reduce__(self) -> Any:
        return self._name if self.__module__ else self.__wrapped__.__reduce__()


class _StandIn(Tap):
    """Also has every attribute of what it replaces."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


class Before(_StandIn):
    """Calls `notice()` before each call of a module's function or of one object's method."""

    @property
    def __call__(self) -> Any:
        self._notice()
        return self.__wrapped__


class WithArguments(_StandIn):
    """Calls `notice(*arguments)` first. This one does stay on the stack, so it is for functions that exit."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        self._notice(*arguments, *keywords.values())
        try:
            return self.__wrapped__(*arguments, **keywords)
        except SystemExit:  # before 3.12, only catching it makes an object of it, from which Python reads `code`
            raise


class After(_StandIn):
    """Calls `notice()` last. It too stays on the stack, so it is for small private functions that do not fail."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        result = self.__wrapped__(*arguments, **keywords)
        self._notice()
        return result


class Around(_StandIn):
    """Returns `notice(original, *arguments)`. It stays on the stack, so it is for calls that end at once."""

    def __call__(self, *arguments: object, **keywords: object) -> Any:
        return self._notice(self.__wrapped__, *arguments, **keywords)


def around_method(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """The same for a method, which has to be a function to be bound."""
    original = getattr(owner, name)

    def method(*arguments: object) -> Any:
        return replacement(original, *arguments)

    _copy_attributes(method, original)
    setattr(owner, name, method)


def disguise(wrapper: Any, original: Any, name: str) -> None:
    """Give a function the attributes of the one that it wraps, and its frames that name."""
    _copy_attributes(wrapper, original)
    code = wrapper.__code__
    if hasattr(code, "replace"):
        wrapper.__code__ = code.replace(co_name=name)
    else:  # Python 3.7
        fields = "argcount kwonlyargcount nlocals stacksize flags code consts names varnames filename"
        before = [getattr(code, "co_" + field) for field in fields.split()]
        after = code.co_firstlineno, code.co_lnotab, code.co_freevars, code.co_cellvars
        wrapper.__code__ = type(code)(*before, name, *after)


def _copy_attributes(wrapper: Any, original: Any) -> None:
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        setattr(wrapper, attribute, getattr(original, attribute))
    vars(wrapper).update(getattr(original, "__dict__", {}), __wrapped__=original)


def hide_frame(error: BaseException) -> None:
    """Take the wrapper that has caught this out of its traceback. Before Python 3.11, `raise` puts it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def is_refusal(error: BaseException) -> bool:
    """Whether the wrapped function raised this, and not a signal handler that ran as it returned."""
    return isinstance(error, Exception) and not stacks.in_signal_handler(stacks.of_traceback(error.__traceback__))


class PerObject:
    """A dictionary for each object, which goes when the object does. The object's `==` and `hash` are not called."""

    def __init__(self) -> None:
        self._kept: dict[int, tuple[dict[Any, Any], object]] = {}

    def __len__(self) -> int:
        return len(self._kept)

    def get(self, owner: object) -> dict[Any, Any]:
        return self._kept.get(id(owner), ({}, None))[0]

    def setdefault(self, owner: object) -> dict[Any, Any]:
        kept, number = self._kept, id(owner)
        if number not in kept:
            kept.setdefault(number, ({}, ref(owner, partial(kept.pop, number))))
        return kept[number][0]


class OnLookup(_StandIn):
    """Calls `notice(instance)` whenever an instance looks this method up."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None and not issubclass(type(instance), type):  # `inspect` binds `__init__` to the class
            self._notice(instance)
        return self.__wrapped__.__get__(instance, owner)

    @property
    def __call__(self) -> Any:
        """For those who take it from the class's dictionary, as `mock` and `wrapt` do."""
        return self.__wrapped__


class InClass(OnLookup):
    """For a class that may be the script's own. cloudpickle and dill store such a class whole, and get the original."""

    def __init__(self, owner: type, name: str, notice: Callable[..., Any]) -> None:
        super().__init__(owner, name, notice)
        self.__module__ = self.__wrapped__.__module__

    @property
    def __dict__(self) -> Any:  # type: ignore[override]
        return self.__wrapped__.__dict__

    def __reduce__(self) -> Any:
        return getitem, ((self.__wrapped__,), 0)


class _ImportWatcher:
    """Stands as `ModuleSpec._initializing`, which Python clears when an import has ended, whichever finder served it.

    With no `__get__`, reading the attribute still gives the spec's own value, or else this object.
    """

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}

    def __set__(self, spec: Any, initializing: bool) -> None:
        spec.__dict__["_initializing"] = initializing
        if not initializing and spec.name in self.waiting:
            module = sys.modules.get(spec.name)  # absent if the import failed
            if module is not None:
                for action in self.waiting[spec.name]:
                    action(module)

    def __bool__(self) -> bool:
        return False


_watcher = _ImportWatcher()


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action(module)` if it is loaded, and whenever the script loads it anew. We do not import it for this."""
    if name in sys.modules:
        quietly(action)(sys.modules[name])
    _watcher.waiting.setdefault(name, []).append(quietly(action))
    type(sys.__spec__)._initializing = _watcher  # type: ignore[attr-defined]


def keep_from_compiler(*functions: Callable[..., Any]) -> None:
    """After a graph break, torch.compile takes up each Python function that is called with a tensor."""

    def skip(frames: Any) -> None:
        for function in functions if hasattr(frames, "skip_code") else ():
            frames.skip_code(function.__code__)

    when_imported("torch._dynamo.eval_frame", skip)
