"""Ending an attempt: first collect evidence, then ask, then kill, and leave nothing behind."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable

from firstfault import units
from firstfault.agent.worker_group import Observer
from firstfault.language import tr
from firstfault.process import children

_COLLECT = 20.0  # enough for NCCL to finish its dumps
_COLLECT_WHEN_TOLD = 1.0  # the rest of a scheduler's grace period is the job's
_FINISH = 3.0
_SHORT_GRACE = 2.0
_SERVERS_GRACE = 10.0
_POLL = 0.05


def await_outcome(observer: Observer, over: Callable[[], bool]) -> None:
    """Return when the attempt is over, or `observer.reason` says why it must be stopped."""
    context = observer.context
    context.wait_until(lambda: over() or observer.reason or context.told_to_stop)
    if context.signalled:
        observer.record(context.signalled)
        observer.must_stop("signal")
    elif context.orphaned:
        observer.must_stop("launcher-killed")


def stop(observer: Observer, running: Callable[[], list[int]]) -> None:
    """`running` gives the live processes that we started, each the leader of a process group."""
    context = observer.context
    collect(observer)
    number = context.signalled.signal if context.signalled else signal.SIGTERM
    observer.terminating(number)
    children.ask_to_stop([-pid for pid in running()], number)
    children.send([member.pid for member in observer.alive()], signal.SIGCONT)
    deadline = time.monotonic() + context.policy.shutdown_timeout
    if _wait(observer, lambda: not running(), deadline):
        _dismiss_leftovers(observer, deadline)
    _kill(observer)
    context.wait_until(lambda: not running(), 1.0)
    if not context.echoes:
        ask_scheduler(observer)


def ask_scheduler(observer: Observer) -> None:
    """One launcher asks for all, once the ranks are stopped. The signal may have reached any process first."""
    context = observer.context
    scheduled = "SLURM_JOB_ID" in os.environ or "FIRSTFAULT_DEADLINE_SECONDS" in os.environ
    terminated = any(member.code == -signal.SIGTERM and not member.stopped for member in observer.members.values())
    if scheduled and (context.signalled or terminated or observer.reason == "peer"):
        with context.voice.harmless("scheduler query"):
            from firstfault.launchers.schedulers import why_stopped

            if reason := why_stopped(context.recorder.header.started):
                observer.record(reason)


def dismiss_servers(observer: Observer) -> None:
    """The trainers have succeeded. A parameter server that they did not tell to end would serve for ever."""
    timeout = observer.context.policy.shutdown_timeout
    if not _wait(observer, lambda: not observer.alive(), time.monotonic() + min(timeout, _SERVERS_GRACE)):
        observer.terminating(signal.SIGTERM)
        children.ask_to_stop([-member.pid for member in observer.alive()], signal.SIGTERM)
        _wait(observer, lambda: not observer.alive(), time.monotonic() + timeout)
        children.send([-member.pid for member in observer.alive()], signal.SIGKILL)
        observer.context.wait_until(lambda: not observer.alive(), 1.0)


def clear_up(observer: Observer) -> None:
    """After a success. What the job left behind, such as an upload, gets the shutdown timeout to finish."""
    context, lang = observer.context, observer.options.lang
    if observer.options.keep_children:
        return
    timeout = context.policy.shutdown_timeout
    deadline = time.monotonic() + timeout

    def done() -> bool:
        return not children.remaining(context.spared) or context.told_to_stop

    if not _wait(observer, done, deadline) or context.told_to_stop:
        count, waited = len(children.remaining(context.spared)), units.duration(timeout, lang)
        en = f"the job left {count} process(es) running for {waited}, so we stop them; --keep-children spares them"
        zh = f"作业结束 {waited}后仍有 {count} 个子进程在运行，现将其终止；如需保留请加 --keep-children"
        if not context.told_to_stop:
            observer.notify(tr(lang, en, zh))
        _dismiss_leftovers(observer, time.monotonic() + _SHORT_GRACE)
        _kill(observer)


def finish(observer: Observer) -> None:
    """Take the last reports and readings."""
    observer.context.hear_witnesses_out()
    observer.monitors.begin("finish")
    observer.context.wait_until(lambda: observer.monitors.done("finish"), _FINISH)


def collect(observer: Observer) -> None:
    """Let the monitors record what will be gone once the ranks are stopped."""
    context, began = observer.context, time.monotonic()
    observer.monitors.begin("collect")
    context.wait_until(
        lambda: (
            observer.monitors.done("collect")
            or (context.told_to_stop and time.monotonic() - began > _COLLECT_WHEN_TOLD)
        ),
        _COLLECT,
        _POLL,
    )
    context.hear_witnesses_out()


def _dismiss_leftovers(observer: Observer, deadline: float) -> None:
    spared = observer.context.spared
    children.ask_to_stop(children.remaining(spared), signal.SIGTERM)
    _wait(observer, lambda: not children.remaining(spared), deadline)


def _wait(observer: Observer, done: Callable[[], bool], deadline: float) -> bool:
    """Cut short by a second Ctrl-C, and by a `kill -9` of the launcher, whose sender wants the job gone now."""
    context = observer.context
    context.wait_until(lambda: done() or context.hurried or context.orphaned, deadline - time.monotonic(), _POLL)
    if context.orphaned:
        context.wait_until(done, min(_SHORT_GRACE, deadline - time.monotonic()), _POLL)
    return done()


def _kill(observer: Observer) -> None:
    if stuck := children.kill_all(observer.context.spared):
        pids = units.spans(stuck)
        en = f"pid {pids} outlived SIGKILL: stuck in the kernel (a driver or a file system), or another user's"
        zh = f"进程 {pids} 在 SIGKILL 后仍未退出：卡在内核中（驱动或文件系统），或属于其他用户"
        observer.context.voice.warn(tr(observer.options.lang, en, zh))
