"""Starts the ranks with a stock `spawn`, and joins them so that the error raised is the first fault's."""

from __future__ import annotations

import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from firstfault.spawning.side import Side


class Group:
    """`context` is the framework's own, with its `join` replaced by ours."""

    def __init__(self, framework: str, start: Callable[[Any], Any], function: Any, start_method: str) -> None:
        self._side = side = Side()
        try:
            with side.in_environment():
                forked = start_method != "spawn" and side.variables
                self.context = start(_Witnessed(function, side.variables) if forked else function)
        except Exception as error:
            side.close()
            if not getattr(multiprocessing.current_process(), "_inheriting", False):  # else its parent explains
                from firstfault.spawning.errors import attach

                attach(error, None, report=True)
            raise
        self._stock_join = self.context.join
        self.context.join = self.join
        side.tell(pids=[process.pid for process in self.context.processes], framework=framework, command=sys.argv)

    def join(self, timeout: float | None = None, *grace: float | None, **named: float | None) -> bool:
        """As the stock `join`, whose `grace_period` only torch has."""
        context, side = self.context, self._side
        if not context.sentinels:
            return True
        ended = [context.processes[context.sentinels[ready]] for ready in wait(context.sentinels, timeout)]
        for process in ended:
            process.join()
        if any(self._codes()):
            grace_period = next(iter((*grace, *named.values())), None) or 0
            side.tell(codes=self._codes(), stopping_in=2 * grace_period)  # torch waits it before SIGTERM, and after
            side.hear()  # the evidence is collected
        else:
            side.tell(codes=self._codes())
        try:
            done: bool = self._stock_join(0, *grace, **named)
        except Exception as error:
            first = self._first_fault(error)
        else:
            verdict = self._conclude() if done else None
            if not (verdict and verdict["cause"] in verdict["findings"]):
                return done
            from firstfault.spawning.errors import attach

            # The ranks have exited 0, so the framework has nothing to raise.
            first = RuntimeError(f"FIRSTFAULT_STOP_ON covers the finding {verdict['cause']['id']}")
            attach(first, verdict)
        raise first

    def _codes(self) -> list[int | None]:
        return [process.exitcode for process in self.context.processes]

    def _conclude(self) -> Any:
        self._side.tell(codes=self._codes(), over=True)
        verdict = self._side.hear()
        while verdict is None and self._side.is_open:  # that was leave to stop the ranks, which we never asked for
            verdict = self._side.hear()
        self._side.close()
        return verdict

    def _first_fault(self, error: Exception) -> Exception:
        """The stock `join` raises for the rank that exited first. Shown only the culprit, it raises for that one."""
        from firstfault.spawning.errors import attach

        context, verdict = self.context, self._conclude()
        rank = ((verdict or {}).get("cause") or {}).get("rank")
        if rank in context.sentinels.values() and context.processes[rank].exitcode:
            others, context.sentinels = context.sentinels, {context.processes[rank].sentinel: rank}
            try:
                self._stock_join(0)
            except Exception as culprits:
                error = culprits
                error.__context__ = None
            context.sentinels = others
        attach(error, verdict)
        return error


class _Witnessed:
    """A forked rank does not start Python afresh, so its witness must be started by hand."""

    def __init__(self, function: Callable[..., object], variables: dict[str, str]) -> None:
        self._function = function
        self._variables = variables

    def __call__(self, *arguments: object) -> object:
        os.environ.update(self._variables)
        sys.path.append(folder := str(Path(__file__).parent.parent / "witness" / "inject"))
        try:
            __import__("_firstfault_witness").start()
        except Exception as error:
            print(f"firstfault: warning: our witness failed ({error!r}); the job is not affected", file=sys.stderr)
        finally:
            sys.path.remove(folder)
        return self._function(*arguments)
