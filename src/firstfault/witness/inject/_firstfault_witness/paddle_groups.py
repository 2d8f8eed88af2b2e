"""How far this rank has come in each of Paddle's groups. Paddle has no recorder, so its calls are counted here.

`paddle.distributed` and fleet both end in the methods of `core.ProcessGroup`. Calls from C++ do not: those of static
graphs, and `DataParallel`'s all-reduce of gradients. That one could be guessed from `backward`, but a `backward` that
reaches another model would leave this rank's count wrong for good.
"""

from __future__ import annotations

import os
import sys
from _collections import deque  # type: ignore[import-not-found]
from sys import _getframe
from time import time

from _firstfault_witness import identity, stacks
from _firstfault_witness.taps import COMPILED_METHODS, Before, PerObject, disguise, hide_frame, is_refusal
from _firstfault_witness.transfers import peer_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Any, Callable

_RECENT = 6
_FRAMES = 2  # a call is often made by a small helper of the script's

# Each method's call, and which argument is the tensor whose size all members must agree on.
# Most have a twin that ends in `_on_calc_stream`.
_METHODS: dict[str, tuple[str, int | None]] = {
    "all_reduce": ("all_reduce", 0),
    "allreduce": ("all_reduce", 0),
    "broadcast": ("broadcast", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 0),
    "all_gather": ("all_gather", 1),
    "all_gather_into_tensor": ("all_gather", 1),
    "all_gather_partial": ("all_gather", 1),
    "reduce_scatter": ("reduce_scatter", 0),
    "reduce_scatter_tensor": ("reduce_scatter", 0),
    "scatter": ("scatter", 0),
    "scatter_tensor": ("scatter", 0),
    "all_to_all": ("all_to_all", None),
    "all_to_all_tensor": ("all_to_all", None),
    "all_to_all_single": ("all_to_all", None),
    "alltoall": ("all_to_all", None),
    "alltoall_single": ("all_to_all", None),
    "barrier": ("barrier", None),
    "send": ("send", 0),
    "send_partial": ("send", 0),
    "recv": ("recv", 0),
    "recv_partial": ("recv", 0),
}
# Called with this many arguments, these are older overloads, which take their two tensors the other way round.
_SWAPPED = {"all_gather": 2, "scatter": 3}


class _Series:
    """A group's collectives, or its sends to one peer, or its receives from one."""

    def __init__(self, kept: int) -> None:
        self.begun = 0
        self.returned = 0
        self.calls: deque[tuple[Any, ...]] = deque(maxlen=kept)


class _State:
    paddle_folder = ""
    order = 0
    batches = 0  # that are open; their calls share one place in the order


# For each group: its collectives under None, and its other calls under their name and the peer's rank in the group.
_series = PerObject()


def watch(paddle: Any, core: Any) -> None:
    owner = getattr(core, "ProcessGroup", None)
    if owner is None or not _keep_from_compiler(core):
        return
    _State.paddle_folder = os.path.dirname(paddle.__file__) + os.sep
    for method, (name, position) in _METHODS.items():
        for twin in (method, method + "_on_calc_stream"):
            _wrap(owner, twin, _counter(name, position, _SWAPPED.get(twin)))
    _wrap(owner, "_start_coalescing", _open_batch)
    _wrap(owner, "_end_coalescing", _close_batch)
    for name, notice in (("group_start", _open_batch), ("group_end", _close_batch)):  # Paddle 2's batches
        if hasattr(getattr(core, "ProcessGroupNCCL", None), name):
            Before(core.ProcessGroupNCCL, name, notice)


def is_watching() -> bool:
    return bool(_State.paddle_folder)


def read(entries: bool) -> list[dict[str, Any]]:
    """The fields of `Group` for each group that this rank is in. No call of Paddle's or of CUDA is made."""
    if not identity.has_joined("paddle"):
        return []
    backends = getattr(sys.modules.get("paddle.distributed.collective"), "_group_map_backend", {})
    return [
        _group(group, str(backend), entries)
        for group, backend in backends.copy().items()
        if _State.paddle_folder and group.process_group is not None
    ]


