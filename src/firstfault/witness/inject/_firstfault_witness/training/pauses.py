"""Time between two steps that went to something else, such as an evaluation. Goodput does not count it as training."""

from __future__ import annotations

from collections import deque

_COMPARED = 10  # a pause is as long as this many of the steps before it. What comes more often is part of the work
_FEWEST = 3
# Seconds. A CPU that has run ahead of its device waits for many steps at once.
_SHORTEST, _SHORTEST_ON_DEVICE = 1.0, 10.0


class Pauses:
    def __init__(self) -> None:
        self._paused = 0.0
        self._unfinished: dict[str, float] = {}
        self._recent: deque[float] = deque(maxlen=_COMPARED)

    def spend(self, kind: str, seconds: float) -> None:
        self._unfinished[kind] = self._unfinished.get(kind, 0.0) + seconds

    def step_ended(self, seconds: float, on_device: bool) -> None:
        if self._unfinished:
            seconds, self._unfinished = max(0.0, seconds - sum(self._unfinished.values())), {}
        if seconds > (_SHORTEST_ON_DEVICE if on_device else _SHORTEST) and len(self._recent) >= _FEWEST:
            usual = sum(self._recent) / len(self._recent)
            if seconds > _COMPARED * usual:
                self._paused += seconds - usual
        self._recent.append(seconds)

    def fields(self) -> dict[str, object]:
        return {"paused": self._paused, "unfinished": self._unfinished.copy()}
