"""A run from its start to its exit code."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from firstfault.agent import ending
from firstfault.agent.context import Context
from firstfault.agent.options import Options
from firstfault.agent.restarts import Restarts
from firstfault.agent.workers.launched import LaunchedAttempt
from firstfault.agent.workers.starter import Starter
from firstfault.errors import FirstfaultError
from firstfault.launchers.spec import Job, Policy, Preload
from firstfault.process import children, guard
from firstfault.units import shell_code
from firstfault.verdict import Verdict

Outcome = tuple[int, Verdict | None]

_OWN_ENDING = 120.0  # seconds; more than collecting, killing and judging may take together


def launch(job: Job, options: Options, warnings: Sequence[str] = (), preload: Preload | None = None) -> int:
    """Start the job's workers, again if it may restart, and return the exit code."""
    return _supervised(partial(_launch, job, preload), options, job.policy, warnings)


def watch(command: tuple[str, ...], options: Options, policy: Policy, warnings: Sequence[str] = ()) -> int:
    """Run a command that starts its own ranks, and return the exit code."""
    return _supervised(partial(_watch, command), options, policy, warnings)


def _supervised(body: Callable[[Context], Outcome], options: Options, policy: Policy, warnings: Sequence[str]) -> int:
    handled = guard.handled_signals(policy.stop_signals)
    patience = policy.shutdown_timeout + options.on_failure_timeout + _OWN_ENDING

    def supervise(lifeline: int) -> int:
        context = Context(options, policy)
        context.listen_for_signals(lifeline, handled)
        for warning in warnings:
            context.notices.warn(warning)
        _prune_later(context)
        try:
            code, verdict = body(context)
        except FirstfaultError as error:
            children.kill_all()
            context.notices.say(str(error))
            context.recorder.discard_if_empty()
            ending.sign_off(context, None)
            return 2
        ending.sign_off(context, verdict)
        return min(code, 1) if options.plain_exit else code

    return guard.guarded(supervise, handled, patience, options.lang)


def _launch(job: Job, preload: Preload | None, context: Context) -> Outcome:
    starter, restarts = Starter(context, preload), Restarts(job.policy.max_restarts)
    if meeting := job.meeting(context.options.join_timeout):
        from firstfault.agent.cluster.running import run

        return run(context, job, meeting, starter, restarts)
    for number in itertools.count():
        attempt = LaunchedAttempt(context, job, starter, number, replace(job.place(), restarts=number))
        ok = attempt.run()
        context.relay.drain()
        if ok or not restarts.grant(attempt.group, context.recorder.events(number)):
            break
    starter.close()
    verdict = None if ok else ending.judge(context)
    rank, code = (None, 0) if ok else ending.culprit(attempt.group, verdict)
    job.close(rank, code)
    return code, verdict


def _watch(command: tuple[str, ...], context: Context) -> Outcome:
    from firstfault.agent.workers.watched import WatchedCommand

    if context.shares_console and context.recorder.part:
        from firstfault.agent.cluster.tasks import WatchedTask

        watched: WatchedCommand = WatchedTask(context, command, context.recorder.part)
    else:
        watched = WatchedCommand(context, command)
    ok = watched.run()
    context.relay.drain()
    stopped = watched.cut_short or watched.group.reason == "hang"
    code = 1 if stopped or watched.code is None else shell_code(watched.code)
    return code, None if ok else watched.verdict()


def _prune_later(context: Context) -> None:
    """Once the job is under way, and on a thread, since the folder may be on a slow file system."""

    def prune() -> None:
        with context.notices.harmless("pruning"):
            from firstfault.record.pruning import prune

            if (part := context.recorder.part) and not context.options.run_dir:
                prune(part.parent.parent)

    def start() -> None:
        with contextlib.suppress(RuntimeError):  # the job has used up the limit on processes
            threading.Thread(target=prune, name="pruning", daemon=True).start()

    context.loop.later(0.5, start)
