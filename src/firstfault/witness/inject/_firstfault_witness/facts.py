"""What the frames of a failed call know and its message leaves out.

Only named arguments of known library functions are read, never a variable of the script, and no
tensor that is not in host memory.
"""

from __future__ import annotations

import os
from time import time

from _firstfault_witness import stacks, tensors, text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

_FUNCTIONAL = ("torch.nn.functional", "paddle.nn.functional.")
_DDP = "torch.nn.parallel.distributed"
_FILE_MODULES = (
    "torch.serialization",
    "torch.jit.",
    "torch.export",
    "paddle.framework.io",
    "paddle.jit.api",
    "safetensors.",
)
_ACTIONS = {"load": "load", "load_file": "load", "save": "save", "save_file": "save"}
_GPU_ERRORS = ("CUDA error", "CUDA kernel", "device-side assert", "HIP error", "CUBLAS_STATUS", "CUDNN_STATUS")
_INDEX_ERRORS = (
    "out of range",
    "out of bounds",
    "out of table",
    "valid range",
    "expected >= 0",
    "out of upper bound",
    "out of lower bound",
    "label value",
    "label should",
    "Expected idx",
)
_NAME_LIMIT = 12
_JUST_WRITTEN = 2.0  # seconds

checked: dict[str, str] = {}  # what --debug found wrong with the latest index that it checked
_gpu_failed = False


def gpu_failed() -> bool:
    return _gpu_failed


def read(frames: list[FrameType], message: str) -> dict[str, str]:
    global _gpu_failed
    known: dict[str, str] = {}
    if any(sign in message for sign in _GPU_ERRORS):
        _gpu_failed = True
        known.update(checked)
    for reader in (_index, _unused_parameters, _file):
        try:
            known.update(reader(frames, message))
        except Exception as error:  # another version of the library, with other names
            stacks.reraise_if_theirs(error)
    return known


def _index(frames: list[FrameType], message: str) -> dict[str, str]:
    """Only for a complaint about an index: with scores of the wrong shape, good labels look out of range too."""
    if "imension out of range" in message or not any(sign in message for sign in _INDEX_ERRORS):
        return {}
    for depth, frame in enumerate(frames):
        module, function = stacks.name_of(frame)
        if module.startswith(_FUNCTIONAL) and function in tensors.TABLES + tensors.LOSSES:
            found = tensors.bad_index(function, frame.f_locals, gpu=False)
            if found is not None:
                return {"index": str(found[0]), "size": str(found[1]), "module": caller_name(frames[:depth], function)}
    return {}


def caller_name(frames: list[FrameType], function: str) -> str:
    """The module that calls this function; for a loss that a model works out itself, the function."""
    modules = tensors.modules_of(frames)
    if modules and (function in tensors.TABLES or "Loss" in type(modules[-1]).__name__):
        return tensors.module_name(modules)
    return function


def _unused_parameters(frames: list[FrameType], message: str) -> dict[str, str]:
    """DDP's message has only their positions among the parameters that it reduces."""
    listed = message.partition("Parameter indices which did not receive grad")[2].partition("\n")[0]
    if not listed:
        return {}
    wrapper = [frame for frame in frames if stacks.name_of(frame)[0] == _DDP][-1].f_locals["self"]
    ignored = wrapper.parameters_to_ignore
    reduced = [name for name, item in wrapper.module.named_parameters() if item.requires_grad and name not in ignored]
    names = [reduced[int(word)] for word in listed.partition(":")[2].split() if word.isdecimal()]
    more = ", ..." if len(names) > _NAME_LIMIT else ""
    return {"unused_parameters": ", ".join(names[:_NAME_LIMIT]) + more} if names else {}


def _file(frames: list[FrameType], message: str) -> dict[str, str]:
    for frame in frames:
        module, function = stacks.name_of(frame)
        path = _path(frame) if function in _ACTIONS and module.startswith(_FILE_MODULES) else None
        if path is not None:
            known = {"file": path, "action": _ACTIONS[function]}
            if os.path.isfile(path):
                known["file_size"] = str(os.path.getsize(path))
                if known["action"] == "save" and _was_opened(frame, path, message):
                    known["partial_file"] = path
            return known
    return {}


def _path(frame: FrameType) -> str | None:
    code = frame.f_code
    for name in code.co_varnames[: code.co_argcount]:
        if name in ("f", "path", "filename"):
            value = frame.f_locals.get(name)
            if not isinstance(value, (str, bytes, os.PathLike)):
                value = getattr(value, "name", None)
            return text.head(os.fsdecode(value), 4096) if isinstance(value, (str, bytes, os.PathLike)) else None
    return None


def _was_opened(frame: FrameType, path: str, message: str) -> bool:
    """A save that fails before it opens its file leaves the earlier checkpoint whole, which must not be doubted."""
    module = stacks.name_of(frame)[0]
    if module == "torch.serialization":
        return "opened_zipfile" in frame.f_locals or "opened_file" in frame.f_locals
    if module == "paddle.framework.io" and "f" in frame.f_locals:
        return True
    wrote = module.startswith("torch.") or "No space" in message or "quota" in message or "too large" in message
    return wrote and time() - os.path.getmtime(path) < _JUST_WRITTEN
