"""How our code is entered from the training loop: unseen by the compiler, and never with an exception of its own."""

from __future__ import annotations

from sys import _getframe, modules

from _firstfault_witness import facts, link, role, stacks, text
from _firstfault_witness.taps import when_imported
from _firstfault_witness.training import lull

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable, Iterator

_FRAMES = 40


def wanted(family: str) -> bool:
    """Whether --training-checks includes it."""
    return not role.has_option("no-" + family)


def reads_tensors() -> bool:
    """Under `--training-checks none` only the clock runs."""
    return any(map(wanted, ("numerics", "replicas", "optimizer", "resume", "sampling")))


class Moment:
    """A point in the training loop, with the functions to call there. One that fails is not called again."""

    def __init__(self) -> None:
        self._actions: tuple[Callable[..., object], ...] = ()
        self._patient: list[Callable[..., object]] = []

    def add(self, action: Callable[..., object], *, can_wait: bool = False) -> None:
        """One that can wait is left out during a lull."""
        if action not in self._actions:
            self._actions += (action,)
            if can_wait:
                self._patient.append(action)
            else:
                lull.steps = 0

    def can_wait(self) -> bool:
        return all(map(self._patient.__contains__, self._actions))

    def remove(self, action: Callable[..., object]) -> None:
        """With cold caches, even a call that finds nothing to do takes several microseconds."""
        self._actions = tuple([other for other in self._actions if other != action])

    def __call__(self, *arguments: object) -> None:
        for action in self._actions:
            try:
                action(*arguments)
            except Exception as error:
                give_up(action, error)  # first, since the error may be a signal handler's
                self.remove(action)


def guarded(action: Callable[..., object]) -> Moment:
    moment = Moment()
    moment.add(action)
    return moment


def give_up(action: Callable[..., object], error: Exception) -> None:
    """Frameworks are extended in more ways than we know, and a healthy job must print nothing new for that."""
    stacks.reraise_if_theirs(error)
    facts.read([], str(error))
    problem = f"{getattr(action, '__qualname__', action)} gave up: {type(error).__name__}: {error}"
    link.send("trouble", {"text": text.head(problem, 300), "quiet": True})


def outside_compiler(action: Callable[..., object]) -> Callable[..., None]:
    """Guarded, and run as plain Python under torch.compile. Only for places where a graph breaks anyway."""
    moment = guarded(action)

    def run(*arguments: object) -> None:
        moment(*arguments)

    disabled: Callable[..., None] = run
    is_traced: Callable[[], object] = bool
    is_watched: Callable[[], object] = bool  # this call comes from compiled code, after a graph break

    def entry(*arguments: object) -> None:
        if is_traced() or is_watched():
            disabled(*arguments)
        else:
            moment(*arguments)

    def disable(dynamo: Any) -> None:
        nonlocal disabled, is_traced, is_watched
        torch, disabled = modules["torch"], dynamo.disable(run)
        callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
        is_traced, is_watched = (torch.compiler.is_dynamo_compiling, callback) if callback else (_always, bool)
        lull.is_traced = is_traced

    when_imported("torch._dynamo", disable)
    return entry


def _always() -> bool:
    return True


def keep_all_from_compiler() -> None:
    """torch.compile looks at each function that is called after a graph break, the loaders' hooks among them."""

    def skip(frames: Any) -> None:
        ours = [module for name, module in list(modules.items()) if name.startswith("_firstfault_witness")]
        for module in ours if hasattr(frames, "skip_code") else ():
            for code in _codes(list(vars(module).values()), module.__name__):
                frames.skip_code(code)

    when_imported("torch._dynamo.eval_frame", skip)


def _codes(values: Iterable[Any], module: str) -> Iterator[Any]:
    """Of the functions among these that the module defines, with their classes' and their inner ones."""
    for value in values:
        kind = type(value).__name__
        if kind == "code":
            yield value
            yield from _codes(value.co_consts, module)
        elif kind == "property":
            yield from _codes([value.fget], module)
        elif kind in ("function", "type") and value.__module__ == module:
            yield from _codes(vars(value).values() if kind == "type" else [value.__code__], module)


def here() -> list[dict[str, Any]]:
    """The script's stack, as the `frames` of a reading."""
    return stacks.describe(stacks.of_frame(_getframe()), _FRAMES)
