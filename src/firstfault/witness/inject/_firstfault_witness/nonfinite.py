"""--debug: finds the module at which NaN or Inf first appears.

Much that is not finite is meant. -Inf is how masks and log-probabilities say "never", so it is not
counted. A NaN that an enclosing module masks out is dropped. An overflow that a loss scaler skips is
withdrawn once the model's results are finite again.
"""

from __future__ import annotations

import sys

from _firstfault_witness import link, stacks, tensors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

_RECOVERED = 3  # finite results in a row
_DEPTH = 3  # of lists and dictionaries around the tensors


class Tracker:
    def __init__(self) -> None:
        self._suspect: dict[str, Any] | None = None
        self._enclosing: list[int] = []  # the modules that have yet to pass the suspect's values on
        self._reported: dict[str, Any] | None = None
        self._source: object = None  # the outermost module, or the loss, whose result was not finite
        self._finite = 0

    def look(self, module: Any, inputs: Any, output: Any) -> None:
        value = _worst(output)
        if value is not None and self._suspect is None and self._reported is None:
            enclosing = [other for other in _calling() if other is not module]
            self._suspect = _describe(tensors.module_name([*enclosing, module]), value, inputs, module)
            self._enclosing = [id(other) for other in (*enclosing, module)]
        self._passed(id(module), value)

    def look_at_loss(self, function: str, inputs: Any, output: Any) -> None:
        value = _worst(output)
        if value is not None and self._suspect is None and self._reported is None:
            self._suspect = _describe(function, value, inputs, None)
            self._enclosing = [*(id(module) for module in _calling()), id(function)]
        self._passed(id(function), value)

    def _passed(self, source: int, value: str | None) -> None:
        if self._suspect is not None and source in self._enclosing:
            if value is None:
                self._suspect = None
            elif source == self._enclosing[0]:
                self._reported, self._suspect, self._source, self._finite = self._suspect, None, source, 0
                link.send("nonfinite", self._reported)
        elif self._reported is not None and source == self._source:
            self._finite = self._finite + 1 if value is None else 0
            if self._finite >= _RECOVERED:
                link.send("nonfinite", {**self._reported, "frames": [], "over": True})
                self._reported = None


def _calling() -> list[Any]:
    return tensors.modules_of(frame for frame, _ in stacks.of_frame(sys._getframe()))


def _describe(name: str, value: str, inputs: Any, module: Any) -> dict[str, Any]:
    parameters = () if module is None else module.named_parameters()
    parameter = next((name for name, item in parameters if _worst(item)), "")
    origin = "parameter" if parameter else "input" if _worst(inputs) else "computed"
    frames = stacks.describe(stacks.of_frame(sys._getframe()))
    return {"module": name, "value": value, "origin": origin, "parameter": parameter, "frames": frames}


def _worst(values: Any) -> str | None:
    worst = None
    for tensor in _floats(values, _DEPTH):
        tensor = tensor.detach()
        # torch's maximum is NaN if any element is; Paddle's is not on every device.
        if hasattr(tensor, "place") and bool(tensor.isnan().any()):
            return "NaN"
        highest = float(tensor.max())
        if highest != highest:
            return "NaN"
        worst = "Inf" if highest == float("inf") else worst
    return worst


def _floats(values: Any, depth: int) -> Iterator[Any]:
    if tensors.is_plain(values):
        if "float" in str(values.dtype).lower() and 0 not in values.shape:
            yield values
    elif depth and isinstance(values, (list, tuple, dict)):
        for value in values.values() if isinstance(values, dict) else values:
            yield from _floats(value, depth - 1)
