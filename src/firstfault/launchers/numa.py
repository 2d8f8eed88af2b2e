"""The CPUs near each GPU, for --numa-binding. We set the affinity ourselves, so numactl is not needed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from firstfault.errors import UsageError
from firstfault.launchers.interpreter import ask

# Only CUDA knows the order of its devices: by default it is not the order of the PCI bus.
_GPU_ADDRESSES = """\
import torch
gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
answer = ["%04x:%02x:%02x.0" % (gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id) for gpu in gpus]
"""

Cpus = frozenset[int]


class CannotBind(Exception):
    """Binding only makes a job faster, so the job starts without it."""


def bind(python: str, mode: str, workers: int) -> list[Cpus]:
    try:
        gpus = ask(python, _GPU_ADDRESSES, "list its GPUs")
        if len(gpus) < workers:
            raise CannotBind(f"{workers} rank(s), {len(gpus)} GPU(s)")
        chosen = Topology(Path("/sys"), frozenset(os.sched_getaffinity(0))).choose(mode, gpus)[:workers]
    except (OSError, ValueError, UsageError) as error:
        raise CannotBind(str(error)) from None
    if not all(chosen):
        raise CannotBind("a rank would get no CPU")
    return chosen


class Topology:
    def __init__(self, sysfs: Path, allowed: Cpus) -> None:
        self._sysfs = sysfs
        self._allowed = allowed

    def choose(self, mode: str, gpus: Sequence[str]) -> list[Cpus]:
        # A machine with one node reports -1.
        nodes = [max(0, int((self._sysfs / "bus/pci/devices" / gpu / "numa_node").read_text())) for gpu in gpus]
        return [self._share(mode, node, nodes[:i].count(node), nodes.count(node)) for i, node in enumerate(nodes)]

    def _share(self, mode: str, node: int, place: int, sharers: int) -> Cpus:
        cpus = _cpu_list(self._sysfs / f"devices/system/node/node{node}/cpulist") & self._allowed
        if mode == "node" or not cpus:
            return cpus
        if mode == "socket":
            return next(group for group in _groups(self._allowed, self._package) if group & cpus)
        if mode == "core-complex":
            caches = sorted(_groups(cpus, self._last_cache), key=len, reverse=True)
            return caches[place % len(caches)]
        cores = _groups(cpus, lambda cpu: _cpu_list(self._cpu(cpu) / "topology/thread_siblings_list"))
        each, spare = divmod(len(cores), sharers)
        start = place * each + min(place, spare)
        return frozenset().union(*cores[start : start + each + (place < spare)])

    def _cpu(self, cpu: int) -> Path:
        return self._sysfs / f"devices/system/cpu/cpu{cpu}"

    def _package(self, cpu: int) -> str:
        return (self._cpu(cpu) / "topology/physical_package_id").read_text()

    def _last_cache(self, cpu: int) -> Cpus:
        last = max(self._cpu(cpu).glob("cache/index*"), key=lambda cache: int((cache / "level").read_text()))
        return _cpu_list(last / "shared_cpu_list")


def _cpu_list(path: Path) -> Cpus:
    spans = [span.split("-") for span in path.read_text().strip().split(",") if span]
    return frozenset(cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1))


def _groups(cpus: Iterable[int], key: Callable[[int], object]) -> list[Cpus]:
    """In the order of their lowest CPU."""
    groups: dict[object, set[int]] = {}
    for cpu in sorted(cpus):
        groups.setdefault(key(cpu), set()).add(cpu)
    return list(map(frozenset, groups.values()))
