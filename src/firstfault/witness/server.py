"""The launcher's end of the witness: a socket that every Python process of the job reports to.

The socket is abstract, so a full disk loses nothing, and it keeps message boundaries, so a writer
needs no lock and can never leave half a message. One thread owns all the descriptors; other
threads hand it their requests.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import resource
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path

from firstfault import log
from firstfault.events.base import Event
from firstfault.events.training import FINDING_FAMILIES
from firstfault.events.witnessed import Answer
from firstfault.witness.connection import WitnessConnection, admitted_pid

FOLDER = str(Path(__file__).with_name("inject"))

# Left out on purpose: TORCH_DISTRIBUTED_DEBUG adds checks and wrappers that some healthy models fail,
# and FLAGS_check_nan_inf ends a Paddle job at an overflow that its loss scaler would survive.
DEBUG_VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "1",
    "HIP_LAUNCH_BLOCKING": "1",
    "NCCL_DEBUG": "INFO",
    "TORCH_CPP_LOG_LEVEL": "INFO",
    "FLAGS_call_stack_level": "2",
}

_SPARE_DESCRIPTORS = 256  # for the rest of the launcher
_SETTLE = 0.1  # seconds of silence after which faulthandler is taken to have finished
_SIGNAL_SHARE = 0.3  # of a probe's time, kept for those that did not answer


def _with_our_folder(path: str) -> str:
    """Scripts take the first entry for their project's root, so ours is last unless a sitecustomize would hide it."""
    others = [entry for entry in path.split(os.pathsep) if path and entry != FOLDER]
    hidden = PathFinder.find_spec("sitecustomize", others) is not None
    return os.pathsep.join([FOLDER, *others] if hidden else [*others, FOLDER])


class _Probe:
    """One question put to several processes."""

    def __init__(self, number: int, pids: Collection[int]) -> None:
        self.number = number
        self.waiting = set(pids)
        self.answers: dict[int, Answer] = {}
        self.done = threading.Event()

    def settle(self, pid: int, answer: Answer | None) -> None:
        if pid in self.waiting and answer is not None:
            self.answers[pid] = answer
        self.waiting.discard(pid)
        if not self.waiting:
            self.done.set()


