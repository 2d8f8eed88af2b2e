"""Ending an attempt: first collect evidence, then ask, then kill, and leave nothing behind."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from firstfault import units
from firstfault.agent.worker_group import WorkerGroup
from firstfault.language import tr
from firstfault.process import children

_COLLECT = 20.0  # enough for NCCL to finish its dumps
_COLLECT_WHEN_TOLD = 1.0  # the rest of a scheduler's grace period is the job's
_FINISH = 3.0
_SHORT_GRACE = 2.0
_SERVERS_GRACE = 10.0
_POLL = 0.05


def await_outcome(group: WorkerGroup, over: Callable[[], bool]) -> None:
    """Return when the attempt is over, or `group.reason` says why it must be stopped."""
    context = group.context
    context.wait_until(lambda: over() or group.reason or context.told_to_stop)
    if context.signalled:
        group.record(context.signalled)
        group.must_stop("signal")
    elif context.orphaned:
        group.must_stop("launcher-killed")


def stop(group: WorkerGroup, running: Callable[[], list[int]]) -> None:
    """`running` gives the live processes that we started, each the leader of a process group."""
    context = group.context
    collect(group)
    number = context.signalled.signal if context.signalled else signal.SIGTERM
    group.terminating(number)
    children.ask_to_stop([-pid for pid in running()], number)
    children.send([member.pid for member in group.alive()], signal.SIGCONT)
    deadline = time.monotonic() + context.policy.shutdown_timeout
    if _wait(group, lambda: not running(), deadline):
        _dismiss_leftovers(group, deadline)
    _kill(group)
    context.wait_until(lambda: not running(), 1.0)
    if not context.echoes:
        ask_scheduler(group)


def ask_scheduler(group: WorkerGroup) -> None:
    """One launcher asks for all, once the ranks are stopped. The signal may have reached any process first."""
    context = group.context
    scheduled = "SLURM_JOB_ID" in os.environ or "FIRSTFAULT_DEADLINE_SECONDS" in os.environ
    terminated = any(member.code == -signal.SIGTERM and not member.stopped for member in group.members.values())
    if scheduled and (context.signalled or terminated or group.reason == "peer"):
        with context.notices.harmless("scheduler query"):
            from firstfault.launchers.schedulers import why_stopped

            if reason := why_stopped(context.recorder.header.started):
                group.record(reason)


def dismiss_servers(group: WorkerGroup) -> None:
    """The trainers have succeeded. A parameter server that they did not tell to end would serve for ever."""
    timeout = group.context.policy.shutdown_timeout
    if not _wait(group, lambda: not group.alive(), time.monotonic() + min(timeout, _SERVERS_GRACE)):
        group.terminating(signal.SIGTERM)
        children.ask_to_stop([-member.pid for member in group.alive()], signal.SIGTERM)
        _wait(group, lambda: not group.alive(), time.monotonic() + timeout)
        children.send([-member.pid for member in group.alive()], signal.SIGKILL)
        group.context.wait_until(lambda: not group.alive(), 1.0)


def clear_up(group: WorkerGroup) -> None:
    """After a success. What the job left behind, such as an upload, gets the shutdown timeout to finish."""
    context, lang = group.context, group.options.lang
    if group.options.keep_children:
        return
    timeout = context.policy.shutdown_timeout
    deadline = time.monotonic() + timeout

    def done() -> bool:
        return not children.remaining(context.spared) or context.told_to_stop

    if not _wait(group, done, deadline) or context.told_to_stop:
        count, waited = len(children.remaining(context.spared)), units.duration(timeout, lang)
        en = f"the job left {count} process(es) running for {waited}, so we stop them; --keep-children spares them"
        zh = f"作业结束 {waited}后仍有 {count} 个子进程在运行，现将其终止；如需保留请加 --keep-children"
        if not context.told_to_stop:
            group.notify(tr(lang, en, zh))
        _dismiss_leftovers(group, time.monotonic() + _SHORT_GRACE)
        _kill(group)


def finish(group: WorkerGroup) -> None:
    """Take the last reports and readings."""
    group.context.hear_witnesses_out()
    group.monitors.begin("finish")
    group.context.wait_until(lambda: group.monitors.done("finish"), _FINISH)


def collect(group: WorkerGroup) -> None:
    """Let the monitors record what will be gone once the ranks are stopped."""
    context, began = group.context, time.monotonic()
    group.monitors.begin("collect")
    context.wait_until(
        lambda: (
            group.monitors.done("collect") or (context.told_to_stop and time.monotonic() - began > _COLLECT_WHEN_TOLD)
        ),
        _COLLECT,
        _POLL,
    )
    context.hear_witnesses_out()


def _dismiss_leftovers(group: WorkerGroup, deadline: float) -> None:
    spared = group.context.spared
    children.ask_to_stop(children.remaining(spared), signal.SIGTERM)
    _wait(group, lambda: not children.remaining(spared), deadline)


def _wait(group: WorkerGroup, done: Callable[[], bool], deadline: float) -> bool:
    """Cut short by a second Ctrl-C, and by a `kill -9` of the launcher, whose sender wants the job gone now."""
    context = group.context
    context.wait_until(lambda: done() or context.hurried or context.orphaned, deadline - time.monotonic(), _POLL)
    if context.orphaned:
        context.wait_until(done, min(_SHORT_GRACE, deadline - time.monotonic()), _POLL)
    return done()


def _kill(group: WorkerGroup) -> None:
    if stuck := children.kill_all(group.context.spared):
        pids = units.spans(stuck)
        en = f"pid {pids} outlived SIGKILL: stuck in the kernel (a driver or a file system), or another user's"
        zh = f"进程 {pids} 在 SIGKILL 后仍未退出：卡在内核中（驱动或文件系统），或属于其他用户"
        group.context.notices.warn(tr(group.options.lang, en, zh))
