"""Whether this process may be a rank, or is a helper that one has started: a tool, a pool's worker, a sandbox.

A helper inherits its rank's variables, so they cannot tell the two apart. Each process that may be a rank
therefore adds a mark to FIRSTFAULT_WITNESS, after the hub's address, for its descendants to compare themselves with.
"""

from __future__ import annotations

from os import environ, getpid
from resource import RLIMIT_AS, RLIMIT_DATA, getrlimit

from _firstfault_witness import procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Mapping

_VARIABLE = "FIRSTFAULT_WITNESS"
_SEPARATOR = "+"  # means nothing to a shell, to which some launchers pass the environment unquoted
_SMALL_LIMIT = 1 << 30  # on memory; our modules take about a thousandth of this
_CERTAIN = "certain"  # in place of a claim: whatever this process starts is a helper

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
    helper = False
    certain = False
    options: tuple[str, ...] = ()
    filters = ""  # the seccomp filters that the job itself runs under, such as a container's


def read() -> str:
    """The hub's address."""
    hub, *mark = environ[_VARIABLE].split(_SEPARATOR)
    _State.filters = procfs.seccomp_filters()
    if mark:
        pid, filters, claimed = mark
        _State.helper = pid != str(getpid()) and (claimed == _CERTAIN or _claimed() in ("", claimed))
        if _State.helper:
            _State.filters = filters
    address, *options = hub.split(",")
    _State.options = tuple(options)
    return address


def has_option(name: str) -> bool:
    return name in _State.options


def publish() -> None:
    if _VARIABLE in environ and not _State.helper:
        claimed = _CERTAIN if _State.certain else _claimed()
        hub = environ[_VARIABLE].partition(_SEPARATOR)[0]
        environ[_VARIABLE] = _SEPARATOR.join([hub, str(getpid()), _State.filters, claimed])


def promote(*, certain: bool) -> None:
    _State.helper, _State.certain = False, certain
    publish()


def demote() -> None:
    """In a forked child."""
    _State.helper = True


def is_helper() -> bool:
    return _State.helper


def is_sandboxed() -> bool:
    """A helper that was started under a small memory limit, or under a filter of its own, is left alone."""
    limited = any(0 <= getrlimit(kind)[0] < _SMALL_LIMIT for kind in (RLIMIT_AS, RLIMIT_DATA))
    return _State.helper and (limited or has_new_filter())


def has_new_filter() -> bool:
    """A seccomp filter may kill the process for any system call that the script itself does not make."""
    filters = procfs.seccomp_filters()
    return bool(filters and _State.filters) and filters != _State.filters


def claim(variables: Mapping[str, str]) -> dict[str, Any]:
    def number(name: str) -> int | None:
        text = str(variables.get(name, ""))
        return int(text) if text.isdecimal() and len(text) < 10 else None

    lightning = number("RANK") is None and number("WORLD_SIZE") and not number("NODE_RANK")
    for rank, local, size in (_LIGHTNING, *_VARIABLES) if lightning else _VARIABLES:
        if number(rank) is not None:
            basis = {name: str(variables[name]) if name in variables else None for name in (rank, local, size)}
            numbers = {"claimed_rank": number(rank), "local_rank": number(local), "world_size": number(size)}
            return {**numbers, "basis": basis}
    return {}


def _claimed() -> str:
    found = claim(environ)
    if not found:
        return ""
    return "{}:{claimed_rank}:{local_rank}:{world_size}".format(next(iter(found["basis"])), **found)
