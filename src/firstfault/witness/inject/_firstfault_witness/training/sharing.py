"""How this rank shares a step with its replicas. Ranks that load the same batch may each do a different part of it."""

from __future__ import annotations

import sys

from _firstfault_witness import identity, link
from _firstfault_witness.taps import OnLookup
from _firstfault_witness.training import clock, digests, hooks, loaders, models, samplers, traffic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_BATCHES = 64  # of a pass, which may be no training at all
_NODES = 20_000  # of the graph, or of the tree of modules
_EXCHANGES = ("all_gather", "all_reduce", "all_to_all", "alltoall", "reduce_scatter", "isend", "irecv")
_WRAPPERS = (  # and a method that each looks up in its `forward`
    ("torch.nn.parallel.distributed", "DistributedDataParallel", "_run_ddp_forward"),
    ("paddle.distributed.parallel", "DataParallel", "_find_tensor"),
)


class _State:
    def __init__(self) -> None:
        self.backwards = 0
        self.exchanges = False
        self.loaded = 0  # elements in the largest tensor of a recent batch
        self.whole = False
        self.taps: list[tuple[type, str, OnLookup]] = []


_state = _State()


def start() -> None:
    loaders.at_batch.add(_batch)
    clock.at_backward.add(_backward)
    clock.at_fork.add(_forget)


def _batch(run: loaders.Pass, _: object, batch: Any) -> None:
    if run.unused and run.batches <= _BATCHES:
        _state.loaded = digests.largest(batch)


def _backward(framework: Any, loss: Any) -> None:
    _state.backwards += 1
    if _state.taps:
        _untap()
    if _state.backwards == 1 and any(map(identity.has_joined, ("torch", "paddle"))):
        _state.exchanges = _has_exchange(loss)
        if not any(_knows_its_rank(framework, wrapper) for wrapper, _ in models.wrappers()):
            _tap()
    if _state.backwards < 2:
        return
    loaders.at_batch.remove(_batch)
    if clock.state.steps >= traffic.STEPS:
        clock.at_backward.remove(_backward)
        tell()


def tell() -> None:
    facts = {"whole": _state.whole, "exchanges": _state.exchanges, "averages": traffic.state.averages}
    facts["quiet"] = traffic.state.in_forward == 0
    facts["has_loader"] = loaders.state.training is not None
    link.send("sharing", {"groups": models.replica_groups(), **facts, "frames": hooks.here()})


def _knows_its_rank(framework: Any, wrapper: Any) -> bool:
    """If so, the model may take its own slice of what it is given."""
    modules = [wrapper]
    for module in modules:
        modules += [child for _, child in framework.children(module) if child is not None][: _NODES - len(modules)]
    kinds = {kind for kind in map(type, modules) if not kind.__module__.startswith(("torch.", "paddle."))}
    names = {name for kind in kinds for name in samplers.names_used(kind, ("__init__", "forward"))}
    return any("rank" in name.lower() for name in names)


def _has_exchange(loss: Any) -> bool:
    """Whether a function of torch's graph communicates. Synchronized batch norm is still data parallelism."""
    torch = sys.modules.get("torch")
    nodes = [loss.grad_fn] if torch and isinstance(loss, torch.Tensor) else []
    seen, kinds = set(nodes), set()
    for node in nodes:
        kinds.add(getattr(node, "_forward_cls", None))
        new = {inner for inner, _ in getattr(node, "next_functions", ())} - seen
        seen |= new
        nodes += new if len(nodes) < _NODES else ()
    ours = [kind for kind in kinds if kind and "BatchNorm" not in kind.__name__ and ".fsdp." not in kind.__module__]
    names = {name for kind in ours for name in samplers.names_used(kind, ("forward", "backward"))}
    return any(word in name for name in names for word in _EXCHANGES)


def _tap() -> None:
    """For one forward pass, and not where a compiler would see the change."""
    compiled = getattr(sys.modules.get("torch._dynamo.utils"), "counters", {}).get("frames")
    if not compiled and not any("forward" in vars(wrapper) for wrapper, _ in models.wrappers()):
        for module, kind, name in _WRAPPERS:
            owner = getattr(sys.modules.get(module), kind, None)
            if owner is not None and name in vars(owner):
                _state.taps.append((owner, name, OnLookup(owner, name, _noticed)))


def _untap() -> None:
    while _state.taps:
        owner, name, tap = _state.taps.pop()
        if vars(owner).get(name) is tap:
            setattr(owner, name, tap.__wrapped__)


def _forward(_: object) -> None:
    _untap()
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith("_firstfault_witness"):
        frame = frame.f_back
    if frame.f_code.co_name == "forward" and frame.f_globals.get("__name__") in [module for module, *_ in _WRAPPERS]:
        given = digests.largest([frame.f_locals.get("inputs"), frame.f_locals.get("kwargs")])
        _state.whole = 0 < 3 * _state.loaded <= 4 * given <= 4 * _state.loaded  # a language model drops one token


def _forget() -> None:
    _untap()
    vars(_state).update(vars(_State()))
    start()


_noticed = hooks.guarded(_forward)
