"""Our own settings, the same for `run`, `paddle`, `watch` and `spawn`."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct

from firstfault.events.training import FINDING_FAMILIES
from firstfault.language import Lang


class Options(Struct, frozen=True, kw_only=True):
    run_dir: str | None = None
    lang: Lang = "en"
    stall_after: float = 120.0
    hang_timeout: float | None = None
    status_every: float | None = None
    linger_timeout: float = 30.0
    join_timeout: float | None = None  # for the other nodes to arrive; None leaves it to the dialect
    node_timeout: float | None = None  # to give up a node that does not answer; 0 for never, even in an elastic job
    debug: bool = False
    on_failure: str | None = None
    on_failure_timeout: float = 30.0
    plain_exit: bool = False
    keep_children: bool = False
    restart: Literal["by-cause", "always"] = "by-cause"
    causes: tuple[str, ...] = ()
    training_checks: tuple[str, ...] = FINDING_FAMILIES
    stop_on: tuple[str, ...] = ()
    metrics_file: str | None = None
