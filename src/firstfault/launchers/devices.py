"""How many accelerators the job will see. Device files answer at once; the framework is asked only when they cannot."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from msgspec import Struct

from firstfault.errors import UsageError
from firstfault.language import Lang, tr
from firstfault.launchers.interpreter import ask, has_cuda_torch, has_torch_before, package_folder

_TORCH_COUNT = """\
import torch
kind = {kind!r}
if kind == "auto":
    found = getattr(torch, "accelerator", torch.cuda)
else:
    found = getattr(torch, "cuda" if kind == "gpu" else kind, None)
answer = (found.device_count() if found.is_available() else 0) if hasattr(found, "device_count") else None
"""
_PADDLE_DEVICES = """\
from paddle.distributed.launch.context.device import Device
import paddle
device = Device.parse_device()
plugins = paddle.device.get_all_custom_device_type() or []
answer = [plugins[0] if plugins else str(device.dtype), list(device.labels), bool(plugins)]
"""


class Devices(Struct, frozen=True):
    kind: str = "cpu"  # gpu, xpu, or a plug-in's name
    labels: tuple[str, ...] = ()  # as the visible-devices variable lists them
    plugin: bool = False
    present: bool = True  # False if only a variable speaks of them


def gpu_files(folder: str = "/dev") -> int:
    """Those that we may use: a device cgroup leaves the files of other jobs' cards in sight."""
    with contextlib.suppress(OSError):
        cards = [name for name in os.listdir(folder) if re.fullmatch(r"nvidia\d+", name)]
        return sum(os.access(os.path.join(folder, name), os.R_OK) for name in cards)
    return 0


def nccl_errors_variable(python: str) -> str:
    """Before 2.2 torch knows only the short name, without which NCCL never times out; later it warns of that name."""
    if gpu_files() and has_torch_before(python, 2, 2):
        return "NCCL_ASYNC_ERROR_HANDLING"
    return "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def listed(variable: str) -> tuple[str, ...] | None:
    """The entries of a visible-devices variable; None if it sets no bounds. CUDA stops at a negative entry."""
    value = os.environ.get(variable)
    if value is None or value == "all":
        return None
    entries = [entry.strip() for entry in value.split(",")]
    return tuple(entries[: next((i for i, entry in enumerate(entries) if entry[:1] in ("", "-")), None)])


def torch_workers(python: str, wanted: str) -> int:
    """The number that `--nproc-per-node cpu`, `gpu`, `auto` or a backend's name stands for."""
    cpus = len(os.sched_getaffinity(0))
    if wanted == "cpu":
        return cpus
    count: int | None = ask(python, _TORCH_COUNT.format(kind=wanted), "count its devices")
    if count is None:
        raise UsageError(f"--nproc-per-node {wanted!r} is not known; give a number, or cpu, gpu, xpu or auto")
    if not count and wanted != "auto":
        raise UsageError(f"--nproc-per-node {wanted}: torch sees no such device; `firstfault check` says why")
    return count or cpus


def torch_gpus_if_fewer(python: str, workers: int) -> int | None:
    """How many GPUs the job will see, if it sees some but fewer than it has ranks."""
    files, visible = gpu_files(), listed("CUDA_VISIBLE_DEVICES")
    count = files if visible is None else len(visible)
    return count if files and 0 < count < workers and has_cuda_torch(python) else None


def sharing_warning(workers: int, count: int, kind: str, lang: Lang) -> str:
    """Only a warning: ranks may share a device on purpose, or use none."""
    name = kind.upper()
    en = f"{workers} ranks will run on {count} {name}{'s' if count > 1 else ''} (--oversubscribe hides this)"
    return tr(lang, en, f"rank 数（{workers}）多于 {name} 数（{count}），加 --oversubscribe 可关闭此提示")


def ask_paddle(python: str) -> Devices:
    """Certain, but it takes an import of Paddle."""
    kind, labels, plugin = ask(python, _PADDLE_DEVICES, "list its devices")
    return Devices(kind, tuple(filter(None, labels)), plugin)


def paddle_devices(python: str) -> Devices:
    build = _paddle_build(python)
    if build == "other":
        return ask_paddle(python)
    for variable in ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES"):
        if labels := listed(variable):
            return Devices("xpu", labels, present=False)
    files = gpu_files() if build == "cuda" else 0
    visible = listed("CUDA_VISIBLE_DEVICES")
    labels = tuple(map(str, range(files))) if visible is None else visible
    return Devices("gpu", labels, present=bool(files)) if labels else Devices()


def _paddle_build(python: str) -> str:
    """`cpu`, `cuda`, or `other` where only Paddle itself can tell: plug-ins, XPU, ROCm, WSL."""
    if (folder := package_folder(python, "paddle")) is None:
        return "cpu"
    if os.environ.get("CUSTOM_DEVICE_ROOT") or Path(folder).with_name("paddle_custom_device").exists():
        return "other"
    version = ""
    for name in ("version/__init__.py", "version.py"):
        with contextlib.suppress(OSError):
            version += Path(folder, name).read_text(errors="replace")
    if re.search(r"^xpu\w*_version\s*=\s*'\d", version, re.M) or any(map(os.path.exists, ("/dev/kfd", "/dev/dxg"))):
        return "other"
    return "cpu" if re.search(r"^cuda_version\s*=\s*'False'", version, re.M) else "cuda"
