"""Torch's store and rendezvous, in a process beside the launcher, which itself never imports torch.

usage: torch_side.py light|whole

The job's Python runs this file, so it keeps to Python 3.7 and imports nothing of ours. Each line of JSON on stdin
calls a method of `Side`, and its result goes to stdout. It exits when stdin ends.
"""

from __future__ import annotations

import contextlib
import ctypes
import importlib.util
import json
import os
import re
import select
import signal
import socket
import sys
import threading
import time
import traceback
import types
from datetime import timedelta
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
_WATCHING = 10.0  # seconds
_DOOR = "firstfault/door"


def _store_class(light: bool) -> Any:
    """The compiled half of torch holds the store, and loads in a quarter of the time and half the memory."""
    if not light:
        return importlib.import_module("torch.distributed").TCPStore
    spec: Any = importlib.util.find_spec("torch")
    for name in ("torch", "torch.distributed"):  # the compiled half imports them, but needs nothing in them
        sys.modules[name] = types.ModuleType(name)
    sys.modules["torch"].__path__ = spec.submodule_search_locations
    sys.modules["numpy"] = None  # type: ignore[assignment]
    with contextlib.suppress(OSError):  # not every build has it
        ctypes.CDLL(os.path.join(os.path.dirname(spec.origin), "lib", "libtorch_global_deps.so"), ctypes.RTLD_GLOBAL)
    compiled = importlib.import_module("torch._C")
    compiled._c10d_init()
    return compiled._distributed_c10d.TCPStore


def _store_adopts_socket() -> bool:
    """An older store opens its own socket. Whoever waited at ours would be cut off, and would not try again."""
    spec: Any = importlib.util.find_spec("torch")
    with contextlib.suppress(OSError, TypeError, AttributeError):  # what is wrong shows when torch is loaded
        found: Any = re.search(r"__version__ = .(\d+)\.(\d+)", Path(spec.origin).with_name("version.py").read_text())
        return (int(found[1]), int(found[2])) >= (2, 2)  # some builds that call themselves 2.1 cannot
    return False


def _bind(port: int) -> socket.socket:
    try:
        listener = socket.socket(socket.AF_INET6)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
    except OSError:
        listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind(("", port))
    return listener


def _await_demand(listener: socket.socket) -> None:
    """Until a worker begins to load torch, or else connects. A job that never does is spared our time and memory."""
    parent, deadline = os.getppid(), time.monotonic() + _WATCHING
    while not select.select([listener], [], [], 0.1 if time.monotonic() < deadline else None)[0]:
        with contextlib.suppress(OSError):
            for pid in Path(f"/proc/{parent}/task/{parent}/children").read_text().split()[:2]:
                if b"/libtorch" in Path(f"/proc/{pid}/maps").read_bytes():
                    return


