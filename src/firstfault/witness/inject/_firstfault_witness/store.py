"""Spares a rank the framework's back-off when it comes to the store before rank 0 has opened it.

After a refused connection torch sleeps for about half a second, and Paddle for three. On rank 0's own
machine we can see the port open, so we wait for that instead, and never for longer than the back-off.
"""

from __future__ import annotations

import _socket
import os
import sys
from time import monotonic, sleep

from _firstfault_witness import stacks
from _firstfault_witness.taps import Before, quietly

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_torch(rendezvous: Any) -> None:
    if hasattr(rendezvous, "_create_c10d_store"):
        Before(rendezvous, "_create_c10d_store", _before_torch_connects)


def watch_paddle(core: Any) -> None:
    if hasattr(core, "create_or_get_global_tcp_store"):
        Before(core, "create_or_get_global_tcp_store", _before_paddle_connects)


@quietly
def _before_torch_connects() -> None:
    env = os.environ
    by_variables = stacks.of_frame(sys._getframe())[-1][0].f_code.co_name == "_env_rendezvous_handler"
    beside_rank_0 = env.get("GROUP_RANK") == "0" and env.get("RANK", "0") != "0"
    if by_variables and beside_rank_0 and env.get("TORCHELASTIC_USE_AGENT_STORE") == "False":
        _await_listener(env.get("MASTER_PORT", ""), 0.5)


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
    except (OSError, OverflowError):
        return False
    finally:
        probe.close()
    return True
