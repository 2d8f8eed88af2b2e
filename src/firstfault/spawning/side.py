"""The caller's end of the side process. If that breaks, the job goes on as under the stock `spawn`."""

from __future__ import annotations

import contextlib
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from typing import Any

from firstfault.errors import UsageError

_PATIENCE = 120.0  # for an answer: it covers collecting evidence, judging and --on-failure
_ENVIRONMENT = threading.RLock()


class Side:
    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # that make a rank report to it
        self._channel: socket.socket | None = None
        # A child that is still importing the script is about to be told that the script lacks its guard.
        bootstrapping = getattr(multiprocessing.current_process(), "_inheriting", False)
        # Under `firstfault run` or `watch` the ranks are watched already.
        if sys.platform == "linux" and not bootstrapping and "FIRSTFAULT_WITNESS" not in os.environ:
            self._start()

    @property
    def is_open(self) -> bool:
        return self._channel is not None

    def tell(self, **message: object) -> None:
        """The fields are those of `agent.workers.spawned.Message`."""
        try:
            if self._channel:
                self._channel.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)
        except OSError as error:
            self._lose(error)

    def hear(self) -> Any:
        try:
            return json.loads(self._answers.readline()) if self._channel else None
        except (OSError, ValueError) as error:
            self._lose(error)
            return None

    def close(self) -> None:
        if self._channel:
            with contextlib.suppress(OSError):
                self._channel.shutdown(socket.SHUT_RDWR)  # forked ranks hold copies, so closing is not enough
            self._answers.close()
            self._channel.close()
            self._channel = None
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)

    @contextlib.contextmanager
    def in_environment(self) -> Iterator[None]:
        """`multiprocessing` gives a child the caller's own environment, and takes no other."""
        with _ENVIRONMENT:
            before = {name: os.environ.get(name) for name in self.variables}
            os.environ.update(self.variables)
            try:
                yield
            finally:
                for name, value in before.items():
                    if value is None:
                        os.environ.pop(name, None)
                    else:
                        os.environ[name] = value

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        # It must find this package even where the caller did so by changing sys.path.
        path = f"import runpy, sys; sys.path[:] = {list(map(str, sys.path))!r}"
        program = f"{path}; runpy.run_module('firstfault.cli.spawned', run_name='__main__')"
        command = [sys.executable, "-c", program, str(theirs.fileno())]
        try:
            with theirs:
                self._process = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
                )
        except OSError as error:
            ours.close()
            _warn(error)
            return
        ours.settimeout(_PATIENCE)
        self._channel, self._answers = ours, ours.makefile("rb")
        answer = self.hear()
        if isinstance(answer, str):
            self.close()
            raise UsageError(answer)
        if answer:
            self.variables = answer["variables"]
            ours.settimeout(_PATIENCE + answer["shutdown_timeout"])  # which a save that is under way may take

    def _lose(self, error: Exception) -> None:
        _warn(error)
        from firstfault.process.handle import ProcessHandle

        if self._process.poll() is None:
            ProcessHandle(self._process.pid).send(signal.SIGKILL, "it would take the caller's silence for its death")
        self.close()


def _warn(error: Exception) -> None:
    print(f"firstfault: warning: our side process failed ({error!r}); the job is not affected", file=sys.stderr)
