"""Ports, host names and interfaces."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator

import psutil

from firstfault.check import interfaces
from firstfault.check.limits import within
from firstfault.check.plan import Plan
from firstfault.checklist import Item
from firstfault.host import addresses
from firstfault.host.interfaces import GLOO, NCCL, chosen
from firstfault.language import Lang, tr
from firstfault.launchers.ports import reserve

_USUAL_PORT = 29500  # the default of torch.distributed.launch, DeepSpeed and accelerate
_LONGEST_LOOKUP = 10.0


def ports(plan: Plan) -> Iterator[Item]:
    lang = plan.lang
    asked = {port: target.framework for target in plan.targets for port in target.ports}
    busy = [item for port, framework in asked.items() if (item := _busy(port, framework, lang))]
    if asked:
        listed = ", ".join(map(str, asked))
        yield from busy or [Item("ports", "pass", tr(lang, f"free: {listed}", f"端口 {listed} 空闲"))]
    elif plan.nodes > 1:
        yield Item("ports", "skip", tr(lang, "left to the launch of the all-reduce", "留待启动 all-reduce 时检查"))
    else:
        yield _usual_port(lang)


def _usual_port(lang: Lang) -> Item:
    given = os.environ.get("MASTER_PORT", "")
    port = int(given) if given.isdecimal() and 0 < int(given) < 65536 else _USUAL_PORT
    if (item := _busy(port, None, lang)) is None:
        return Item("ports", "pass", tr(lang, f"free: {port}", f"端口 {port} 空闲"))
    en = "; other launchers would use it, but firstfault picks a free one"
    summary = item.summary + tr(lang, en, "；其他启动器会使用该端口，firstfault 会自动选择空闲端口")
    return Item("ports", "warn", summary, item.id, values=item.values)


def _busy(port: int, framework: str | None, lang: Lang) -> Item | None:
    try:
        reserve(port).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            holder = _holder(port)
            en = f"port {port} is in use{holder and f' by {holder}'}"
            summary, id = tr(lang, en, f"端口 {port} 已被{holder and f' {holder} '}占用"), "rendezvous.port-in-use"
        else:
            en = f"port {port} cannot be used: {error.strerror}"
            summary, id = tr(lang, en, f"端口 {port} 不可用：{error.strerror}"), "rendezvous.cannot-listen"
        return Item("ports", "fail", summary, id, framework=framework, values={"port": port})
    return None


def _holder(port: int) -> str:
    """Empty where it belongs to another user or container."""
    with contextlib.suppress(psutil.Error, OSError):
        for link in psutil.net_connections("tcp"):
            if link.status == psutil.CONN_LISTEN and link.laddr and link.laddr.port == port and link.pid:
                return f"{psutil.Process(link.pid).name()} (pid {link.pid})"
    return ""


def names(plan: Plan) -> Iterator[Item]:
    """Gloo and torchrun tell other ranks to call the address that the host name stands for."""
    lang, own = plan.lang, socket.gethostname()
    found = _resolve(own, plan.timeout)
    if found:
        yield Item("host-name", "pass", tr(lang, f"{own} is {found[0]}", f"{own} 解析为 {found[0]}"))
    else:
        yield Item("host-name", "warn", _unresolved(own, found, lang), "rendezvous.name-unresolved")
    for master in {target.master for target in plan.targets if target.master}:
        if not (found := _resolve(master, plan.timeout)):
            summary = tr(lang, "the master's name ", "master 地址 ") + _unresolved(master, found, lang)
            # A pod's name may appear only later, and then the launch is the real test.
            yield Item("host-name", "warn" if plan.nodes > 1 else "fail", summary, "rendezvous.name-unresolved")


def _resolve(name: str, timeout: float) -> list[str] | None:
    """None if the resolver did not answer in time."""
    return within(min(timeout, _LONGEST_LOOKUP), lambda: addresses.resolved(name))


def _unresolved(name: str, answer: list[str] | None, lang: Lang) -> str:
    if answer is None:
        return tr(lang, f"{name} does not resolve: the lookup hangs", f"{name} 无法解析：查询一直没有返回")
    return tr(lang, f"{name} does not resolve", f"{name} 无法解析")


def usable_interfaces(gpus: bool, plan: Plan) -> Iterator[Item]:
    present, lang = _addresses(), plan.lang
    if problems := list(interfaces.unusable(present, gpus, lang)):
        yield from problems
    elif not present:
        summary = tr(lang, "no interface is up, not even lo", "没有已启用的网卡，连 lo 也没有")
        yield Item("interfaces", "fail", summary, "network.interface-missing")
    elif addresses.is_loopback(chosen_address(gpus) or "") and _spans_machines(plan):
        variable = NCCL if gpus else GLOO
        setting = f"{variable}={os.environ[variable]}"
        en = f"{setting} is the loopback interface, which other machines cannot reach"
        summary = tr(lang, en, f"{setting} 是回环网卡，其他机器无法访问")
        yield Item("interfaces", "warn", summary, "network.peer-unreachable")
    else:
        named = [name for variable in (GLOO, NCCL) for name in _chosen(variable, present)]
        shown = list(dict.fromkeys(named or present))
        summary = ", ".join(f"{name} {present[name]}" for name in shown[:4]) + (", …" if shown[4:] else "")
        yield Item("interfaces", "pass", summary)


def _spans_machines(plan: Plan) -> bool:
    """Nodes that meet at a loopback address are all on this machine."""
    return any(target.nodes > 1 and not addresses.is_loopback(target.master or "localhost") for target in plan.targets)


def chosen_address(gpus: bool) -> str | None:
    """The address that the job's transport was told to use on this node, where that is beyond doubt."""
    present = _addresses()
    named = _chosen(NCCL if gpus else GLOO, present)
    return present[named[0]] if len(named) == 1 else None


def _chosen(variable: str, present: dict[str, str]) -> list[str]:
    return chosen(variable, os.environ.get(variable, ""), present)


def _addresses() -> dict[str, str]:
    """One address of each interface that has any: IPv4 first, and one that is valid only on its link last."""

    def preference(address: str) -> tuple[bool, int]:
        parsed = ipaddress.ip_address(address.partition("%")[0])
        return parsed.is_link_local, parsed.version

    return {name: min(found, key=preference) for name, found in addresses.interfaces().items() if found}
