"""What a loader's samplers and dataset are meant to do, as far as their attributes and their code show it."""

from __future__ import annotations

from types import CodeType, FunctionType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LINKS = ("sampler", "batch_sampler")
_SWITCHES = ("shuffle", "_shuffle", "_shuffling")
_SHUFFLING = frozenset(("shuffle", "randperm", "permutation"))
_DRAWING = _SHUFFLING | {"multinomial", "randint", "integers", "choice", "choices", "sample", "randrange"}
_MOST = 16


def chain(iterator: Any) -> list[Any]:
    """The loader's sampler, and those that it wraps."""
    own = vars(iterator)
    found = [own.get("_index_sampler", own.get("_batch_sampler"))]
    for sampler in found:
        inner = map(_attributes(sampler).get, _LINKS)
        found += [each for each in inner if each is not None and len(found) < _MOST]
    return found


def shuffles(samplers: list[Any]) -> bool:
    """A fixed list of indices may look as random as a shuffle does: a curriculum, or a split."""
    return any(_does(sampler, _DRAWING) for sampler in samplers)


def dataset_shuffles(dataset: Any) -> bool:
    return _does(dataset, _SHUFFLING)


def repeats(samplers: list[Any]) -> bool:
    """As in repeated augmentation, which gives one sample to several ranks on purpose."""
    names = [name for each in samplers for name in (type(each).__name__, *_attributes(each), *names_used(type(each)))]
    names += [type(each).__doc__ or "" for each in samplers if not _is_stock(each)]
    return any(word in name.lower() for name in names for word in ("repeat", "repetition"))


def shards(samplers: list[Any]) -> int:
    """Among how many ranks it was told to divide the data."""
    counts = [_attributes(sampler).get(name) for sampler in samplers for name in ("num_replicas", "nranks")]
    return next((count for count in counts if type(count) is int), 0)


def are_stock(samplers: list[Any]) -> bool:
    return all(map(_is_stock, samplers))


def _is_stock(sampler: Any) -> bool:
    """Whether the framework's own code gives its order."""
    return getattr(getattr(type(sampler), "__iter__", None), "__module__", "").startswith(("torch.", "paddle."))


def _does(owner: Any, names: frozenset[str]) -> bool:
    for switch in map(_attributes(owner).get, _SWITCHES):
        if type(switch) in (bool, int):
            return bool(switch)
    return not names.isdisjoint(names_used(type(owner)))


def _attributes(owner: Any) -> dict[str, Any]:
    return vars(owner) if type(owner).__dictoffset__ else {}


def names_used(kind: type, entries: tuple[str, ...] = ("__iter__", "set_epoch")) -> set[str]:
    """By these methods, and by the methods and functions that they call."""
    members = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    methods = {name: value.__func__ if type(value) is staticmethod else value for name, value in members.items()}
    functions = [methods.get(name) for name in entries]
    names: set[str] = set()
    for function in functions:
        if type(function) is FunctionType:
            new = _names_in(function.__code__) - names
            names |= new
            called = [methods.get(name, function.__globals__.get(name)) for name in sorted(new)]
            functions += [each for each in called if type(each) is FunctionType][: _MOST - len(functions)]
    return names


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*[_names_in(inner) for inner in code.co_consts if type(inner) is CodeType])