class WitnessServer:
    """Calls `deliver`, on its own thread, with what the witnesses report. If it cannot listen, it warns and idles."""

    def __init__(
        self,
        deliver: Callable[[Event], None],
        *,
        debug: bool,
        warn: Callable[[str], None],
        checks: Collection[str] = FINDING_FAMILIES,
    ) -> None:
        self._deliver = deliver
        self._options = ["debug"] * debug + [f"no-{family}" for family in FINDING_FAMILIES if family not in checks]
        self._debug = debug
        self._warn = warn
        self._warned = False
        self._address = f"firstfault-{os.urandom(12).hex()}"
        self._peers: dict[int, WitnessConnection] = {}
        self._probes: dict[int, _Probe] = {}
        self._numbers = itertools.count(1)
        self._requests: deque[Callable[[], None]] = deque()
        self._resources = contextlib.ExitStack()
        self._gate = threading.Lock()  # no one may wake a thread that has closed its descriptors
        self._thread = threading.Thread(target=self._serve, name="witness-hub", daemon=True)
        self._open = True
        try:
            self._listen()
            self._thread.start()
        except (OSError, RuntimeError) as error:
            log.swallowed(error)
            self._open = False
            self._resources.close()
            self._complain(str(error))

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """The variables to add to `base` for a process to be witnessed."""
        added = {name: value for name, value in DEBUG_VARIABLES.items() if self._debug and name not in base}
        if self._open:
            added["PYTHONPATH"] = _with_our_folder(base.get("PYTHONPATH", ""))
            added["FIRSTFAULT_WITNESS"] = ",".join([self._address, *self._options])
        return added

    def probe(self, pids: Collection[int], timeout: float, entries: bool = False) -> dict[int, Answer]:
        """Stacks and collective counts. A process that cannot answer in time is left out.

        With `entries`, answers hold the last few collectives, an exception in flight is delivered
        first, and a process whose GIL is held is signalled for its stacks.
        """
        probe = _Probe(next(self._numbers), pids)
        if not pids or not self._request(partial(self._ask, probe, entries)):
            return {}
        reserved = timeout * _SIGNAL_SHARE if entries else 0
        if not probe.done.wait(timeout - reserved) and entries:
            self._request(partial(self._signal, probe))
            probe.done.wait(reserved)
        self._request(partial(self._forget, probe))
        return probe.answers.copy()

    def drain(self, timeout: float) -> None:
        """Return once all that has been written so far is delivered."""
        done = threading.Event()
        if self._request(self._sweep) and self._request(done.set):
            done.wait(timeout)

    def close(self) -> None:
        if self._request(self._stop):
            self._thread.join(2)

    def _listen(self) -> None:
        self._selector = self._resources.enter_context(selectors.DefaultSelector())
        self._listener = self._resources.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self._listener.bind("\0" + self._address)
        self._listener.listen(4096)
        self._listener.setblocking(False)
        self._selector.register(self._listener, selectors.EVENT_READ, self._accept)
        self._bell, self._ringer = (self._resources.enter_context(end) for end in socket.socketpair())
        self._ringer.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ, self._run_requests)

    def _request(self, action: Callable[[], None]) -> bool:
        with self._gate:
            if self._open:
                self._requests.append(action)
                with contextlib.suppress(BlockingIOError):  # it is ringing already
                    self._ringer.send(b".")
            return self._open

    def _complain(self, problem: str) -> None:
        if not self._warned:
            self._warned = True
            self._warn(f"witness: {problem}")

    # All that follows runs on the hub's thread.

    def _serve(self) -> None:
        while self._open:
            try:
                self._turn()
            except Exception as error:  # one bad event must not cost the job its other witnesses
                log.swallowed(error)
                self._complain(f"{type(error).__name__}: {error}")
                time.sleep(_SETTLE)
        for peer in self._peers.values():
            peer.close()
        self._resources.close()

    def _turn(self) -> None:
        dumping = [peer for peer in self._peers.values() if peer.dump_pending]
        for key, _ in self._selector.select(_SETTLE / 4 if dumping else None):
            key.data()
        for peer in dumping:
            if peer.dump_silence() > _SETTLE:
                peer.finish_dump()

    def _run_requests(self) -> None:
        self._bell.recv(1)
        while self._requests:
            self._requests.popleft()()

    def _stop(self) -> None:
        with self._gate:
            self._open = False

    def _accept(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        while True:
            try:
                connection, _ = self._listener.accept()
            except BlockingIOError:
                return
            pid = admitted_pid(connection)
            if pid is None:
                connection.close()
            elif 2 * len(self._peers) > max(limit - _SPARE_DESCRIPTORS, limit // 4) > 0:
                connection.close()
                self._complain(f"too many processes for the limit of {limit} open files; some are not watched")
            else:
                self._adopt(pid, connection)

    def _adopt(self, pid: int, connection: socket.socket) -> None:
        if earlier := self._peers.get(pid):  # it ran exec, or closed its descriptors
            earlier.read()
            earlier.close()
        self._peers[pid] = peer = WitnessConnection(
            pid,
            connection,
            self._selector,
            deliver=self._deliver,
            answered=partial(self._answered, pid),
            complain=self._complain,
            gone=partial(self._gone, pid),
        )
        peer.read()

    def _gone(self, pid: int) -> None:
        del self._peers[pid]
        for probe in self._probes.values():
            probe.settle(pid, None)

    def _answered(self, pid: int, number: int | None, answer: Answer) -> None:
        for probe in self._probes.values():
            if number in (None, probe.number):
                probe.settle(pid, answer)

    def _sweep(self) -> None:
        self._accept()
        for peer in list(self._peers.values()):
            peer.read()
            peer.finish_dump()
            peer.read_counter()

    def _ask(self, probe: _Probe, entries: bool) -> None:
        self._accept()
        self._probes[probe.number] = probe
        for pid in list(probe.waiting):
            if (peer := self._peers.get(pid)) and not peer.listening:
                peer.read()
            if (peer := self._peers.get(pid)) and peer.listening:
                peer.ask(probe.number, entries)
            else:
                probe.settle(pid, None)

    def _signal(self, probe: _Probe) -> None:
        for pid in list(probe.waiting):
            if not self._peers[pid].signal_for_stacks():
                probe.settle(pid, None)

    def _forget(self, probe: _Probe) -> None:
        self._probes.pop(probe.number, None)
