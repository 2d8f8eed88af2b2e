"""Ways to learn that something is being called or imported, without appearing in its traceback.

An ordinary wrapper stays on the stack while the real function runs. These do their work while Python is
still looking the function up, and have returned before it is called.
"""

from __future__ import annotations

import sys

from _firstfault_witness import link, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import ModuleType
    from typing import Any, Callable


def quietly(function: Callable[..., object]) -> Callable[..., None]:
    """A bug of ours becomes a line for the launcher, never an exception in the job."""

    def guarded(*arguments: object) -> None:
        try:
            function(*arguments)
        except (RecursionError, MemoryError):
            return
        except Exception as error:
            if from_signal_handler(error):
                raise
            try:
                link.send("trouble", {"text": f"{function.__name__} failed: {type(error).__name__}: {error}"})
            except Exception:
                return

    return guarded


def from_signal_handler(error: BaseException) -> bool:
    """The script's handlers run wherever the main thread happens to be, and what they raise is the script's."""
    return stacks.in_signal_handler(stacks.of_traceback(error.__traceback__))


class Tap:
    """Takes the place of `owner.name`, and passes for it with `inspect`, `repr` and `pickle`."""

    def __init__(self, owner: Any, name: str, notice: Callable[..., None]) -> None:
        self.__wrapped__ = getattr(owner, name)
        self.__module__ = getattr(owner, "__name__", "")
        self.__doc__ = self.__wrapped__.__doc__
        self._name = name
        self._notice = notice
        setattr(owner, name, self)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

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


class OnLookup:
    """A class attribute that calls `notice(instance)` whenever an instance looks it up."""

    def __init__(self, original: Any, notice: Callable[[Any], None]) -> None:
        self._original = original
        self._notice = notice

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            self._notice(instance)
        return self._original.__get__(instance, owner)


class _ImportWatcher:
    """A finder that lets the others find a module, and learns from its spec when the import has ended."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)  # another finder may be asking the rest, as we do
        try:
            for finder in list(sys.meta_path):
                spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None  # type: ignore[arg-type]
                if spec is not None:
                    self._watch(name, spec)
                    return spec
            return None
        finally:
            self._finding.discard(name)

    def _watch(self, name: str, spec: Any) -> None:
        plain = type(spec)

        def assign(watched: Any, attribute: str, value: object) -> None:
            object.__setattr__(watched, attribute, value)
            if attribute == "_initializing" and not value:
                watched.__class__ = plain
                module = sys.modules.get(name)  # absent if the import failed
                if module is not None:
                    for action in self.waiting.pop(name, ()):
                        action(module)

        if plain.__name__ == "ModuleSpec":
            spec.__class__ = type(plain.__name__, (plain,), {"__setattr__": assign})


_watcher = _ImportWatcher()


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    """Call `action(module)` as soon as the script has imported it. We never import it ourselves."""
    if name in sys.modules:
        quietly(action)(sys.modules[name])
        return
    _watcher.waiting.setdefault(name, []).append(quietly(action))
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
