"""Starts the agent of `run`, `paddle` or `watch`, in a supervisor process that the launcher guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from firstfault.agent.agent import Agent
from firstfault.agent.context import Context
from firstfault.agent.options import Options
from firstfault.errors import FirstfaultError
from firstfault.language import tr
from firstfault.launchers.spec import Job, Policy, Preload
from firstfault.process import children, guard
from firstfault.rendezvous.api import RendezvousHandler, Timeouts

_OWN_ENDING = 120.0  # seconds; more than collecting, killing and judging may take together


def launch(job: Job, options: Options, warnings: Sequence[str] = (), preload: Preload | None = None) -> int:
    """Start the job's workers, again if it may restart, and return the exit code."""
    from firstfault.agent.workers.launched import LaunchedWorkers
    from firstfault.rendezvous.registry import handler_for

    def agent(context: Context) -> Agent:
        def no_store(why: str) -> None:
            en = f"cannot open torch's store ({why}), so ranks that connect to it will wait; see `firstfault check`"
            context.notices.warn(
                tr(
                    options.lang,
                    en,
                    f"无法启动 torch 的 store（{why}），连接它的 rank 会一直等待；请运行 `firstfault check`",
                )
            )

        rendezvous = handler_for(job, Timeouts(options.join_timeout, options.node_timeout), no_store)
        return Agent(context, LaunchedWorkers(context, job, preload), rendezvous)

    return _supervised(agent, options, job.policy, warnings)


def watch(command: tuple[str, ...], options: Options, policy: Policy, warnings: Sequence[str] = ()) -> int:
    """Run a command that starts its own ranks, and return the exit code."""
    from firstfault.agent.workers.watched import WatchedWorkers

    def agent(context: Context) -> Agent:
        rendezvous, header = RendezvousHandler(), context.recorder.header
        if context.shares_console and context.recorder.part:
            from firstfault.rendezvous.tasks import TasksHandler

            rendezvous = TasksHandler(context.recorder.part.parent, header.job, header.task)
        return Agent(context, WatchedWorkers(context, command), rendezvous)

    return _supervised(agent, options, policy, warnings)


def _supervised(agent: Callable[[Context], Agent], options: Options, policy: Policy, warnings: Sequence[str]) -> int:
    handled = guard.handled_signals(policy.stop_signals)
    patience = policy.shutdown_timeout + options.on_failure_timeout + _OWN_ENDING

    def supervise(lifeline: int) -> int:
        context = Context(options, policy)
        context.listen_for_signals(lifeline, handled)
        for warning in warnings:
            context.notices.warn(warning)
        context.in_background(lambda: _prune(context), "pruning")  # the folder may be on a slow file system
        try:
            code = agent(context).run()
        except FirstfaultError as error:
            children.kill_all("the job could not be started")
            context.notices.say(str(error))
            context.recorder.discard_if_empty()
            context.close_record()
            if context.metrics:
                context.metrics.close(failed=True)
            context.flush_output(last=True)
            return 2
        return min(code, 1) if options.plain_exit else code

    return guard.guarded(supervise, handled, patience, options.lang)


def _prune(context: Context) -> None:
    with context.notices.harmless("pruning"):
        from firstfault.record.pruning import prune

        if (part := context.recorder.part) and not context.options.run_dir:
            prune(part.parent.parent)
