"""Follows the data loaders: each pass over one, how long the script waits for it, and whether it trains on it.

No frame of ours is on the stack while a loader runs, so tracebacks and the lines that warnings name stay as they are.
"""

from __future__ import annotations

import sys
from _functools import partial  # type: ignore[import-not-found]
from _thread import get_ident
from _weakref import ref
from collections import deque
from itertools import repeat
from time import monotonic

from _firstfault_witness import stacks
from _firstfault_witness.taps import Before, OnLookup, PerObject, when_imported
from _firstfault_witness.training import clock, hooks, lull

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

_AHEAD, _AHEAD_ALONE = 1024, 64  # batches whose indices are drawn before they are delivered, with workers and without
_AT_ONCE = 8  # loaders that feed one backward pass

at_pass = hooks.Moment()  # with the `Pass` and the loader's iterator, when the first batch has come
at_batch = hooks.Moment()  # with the `Pass`, the loader's iterator and the batch, before the script has it
at_training = hooks.Moment()  # with the `Pass` whose batch a backward pass is taken to be for


class Pass:
    """One run through a loader: usually an epoch, but a peek is one too."""

    def __init__(self, workers: int) -> None:
        self.workers = workers
        self.frames: list[dict[str, Any]] = []  # where the script asked for the first batch
        self.batches = 0  # that were delivered
        self.trained = 0  # of those, the ones that a backward pass followed
        self.indices: Any = None  # what the sampler gave for the latest batch, or the one that failed, if that is known
        self.drawn: deque[Any] = deque(maxlen=_AHEAD if workers else _AHEAD_ALONE)
        self.ended = False  # the latest request got no batch
        self.inner = False  # it feeds another loader
        self.unused = 0  # batches that came since a backward pass
        self.backwards = -1  # the clock's count when the latest came
        self.rounds = 0  # how many times in a row it has been read between backward passes

    def note(self, indices: Any) -> Any:
        self.drawn.append(indices if _are_numbers(indices) else None)
        return indices


class State:
    def __init__(self) -> None:
        self.training: Pass | None = None  # the latest that was trained on
        self.calls: dict[
            int, tuple[float, Pass | None, object]
        ] = {}  # by thread: its outermost call, and when it began
        self.feeding: list[Pass] = []  # those read for the coming backward pass, the latest last
        self.backwards = 0  # the clock's count when that list was begun
        self.previous = 0  # and the list before
        self.lulled = 0  # the id of the iterator whose batches are only timed and counted during a lull
        self.asked_at = 0.0  # for such a batch, until it has come
        self.unanswered = False  # the latest request got no batch, as at the end of an epoch


state = State()
_passes = PerObject()  # by iterator
_raised_at: dict[int, float] = {}  # by thread, until it next comes by
# The callback of a weak reference. It runs no Python code, where a signal handler's exception would be lost.
_note_raise = partial(next, map(_raised_at.__setitem__, iter(get_ident, None), iter(monotonic, None)))


def watch_torch(torch: Any) -> None:
    def watch(module: Any) -> None:
        _follow(module.DataLoader, "_get_iterator", [module._BaseDataLoaderIter], torch.is_grad_enabled)
        module._BaseDataLoaderIter._sampler_iter = _SamplerSlot(lambda _, sampler: sampler)
        # torchdata saves the state of the sampler's iterator, so that one stays itself.
        _Followed(module._BaseDataLoaderIter, "_next_index", _draw, _draw_in_lull)

    when_imported("torch.utils.data.dataloader", watch)


def watch_paddle(paddle: Any) -> None:
    module = sys.modules.get("paddle.io.dataloader.dataloader_iter")
    if module is not None:
        kinds = [module._DataLoaderIterSingleProcess, module._DataLoaderIterMultiProcess]
        _follow(kinds[1], "_init_workers", kinds, paddle.is_grad_enabled)
        module._DataLoaderIterBase._sampler_iter = _SamplerSlot(lambda run, sampler: map(run.note, sampler))


