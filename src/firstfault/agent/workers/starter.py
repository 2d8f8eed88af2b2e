"""Starts workers: afresh, or under --preload by forking."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from firstfault.agent.context import Context
from firstfault.language import tr
from firstfault.launchers.spec import Preload, WorkerSpec
from firstfault.process import children
from firstfault.process.handle import ProcessHandle
from firstfault.process.output.relay import Heard

if TYPE_CHECKING:
    from firstfault.process.fork_server.client import ForkServer


class Starter:
    def __init__(self, context: Context, preload: Preload | None = None) -> None:
        self._context = context
        self._preload = preload
        self._server: ForkServer | None = None

    def start(self, worker: WorkerSpec, heard: Heard) -> ProcessHandle:
        worker = replace(worker, environment=self._context.witnessed_environment(worker))
        if preload := self._preload:
            self._preload = None
            self._load(preload, worker)
        streams = self._context.relay.connect(worker, heard)
        if self._server:
            if handle := self._server.fork(worker, *streams):
                return handle
            en = "the --preload process is gone, so the workers start normally"
            self._give_up(tr(self._context.options.lang, en, "--preload 进程已退出，改为正常启动"))
        return children.start(worker, *streams)

    def close(self) -> None:
        if self._server:
            self._server.close()
            self._server = None

    def _load(self, preload: Preload, model: WorkerSpec) -> None:
        from firstfault.process.fork_server.client import ForkServer

        context = self._context
        server = self._server = ForkServer(preload, model, lambda own: context.relay.connect(own, lambda _: None))
        context.wait_until(lambda: server.has_answered() or context.told_to_stop, poll=0.005)
        if context.told_to_stop:
            self.close()
        elif objection := server.objection(context.options.lang):
            self._give_up(objection)

    def _give_up(self, why: str) -> None:
        self._context.notices.warn(why)
        self.close()
