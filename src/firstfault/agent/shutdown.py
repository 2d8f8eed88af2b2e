"""Stopping an attempt: let a save finish, then ask, then kill."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Iterable
from functools import partial

from firstfault import log, units
from firstfault.agent.monitors.poller import BackgroundPoller, CpuThrottle
from firstfault.agent.worker_group import WorkerGroup
from firstfault.agent.workers.api import Workers
from firstfault.host.activity import total_cpu
from firstfault.host.processes import command_line, session_of
from firstfault.host.writes import transferred
from firstfault.language import tr
from firstfault.process import children
from firstfault.process.handle import ProcessHandle

_SHORT_GRACE = 2.0
_SERVERS_GRACE = 10.0
_WORKING = 0.05  # of one core
_BETWEEN_FILES = 1.0  # seconds with no sign of a save, after which one that was seen is over
_SAMPLING = 1.0  # seconds in which a process shows that it works
_SETTLING = 0.3  # for helpers that end with their rank
_POLL = 0.05
# The frameworks' and Python's own helpers, which end by themselves a moment later.
_HELPERS = ("torch_shm_manager", "multiprocessing.resource_tracker", "multiprocessing.forkserver", "compile_worker")


def let_saves_finish(workers: Workers) -> None:
    """Before a stop that is our own decision. A signal to the launcher is passed on at once."""
    group = workers.group
    context, lang, timeout = group.context, group.options.lang, group.context.policy.shutdown_timeout
    if context.warned_at is not None:  # ranks save on such a signal, and the quickest must not end the others
        context.wait_until(
            lambda: not workers.running() or context.told_to_stop, context.warned_at + timeout - time.monotonic()
        )
    if context.told_to_stop or not workers.processes():
        return

    def look() -> str | None:
        from firstfault.agent.monitors.saves import save_under_way

        return save_under_way(group, workers.processes())

    poller = BackgroundPoller[str | None](look, None, CpuThrottle(0.2, least=0.1, most=0.5), log.swallowed)
    if not (save := poller.fresh(1.0)):
        return
    began = seen_at = time.monotonic()

    def over() -> bool:
        nonlocal seen_at
        seen_at = time.monotonic() if poller.latest() else seen_at
        return time.monotonic() - seen_at > _BETWEEN_FILES or context.told_to_stop or not workers.processes()

    if not context.wait_until(over, min(timeout, _SHORT_GRACE), _POLL):
        from firstfault.report.safe import printable

        what, limit = printable(save), units.duration(timeout, lang)
        en = f"the job must stop, but a save is under way ({what}); it gets up to {limit} to finish"
        group.notify(tr(lang, en, f"任务需要停止，但还在保存（{what}），最多等待 {limit}"))
        group.report_early()
        context.wait_until(over, began + timeout - time.monotonic(), _POLL)


def stop(workers: Workers, why: str, find: Callable[[], Iterable[ProcessHandle]] = tuple) -> None:
    """The ranks, and then the other processes that `find` gives."""
    group = workers.group
    context = group.context
    number = context.policy.workers_signal or (context.signalled.signal if context.signalled else signal.SIGTERM)
    deadline = workers.terminate(number, why) + time.monotonic() + context.policy.shutdown_timeout
    if _wait(group, lambda: not workers.running(), deadline):
        stop_leftovers(group, find, deadline)
    else:
        _kill(group, lambda: (*workers.running(), *find()))
    context.wait_until(lambda: not workers.running(), 1.0)


def stop_leftovers(group: WorkerGroup, find: Callable[[], Iterable[ProcessHandle]], deadline: float) -> None:
    for handle in find():
        handle.terminate(signal.SIGTERM, "a failed job has left it behind")
    _wait(group, lambda: not any(find()), deadline)
    _kill(group, find)


def working_sessions(workers: Workers) -> set[int]:
    """Those of processes that have detached themselves from the ranks and are at work, as an upload is."""
    context, ranks = workers.group.context, {worker.pid for worker in workers.group.members.values()}
    detached = {pid: session for pid in workers.processes() if (session := session_of(pid)) and session not in ranks}

    def usage(pid: int) -> object:
        return total_cpu([pid]), transferred([pid])

    before = {pid: usage(pid) for pid in detached}
    context.wait_until(lambda: not detached or context.told_to_stop, _SAMPLING)
    return {session for pid, session in detached.items() if usage(pid) != before[pid]}


def _kill(group: WorkerGroup, find: Callable[[], Iterable[ProcessHandle]]) -> None:
    why = "the shutdown timeout has passed"
    if stuck := children.kill(lambda: [one for one in find() if one.alive], why):
        pids = units.spans(stuck)
        en = f"pid {pids} outlived SIGKILL: stuck in the kernel (a driver or a file system), or another user's"
        zh = f"进程 {pids} 在 SIGKILL 后仍未退出：卡在内核中（驱动或文件系统），或属于其他用户"
        group.context.notices.warn(tr(group.options.lang, en, zh))


def dismiss_servers(workers: Workers) -> None:
    """The trainers have succeeded. A parameter server that they did not tell to end would serve for ever."""
    group = workers.group
    grace = min(group.context.policy.shutdown_timeout, _SERVERS_GRACE)

    def usage() -> tuple[float, int]:
        return total_cpu(pids := workers.processes()), transferred(pids)[1]

    while workers.running():
        cpu, written = usage()
        if _wait(group, lambda: not workers.running(), time.monotonic() + grace):
            return
        now = usage()
        if group.context.told_to_stop or (now[0] - cpu < _WORKING * grace + 0.1 and now[1] == written):
            servers = partial(children.in_sessions, {server.pid for server in workers.running()})
            stop(workers, "the trainers have finished, and it does no work", servers)
            return


def name_leftovers(group: WorkerGroup) -> None:
    if group.context.wait_until(lambda: not _left_running(), _SETTLING, _POLL) or not (left := _left_running()):
        return
    from firstfault.report.safe import printable

    named = ", ".join(f"{pid} ({printable(command)[:60]})" for pid, command in left[:3])
    named += f", +{len(left) - 3}" if len(left) > 3 else ""
    group.notify(
        tr(group.options.lang, f"still running, and left alone: pid {named}", f"以下进程仍在运行，未作处理：{named}")
    )


def _left_running() -> list[tuple[int, str]]:
    commands = ((pid, command_line(pid)) for pid in children.remaining())
    return [(pid, command) for pid, command in commands if command and not any(name in command for name in _HELPERS)]


def ask_scheduler(group: WorkerGroup) -> None:
    """Why it has signalled the job, which may have reached any process first."""
    context = group.context
    scheduled = "SLURM_JOB_ID" in os.environ or "FIRSTFAULT_DEADLINE_SECONDS" in os.environ
    terminated = any(worker.code == -signal.SIGTERM and not worker.stopped for worker in group.members.values())
    if scheduled and (context.signalled or terminated or group.reason == "peer"):
        with context.notices.harmless("scheduler query"):
            from firstfault.launchers.schedulers import why_stopped

            if reason := why_stopped(context.recorder.header.started):
                group.record(reason)


def _wait(group: WorkerGroup, done: Callable[[], bool], deadline: float) -> bool:
    """Cut short by a second Ctrl-C, and by a `kill -9` of the launcher, whose sender wants the job gone now."""
    context = group.context
    context.wait_until(lambda: done() or context.hurried or context.orphaned, deadline - time.monotonic(), _POLL)
    if context.orphaned:
        context.wait_until(done, min(_SHORT_GRACE, deadline - time.monotonic()), _POLL)
    return done()
