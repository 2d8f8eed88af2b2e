"""Where we listen in on torch and Paddle, once the script has imported them.

All these names are private to the frameworks, so each is used only if it is there.
"""

from __future__ import annotations

import sys

from _firstfault_witness import (
    crashes,
    endings,
    groups,
    identity,
    link,
    listener,
    paddle_groups,
    replays,
    store,
    transfers,
)
from _firstfault_witness.taps import After, quietly, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


def watch(*, debug: bool) -> None:
    when_imported("torch", _torch_imported)
    when_imported("paddle", _paddle_imported)
    when_imported(groups.C10D, lambda c10d: _after(c10d, "_update_default_pg", _torch_group_changed))
    when_imported(
        "torch.utils.data._utils.signal_handling",
        lambda handling: _after(handling, "_set_worker_signal_handlers", _loader_worker_started),
    )
    replays.watch()
    transfers.watch()
    if debug:
        from _firstfault_witness import debugging

        when_imported("torch", debugging.watch_torch)
        when_imported("paddle", debugging.watch_paddle)


def _after(module: Any, name: str, notice: Callable[[], None]) -> None:
    if hasattr(module, name):
        After(module, name, notice)


def _torch_imported(torch: Any) -> None:
    rocm = getattr(getattr(torch, "version", None), "hip", None)
    link.send("setting", {"tags": ["torch", "rocm"] if rocm else ["torch"]})
    if hasattr(torch, "optim") and "torch._C" in sys.modules:  # the real one has loaded all that the checks import
        from _firstfault_witness import training

        training.watch_torch(torch)


def _paddle_imported(paddle: Any) -> None:
    link.send("setting", {"tags": ["paddle"]})
    core = sys.modules.get("paddle.base.core") or sys.modules.get("paddle.fluid.core")
    if core is not None:
        crashes.reclaim()
        store.watch_paddle(core)
        quietly(paddle_groups.watch)(paddle, core)
        _after(core, "_set_process_signal_handler", _loader_worker_started)
        _after(core, "disable_signal_handler", crashes.reclaim)
    _after(sys.modules.get("paddle.distributed.parallel"), "_set_group_map_backend", _paddle_joined)
    if paddle_groups.is_watching():  # so `to_static` has been told to skip our functions
        from _firstfault_witness import training

        training.watch_paddle(paddle)


@quietly
def _loader_worker_started() -> None:
    """A rank that waits for its data is explained by this process's stack."""
    crashes.reclaim_from_worker()
    listener.start()


@quietly
def _torch_group_changed() -> None:
    c10d = sys.modules[groups.C10D]
    if c10d.is_initialized():
        identity.join("torch", str(c10d.get_backend()), int(c10d.get_rank()), int(c10d.get_world_size()))
    else:
        endings.stamp_current()  # destroyed in a `finally`, so the other ranks are about to fail too
        groups.part()


@quietly
def _paddle_joined() -> None:
    for group, backend in sys.modules["paddle.distributed.collective"]._group_map_backend.items():
        if group.id == 0:
            identity.join("paddle", str(backend), int(group.rank), int(group.nranks))
