"""Digests of the samples in a batch. Host memory is read in place, and never more than a few KiB of a sample."""

from __future__ import annotations

import sys
from binascii import crc32
from collections import UserDict
from ctypes import c_char
from functools import reduce
from itertools import islice
from operator import mul

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

_COLUMNS = 8
_PARTS = 64  # of a batch's structure
_PIECE = 512  # bytes
_TOKENS = 4096  # bytes of a row of tokens. Many rows may begin with one prompt
_COPIED = 1 << 20  # bytes of an array that is not contiguous
_SCALARS = (bool, int, float, str, bytes)
_INTEGERS: Any = {1: "b", 2: "h", 4: "i", 8: "q"}
_Memory: Any = c_char * (1 << 40)  # one type for all sizes, because ctypes keeps each type that it makes


class Column:
    """One tensor, array or list of a batch. It holds the batch, so it must be dropped before the script goes on."""

    def __init__(self, values: Any, shape: Any, whole: bool, address: int = 0, size: int = 0, item: int = 0) -> None:
        self.values = values
        self.rows: int = shape[0] if len(shape) else 1
        self.size = size
        self.whole = whole  # its numbers are integers
        self.single = (size == item * self.rows) if item else not isinstance(values[0], (str, bytes))  # a number a row
        self._tokens = whole and len(shape) == 2 and item > 1
        self._item = item
        self._memory = memoryview(_Memory.from_address(address)).cast("B")[:size] if address else None

    def merge(self) -> None:
        """Take all of it for one sample."""
        self.single, self.rows, self._tokens = self.single and self.rows == 1, 1, False
        if self._memory is None:
            self.values = [self.values[:_PARTS]]

    def digests(self, rows: Any) -> list[int]:
        memory = self._memory
        if memory is None:
            return [crc32(ascii(self.values[row]).encode()[:_TOKENS]) for row in rows]
        width = len(memory) // self.rows
        starts = [row * width for row in rows]
        if self._tokens:  # without the padding, which depends on the rest of the batch
            width, last = min(width, _TOKENS), -self._item
            texts = [memory[start : start + width].tobytes() for start in starts]
            return [crc32(text.rstrip(text[last:]) or text[last:]) for text in texts]
        if width <= 3 * _PIECE:
            return [crc32(memory[start : start + width]) for start in starts]
        sums = [0] * len(starts)
        for offset in (0, width // 2, width - _PIECE):
            sums = [crc32(memory[start + offset : start + offset + _PIECE], so) for start, so in zip(starts, sums)]
        return sums

    def numbers(self) -> Any:
        """Of a column with one integer a row."""
        return self.values if self._memory is None else self._memory.cast(_INTEGERS.get(self._item, "b")).tolist()


class Table:
    """A batch as rows of samples. With no `content`, nothing that can be read tells its samples apart."""

    def __init__(self, batch: Any, indices: list[int] | None) -> None:
        self.columns = columns = _columns(batch)
        self.rows = len(indices) if indices else columns[0].rows if columns else 0
        self.aligned = all(column.rows == self.rows for column in columns)
        if not self.aligned:
            self.rows = 1
            for column in columns:
                column.merge()
        # The indices themselves are equal on ranks that hold different shards.
        single = [column for column in columns if column.single and not (column.whole and column.numbers() == indices)]
        self.label = single[0] if single else None
        self.content = [column for column in columns if not (column.single and column.whole)]
        if not self.content and len(single) > 1:
            self.content = single

    def digests(self, rows: Any) -> tuple[list[int], list[list[int]]]:
        """Of these samples, and of their values in each column."""
        each = [column.digests(rows) for column in self.columns]
        content = [digests for column, digests in zip(self.columns, each) if column in self.content]
        return [sum(row) & 0xFFFFFFFF for row in zip(*content)], each


def largest(batch: Any) -> int:
    """The number of elements in its largest tensor, wherever that is."""
    tensors = [getattr(sys.modules.get(name), "Tensor", None) for name in ("torch", "paddle")]
    kinds = (*tensors, getattr(sys.modules.get("numpy"), "ndarray", None))
    plain = [part for part in _leaves(batch) if type(part) in kinds and not getattr(part, "is_nested", False)]
    return max([reduce(mul, part.shape, 1) for part in plain], default=0)


def _columns(batch: Any) -> list[Column]:
    """None at all if a part cannot be read, because the rest may be equal in samples that are not."""
    columns = []
    for part in islice(_leaves(batch), _COLUMNS):
        column = Column(part, [len(part)], isinstance(part[0], int)) if type(part) is list else _array(part)
        if column is None:
            return []
        columns.append(column)
    return [column for column in columns if column.size or type(column.values) is list]


def _leaves(batch: Any) -> Iterator[Any]:
    """Its arrays, its lists of numbers or of text, and the objects that cannot be looked into."""
    parts = [batch]
    for part in parts:
        if part is not None and not issubclass(type(part), _SCALARS):
            inner = None if _is_array(part) else _inner(part)
            if inner is None:
                yield part
            elif inner and issubclass(type(part), (list, tuple)) and all(type(item) in _SCALARS for item in inner):
                yield list(part)
            else:
                parts += inner[: _PARTS - len(parts)]


def _is_array(part: Any) -> bool:
    return hasattr(type(part), "shape") and hasattr(type(part), "dtype")


def _inner(part: Any) -> list[Any] | None:
    """Through the built-in types' own methods, so that none of the script's code runs."""
    kind = type(part)
    if issubclass(kind, (list, tuple)):
        return list(islice((list if issubclass(kind, list) else tuple).__iter__(part), _PARTS))
    if issubclass(kind, dict):
        return list(islice(dict.values(part), _PARTS))
    if UserDict in kind.__mro__:
        return [part.data]
    if hasattr(kind, "__dataclass_fields__"):
        return [getattr(part, name, None) for name in kind.__dataclass_fields__]
    return (list(vars(part).values()) or None) if kind.__dictoffset__ else None


def _array(part: Any) -> Column | None:
    kind = type(part)
    torch, paddle, numpy = map(sys.modules.get, ("torch", "paddle", "numpy"))
    if numpy and issubclass(kind, (numpy.ndarray, numpy.generic)):
        if part.dtype.hasobject or not (part.flags.c_contiguous or part.nbytes <= _COPIED):
            return None
        part = numpy.ascontiguousarray(part)
        address = part.__array_interface__["data"][0]
        return Column(part, part.shape, part.dtype.kind in "biu", address, part.nbytes, part.itemsize or 1)
    # `numpy()` would leave a torch tensor unable to grow.
    if torch and kind is torch.Tensor:
        if part.device.type != "cpu" or part.layout != torch.strided or getattr(part, "is_nested", False):
            return None
        if part.is_quantized or _is_freed(part):
            return None
    elif not (paddle and kind is paddle.Tensor and _is_paddle_on_host(part)):
        return None
    shape, item = tuple(part.shape), part.element_size()
    size = reduce(mul, shape, item)
    if not part.is_contiguous():
        if size > _COPIED:
            return None
        part = part.detach().contiguous()
    address = part.data_ptr()
    return Column(part, shape, not part.is_floating_point(), address, size, item) if address or not size else None


def _is_freed(tensor: Any) -> bool:
    """A view keeps its shape and offset when its storage is made smaller."""
    if not hasattr(tensor, "untyped_storage"):  # before torch 2
        return False
    last = sum([(length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride())])
    needed = (tensor.storage_offset() + last + 1) * tensor.element_size()
    return bool(tensor.numel() and needed > tensor.untyped_storage().nbytes())


def _is_paddle_on_host(tensor: Any) -> bool:
    """With a GPU, Paddle's loader delivers in pinned memory."""
    place = tensor.place
    return bool(tensor.is_dense() and not tensor.is_dist() and (place.is_cpu_place() or place.is_cuda_pinned_place()))
