"""Waiting for the other nodes, and saying meanwhile which of them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from firstfault import units
from firstfault.agent.cluster.node import Node
from firstfault.agent.context import Context
from firstfault.agent.worker_group import WorkerGroup
from firstfault.diagnose.nodes import waiting_for
from firstfault.events.cluster import RendezvousFailed, WrongInterface
from firstfault.events.logged import Setting
from firstfault.host import addresses
from firstfault.host.platform import platform_tags
from firstfault.language import tr
from firstfault.rendezvous.meeting import Assembly, NotAssembled
from firstfault.report.safe import printable

_FIRST_NOTICE, _SOONEST_NOTICE, _LATEST_NOTICE = 3.0, 5.0, 60.0


def assemble(node: Node) -> Assembly:
    """The meeting blocks on a thread of its own, so that we still hear signals. Raises what it raises."""
    context, plan = node.context, node.meeting.plan
    me = replace(
        node.meeting.offer(),
        part=node.ledger.part,
        host=context.recorder.header.host,
        size=(plan.min_nodes, plan.max_nodes),
        attempt=node.attempt,
        restarts=node.restarts.spent,
        job=node.name,
    )
    wait = _Wait(context, speaks=not (context.shares_console and me.rank))
    outcome: Future[Assembly] = Future()

    def meet() -> None:
        try:
            outcome.set_result(node.meeting.assemble(me, wait.hear))
        except Exception as error:
            outcome.set_exception(error)
        context.loop.post(lambda: None)

    threading.Thread(target=meet, name="meeting", daemon=True).start()
    while not context.wait_until(lambda: outcome.done() or context.told_to_stop, 0.5):
        wait.speak_if_due()
    try:
        if not outcome.done():
            raise NotAssembled(wait.state)
        assembly = outcome.result()
    except NotAssembled as failure:
        raise NotAssembled(replace(failure.state, waited=wait.length)) from None
    _agree(node, assembly)
    return assembly


def _agree(node: Node, assembly: Assembly) -> None:
    """A node that has just arrived takes up the others' counts."""
    node.attempt = max(other.attempt for other in assembly.nodes)
    node.restarts.spent = max(other.restarts for other in assembly.nodes)
    node.name = assembly.nodes[assembly.leader].job or node.ledger.part
    node.context.recorder.join_job(node.name, node.ledger.part)
    if assembly.mixed:
        en = "some nodes run Paddle's own launcher, so each node stops and judges alone, and none restarts"
        zh = "部分节点使用 Paddle 自带的 launch，因此各节点只能各自停止和诊断，也不会重启"
        node.context.notices.warn(tr(node.context.options.lang, en, zh))


class _Wait:
    def __init__(self, context: Context, *, speaks: bool) -> None:
        self._context = context
        self._speaks = speaks
        self._began = time.monotonic()
        self._said, self._said_at = "", self._began + _FIRST_NOTICE - _SOONEST_NOTICE
        self.state = RendezvousFailed(obstacle="absent")

    @property
    def length(self) -> float:
        return time.monotonic() - self._began

    def hear(self, state: RendezvousFailed) -> None:
        self.state = state

    def speak_if_due(self) -> None:
        lang, state = self._context.options.lang, self.state
        if not state.place and not state.expected:
            return
        text = printable(waiting_for(state, lang))
        if time.monotonic() - self._said_at < (_LATEST_NOTICE if text == self._said else _SOONEST_NOTICE):
            return
        if self._speaks or (state.obstacle != "absent" and self.length > _LATEST_NOTICE):
            self._said, self._said_at = text, time.monotonic()
            length = units.duration(self.length, lang)
            self._context.notices.say(tr(lang, f"waiting for {length}: {text}", f"已等待 {length}：{text}"))


def record_platform(group: WorkerGroup) -> None:
    if tags := platform_tags(os.environ):
        group.record(Setting(tags=tags))


def check_interfaces(context: Context, assembly: Assembly, *, torch: bool) -> Iterator[WrongInterface]:
    """On several machines, no rank may offer the others a loopback address."""
    lang, own = context.options.lang, assembly.nodes[assembly.index].address
    if all(addresses.is_loopback(node.address) or node.address == own for node in assembly.nodes):
        return
    routes = (addresses.route_to(node.address) for node in assembly.nodes if node.address != own)
    route = next((route for route in routes if route and not addresses.is_loopback(route)), None)
    if not route or not (right := addresses.interface_of(route)):
        return
    nameless = addresses.host_name_leads_nowhere()
    if nameless and any(node.servers for node in assembly.nodes):
        en = f"this host's name does not resolve to {route}, which fleet's Gloo needs: correct /etc/hosts"
        zh = f"本机主机名没有解析到 {route}，而 fleet 的 Gloo 依赖它：请修改 /etc/hosts"
        context.notices.warn(tr(lang, en, zh))
    if nameless and not os.environ.get("GLOO_SOCKET_IFNAME"):
        os.environ["GLOO_SOCKET_IFNAME"] = right
        if torch and not (context.shares_console and assembly.index):
            en = f"this host's name gives no address that other nodes can reach, so we set GLOO_SOCKET_IFNAME={right}"
            context.notices.warn(
                tr(lang, en, f"本机主机名解析不到其他节点可访问的地址，已设置 GLOO_SOCKET_IFNAME={right}")
            )
    for wrong in addresses.wrong_interfaces(os.environ, right):
        setting = printable(f"{wrong.variable}={wrong.value}")
        en = f"{setting} is {'loopback' if wrong.exists else 'not on this node'}; {right} reaches the other nodes"
        zh = f"{setting} {'是回环网卡' if wrong.exists else '在本节点上不存在'}；能连通其他节点的是 {right}"
        context.notices.warn(tr(lang, en, zh))
        yield wrong
