"""A lull: a run of quick steps at which no check needs to be called, and the hooks only count.

A real step leaves the CPU's caches cold, and then each Python function that we call costs some 4 microseconds. The
clock begins a lull when all actions at its moments can wait. Anything out of the ordinary ends it.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Callable

LONGEST = 15  # steps
LONG_STEP = 0.1  # seconds, beside which the checks always cost little

steps = 0  # that are left
begun = 0  # steps in all lulls so far
losses: list[tuple[int, float]] | None = None  # each with its step, for whoever has asked for them
limits: list[Callable[[], int]] = []  # each says for how many steps it can do without being called
is_traced: Callable[[], object] = bool  # by torch.compile, which would guard on what is read here
