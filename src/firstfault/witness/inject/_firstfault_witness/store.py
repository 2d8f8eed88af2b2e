"""How a rank comes to its framework's store.

torch: told that the agent has a store, no rank opens one. A script that names a port of its own would then wait
for ever, so for that port torch is told that the agent has none.

Paddle: after a refused connection it sleeps for three seconds. On rank 0's own machine we can see the port open,
so we wait for that instead, and never for longer than the back-off.
"""

from __future__ import annotations

import _socket
import os
from time import monotonic, sleep

from _firstfault_witness import stacks
from _firstfault_witness.taps import Around, Before, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_torch() -> None:
    when_imported("torch.distributed.rendezvous", _watch_rendezvous)


def _watch_rendezvous(rendezvous: Any) -> None:
    if hasattr(rendezvous, "_torchelastic_use_agent_store"):
        Around(rendezvous, "_torchelastic_use_agent_store", lambda ask: ask() and not _wants_another_port())


def _wants_another_port() -> bool:
    """torch asks from `_create_c10d_store`, without saying for which port."""
    ours, run = os.environ.get("FIRSTFAULT_STORE_PORT"), os.environ.get("FIRSTFAULT_STORE_RUN")
    caller = stacks.caller()
    if not ours or caller is None or caller.f_code.co_name != "_create_c10d_store":
        return False
    nested = os.environ.get("TORCHELASTIC_ERROR_FILE", run) != run  # another agent started us, and has its own store
    return not nested and str(caller.f_locals.get("port", ours)) != ours


def watch_paddle(core: Any) -> None:
    if hasattr(core, "create_or_get_global_tcp_store"):
        Before(core, "create_or_get_global_tcp_store", _before_paddle_connects)


@quietly
def _before_paddle_connects() -> None:
    env = os.environ
    if env.get("PADDLE_NNODES") == "1" and env.get("PADDLE_TRAINER_ID", "0") != "0":
        _await_listener(env.get("PADDLE_MASTER", "").rpartition(":")[2], 3.0)


def _await_listener(port: str, seconds: float) -> None:
    deadline = monotonic() + seconds
    while port.isdecimal() and monotonic() < deadline and _is_unused(int(port)):
        sleep(0.005)


def _is_unused(port: int) -> bool:
    """With SO_REUSEADDR a bind fails only against a listener, and hinders none. The store would count a connection."""
    try:
        probe = _socket.socket()
    except OSError:
        return False
    try:
        probe.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
        probe.bind(("", port))
    except (OSError, OverflowError) as error:
        stacks.reraise_if_theirs(error)
        return False
    finally:
        probe.close()
    return True
