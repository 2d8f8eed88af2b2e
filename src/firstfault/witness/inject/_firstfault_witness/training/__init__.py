"""The step clock, and what the training checks read. Imported only once the script has imported a framework.

Nothing here changes a result, makes a collective call, waits for an accelerator, or keeps a model alive.
"""

from __future__ import annotations

from _firstfault_witness.training import (
    checkpoints,
    clock,
    copies,
    hooks,
    inspection,
    learning,
    loaders,
    numerics,
    states,
    timing,
    traffic,
)

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_torch(torch: Any) -> None:
    from _firstfault_witness.training import torch_hooks

    _start()
    for part in (torch_hooks, loaders, checkpoints, timing):
        hooks.guarded(part.watch_torch)(torch)
    hooks.keep_all_from_compiler()


def watch_paddle(paddle: Any) -> None:
    from _firstfault_witness.training import paddle_hooks

    _start()
    for part in (paddle_hooks, loaders, checkpoints, timing):
        hooks.guarded(part.watch_paddle)(paddle)


def _start() -> None:
    clock.start()
    if hooks.reads_tensors():
        numerics.start()
    if any(map(hooks.wanted, ("numerics", "replicas", "optimizer"))):
        inspection.start()
    if hooks.wanted("replicas") or hooks.wanted("sampling"):
        traffic.start()
    if hooks.wanted("replicas"):
        copies.start()
    if hooks.wanted("optimizer"):
        learning.start()
    if hooks.wanted("resume"):
        states.start()
    if hooks.wanted("sampling"):
        hooks.guarded(_start_sampling)()


def _start_sampling() -> None:
    from _firstfault_witness.training import batches, sharing  # they need ctypes, which a Python may lack

    batches.start()
    sharing.start()