def _group(group: Any, backend: str, entries: bool) -> dict[str, Any]:
    blocking = backend == "gloo"  # it does the work inside the call, whatever `sync_op` says
    members = [int(rank) for rank in group.ranks]
    series = _series.get(group.process_group).copy()
    collectives = series.pop(None, None) or _Series(0)
    begun, returned, calls = collectives.begun, collectives.returned, tuple(collectives.calls)
    transfers = [
        {
            "peer": members[peer],
            "sending": name == "send",
            "posted": each.begun,
            "pending": max(0, each.begun - each.returned) if blocking else None,
            "call": {**_call(call, blocking and call[0] <= each.returned, entries), "sequence": 0},
        }
        for (name, peer), each in series.items()
        for call in tuple(each.calls)[-1:]
        if 0 <= peer < len(members)
    ]
    return {
        "name": str(group.id),
        "members": members,
        "backend": backend,
        "enqueued": begun,
        "completed": min(begun, returned) if blocking else begun,
        "recent": [_call(call, blocking and call[0] <= returned, True) for call in calls if entries],
        "transfers": transfers,
        "ends_unseen": not blocking,
        "python_only": True,
    }


def _call(call: tuple[Any, ...], done: bool, with_frames: bool) -> dict[str, Any]:
    sequence, name, order, created, shape, dtype, places = call
    return {
        "sequence": sequence,
        "name": name,
        "sizes": [] if shape is None else [list(shape)],
        "dtypes": [] if dtype is None else [str(dtype).rpartition(".")[2].lower()],
        "done": done,
        "created": created,
        "frames": [stacks.place(code.co_filename, line, code.co_name) for code, line in places if with_frames],
        "order": order,
    }


def _wrap(owner: type, name: str, begin: Callable[..., _Series | None]) -> None:
    original = getattr(owner, name, None)
    if type(original).__name__ not in COMPILED_METHODS:  # absent, or ours already
        return

    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        series = begin(self, arguments, keywords)
        try:
            result = original(self, *arguments, **keywords)  # type: ignore[misc]
        except BaseException as error:
            if series is not None:
                _fail(series, error)
            hide_frame(error)
            raise
        if series is not None:
            series.returned += 1
        return result

    disguise(method, original, name)
    setattr(owner, name, method)


def _counter(name: str, position: int | None, swapped: int | None) -> Callable[..., _Series | None]:
    is_transfer = name in ("send", "recv")

    def begin(group: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Series | None:
        try:
            key = (name, peer_of(arguments, keywords)) if is_transfer else None
            known = _series.setdefault(group)
            series: _Series = known.get(key) or known.setdefault(key, _Series(2 if is_transfer else _RECENT))
            index = 1 - position if position is not None and len(arguments) + len(keywords) == swapped else position
            tensor = arguments[index] if index is not None and index < len(arguments) else None
            details = getattr(tensor, "shape", None), getattr(tensor, "dtype", None), _places(_getframe(1).f_back)
        except Exception as error:  # Paddle will say what is wrong with the call
            stacks.reraise_if_theirs(error)
            return None
        _State.order += not _State.batches
        series.calls.append((series.begun + 1, name, _State.order, time(), *details))
        series.begun += 1
        return series

    return begin


def _places(frame: FrameType | None) -> list[tuple[CodeType, int]]:
    """The innermost frames outside Paddle. On a GPU, the rank has moved on by the time that the call holds it up."""
    places: list[tuple[CodeType, int]] = []
    folder = _State.paddle_folder
    while frame is not None and len(places) < _FRAMES:
        code = frame.f_code
        if not code.co_filename.startswith(folder):
            places.insert(0, (code, frame.f_lineno or 0))
        frame = frame.f_back
    return places


def _fail(series: _Series, error: BaseException) -> None:
    if not is_refusal(error):  # a signal's handler has raised, and it could run only once the call was over
        series.returned += 1
    elif "gloo/transport" not in str(error):  # a timeout or a lost peer leaves the call unfinished
        series.begun -= 1
        if series.calls:
            series.calls.pop()


def _open_batch(*_: object) -> None:
    _State.order += not _State.batches
    _State.batches += 1


def _close_batch(*_: object) -> None:
    _State.batches = max(0, _State.batches - 1)


def _keep_from_compiler(core: Any) -> bool:
    """After a graph break, `to_static` takes up each Python function that is called, unless its folder is listed."""
    folder = os.path.dirname(__file__) + os.sep
    if not folder.isascii():  # Paddle indexes a table with each byte of it, as a signed char
        return False
    if hasattr(core, "eval_frame_skip_file_prefix"):
        core.eval_frame_skip_file_prefix((folder,))
    return True
