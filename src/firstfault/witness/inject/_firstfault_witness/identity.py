"""Which rank this process is: what its variables claim, and what `spawn` or its process group makes certain."""

from __future__ import annotations

from os import environ, getppid

from _firstfault_witness import link, role
from _firstfault_witness.taps import OnLookup, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class _State:
    certain: dict[str, Any] | None = None
    joined: dict[str, Any] | None = None
    forked = False
    confirmed: Callable[[], None]


def watch(confirmed: Callable[[], None]) -> None:
    """`confirmed` is called when this process is certain to be a rank."""
    _State.confirmed = confirmed
    when_imported("multiprocessing.process", _watch_processes)


def forget(*, forked: bool) -> None:
    """A forked child has its parent's variables and process group, and is not that rank."""
    _State.certain = _State.joined = None
    _State.forked = forked


def introduce() -> None:
    claim = _State.certain or ({} if _State.forked else role.claim(environ))
    link.send("hello", {"parent": getppid(), **claim, "certain": _State.certain is not None})


def join(framework: str, backend: str, rank: int, world_size: int, local_rank: int | None = None) -> None:
    joined = {"framework": framework, "backend": backend, "world_size": world_size}
    if joined == _State.joined and _State.certain and _State.certain["claimed_rank"] == rank:
        return
    _State.joined = joined
    expect(rank, world_size, local_rank)
    link.send("joined", joined)
    link.send("setting", {"tags": [framework, *(tag for tag in ("nccl", "gloo") if tag in backend)]})


def expect(rank: int, world_size: int, local_rank: int | None = None) -> None:
    """This process is that rank, though it may never get to join the others."""
    if local_rank is None:
        local_rank = (_State.certain or role.claim(environ)).get("local_rank")
    _become({"claimed_rank": rank, "local_rank": local_rank, "world_size": world_size})


def is_member() -> bool:
    return _State.joined is not None


def backend() -> str:
    return "" if _State.joined is None else str(_State.joined["backend"]).lower()


def has_joined(framework: str) -> bool:
    return _State.joined is not None and _State.joined["framework"] == framework


def _become(claim: dict[str, Any]) -> None:
    _State.certain = claim
    _State.confirmed()
    introduce()


def _watch_processes(process: Any) -> None:
    OnLookup(process.BaseProcess, "run", _before_run)


@quietly
def _before_run(process: Any) -> None:
    target = getattr(process, "_target", None)
    name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if name == ("torch.multiprocessing.spawn", "_wrap"):
        _become({"claimed_rank": process._args[1], "local_rank": process._args[1]})
    elif name == ("paddle.distributed.spawn", "_func_wrapper"):
        _become(role.claim(process._args[4]))
    else:
        return
    link.send("setting", {"tags": ["spawn"]})
