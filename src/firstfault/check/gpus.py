"""The driver and the GPUs as NVML shows them: visible, healthy and not held by others."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from firstfault import units
from firstfault.check.limits import within
from firstfault.checklist import Item, Mark
from firstfault.host import devices
from firstfault.host.devices import Device
from firstfault.host.nvml import Driver, NvmlError, load_nvml
from firstfault.language import Lang, tr
from firstfault.launchers.devices import gpu_files, listed

PCI = "/sys/bus/pci/devices"
_HELD_SHARE = 0.1  # the driver's own reserve and a desktop stay below this
# NVML's bits for a slowdown by heat and by the power brake. Its general bit is also set whenever clocks change.
_BRAKES = 0x40 | 0x80


class Survey(Struct, frozen=True):
    items: tuple[Item, ...]
    driver: str = ""
    cuda: tuple[int, int] | None = None  # the newest that the driver supports
    visible: int = 0


def survey(timeout: float, lang: Lang) -> Survey:
    if found := within(timeout, lambda: _survey(lang)):
        return found
    waited = units.duration(timeout, lang)
    summary = tr(lang, f"the NVIDIA driver did not answer in {waited}", f"NVIDIA 驱动 {waited}内没有响应")
    return Survey((Item("gpus", "fail", summary, "gpu-hardware.not-responding"),))


def _survey(lang: Lang) -> Survey:
    if (nvml := load_nvml()) is None:
        return Survey((_without_driver("", lang),))
    try:
        driver = Driver(nvml)
    except NvmlError as error:
        return Survey((_without_driver(str(error), lang),))
    try:
        return _Cards(driver, lang).survey()
    finally:
        driver.close()


def _without_driver(error: str, lang: Lang) -> Item:
    why = f" ({error})" if error else ""
    if "mismatch" in error.lower():
        en = f"the NVIDIA libraries do not match the kernel module{why}"
        return Item("gpus", "fail", tr(lang, en, f"NVIDIA 库与内核模块版本不一致{why}"), "install.driver-mismatch")
    if gpu_files() or _card_on_the_bus():
        en = f"the machine has an NVIDIA GPU, but its driver cannot be used from here{why}"
        return Item("gpus", "warn", tr(lang, en, f"本机有 NVIDIA GPU，但这里用不了它的驱动{why}"), "install.no-driver")
    return Item("gpus", "pass", tr(lang, "no NVIDIA GPU", "没有 NVIDIA GPU"))


def _card_on_the_bus() -> bool:
    try:
        vendors = [path for path in Path(PCI).glob("*/vendor") if path.read_text().strip() == "0x10de"]
        return any(path.with_name("class").read_text().startswith("0x03") for path in vendors)
    except OSError:
        return False


class _Cards:
    def __init__(self, driver: Driver, lang: Lang) -> None:
        self._driver, self._lang = driver, lang

    def survey(self) -> Survey:
        whole, listing = self._driver.whole, self._driver.devices
        driver = self._driver.text("SystemGetDriverVersion")
        number = self._driver.ask("SystemGetCudaDriverVersion")
        wanted = listed("CUDA_VISIBLE_DEVICES")
        setting = {} if wanted is None else {"CUDA_VISIBLE_DEVICES": ",".join(wanted)}
        visible = devices.visible(listing, {**setting, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"})
        problems = list(self._visibility(visible))
        # Among unequal cards we cannot tell which ones CUDA's numbers mean, and another's card may well be busy.
        known = wanted is None or devices.visible(listing, os.environ) == visible
        for device in visible if known else whole.values():
            problems += [*self._health(whole[device.index]), *(self._holders(device) if known else ())]
        problems = [*self._off_the_bus(), *problems]  # any of those questions may have found a card lost
        models = ", ".join(dict.fromkeys(whole[device.index].model for device in visible))
        en = f"{len(visible)} × {models}, driver {driver}"
        summary = tr(self._lang, en, f"{len(visible)} × {models}，驱动 {driver}")
        fine = Item("gpus", "pass", summary, values={"count": len(visible), "driver": driver})
        cuda = (number // 1000, number % 1000 // 10) if number else None
        return Survey(tuple(problems) or (fine,), driver, cuda, len(visible))

    def _item(self, status: Mark, id: str, en: str, zh: str, gpu: int | None = None) -> Item:
        return Item("gpus", status, tr(self._lang, en, zh), id, values={} if gpu is None else {"gpu": gpu})

    def _off_the_bus(self) -> Iterator[Item]:
        for index in sorted(self._driver.lost):
            en = f"the driver can no longer reach GPU {index}"
            yield self._item("fail", "gpu-hardware.unfit", en, f"驱动已无法访问 GPU {index}（掉卡）", index)

    def _visibility(self, visible: list[Device]) -> Iterator[Item]:
        wanted, count = listed("CUDA_VISIBLE_DEVICES"), len(self._driver.whole)
        setting = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES')}"
        if not count:
            yield self._item("warn", "device-config.no-gpu", "the driver shows no GPU", "驱动没有列出任何 GPU")
        elif wanted == ():
            yield self._item("warn", "device-config.no-gpu", f"{setting} hides every GPU", f"{setting} 隐藏了所有 GPU")
        elif wanted and len(set(wanted)) < len(wanted):
            en, zh = f"{setting} names a GPU twice", f"{setting} 重复指定了同一张卡"
            yield self._item("fail", "device-config.too-few-gpus", en, zh)
        elif wanted and len(visible) < len(wanted) and not any(device.slice is not None for device in visible):
            absent = wanted[len(visible)]
            en = f"{setting} names GPU {absent}, which is not among the {count} here"
            zh = f"{setting} 中的 GPU {absent} 不在本机的 {count} 张卡之内"
            yield self._item("fail", "device-config.too-few-gpus", en, zh)

    def _health(self, device: Device) -> Iterator[Item]:
        gpu, ask = device.index, self._driver.ask
        *_, pending, failed = ask("DeviceGetRemappedRows", of=device) or (0, 0)
        if errors := self._driver.ecc_errors(device):
            en = f"GPU {gpu} has had {errors} uncorrectable ECC errors since its last reset"
            yield self._item(
                "fail", "gpu-hardware.unfit", en, f"GPU {gpu} 自上次重置以来有 {errors} 个不可纠正的 ECC 错误", gpu
            )
        elif failed:
            en = f"GPU {gpu} has bad memory that it could not retire"
            yield self._item("fail", "gpu-hardware.unfit", en, f"GPU {gpu} 有无法屏蔽的坏显存", gpu)
        elif pending or ask("DeviceGetRetiredPagesPendingStatus", of=device):
            en = f"GPU {gpu} needs a reset to retire bad memory"
            yield self._item("warn", "gpu-hardware.worn-memory", en, f"GPU {gpu} 需要重置才能屏蔽坏显存", gpu)
        # The first name is that of drivers from R535 on.
        reasons = (ask(f"DeviceGetCurrentClocks{name}Reasons", of=device) for name in ("Event", "Throttle"))
        if any(bits and bits & _BRAKES for bits in reasons):
            en = f"GPU {gpu} is slowed down by heat or by its power supply"
            yield self._item("warn", "gpu-hardware.throttled", en, f"GPU {gpu} 因过热或供电问题被降频", gpu)

    def _holders(self, device: Device) -> Iterator[Item]:
        gpu, nvml, ask = device.index, self._driver.nvml, self._driver.ask
        mode, pids = ask("DeviceGetComputeMode", of=device), sorted(self._driver.holders(device))
        memory = ask("DeviceGetMemoryInfo", of=device)
        who = f" (pid {', '.join(map(str, pids[:4]))})" if pids else ""
        if mode == nvml.NVML_COMPUTEMODE_PROHIBITED:
            en, zh = f"GPU {gpu} is in compute mode Prohibited", f"GPU {gpu} 的计算模式为 Prohibited"
            yield self._item("fail", "device-config.busy", en, zh, gpu)
        elif mode == nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and pids:
            # Only a warning, since the holder may be an MPS server; if not, the all-reduce fails.
            en, zh = f"GPU {gpu} is in exclusive mode and taken{who}", f"GPU {gpu} 为独占模式且已被占用{who}"
            yield self._item("warn", "device-config.held", en, zh, gpu)
        elif memory and memory.used > _HELD_SHARE * memory.total:
            used, total = units.size(memory.used), units.size(memory.total)
            en = f"others hold {used} of GPU {gpu}'s {total}{who}"
            yield self._item("warn", "device-config.held", en, f"GPU {gpu} 的 {total} 显存已被占用 {used}{who}", gpu)
