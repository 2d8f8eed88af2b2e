"""Says what the training thread is doing, from one look at its stack and at its state in the kernel.

A wait for other ranks is a sleep inside the framework's distributed code, or inside the backward pass, where
gradients are averaged with no Python frame to show it. That holds on the CPU only: a rank that waits for a GPU spins.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident

from _firstfault_witness import procfs, stacks
from _firstfault_witness.training import checkpoints

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Collection, Tuple

    Lines = Tuple[Tuple[CodeType, int], ...]  # the script's innermost frames, outermost first

_LINES = 4
_REMEMBERED = 4096
_IS_GENERATOR = 0x20
_STANDARD = os.path.dirname(os.__file__) + os.sep

# The first that fits a file's path says what its code does.
_PARTS = (
    ("loader", ("/torch/utils/data/", "/torchdata/", "/paddle/io/", "/paddle/fluid/dataloader/")),
    ("save", ("/distributed/checkpoint/", "/torch/serialization.py", "/paddle/framework/io.py", "/safetensors/")),
    ("meeting", ("/torch/distributed/", "/torch/nn/parallel/", "/torch/futures/", "/paddle/distributed/")),
    ("engine", ("/torch/autograd/", "/paddle/autograd/", "/dygraph/tensor_patch_methods.py", "/varbase_patch_")),
    ("model", ("/torch/nn/modules/", "/paddle/nn/layer/")),
    ("operator", ("/torch/_ops.py",)),
    ("library", ("/site-packages/", "/dist-packages/")),
)
_READING = {"get", "next", "load", "read", "fetch", "sample", "make", "build", "prepare"}
_DATA = {"batch", "batches", "minibatch", "data", "sample", "samples", "example", "examples", "shard", "records"}
_WRITING = {"write", "dump", "store", "upload", "copy"}
_CHECKPOINT = {"checkpoint", "checkpoints", "ckpt", "snapshot", "weights", "model", "state"}

_parts: dict[str, str] = {}
_wait_calls: dict[tuple[CodeType, int], bool] = {}


def look(thread: int, native_id: int, loop: Collection[CodeType]) -> tuple[str, bool, Lines] | None:
    """What it does, whether it is asleep, and where. `loop` holds the functions that a backward pass was called from.

    The activity is `wait`, `save`, `loader` or else `work`.
    """
    state = procfs.thread_state(native_id)  # first, since the thread would wait for the GIL while we read its stack
    frames = stacks.thread_frames()
    del frames[get_ident()]  # our own frame would close a cycle, and keep the script's variables alive
    places = stacks.of_frame(frames.get(thread))
    if not (state and places):
        return None
    parts = [_part(frame.f_code) for frame, _ in places]
    activity = _activity(places, parts, loop)
    if checkpoints.is_saving(thread):  # a distributed checkpoint has collectives of its own
        activity = "save"
    elif state == b"S" and _is_waiting(places, parts):
        activity = "wait"
    elif parts[-1] == "loader" and "/paddle/" in places[-1][0].f_code.co_filename:
        places += _paddles_fetcher(frames.values())
    return activity, state != b"R", lines(places)


def lines(places: stacks.Places) -> Lines:
    return tuple([(frame.f_code, line) for frame, line in places if _part(frame.f_code) == "script"][-_LINES:])


def _part(code: CodeType) -> str:
    file = code.co_filename
    part = _parts.get(file)
    if part is None:
        if len(_parts) > _REMEMBERED:  # generated code has a new name each time
            _parts.clear()
        other = "library" if file.startswith((_STANDARD, "<")) or "/torchinductor_" in file else "script"
        part = _parts[file] = next((name for name, marks in _PARTS if any(mark in file for mark in marks)), other)
    return part


def _activity(places: stacks.Places, parts: list[str], loop: Collection[CodeType]) -> str:
    if "loader" in parts:
        return "loader"
    for at, (frame, _) in enumerate(places):
        if parts[at] == "save" and "save" in frame.f_code.co_name:
            return "save"
        if parts[at] == "model":
            break
        if parts[at] == "script" and frame.f_code not in loop and "model" not in parts[at:]:
            purpose = _purpose(frame.f_code)
            if purpose:
                return purpose
    return "work"


def _purpose(code: CodeType) -> str:
    """Of a function of the script's, which may read data or save without the framework's help."""
    words = set(code.co_name.lower().split("_"))
    if ("save" in words and not any(word.startswith(("eval", "valid", "test")) for word in words)) or (
        words & _WRITING and words & _CHECKPOINT
    ):
        return "save"
    yields = code.co_flags & _IS_GENERATOR and code.co_name != "<genexpr>"
    reads = code.co_name in ("__next__", "__getitem__") or (words & _READING and words & _DATA)
    return "loader" if yields or reads else ""


def _is_waiting(places: stacks.Places, parts: list[str]) -> bool:
    frame = places[-1][0]
    if parts[-1] == "engine":
        return frame.f_code.co_name.endswith(("backward", "grad"))
    if parts[-1] == "operator":  # a functional collective
        return "meeting" in parts[-3:]
    return parts[-1] == "meeting" or (parts[-1] == "script" and _calls_wait(frame))


def _calls_wait(frame: FrameType) -> bool:
    """The `wait` of an asynchronous collective is compiled code, and leaves no frame."""
    code, offset, dis = frame.f_code, frame.f_lasti, sys.modules.get("dis")
    if dis is None or "wait" not in code.co_names:
        return False
    if (code, offset) not in _wait_calls and len(_wait_calls) < _REMEMBERED:
        loaded = [one.argval for one in dis.get_instructions(code) if one.offset < offset and "LOAD" in one.opname]
        _wait_calls[code, offset] = loaded[-1:] == ["wait"]
    return _wait_calls.get((code, offset), False)


def _paddles_fetcher(threads: Collection[FrameType]) -> stacks.Places:
    """With no workers, Paddle reads the dataset on a thread of its own."""
    for frame in threads:
        places = stacks.of_frame(frame)
        if any(at.f_code.co_name == "fetch" and _part(at.f_code) == "loader" for at, _ in places):
            return places
    return []
