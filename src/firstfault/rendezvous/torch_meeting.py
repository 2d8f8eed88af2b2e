"""How the nodes of a torch job meet: at a given address, or through torch's own rendezvous."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import threading
import time
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from firstfault.events.cluster import Obstacle, RendezvousFailed
from firstfault.host import addresses
from firstfault.launchers import ports
from firstfault.launchers.spec import Placement
from firstfault.launchers.torchrun import Rendezvous, TorchSpec
from firstfault.rendezvous import attendance, gathering
from firstfault.rendezvous.meeting import Assembly, Meeting, NotAssembled, NotNeeded, Plan, Tell
from firstfault.rendezvous.messages import Door, Node

_DEFAULT_PORTS = {"static": 29500, "c10d": 29400, "etcd": 2379, "etcd-v2": 2379}
_CLOSED = ("RendezvousClosedError", "RendezvousGracefulExitError")
_GATHERING_TIMEOUT = 60.0  # for nodes that have just met to reach their leader


def meeting(spec: TorchSpec, timeout: float | None) -> Meeting:
    return (_Static if spec.rendezvous.backend == "static" else _Dynamic)(spec, timeout)


def _plan(given: Rendezvous, timeout: float) -> Plan:
    static = given.backend == "static"
    return Plan(
        name=f"torch {given.run_id}",
        min_nodes=given.max_nodes if static else given.min_nodes,
        max_nodes=given.max_nodes,
        timeout=timeout,
        hosts=given.hosts if static else (),
        elastic=not static and given.min_nodes < given.max_nodes,
    )


class _Static(Meeting):
    """The master's port is the only one known to be open, so we gather there, and then leave it to rank 0's store."""

    def __init__(self, spec: TorchSpec, timeout: float | None) -> None:
        given = spec.rendezvous
        self.plan = _plan(given, timeout or float(given.settings.get("timeout", 900)))
        self._door = Door((given.host or "127.0.0.1",), (given.port or _DEFAULT_PORTS["static"], *given.spare_ports))
        self._node = Node(rank=given.node_rank or 0, workers=spec.workers, address=given.local_addr or "")
        self._reserved: socket.socket | None = None

    def offer(self) -> Node:
        self._reserved = self._reserved or ports.reserve()
        return replace(self._node, ports=(self._reserved.getsockname()[1],))

    def assemble(self, me: Node, tell: Tell) -> Assembly:
        return (gathering.follow if me.rank else gathering.lead)(self._door, me, self.plan, tell)

    def place(self, assembly: Assembly) -> Placement:
        return assembly.placement(self._door.addresses[0], assembly.port)


class _Word(Struct, frozen=True, kw_only=True):
    """A line from the side process."""

    rank: int | None = None
    nodes: int = 0
    door: Door | None = None
    connecting: Obstacle | None = None  # what it would mean if that came to nothing
    arrived: tuple[str, ...] = ()
    newcomers: int | None = None
    error: str = ""  # the name of an exception
    text: str = ""


class _Dynamic(Meeting):
    def __init__(self, spec: TorchSpec, timeout: float | None) -> None:
        given = self._given = spec.rendezvous
        key = "timeout" if given.backend == "etcd" else "join_timeout"
        self.plan = _plan(given, timeout or float(given.settings.get(key, 600)))
        self._workers = spec.workers
        self._by_file = given.settings.get("store_type") == "file"
        self._host = None if self._by_file else given.host or "localhost"
        port = given.port or _DEFAULT_PORTS.get(given.backend)
        self._place = addresses.endpoint(self._host, port) if self._host and port else given.host or ""
        self._settings = given.settings | {key: str(max(1, round(self.plan.timeout)))}
        self._listening = ports.reserve()
        self._store: socket.socket | None = None
        self._words: SimpleQueue[_Word] = SimpleQueue()
        self._newcomers = False
        self._process = subprocess.Popen(
            [spec.python, "-c", Path(__file__).with_name("torch_side.py").read_text(encoding="utf-8")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "OMP_NUM_THREADS": "1"},
            start_new_session=True,
        )
        self.side_process = self._process.pid
        self._reader = threading.Thread(target=self._listen, name="rendezvous", daemon=True)
        self._reader.start()

    def offer(self) -> Node:
        self._store = ports.reserve()  # a new one for each attempt, so that no old address can be read
        return Node(workers=self._workers, address=self._given.local_addr or "", ports=(self._store.getsockname()[1],))

    def assemble(self, me: Node, tell: Tell) -> Assembly:
        while True:
            word = self._meet(tell)
            assert word.door
            plan = replace(self.plan, min_nodes=word.nodes, max_nodes=word.nodes, timeout=_GATHERING_TIMEOUT)
            gather = gathering.follow if word.rank else gathering.lead
            try:
                return gather(word.door, replace(me, rank=word.rank), plan, tell)
            except NotAssembled as failure:
                if not (self.plan.elastic and failure.state.obstacle == "absent"):  # one left just as they met
                    raise

    def place(self, assembly: Assembly) -> Placement:
        return assembly.placement(assembly.nodes[0].address, assembly.nodes[0].ports[0])

    def has_newcomers(self) -> bool:
        return self._newcomers

    def close(self, *, for_all: bool) -> None:
        assert self._process.stdin
        if for_all:
            self._send({"close": True})
            self._reader.join(5)
        with contextlib.suppress(OSError):
            self._process.stdin.close()  # at which it exits
        self._reader.join(4)
        if self._reader.is_alive():  # older releases of torch keep the GIL while they connect
            self._process.kill()
            self._reader.join(1)

    def _meet(self, tell: Tell) -> _Word:
        given = self._given
        own = (given.local_addr,) if given.local_addr else addresses.candidates(self._host)
        request = {
            "backend": given.backend,
            "endpoint": self._place,
            "run_id": given.run_id,
            "size": (given.min_nodes, given.max_nodes),
            "settings": self._settings,
            "may_host": given.backend == "c10d" and self._host is not None and addresses.is_own(self._host),
            "door": Door(own, (self._listening.getsockname()[1],)),
        }
        self._send(request)
        return self._await_round(request, tell)

    def _await_round(self, request: object, tell: Tell) -> _Word:
        state, deadline = None, time.monotonic() + self.plan.timeout
        while True:
            # Once connected, torch keeps the time itself.
            connecting = state is not None and state.obstacle != "absent"
            try:
                word = self._words.get(timeout=max(1.0, deadline - time.monotonic()) if connecting else None)
            except Empty:
                assert state
                raise NotAssembled(state) from None
            if word.rank is not None:
                return word
            if word.error == "RendezvousConnectionError" and state and state.obstacle == "unreachable":
                # Torch would give up after a minute, though the node that hosts the store may only be late.
                if time.monotonic() > deadline:
                    raise NotAssembled(self._failure(word, state))
                time.sleep(1)
                self._send(request)
            elif word.error in _CLOSED and state and state.obstacle == "absent" and state.arrived:
                raise NotNeeded
            elif word.error:
                raise NotAssembled(self._failure(word, state))
            elif word.connecting:
                tell(state := RendezvousFailed(obstacle=word.connecting, place=self._place, text=word.text))
            else:
                tell(state := attendance.absence([Node(host=host) for host in word.arrived], self.plan, self._place))

    def _failure(self, word: _Word, state: RendezvousFailed | None) -> RendezvousFailed:
        if state and (word.error == "RendezvousTimeoutError" or state.obstacle == "port-taken"):
            return state
        if word.error == "RendezvousConnectionError":
            obstacle: Obstacle = "port-taken" if "EADDRINUSE" in word.text else "unreachable"
            return RendezvousFailed(obstacle=obstacle, place=self._place, text=word.text[:300])
        text = f"{word.error}: {word.text[:300]}".removesuffix(": ")
        return RendezvousFailed(obstacle="backend", place=self._place, text=text)

    def _send(self, request: object) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # if it has died, `_listen` says so
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")
            self._process.stdin.flush()

    def _listen(self) -> None:
        assert self._process.stdout
        for line in self._process.stdout:
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):  # a `sitecustomize` may print
                word = msgspec.json.decode(line, type=_Word)
                self._newcomers = bool(word.newcomers)
                if word.newcomers is None:
                    self._words.put(word)
        self._newcomers = False
        self._words.put(_Word(error="ProcessEnded", text="the process that runs torch's rendezvous has ended"))
