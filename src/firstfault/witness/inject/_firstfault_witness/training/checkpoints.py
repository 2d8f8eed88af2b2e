"""Follows saving and loading, and the restoring of a model or an optimizer from what was loaded.

Where one of these functions calls another, the outermost is the one that is reported.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from collections import Counter, deque
from time import monotonic

from _firstfault_witness import link, role, stacks, text
from _firstfault_witness.taps import when_imported
from _firstfault_witness.training import clock, contents, hooks
from _firstfault_witness.training.like_importlib_bootstrap import FAILED, Call, Followed

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Sequence

OPENING = 20  # steps in which a script may still resume, as it does after a warm-up
_REPORTS = 16  # of each kind of load or restore
_UNSETTLED = 16
_NEIGHBOURS = 2000  # entries of a folder, among which a renamed file is looked for
_DCP = "torch.distributed.checkpoint."
_PADDLE_DCP = ("paddle.distributed.checkpoint", "paddle.distributed.flex_checkpoint.dcp")  # by the release
# A tensor that is pickled saves its storage to a buffer, and `async_save` has been seen on the training thread.
_INNER_CALLERS = ("torch.storage", _DCP + "_async_thread_executor")

at_checkpoint = hooks.Moment()  # weights have been saved; on any thread
at_restore = hooks.Moment()  # weights or an optimizer's state may have been replaced
models: deque[list[contents.Shape]] = deque(maxlen=8)  # the shapes of the parameters of each one in training


class _Transfer(contents.Contents):
    """One save or load."""

    def __init__(self, call: Call, saving: bool, place: object) -> None:
        super().__init__()
        self.call: Call | None = call
        self.saving = saving
        self.path = _path(place)
        self.step, self.began, self.seconds = clock.state.steps, monotonic(), 0.0
        self.frames: list[dict[str, Any]] = []
        self.number = 0
        self.inodes = (0, 0)  # of the file, and of its folder

    def look_at(self, value: object) -> None:
        self.add(value, tuple(models))

    def fields(self) -> dict[str, Any]:
        held = {"weights": self.weights, "optimizer": self.optimizer}
        return {"path": text.path_tail(self.path, 1000), "step": self.step, "frames": self.frames, **held}


class _State:
    def __init__(self) -> None:
        self.under_way: dict[int, _Transfer] = {}  # by thread
        self.restoring: dict[int, int] = {}  # the id of the call, which holds the script's tensors
        self.saves = 0
        self.reports: Counter[object] = Counter()
        self.unsettled: deque[_Transfer] = deque(maxlen=_UNSETTLED)  # may yet be renamed
        self.writers: deque[tuple[Any, _Transfer]] = deque(maxlen=_UNSETTLED)  # processes


_state = _State()


def is_saving(thread: int) -> bool:
    """Any thread may ask."""
    transfer = _state.under_way.get(thread)
    return transfer is not None and transfer.saving


def watch_torch(torch: Any) -> None:
    _watch_common()
    _follow("torch.serialization", "save", _save(0, 1, ("obj",), ("f",)), "torch")
    # TorchScript knows `torch.save` by its id.
    when_imported("torch.jit._builtins", hooks.guarded(lambda known: known._register_builtin(torch.save, "aten::save")))
    _follow("torch.serialization", "load", _load(0, ("f",)), "torch")
    places = ("checkpoint_id", "storage_writer", "storage_reader")
    for name in ("save", "save_state_dict", "async_save"):
        _follow(_DCP + "state_dict_saver", name, _save(0, 1, ("state_dict",), places))
    _follow(_DCP + "state_dict_saver", "_stateful_to_state_dict", (_nothing, _look_at_result))
    for name in ("load", "load_state_dict"):
        _follow(_DCP + "state_dict_loader", name, _load(1, places))
    for package in ("lightning.fabric", "lightning_fabric"):  # it saves to a buffer, and then writes that
        _follow(package + ".utilities.cloud_io", "_atomic_save", _save(0, 1, ("checkpoint",), ("filepath",)))
    _follow_in(torch.nn.Module, "load_state_dict", _restore("weights"))
    _follow_in(torch.optim.Optimizer, "load_state_dict", _restore("optimizer"))


def watch_paddle(paddle: Any) -> None:
    _watch_common()
    aliases = ("paddle", "paddle.framework")
    _follow("paddle.framework.io", "save", _save(0, 1, ("obj",), ("path",)), *aliases)
    _follow("paddle.framework.io", "load", _load(0, ("path",)), *aliases)
    for package in _PADDLE_DCP:
        aliases = ("paddle.distributed", "paddle.distributed.checkpoint")
        _follow(package + ".save_state_dict", "save_state_dict", _save(0, 1, ("state_dict",), ("path",)), *aliases)
        _follow(package + ".load_state_dict", "load_state_dict", _load(1, ("path",)), *aliases)
    for name in ("set_state_dict", "set_dict", "load_dict"):
        _follow_in(paddle.nn.Layer, name, _restore("weights"))
    _follow_in(paddle.optimizer.Optimizer, "set_state_dict", _restore("optimizer"))


def _watch_common() -> None:
    clock.at_exit.add(_settle)
    clock.at_fork.add(_forget)
    # A function that the script has imported already could no longer be pickled by its name.
    for flavour in ("torch", "paddle") if "safetensors.numpy" in sys.modules else ("torch", "paddle", "numpy"):
        _follow("safetensors." + flavour, "save_file", _save(0, 1, ("tensors", "tensor_dict"), ("filename",)))
        _follow("safetensors." + flavour, "load_file", _load(0, ("filename",)))
    _follow("pickle", "dump", _save(0, 1, ("obj",), ("file",)), rationed=True)
    # So NumPy's `save` and `savez` stay themselves, and what they call is followed.
    _follow("numpy.lib.format", "write_array", _save(1, 0, ("array",), ("fp",)), rationed=True)
    for module in ("numpy.lib._npyio_impl", "numpy.lib.npyio"):  # by the release
        _follow(module, "_savez", _save(None, 0, (), ("file",)), rationed=True)


if TYPE_CHECKING:
    _Hooks = tuple[Callable[[Call], None], Callable[[Call], None]]


def _follow(module: str, name: str, pair: _Hooks, *aliases: str, rationed: bool = False) -> None:
    """Aliases are modules that import the name before we can replace it."""

    def replace(owner: Any) -> None:
        original = vars(owner).get(name)
        _follow_in(owner, name, pair, rationed)
        for alias in map(sys.modules.get, aliases):
            if alias is not None and original is not None and vars(alias).get(name) is original:
                setattr(alias, name, getattr(owner, name))

    when_imported(module, replace)


def _follow_in(owner: Any, name: str, pair: _Hooks, rationed: bool = False) -> None:
    if name in vars(owner) and type(vars(owner)[name]) is not Followed:
        followed = Followed(owner, name, *map(hooks.outside_compiler, pair))
        if rationed:
            followed.ration()


def _nothing(call: Call) -> None:
    pass


def _begin(call: Call, saving: bool, place: object) -> None:
    if call.caller not in _INNER_CALLERS and not role.is_helper() and get_ident() not in _state.under_way:
        _state.under_way[get_ident()] = _Transfer(call, saving, place)


def _ending(action: Callable[[_Transfer, Call], None]) -> Callable[[Call], None]:
    """Guarded apart, or a failure in it would leave every later save under way for ever."""
    ended = hooks.guarded(action)

    def end(call: Call) -> None:
        transfer = _state.under_way.get(get_ident())
        if transfer is not None and transfer.call is call:
            del _state.under_way[get_ident()]
            transfer.seconds = monotonic() - transfer.began
            transfer.call = None  # it holds the script's tensors
            ended(transfer, call)

    return end


def _save(value_at: int | None, place_at: int, values: tuple[str, ...], places: tuple[str, ...]) -> _Hooks:
    """With no position for the value, every argument is looked at."""

    def begin(call: Call) -> None:
        _begin(call, True, call.argument(place_at, *places))

    def ended(transfer: _Transfer, call: Call) -> None:
        if call.result is not FAILED:
            transfer.look_at((call.arguments, call.keywords) if value_at is None else call.argument(value_at, *values))
        is_checkpoint = transfer.weights or transfer.optimizer
        if transfer.path or is_checkpoint:  # other buffers are messages, mostly
            clock.spend("save", transfer.seconds)
        if is_checkpoint and call.result is not FAILED:
            transfer.frames = own_frames()
            _when_written(transfer, call)

    return begin, _ending(ended)


def _look_at_result(call: Call) -> None:
    """A distributed checkpoint may be given objects, and only this call turns them into their state."""
    transfer = _state.under_way.get(get_ident())
    if transfer is not None and call.result is not FAILED:
        transfer.look_at(call.result)


def _when_written(transfer: _Transfer, call: Call) -> None:
    _state.saves += 1
    transfer.number = _state.saves
    if transfer.weights:
        at_checkpoint()
    future = getattr(call.result, "upload_completion", call.result)
    if hasattr(future, "add_done_callback"):
        future.add_done_callback(hooks.guarded(lambda done: _future_ended(transfer, done)))
    elif call.argument(5, "async_save") is True and "paddle" in sys.modules:
        savers = (sys.modules.get(package + ".save_state_dict") for package in _PADDLE_DCP)
        queues = (getattr(saver, "async_save_queue", None) for saver in savers)
        _state.writers.extend((queue[-1], transfer) for queue in queues if queue)
        clock.at_tick.add(_settle)
    else:
        _written(transfer)


def _future_ended(transfer: _Transfer, future: Any) -> None:
    if not future.cancelled() and future.exception() is None:
        _written(transfer)


def _written(transfer: _Transfer) -> None:
    if os.path.isabs(transfer.path):
        if not _inode(transfer.path) and _inode(transfer.path + ".npz"):  # NumPy adds it
            transfer.path += ".npz"
        transfer.inodes = _inode(transfer.path), _inode(os.path.dirname(transfer.path))
        _state.unsettled.append(transfer)
        clock.at_tick.add(_settle)
    _report(transfer)


def _report(transfer: _Transfer) -> None:
    link.send("saved", {**transfer.fields(), "number": transfer.number, "seconds": round(transfer.seconds, 6)})


def _settle(*_: object) -> None:
    """By the next step, a checkpoint that was written under a temporary name has its own."""
    for process, transfer in tuple(_state.writers) if _state.writers else ():
        if process.exitcode is not None:
            _state.writers.remove((process, transfer))
            if process.exitcode == 0:
                _written(transfer)
    if not _state.writers:
        clock.at_tick.remove(_settle)
    while _state.unsettled:
        transfer = _state.unsettled.popleft()
        path = _renamed(transfer.path, *transfer.inodes)
        if path is not None:
            transfer.path = path
            _report(transfer)


def _renamed(path: str, inode: int, folder_inode: int) -> str | None:
    if not inode or _inode(path):
        return None
    folder, name = os.path.split(path)
    if _inode(folder):
        return _find(folder, inode)
    found = _find(os.path.dirname(folder), folder_inode)
    return found and os.path.join(found, name)


def _inode(path: str) -> int:
    try:
        return os.lstat(path).st_ino
    except (OSError, ValueError) as error:
        stacks.reraise_if_theirs(error)
        return 0


def _find(folder: str, inode: int) -> str | None:
    try:
        with os.scandir(folder) as entries:
            return next((entry.path for _, entry in zip(range(_NEIGHBOURS), entries) if entry.inode() == inode), None)
    except OSError as error:
        stacks.reraise_if_theirs(error)
        return None


def _load(place_at: int, places: tuple[str, ...]) -> _Hooks:
    """Those that take the place second fill their first argument."""

    def begin(call: Call) -> None:
        if clock.state.steps < OPENING:
            _begin(call, False, call.argument(place_at, *places))

    def ended(transfer: _Transfer, call: Call) -> None:
        if call.result is FAILED:
            return
        transfer.look_at(call.argument(0, "state_dict") if place_at else call.result)
        if _has_room("loaded", transfer.weights or transfer.optimizer):  # a dataset may load thousands of files
            transfer.frames = own_frames()
            link.send("loaded", transfer.fields())
            if place_at or transfer.weights or transfer.optimizer:
                at_restore()

    return begin, _ending(ended)


def _restore(part: str) -> _Hooks:
    def begin(call: Call) -> None:
        if (part == "optimizer" or clock.state.steps < OPENING) and not role.is_helper():
            _state.restoring.setdefault(get_ident(), id(call))

    def end(call: Call) -> None:
        if _state.restoring.get(get_ident()) != id(call):
            return
        del _state.restoring[get_ident()]
        if get_ident() in _state.under_way:  # a distributed checkpoint restores the objects that it is given
            setattr(_state.under_way[get_ident()], part, True)
        if call.result is FAILED or not _has_room("restored", part):
            return
        fields = {"part": part, "step": clock.state.steps, "frames": own_frames()}
        if part == "weights" and isinstance(call.result, tuple):
            fields.update(_keys(call.argument(1, "state_dict"), *call.result))
        link.send("restored", fields)
        if part == "optimizer" or _state.reports["loaded", True] or _state.reports["loaded", False]:
            at_restore()

    return begin, end


def _keys(given: Any, missing: Sequence[object], unexpected: Sequence[object]) -> dict[str, Any]:
    fields: dict[str, Any] = {"matched": max(0, len(given) - len(unexpected)), "missing": len(missing)}
    for name, keys in (("first_missing", missing), ("first_unexpected", unexpected)):
        fields[name] = text.head(min(map(str, keys), default=""), 200)
    return fields


def _has_room(*kind: object) -> bool:
    _state.reports[kind] += 1
    return _state.reports[kind] <= _REPORTS


def _path(place: Any) -> str:
    """Of a path, an open file, or a distributed checkpoint's reader or writer. Empty for a buffer."""
    try:
        if not isinstance(place, (str, bytes, os.PathLike)):
            place = getattr(place, "name", None) or getattr(place, "path", None)
        path = os.fsdecode(place)
        return path if "://" in path or not path else os.path.abspath(path)
    except Exception as error:
        stacks.reraise_if_theirs(error)
        return ""


def own_frames() -> list[dict[str, Any]]:
    """Few, since they are stored with every save."""
    return [frame for frame in hooks.here() if "-packages/" not in frame["file"]][-3:]


def _forget() -> None:
    vars(_state).update(vars(_State()))
