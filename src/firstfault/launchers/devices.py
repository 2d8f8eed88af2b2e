"""How many accelerators the job will see. Device files answer at once; the framework is asked only when they cannot."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from msgspec import Struct

from firstfault.errors import UsageError
from firstfault.launchers.interpreter import ask, has_torch_before, package_folder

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


def require_torch_gpus(python: str, workers: int) -> None:
    if not (files := gpu_files()):
        return
    visible = listed("CUDA_VISIBLE_DEVICES")
    if not 0 < (files if visible is None else len(visible)) < workers:
        return
    # A refusal must be certain: this torch may be a CPU build, or absent.
    try:
        count = ask(python, _TORCH_COUNT.format(kind="gpu"), "count its devices")
    except UsageError:
        return
    if 0 < count < workers:
        raise too_few(workers, count, "gpu", "--nproc-per-node")


def too_few(workers: int, count: int, kind: str, flag: str) -> UsageError:
    devices = f"{count} {kind.upper()}{'s' if count > 1 else ''}"
    return UsageError(f"{workers} ranks were asked for on {devices}; use {flag} {count}, or --oversubscribe to share")


def paddle_devices(python: str) -> Devices:
    build = _paddle_build(python)
    if build == "other":
        kind, labels, plugin = ask(python, _PADDLE_DEVICES, "list its devices")
        return Devices(kind, tuple(filter(None, labels)), plugin)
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