def _follow(owner: type, starting: str, iterators: list[type], has_grad: Callable[[], bool]) -> None:
    """Not `__iter__`: an interrupt while Python looks that up becomes "object is not iterable"."""
    _Followed(owner, starting, lambda method, _: _Call(None, has_grad).around(method))
    for kind in iterators:
        _Followed(kind, "__next__", lambda method, iterator: _Call(iterator, has_grad).around(method), _next_in_lull)
    clock.at_backward.add(_backward_begins, can_wait=True)
    clock.in_each_step += [at_batch, at_training]
    clock.at_exit.add(_raise)
    clock.at_fork.add(_forget)


def _forget() -> None:
    _raise()
    _raised_at.clear()
    vars(state).update(vars(State()), calls={key: call for key, call in state.calls.items() if key == get_ident()})


class _Followed(OnLookup):
    """For a method with no arguments. `notice(method, instance)` returns an iterator whose one item is the result."""

    def __init__(self, owner: type, name: str, notice: Callable[..., Any], in_lull: Any = None) -> None:
        super().__init__(owner, name, notice)
        self._in_lull = in_lull

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if not lull.is_traced() and lull.steps and id(instance) == state.lulled and self._in_lull:
            return partial(next, self._in_lull(self.__wrapped__, repeat(instance)))
        method = self.__wrapped__.__get__(instance, owner)
        return method if instance is None else _Bound(method, self._notice)


class _Bound(Before):
    def __init__(self, method: Any, notice: Callable[[Any, Any], Iterator[Any]]) -> None:
        self.__wrapped__, self._notice, self.__module__ = method, notice, ""

    @property
    def __call__(self) -> Any:
        return self._notice(self.__wrapped__, self.__wrapped__.__self__).__next__


class _SamplerSlot:
    """Stands as `_sampler_iter`, which is set as each pass begins. With no `__get__`, reading it is as before."""

    def __init__(self, follow: Callable[[Pass, Any], Any]) -> None:
        self._follow = follow

    def __set__(self, iterator: Any, sampler: Any) -> None:
        if state.asked_at and state.training is not None:
            state.training.ended = state.unanswered = True
        state.lulled, state.asked_at = 0, 0.0
        run = _passes.setdefault(iterator)["pass"] = Pass(getattr(iterator, "_num_workers", 0))
        vars(iterator)["_sampler_iter"] = sampler if sampler is None else self._follow(run, sampler)

    def __delete__(self, iterator: Any) -> None:
        vars(iterator).pop("_sampler_iter", None)


def _are_numbers(indices: Any) -> bool:
    """A sampler may give the samples themselves, and those must not be kept."""
    kind = type(indices)
    if kind is list or kind is tuple:
        return bool(indices) and type(indices[0]).__name__.startswith(("int", "uint"))
    return kind.__name__.startswith(("int", "uint", "ndarray")) or (kind.__name__ == "Tensor" and _is_on_host(indices))


def _is_on_host(tensor: Any) -> bool:
    return getattr(tensor, "is_cuda", None) is False


def _draw(method: Any, iterator: Any) -> Iterator[Any]:
    run, drawing = _passes.get(iterator).get("pass"), map(method.__func__, (iterator,))
    return drawing if run is None else map(run.note, drawing)


def _draw_in_lull(function: Any, iterators: Iterator[Any]) -> Iterator[Any]:
    return map(state.training.note, map(function, iterators))  # type: ignore[union-attr]


def _next_in_lull(function: Any, iterators: Iterator[Any]) -> Iterator[Any]:
    state.asked_at = monotonic()
    return map(partial(_came_in_lull, state.training), map(function, iterators))


def _came_in_lull(run: Any, batch: Any) -> Any:
    seconds = monotonic() - state.asked_at if state.asked_at else 0.0
    spent, state.asked_at = clock.state.spent, 0.0
    spent["loader"] = spent.get("loader", 0.0) + seconds
    clock.state.batches += 1
    run.batches, run.trained = run.batches + 1, run.trained + 1
    run.indices = run.drawn.popleft() if run.drawn else None
    return batch