class Side:
    def __init__(self, light: bool) -> None:
        self._light, self._adopts = light, _store_adopts_socket()
        self._loading, self._serving = threading.Lock(), threading.Lock()
        self._class: Any = None
        self._listener: socket.socket | None = None  # until a store has taken it over
        self._server: Any = None
        self._clients: dict[str, Any] = {}
        self._handler: Any = None

    def listen(self, port: int) -> None:
        """The last store is closed. Those who connect from now on wait for the next, or are refused and try again."""
        with self._serving:
            self._clients.clear()
            self._server = None
            if self._listener:
                with contextlib.suppress(OSError):
                    self._listener.shutdown(socket.SHUT_RDWR)  # which frees the port, and wakes whoever waits at it
            self._listener = _bind(port)
            if self._adopts:
                self._listener.listen(65535)

    def serve(self) -> None:
        """A new, empty store, once it is wanted."""
        listener = self._listener
        if listener and self._adopts and not self._class:
            _await_demand(listener)
        if listener and listener is self._listener:
            self._open(self._loaded(), listener)

    def _open(self, store: Any, listener: socket.socket) -> None:
        with self._serving:
            if listener is not self._listener:
                return
            self._listener = None
            place = ("127.0.0.1", listener.getsockname()[1], 1, True, timedelta(seconds=300), False)
            if self._adopts:
                self._server = store(*place, master_listen_fd=listener.fileno())
                listener.detach()
            else:
                listener.close()
                self._server = store(*place)

    def get(self, host: str, port: int, timeout: float, keys: list[str]) -> list[str | None]:
        with self._client(host, port, timeout) as store:  # its own `get` would wait for a missing key
            if hasattr(store, "multi_get") and store.check(keys):
                return [value.decode(errors="replace") or None for value in store.multi_get(keys)]
            # Before torch 2.2 there is no `check`, but to set a key that is missing to nothing does the same.
            return [store.compare_set(key, "", "").decode(errors="replace") or None for key in keys]

    def put(self, host: str, port: int, timeout: float, key: str, value: str) -> None:
        with self._client(host, port, timeout) as store:
            store.set(key, value)

    def increment(self, host: str, port: int, timeout: float, key: str) -> int:
        with self._client(host, port, timeout) as store:
            return int(store.add(key, 1))

    def connect(self, parameters: list[Any], settings: dict[str, str]) -> None:
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

        self._handler = self._handler or registry.get_rendezvous_handler(RendezvousParameters(*parameters, **settings))

    def next_rendezvous(self, door: str) -> tuple[int, int, str]:
        """This node's rank, the number of nodes, and the `door` that node 0 gave."""
        info = self._handler.next_rendezvous()
        store, rank, nodes = info if isinstance(info, tuple) else (info.store, info.rank, info.world_size)
        if rank == 0:
            store.set(_DOOR, door)
        return rank, nodes, store.get(_DOOR).decode()

    def arrived(self) -> list[str]:
        """Torch has no public way to ask, and the older etcd backend has none at all."""
        with contextlib.suppress(AttributeError, RuntimeError):
            nodes = list(self._handler._state_holder.state.participants)
            return [getattr(node, "addr", None) or node.fqdn for node in nodes]  # the latter in torch 1
        return []

    def nodes_waiting(self) -> int:
        return int(self._handler.num_nodes_waiting())

    def shutdown(self, for_all: bool) -> bool:
        """Whether any nodes stand by."""
        if for_all:
            self._handler.shutdown()
        with contextlib.suppress(AttributeError):
            state = self._handler._state_holder.state
            return bool(state.wait_list or state.redundancy_list)
        return False

    def load(self) -> None:
        self._loaded()

    def _loaded(self) -> Any:
        with self._loading:
            self._class = self._class or _store_class(self._light)
        return self._class

    @contextlib.contextmanager
    def _client(self, host: str, port: int, timeout: float) -> Any:
        """It is put back only after a call that went well, so one that an outage holds up is not used again."""
        store = self._clients.pop(f"{host} {port}", None)
        if store is None:
            socket.create_connection((host, port), timeout).close()  # torch would go on trying, and say less
            store = self._loaded()(host, port, 1, False, timedelta(seconds=timeout), False)
        yield store
        self._clients[f"{host} {port}"] = store


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    # A scheduler signals every process of a job, and the ranks may still need us.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    side, writing, out = Side(sys.argv[1] == "light"), threading.Lock(), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def answer(number: int, method: str, arguments: list[Any]) -> None:
        try:
            reply = {"number": number, "result": getattr(side, method)(*arguments)}
        except Exception as error:
            text = getattr(error, "strerror", None) or str(error.__cause__ or error).strip().split("\n")[0]
            reply = {"number": number, "error": type(error).__name__, "text": text, "trace": traceback.format_exc()}
        with writing:
            print("\n" + json.dumps(reply), file=out, flush=True)

    for line in sys.stdin:
        number, method, arguments = json.loads(line)
        if method == "listen":  # before the calls that follow it
            answer(number, method, arguments)
        else:
            threading.Thread(target=answer, args=(number, method, arguments), daemon=True).start()
    os._exit(0)


if __name__ == "__main__":
    main()
