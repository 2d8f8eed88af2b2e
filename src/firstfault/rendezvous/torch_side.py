"""Torch's own rendezvous, in a process beside the launcher, which itself never imports torch.

The job's Python runs this, so it keeps to Python 3.7 and imports nothing of ours. Each line of JSON on stdin asks
for the next round, and the answers go to stdout. It exits when stdin ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import queue
import signal
import sys
import threading
import time
from typing import Any

_DOOR_KEY = "firstfault/door"


class Side:
    def __init__(self) -> None:
        self._out = os.fdopen(os.dup(1), "w")
        os.dup2(2, 1)
        self._lock = threading.Lock()
        self._requests: queue.Queue[dict[str, Any]] = queue.Queue()
        self._handler: Any = None
        self._meeting = False

    def serve(self) -> None:
        for target in (self._read_requests, self._report_arrivals):
            threading.Thread(target=target, daemon=True).start()
        leading = False
        while True:
            try:
                request = self._requests.get(timeout=1)
            except queue.Empty:
                if leading:
                    with contextlib.suppress(Exception):  # a store that is gone must not end a job that runs
                        self._say(newcomers=self._handler.num_nodes_waiting())
                continue
            if request.get("close"):
                with contextlib.suppress(Exception):
                    self._handler.shutdown()
                self._exit()
            leading = self._meet(request)

    def _meet(self, request: dict[str, Any]) -> bool:
        """True if this node leads."""
        try:
            self._handler = self._handler or self._connect(request)
            self._meeting = True
            info = self._handler.next_rendezvous()
            store, rank, nodes = info if isinstance(info, tuple) else (info.store, info.rank, info.world_size)
            if rank == 0:
                store.set(_DOOR_KEY, json.dumps(request["door"]))
            answer = {"rank": rank, "nodes": nodes, "door": json.loads(store.get(_DOOR_KEY))}
        except Exception as error:
            answer = {"error": type(error).__name__, "text": str(error.__cause__ or error).strip().split("\n")[0]}
        with self._lock:
            self._meeting = False
        self._say(**answer)
        return answer.get("rank") == 0

    def _connect(self, request: dict[str, Any]) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousConnectionError

        settings = request["settings"]
        self._say(connecting="unreachable")
        # Torch hosts the store only if the host name resolves to the endpoint; if not, all nodes wait in vain.
        if request["may_host"] and "is_host" not in settings:
            with contextlib.suppress(RendezvousConnectionError):
                return _handler(request, dict(settings, is_host="1"))
            self._say(connecting="port-taken", text="Address already in use")  # unless by another launcher of the job
        return _handler(request, settings)

    def _exit(self) -> None:
        """Nodes that stand by poll once a second, and must see the rendezvous closed before its store goes."""
        with contextlib.suppress(Exception):
            state = self._handler._state_holder.state
            if not self._meeting and (state.wait_list or state.redundancy_list):
                time.sleep(2.5)
        os._exit(0)

    def _read_requests(self) -> None:
        for line in sys.stdin:
            self._requests.put(json.loads(line))
        self._exit()

    def _report_arrivals(self) -> None:
        while True:
            time.sleep(0.5)
            with self._lock:
                if self._meeting:
                    self._write({"arrived": _arrived(self._handler)})

    def _say(self, **word: Any) -> None:
        with self._lock:
            self._write(word)

    def _write(self, word: dict[str, Any]) -> None:
        print(json.dumps(word), file=self._out, flush=True)


def _arrived(handler: Any) -> list[str]:
    """Torch has no public way to ask, and the older etcd backend has none at all."""
    try:
        nodes = list(handler._state_holder.state.participants)
        return [getattr(node, "addr", None) or node.fqdn for node in nodes]  # the latter in torch 1
    except (AttributeError, RuntimeError):
        return []


def _handler(request: dict[str, Any], settings: dict[str, str]) -> Any:
    from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

    where = request["backend"], request["endpoint"], request["run_id"]
    address = request["door"]["addresses"][0]
    return registry.get_rendezvous_handler(
        RendezvousParameters(*where, *request["size"], local_addr=address, **settings)
    )


if __name__ == "__main__":
    # A scheduler signals every process of a job, and the launcher may still need us.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    sys.path[:] = [folder for folder in sys.path if folder]  # the job's own modules must not shadow torch's imports
    Side().serve()
