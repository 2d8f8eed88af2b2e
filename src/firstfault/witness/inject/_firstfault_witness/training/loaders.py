"""Follows the data loaders."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def watch_torch(torch: Any) -> None:
    pass


def watch_paddle(paddle: Any) -> None:
    pass
