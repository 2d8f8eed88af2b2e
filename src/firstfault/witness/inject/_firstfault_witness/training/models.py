"""The script's models, and the wrappers that make them data-parallel. All are held weakly."""

from __future__ import annotations

from _functools import partial  # type: ignore[import-not-found]
from _weakref import ref

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from _firstfault_witness.training.framework import Framework

_WRAPPING = ("module", "_layers", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_TABLES = ("_modules", "_sub_layers")
_DEEPEST = 64
_LONGEST_LIST = 256


class Wrapper:
    """A DistributedDataParallel, or Paddle's DataParallel."""

    def __init__(self, number: int, trainable: set[int]) -> None:
        self.number = number
        self.trainable = trainable  # the ids of the parameters that it found, which are all that it will average
        self.unsynced = False  # the latest backward pass was under `no_sync`


class Member:
    """A parameter's place in a model."""

    __slots__ = ("model", "name", "owner", "parameter", "within", "wrapper")

    def __init__(self, parameter: Any, name: str, owner: Any, model: int, wrapper: Any, within: str) -> None:
        self.parameter = parameter
        self.name = name  # without the names of wrappers
        self.owner = owner
        self.model = model  # the id of its outermost module
        self.wrapper = wrapper
        self.within = within  # its name as the wrapper has it


class _State:
    framework: Framework | None = None
    wrapped = 0
    sampler_shards = False


_modules: dict[int, Any] = {}
_wrappers: dict[int, tuple[Any, Wrapper]] = {}


def module_made(module: Any) -> None:
    """It calls no Python function, which torch.compile would take up."""
    if id(module) not in _modules:
        _modules[id(module)] = ref(module, partial(_modules.pop, id(module)))


def wrapper_made(framework: Framework, wrapper: Any) -> None:
    module_made(wrapper)
    found: dict[int, Member] = {}
    _walk(framework, wrapper, "", 0, None, "", found, set(), 0)
    described = ((key, framework.describe(member.parameter)) for key, member in found.items())
    _State.wrapped += 1
    known = Wrapper(_State.wrapped, {key for key, facts in described if facts and facts[0]})
    _wrappers[id(wrapper)] = ref(wrapper, partial(_wrappers.pop, id(wrapper))), known


def sampler_made(_: object) -> None:
    _State.sampler_shards = True


def has_distributed_sampler() -> bool:
    return _State.sampler_shards


def use(framework: Framework) -> None:
    """The one that trains, should the script have imported both."""
    _State.framework = framework


def wrappers() -> list[tuple[Any, Wrapper]]:
    alive = ((reference(), known) for reference, known in list(_wrappers.values()))
    return [(wrapper, known) for wrapper, known in alive if wrapper is not None]


def known_of(wrapper: Any) -> Wrapper:
    return _wrappers[id(wrapper)][1]


def replica_groups() -> list[tuple[int, ...]]:
    """The global ranks of each data-parallel group that this rank is known to be in. Empty before training begins."""
    framework = _State.framework
    if framework is None:
        return []
    groups = (framework.members(module) for module in _alive())
    return list({tuple(group): None for group in groups if group and len(group) > 1})


def count() -> int:
    return len(_modules)


def census(framework: Framework) -> dict[int, Member]:
    """Every parameter of every model, by its id. To be dropped before the script goes on."""
    modules = _alive()
    inner = {id(child) for module in modules for _, child in framework.children(module)}
    roots = [module for module in modules if id(module) not in inner]
    found: dict[int, Member] = {}
    seen: set[int] = set()
    # A part that two models share belongs to the one that has a wrapper, or else to the earlier.
    for root in sorted(roots, key=lambda root: id(root) not in _wrappers):
        _walk(framework, root, "", id(root), None, "", found, seen, 0)
    return found


def _alive() -> list[Any]:
    return [module for module in [reference() for reference in list(_modules.values())] if module is not None]


def _walk(
    framework: Framework,
    module: Any,
    prefix: str,
    model: int,
    wrapper: Any,
    within: str,
    found: dict[int, Member],
    seen: set[int],
    depth: int,
) -> None:
    """Through the modules' own tables: `named_parameters` may be overridden to gather shards from other ranks."""
    seen.add(id(module))
    for name, parameter in vars(module).get("_parameters", {}).items():
        if parameter is not None and id(parameter) not in found:
            found[id(parameter)] = Member(parameter, prefix + name, module, model, wrapper, within + name)
    wraps = id(module) in _wrappers
    for name, child in framework.children(module) if depth < _DEEPEST else ():
        if child is not None and id(child) not in seen:
            shown = prefix if name in _WRAPPING else f"{prefix}{name}."
            inside = "" if wraps else f"{within}{name}."
            _walk(framework, child, shown, model, module if wraps else wrapper, inside, found, seen, depth + 1)


def kept_in_plain_containers(framework: Framework, models: set[int]) -> dict[int, str]:
    """The modules that these models keep in a list, tuple or dict, where `parameters` misses them, with their names."""
    pending, kept = [module for module in _alive() if id(module) in models], {}
    seen = {id(None), *models}
    for module in pending:
        children = {id(child): child for _, child in framework.children(module) if id(child) not in seen}
        seen.update(children)
        pending.extend(children.values())
        for name, value in vars(module).items():
            if type(value) in (list, tuple, dict) and len(value) <= _LONGEST_LIST and name not in _TABLES:
                for key, item in value.items() if type(value) is dict else enumerate(value):
                    if id(item) in _modules and type(key) in (int, str):
                        kept[id(item)] = f"{name}[{key!r}]."
    return kept
