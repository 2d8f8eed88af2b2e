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
    from typing import Collection, List, Tuple

    Stack = List[Tuple[str, CodeType, int, int]]  # innermost first: the part; for the script, its line and offset
    Lines = Tuple[Tuple[CodeType, int], ...]  # the script's innermost frames, outermost first

_LINES = 3
_REMEMBERED = 4096
_IS_GENERATOR = 0x20
_STANDARD = os.path.dirname(os.__file__) + os.sep

# The first that fits a file's path says what its code does.
_PARTS = (
    ("ours", (os.path.dirname(stacks.__file__) + os.sep,)),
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
    stack = _stack_of(thread)
    if not (state and stack):
        return None
    activity = _activity(stack, loop)
    if checkpoints.is_saving(thread):  # a distributed checkpoint has collectives of its own
        activity = "save"
    elif state == b"S" and _is_waiting(stack):
        return "wait", True, ()
    elif stack[0][0] == "loader" and "/paddle/" in stack[0][1].co_filename:
        stack = _paddles_fetcher() + stack
    return activity, state != b"R", lines(stack)


def walk(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        code = frame.f_code
        part = _parts.get(code.co_filename) or _part(code.co_filename)
        if part == "script":
            stack.append((part, code, frame.f_lineno or 0, frame.f_lasti))
        elif part != "ours":
            stack.append((part, code, 0, 0))
        frame = frame.f_back
    return stack


def lines(stack: Stack) -> Lines:
    return tuple([(code, line) for part, code, line, _ in stack if part == "script"][_LINES - 1 :: -1])


def _stack_of(thread: int) -> Stack:
    """A frame that we hold keeps the script's variables alive, so none is held for longer than the walk."""
    return walk(stacks.thread_frames().get(thread))


def _part(file: str) -> str:
    if len(_parts) > _REMEMBERED:  # generated code has a new name each time
        _parts.clear()
    other = "library" if file.startswith((_STANDARD, "<")) or "/torchinductor_" in file else "script"
    part = _parts[file] = next((name for name, marks in _PARTS if any(mark in file for mark in marks)), other)
    return part


def _activity(stack: Stack, loop: Collection[CodeType]) -> str:
    parts = [call[0] for call in stack]
    if "loader" in parts:
        return "loader"
    if "model" in parts:
        return "work"
    caller = ""
    for part, code, _, _ in reversed(stack):
        if part == "save" and "save" in code.co_name:
            return "save"
        # A context manager may be a generator too.
        if part == "script" and code not in loop and caller not in ("__enter__", "__exit__"):
            purpose = _purpose(code)
            if purpose:
                return purpose
        caller = code.co_name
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


def _is_waiting(stack: Stack) -> bool:
    part, code, _, offset = stack[0]
    if part == "engine":
        return code.co_name.endswith(("backward", "grad"))
    if part == "operator":  # a functional collective
        return any(call[0] == "meeting" for call in stack[:3])
    return part == "meeting" or (part == "script" and _calls_wait(code, offset))


def _calls_wait(code: CodeType, offset: int) -> bool:
    """The `wait` of an asynchronous collective is compiled code, and leaves no frame."""
    dis = sys.modules.get("dis")
    if dis is None or "wait" not in code.co_names:
        return False
    if (code, offset) not in _wait_calls and len(_wait_calls) < _REMEMBERED:
        loaded = [one.argval for one in dis.get_instructions(code) if one.offset < offset and "LOAD" in one.opname]
        _wait_calls[code, offset] = loaded[-1:] == ["wait"]
    return _wait_calls.get((code, offset), False)


def _paddles_fetcher() -> Stack:
    """With no workers, Paddle reads the dataset on a thread of its own."""
    for stack in map(_stack_of, set(stacks.thread_frames()) - {get_ident()}):
        if any(part == "loader" and code.co_name == "fetch" for part, code, _, _ in stack):
            return stack
    return []
