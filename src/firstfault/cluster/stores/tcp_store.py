"""Torch's TCPStore, served and reached through a side process of the job's own Python."""

from __future__ import annotations

import itertools
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import msgspec
from msgspec import Struct

from firstfault import log
from firstfault.cluster.stores import TIMEOUT
from firstfault.host import addresses
from firstfault.process import children
from firstfault.process.handle import ProcessHandle

_MOST_DEATHS = 5  # in a row, with no sign of life between


class SideError(OSError):
    """What a call raised in the side process."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class _Reply(Struct, frozen=True):
    number: int = 0
    result: Any = None
    error: str = ""
    text: str = ""
    trace: str = ""


_ENDED = _Reply(error="ProcessEnded", text="the process that runs torch's store has ended")


class TorchSide:
    """Safe to call from any thread. If the process dies, another serves an empty store at the same port."""

    def __init__(self, python: str, *, whole: bool, failed: Callable[[str], None]) -> None:
        """Unless it is `whole`, only torch's store is loaded. `failed` hears why no store can be served."""
        self._python, self._whole, self._failed = python, whole, failed
        self._process: subprocess.Popen[bytes] | None = None
        self._handle: ProcessHandle | None = None
        self._numbers = itertools.count(1)
        self._waiting: dict[int, Callable[[_Reply], None]] = {}
        self._port: int | None = None
        self._deaths = 0
        self._lock = threading.RLock()
        self._started = threading.Event()
        self.broken = False
        threading.Thread(target=self._supervise, name="torch-side", daemon=True).start()
        self._started.wait()

    def serve(self, port: int) -> None:
        """A new, empty store. It is waited for only where an old one could otherwise be reached in its place."""
        before, self._port = self._port, port
        listening = self.begin("listen", port)
        self._send("serve", (), self._hear_of_loading)
        if before == port:
            with log.suppress(OSError):
                listening(TIMEOUT)

    def load(self) -> None:
        """Wait for torch to be loaded. Raises SideError if it cannot be."""
        while True:
            try:
                self.call("load", timeout=None)
                return
            except SideError as error:
                self._hear_of_loading(_Reply(error=error.kind, text=str(error)))
                if self.broken:
                    raise
            time.sleep(0.1)

    def begin(self, method: str, *arguments: object) -> Callable[[float | None], Any]:
        """Returns a function that waits that long for the result, and may be called again after a TimeoutError."""
        replies: SimpleQueue[_Reply] = SimpleQueue()
        self._send(method, arguments, replies.put)

        def result(timeout: float | None) -> Any:
            try:
                reply = replies.get(timeout=timeout)
            except Empty:
                raise TimeoutError("timed out") from None
            if reply.error:
                raise SideError(reply.error, reply.text)
            return reply.result

        return result

    def call(self, method: str, *arguments: object, timeout: float | None = TIMEOUT) -> Any:
        return self.begin(method, *arguments)(timeout)

    def close(self) -> None:
        self.broken = True
        self._kill("the job no longer needs torch's store")
        if process := self._process:  # `_supervise` lets go of it as soon as it has died
            with log.suppress(subprocess.TimeoutExpired):
                process.wait(1)  # so that its port is free when we exit

    def _send(self, method: str, arguments: Sequence[object], hear: Callable[[_Reply], None]) -> None:
        with self._lock:
            if not (self._process and self._process.stdin):
                hear(_ENDED)
                return
            self._waiting[number := next(self._numbers)] = hear
            with log.suppress(OSError):  # if it has died, `_supervise` says so
                self._process.stdin.write(msgspec.json.encode((number, method, arguments)) + b"\n")
                self._process.stdin.flush()

    def _hear_of_loading(self, reply: _Reply) -> None:
        if reply.error not in ("", _ENDED.error):
            if self._whole:
                self._give_up(f"{reply.error}: {reply.text}")
            self._whole = True
            self._kill("it could not serve torch's store")

    def _give_up(self, why: str) -> None:
        self.broken = True
        if self._port:
            self._failed(why)

    def _kill(self, why: str) -> None:
        if self._handle:
            self._handle.send(signal.SIGKILL, why)

    def _supervise(self) -> None:
        """The process dies with the thread that starts it, so this one does."""
        while not self.broken:
            try:
                self._read_replies(self._start())
            except OSError as error:
                log.swallowed(error)
            self._deaths += 1
            self._whole |= self._deaths > 1  # loading only a part of torch may be what it dies of
            if self._deaths >= _MOST_DEATHS and not self.broken:
                self._give_up(_ENDED.text)
        with self._lock:
            self._process = None
            self._fail_calls()
        self._started.set()

    def _start(self) -> subprocess.Popen[bytes]:
        environment = {name: value for name, value in os.environ.items() if name != "FIRSTFAULT_WITNESS"}
        with self._lock:
            self._fail_calls()
            process = self._process = subprocess.Popen(
                [self._python, Path(__file__).with_name("torch_side.py"), "whole" if self._whole else "light"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=environment | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"},
                start_new_session=True,
            )
            self._handle = ProcessHandle(process.pid)
            children.side_processes.add(self._handle)
            if self._port:
                self._send("listen", (self._port,), self._hear_of_loading)
                self._send("serve", (), self._hear_of_loading)
        self._started.set()
        return process

    def _read_replies(self, process: subprocess.Popen[bytes]) -> None:
        assert process.stdout
        for line in process.stdout:
            if line.startswith(b'{"number"'):  # a `sitecustomize` may print
                reply = msgspec.json.decode(line, type=_Reply)
                if reply.error:
                    log.debug("in torch's side process: %s", reply.trace)
                else:
                    self._deaths = 0
                self._waiting.pop(reply.number)(reply)
        process.wait()
        children.side_processes.difference_update([self._handle])

    def _fail_calls(self) -> None:
        while self._waiting:
            self._waiting.popitem()[1](_ENDED)


class TcpStore:
    def __init__(self, side: TorchSide, host: str, port: int) -> None:
        self._side, self._endpoint = side, (host, port, TIMEOUT - 1)
        self.place = addresses.endpoint(host, port)

    def get(self, keys: Sequence[str]) -> list[str | None]:
        values: list[str | None] = self._side.call("get", *self._endpoint, keys)
        return values

    def put(self, key: str, value: str) -> None:
        self._side.call("put", *self._endpoint, key, value)

    def increment(self, key: str) -> int:
        return int(self._side.call("increment", *self._endpoint, key))