class _Call:
    """A call for a batch, or with no iterator, the call that starts a pass and its workers.

    `map` makes the calls, from C. It holds the only reference to this object, which so goes if the loader raises.
    """

    def __init__(self, iterator: Any, has_grad: Callable[[], bool]) -> None:
        self.iterator, self.has_grad, self.outermost = iterator, has_grad, False

    def around(self, method: Any) -> Iterator[Any]:
        return map(self.leave, map(method.__func__, map(self.enter, (method.__self__,))))

    def enter(self, instance: Any) -> Any:
        self.instance = instance
        if _raised_at:
            _raised()
        if get_ident() not in state.calls:  # a worker that was forked inside a call stays inside it
            _entered(self)
        return instance

    def leave(self, result: Any) -> Any:
        if self.outermost:
            _returned(self, result)
        return result


def _enter(call: _Call) -> None:
    run = _passes.get(call.iterator).get("pass")
    if run is not None:
        if not run.frames:
            run.frames = hooks.here()
            run.inner = _is_in_worker()
        if run.inner:
            return
        if not state.unanswered:
            clock.batch_requested()
        state.unanswered = True
    call.outermost = True
    state.calls[get_ident()] = monotonic(), run, ref(call, _note_raise)


def _is_in_worker() -> bool:
    """Or on the thread where Paddle reads the dataset."""
    frames = stacks.of_frame(sys._getframe())
    return any(
        stacks.name_of(frame)[1] in ("_worker_loop", "_thread_loop") and _is_loader(frame) for frame, _ in frames
    )


def _is_loader(frame: Any) -> bool:
    return stacks.name_of(frame)[0].startswith(("torch.utils.data.", "torchdata.", "paddle.io."))


def _raise() -> None:
    """Accounts for this thread's latest call, if that raised."""
    ended = _raised_at.pop(get_ident(), None)
    if ended is None or get_ident() not in state.calls:
        return
    began, run, _ = state.calls.pop(get_ident())
    clock.spend("loader", ended - began)
    if run is not None:
        run.ended = True
        if run.drawn:  # the script may catch the error and ask for the next batch
            run.indices = run.drawn.popleft()


def _return(call: _Call, result: Any) -> None:
    clock.spend("loader", monotonic() - state.calls.pop(get_ident())[0])
    run: Any = (_passes.get(call.instance) or _passes.get(result)).get("pass")
    if run is None:
        return
    if call.iterator is not None:
        state.unanswered = run.ended = False
        run.batches += 1
        run.indices = run.drawn.popleft() if run.drawn else None
        if call.has_grad():
            _feed(run)
        if run is state.training and get_ident() == clock.state.thread:
            state.lulled = id(call.iterator)
        if run.batches == 1:
            at_pass(run, call.iterator)
        at_batch(run, call.iterator, result)


def _feed(run: Pass) -> None:
    backwards = clock.state.backwards
    if state.backwards != backwards:
        for other in state.feeding:
            other.unused = 0
        state.previous, state.backwards, state.feeding = state.backwards, backwards, [run]
    if run.backwards != backwards:
        run.rounds = run.rounds + 1 if run.backwards == state.previous else 1
    run.backwards, run.unused = backwards, run.unused + 1
    if not state.feeding or state.feeding[-1] is not run:
        others = state.feeding and [other for other in state.feeding[1 - _AT_ONCE :] if other is not run]
        state.feeding = [*others, run]


def _backward_begins(*_: object) -> None:
    """It is for one batch only, since some trainers fetch all of a step's batches first.

    That is from the loader that was read last, unless an evaluation came between a training batch and its use.
    """
    if _raised_at:
        _raise()
    feeding = state.feeding
    if len(feeding) == 1 and feeding[0].unused:  # as at nearly every step
        main = feeding[0]
    else:
        feeding = [run for run in feeding if run.unused]
        if not feeding:
            return
        going = [run for run in feeding if not run.ended] or feeding
        main = state.training if state.training in going else going[-1]
    for run in feeding:
        if run is main or run.rounds > 1:  # loaders that are zipped are all read for each step
            run.unused -= 1
    main.trained += 1
    if main is not state.training:
        state.lulled = 0
    state.training = main
    at_training(main)


_entered = hooks.outside_compiler(_enter)
_returned = hooks.outside_compiler(_return)
_raised = hooks.outside_compiler(_raise)
