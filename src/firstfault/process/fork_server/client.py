"""The supervisor's end of the fork server."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from firstfault import log, redact
from firstfault.language import Lang, tr
from firstfault.launchers.spec import Preload, WorkerSpec
from firstfault.process import children
from firstfault.process.handle import ProcessHandle

_FORK_TIMEOUT = 30.0

# They differ between ranks or attempts, so the server has none of them and each worker gets its own.
_RANK_VARIABLES = (
    "RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE",
    "MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE",
)  # fmt: skip


class ForkServer:
    def __init__(self, preload: Preload, model: WorkerSpec, connect: Callable[[WorkerSpec], tuple[int, int]]) -> None:
        """Starts it, with the environment that `model` shares with the other workers."""
        self._preload = preload
        own = (*_RANK_VARIABLES, *preload.rank_variables)
        self._environment = {name: value for name, value in model.environment.items() if name not in own}
        self._channel, theirs = socket.socketpair()
        self._channel.settimeout(_FORK_TIMEOUT)
        self._replies = self._channel.makefile("rb")
        python, unbuffered, *target = preload.program
        program = str(Path(__file__).with_name("server.py"))
        command = (python, unbuffered, program, str(theirs.fileno()), ",".join(preload.modules), ",".join(own), *target)
        server = replace(model, command=command, environment=self._environment, cpus=None)
        with theirs:
            self._handle = children.start(server, *connect(server), keep=theirs.fileno())
        children.side_processes.add(self._handle)

    def close(self) -> None:
        self._handle.send_to_group(signal.SIGKILL, "the fork server is no longer needed")
        children.side_processes.discard(self._handle)
        # While it lives, its streams look like those of a process that the job has left running.
        deadline = time.monotonic() + 1
        while self._handle.alive and time.monotonic() < deadline:
            time.sleep(0.002)

    def has_answered(self) -> bool:
        waiter = select.poll()
        waiter.register(self._channel, select.POLLIN)
        return bool(waiter.poll(0))

    def objection(self, lang: Lang) -> str | None:
        """Why the workers must not be forked, if they must not. Call it once, when the server has answered."""
        if not (reply := json.loads(self._replies.readline() or b'["died", "", ""]')):
            return None
        kind, module, detail = map(redact.text, reply)
        en, zh = {
            "died": ("the imports crashed", "导入时进程崩溃"),
            "import": (f"{module} could not be imported ({detail[:200]!r})", f"无法导入 {module}（{detail[:200]!r}）"),
            "variable": (f"{module} reads {detail} as it is imported", f"{module} 在导入时就读取了 {detail}"),
            "device": (f"{module} initialises the GPU as it is imported", f"{module} 在导入时就初始化了 GPU"),
            "threads": (f"{module} starts threads as it is imported", f"{module} 在导入时启动了线程"),
        }[kind]
        return tr(
            lang, f"--preload is off, and the workers start normally: {en}", f"--preload 未生效，改为正常启动：{zh}"
        )

    def fork(self, worker: WorkerSpec, stdout: int, stderr: int) -> ProcessHandle | None:
        """None if the server has died or is stuck; the streams are then still open."""
        request = {
            "variables": dict(worker.environment.items() - self._environment.items()),
            "arguments": worker.command[len(self._preload.program) :],
            "cpus": sorted(worker.cpus or ()),
        }
        data = json.dumps(request).encode() + b"\n"
        ours, theirs = socket.socketpair()  # it ends when all who could answer are dead
        try:
            with ours, theirs:
                sent = socket.send_fds(self._channel, [data], [stdout, stderr, theirs.fileno()])
                theirs.close()
                self._channel.sendall(data[sent:])
                handle = children.tie(ProcessHandle(self._await_pid(ours)))
                ours.send(b"go", socket.MSG_NOSIGNAL)
        except (OSError, ValueError) as error:
            log.swallowed(error)
            return None
        os.close(stdout)
        os.close(stderr)
        return handle

    def _await_pid(self, reply: socket.socket) -> int:
        deadline = time.monotonic() + _FORK_TIMEOUT
        reply.settimeout(1.0)
        while time.monotonic() < deadline:
            try:
                return int(reply.recv(32))
            except TimeoutError:
                self._handle.send_to_group(signal.SIGCONT, "the fork server may have been stopped")
        raise TimeoutError
