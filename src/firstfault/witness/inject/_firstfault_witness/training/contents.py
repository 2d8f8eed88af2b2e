"""Whether an object that is saved or loaded holds a model's weights, and an optimizer's state.

Only types, keys and shapes are read. No `state_dict` is called, since that may be a collective.
"""

from __future__ import annotations

import sys
from collections import Counter, deque
from itertools import islice

from _firstfault_witness import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable, Sequence

    Shape = tuple[int, ...]

_ITEMS = 4096  # that are looked at, the least deeply nested first
_NAMES_OF_WEIGHTS = (".weight", ".bias")
_PADDLE_STATE = ("_moment", "_velocity_", "_pow_acc_", "_avg_squared_", "_mean_square_")  # in an accumulator's name
_PLAIN = (str, bytes, int, float, bool, type(None))
_CODE = (type, type(sys), type(lambda: None))


class Contents:
    def __init__(self) -> None:
        self.weights = self.optimizer = False

    def add(self, value: object, models: Iterable[Sequence[Shape]]) -> None:
        """`models` are the shapes of the parameters in training, which need not be saved under their names."""
        arrays = _types(("torch", "Tensor"), ("paddle", "Tensor"), ("numpy", "ndarray"))
        layers = _types(("torch.nn", "Module"), ("paddle.nn", "Layer"))
        shapes: Counter[Shape] = Counter()
        waiting: deque[tuple[object, object]] = deque([("", value)])
        room = _ITEMS
        while waiting:
            key, item = waiting.popleft()
            name, kind = key if type(key) is str else "", type(item)
            if issubclass(kind, arrays):
                if any(mark in name for mark in _PADDLE_STATE) and name[-1:].isdigit():
                    self.optimizer = True
                    continue
                self.weights = self.weights or name.endswith(_NAMES_OF_WEIGHTS) or name == "bias"
                shapes[shape_of(item)] += 1
            elif issubclass(kind, layers):
                self.weights = True
            elif kind not in _PLAIN and name != "master_weights":
                parts = _parts(item, room)
                if {"state", "param_groups"} <= {key for key, _ in parts if type(key) is str}:
                    self.optimizer = True
                else:
                    waiting.extend(parts)
                    room -= len(parts)
        if shapes and not self.weights:
            self.weights = any(_covers(shapes, model) for model in models)


def shape_of(tensor: Any) -> Shape:
    try:
        return tuple(map(int, tensor.shape))
    except Exception as error:  # a lazy parameter or a nested tensor has none
        stacks.reraise_if_theirs(error)
        return ()


def _types(*names: tuple[str, str]) -> tuple[type, ...]:
    found = (getattr(sys.modules.get(module), name, None) for module, name in names)
    return tuple(kind for kind in found if isinstance(kind, type))


def _parts(item: Any, room: int) -> list[tuple[object, object]]:
    """With their keys. None of the script's code runs, as it would for a subclass's `items` or `__getattr__`."""
    kind = type(item)
    if issubclass(kind, dict):
        return list(islice(dict.items(item), room))
    for sequence in (list, tuple):
        if issubclass(kind, sequence):
            return [("", part) for part in islice(sequence.__iter__(item), room // 2)]
    if kind.__dictoffset__ and not issubclass(kind, _CODE):
        try:
            return list(islice(dict.items(object.__getattribute__(item, "__dict__")), room))
        except (AttributeError, TypeError):
            pass
    return []


def _covers(saved: Counter[Shape], model: Sequence[Shape]) -> bool:
    """Most of the model's tensors and most of its values are there, or all of them in one flat vector."""
    sizes = {shape: _size(shape) for shape in model}
    total = sum(map(sizes.__getitem__, model))
    common = saved & Counter(model)
    if len(model) > 1 and (total,) in saved:
        return True
    return 2 * sum(common.values()) > len(model) and 2 * sum(map(sizes.__getitem__, common.elements())) > total


def _size(shape: Shape) -> int:
    size = 1
    for length in shape:
        size *= length
    return size
