"""What the checks need of torch and of Paddle."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class Framework:
    def rates(self, optimizer: Any) -> list[float | None]:
        """Of each group of parameters; None where there is none, or reading it would wait for a device."""
        raise NotImplementedError
