"""Which rank this process is: what its variables claim, and what `spawn` or its process group makes certain."""

from __future__ import annotations

import os

from _firstfault_witness import link
from _firstfault_witness.taps import OnLookup, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

# Rank, local rank and world size. Inner launchers come first, as their workers inherit the outer one's too.
_VARIABLES = (
    ("RANK", "LOCAL_RANK", "WORLD_SIZE"),
    ("PADDLE_TRAINER_ID", "PADDLE_LOCAL_RANK", "PADDLE_TRAINERS_NUM"),
    ("HOROVOD_RANK", "HOROVOD_LOCAL_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "MPI_LOCALRANKID", "PMI_SIZE"),
    ("PALS_RANKID", "PALS_LOCAL_RANKID", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_LOCALID", "SLURM_NTASKS"),
    ("PMIX_RANK", "LOCAL_RANK", "WORLD_SIZE"),
)
_LIGHTNING = ("LOCAL_RANK", "LOCAL_RANK", "WORLD_SIZE")  # it sets no RANK


class _State:
    certain: dict[str, Any] | None = None
    joined: dict[str, Any] | None = None
    forked = False


def watch() -> None:
    when_imported("multiprocessing.process", _watch_processes)


def forget(*, forked: bool) -> None:
    """A forked child has its parent's variables and process group, and is not that rank."""
    _State.certain = _State.joined = None
    _State.forked = forked


def introduce() -> None:
    claim = _State.certain or ({} if _State.forked else _claim(os.environ))
    link.send("hello", {"parent": os.getppid(), **claim, "certain": _State.certain is not None})


def join(framework: str, backend: str, rank: int, world_size: int) -> None:
    joined = {"framework": framework, "backend": backend, "world_size": world_size}
    if joined == _State.joined and _State.certain and _State.certain["claimed_rank"] == rank:
        return
    _State.joined = joined
    local_rank = (_State.certain or _claim(os.environ)).get("local_rank")
    _become({"claimed_rank": rank, "local_rank": local_rank, "world_size": world_size})
    link.send("joined", joined)
    link.send("setting", {"tags": [framework, *(tag for tag in ("nccl", "gloo") if tag in backend)]})


def has_joined(framework: str) -> bool:
    return _State.joined is not None and _State.joined["framework"] == framework


def _become(claim: dict[str, Any]) -> None:
    _State.certain = claim
    introduce()


def _claim(variables: Mapping[str, str]) -> dict[str, Any]:
    def number(name: str) -> int | None:
        text = str(variables.get(name, ""))
        return int(text) if text.isdecimal() and len(text) < 10 else None

    lightning = number("RANK") is None and number("WORLD_SIZE") and not number("NODE_RANK")
    for rank, local, size in (_LIGHTNING, *_VARIABLES) if lightning else _VARIABLES:
        if number(rank) is not None:
            basis = {name: str(variables[name]) if name in variables else None for name in (rank, local, size)}
            claim = {"claimed_rank": number(rank), "local_rank": number(local), "world_size": number(size)}
            return {**claim, "basis": basis}
    return {}


def _watch_processes(process: Any) -> None:
    process.BaseProcess.run = OnLookup(process.BaseProcess.run, _before_run)


@quietly
def _before_run(process: Any) -> None:
    target = getattr(process, "_target", None)
    name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    if name == ("torch.multiprocessing.spawn", "_wrap"):
        _become({"claimed_rank": process._args[1], "local_rank": process._args[1]})
    elif name == ("paddle.distributed.spawn", "_func_wrapper"):
        _become(_claim(process._args[4]))
    else:
        return
    link.send("setting", {"tags": ["spawn"]})
