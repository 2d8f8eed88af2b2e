"""Paddle, as the checks see it."""

from __future__ import annotations

import sys

from _firstfault_witness.taps import PerObject
from _firstfault_witness.training.framework import SAMPLE, Framework, stride_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

_AT_ONCE = 64  # inputs of `concat`. It copies a longer list to the GPU from memory that is not pinned, which may wait
_SOT_CACHE = "paddle.jit.sot.opcode_translator.executor.executor_cache"


class _Memory:
    """Values where they lie, for NumPy. `Tensor.numpy` would copy all of the buffer that a tensor is a part of."""

    def __init__(self, address: int, kind: str, count: int, stride: int) -> None:
        layout = {"shape": (count,), "strides": (stride * int(kind[1]),), "typestr": "=" + kind}
        self.__array_interface__ = {"version": 3, "data": (address, True), **layout}


class Paddle(Framework):
    def __init__(self, paddle: Any, core: Any) -> None:
        self._paddle, self._core = paddle, core
        self._capturing = getattr(core, "is_cuda_graph_capturing", bool)
        self._formats = {paddle.float32: "f4", paddle.float64: "f8", paddle.float16: "f2", paddle.bool: "b1"}
        self._formats[paddle.bfloat16] = "u2"  # the upper half of a float32
        self._flags = core.globals()
        self.passes = PerObject()  # of each reducer

    def groups(self, optimizer: Any) -> list[list[Any]]:
        groups = optimizer._param_groups or []
        return [group["params"] for group in groups] if groups and isinstance(groups[0], dict) else [groups]

    def rates(self, optimizer: Any) -> list[float | None]:
        """A group's own rate is a factor."""
        rate, groups = optimizer._learning_rate, optimizer._param_groups or []
        rate = getattr(rate, "last_lr", rate)
        factors = (
            [group.get("learning_rate", 1.0) for group in groups] if groups and isinstance(groups[0], dict) else [1.0]
        )
        return [
            float(rate * one) if isinstance(rate, (int, float)) and isinstance(one, (int, float)) else None
            for one in factors
        ]

    def overflow(self, optimizer: Any) -> Any:
        flag = getattr(optimizer, "_auxiliary_vars", {}).get("found_inf")
        return flag if isinstance(flag, self._paddle.Tensor) else None

    def scale(self, scaler: Any) -> Any:
        return scaler._scale if vars(scaler).get("_enable") else None

    def round_of(self, scaler: Any) -> object:
        return None  # it calls the optimizer even for a step that is to be skipped

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return vars(module).get("_sub_layers", {}).items()  # type: ignore[no-any-return]

    def _is_plain(self, tensor: Any) -> bool:
        return isinstance(tensor, self._paddle.Tensor) and tensor.is_dense() and tensor._is_initialized()

    def describe(self, parameter: Any) -> tuple[bool, int, int] | None:
        if not self._is_plain(parameter):
            return None
        frozen = parameter.stop_gradient or getattr(parameter, "optimize_attr", {}).get("learning_rate") == 0
        return not frozen, parameter._numel(), parameter.ndim

    def is_scalar(self, tensor: Any) -> bool:
        return self._is_plain(tensor) and tensor._numel() == 1

    def number(self, tensor: Any) -> float | None:
        """Straight from memory, since `item` is a long way round."""
        is_plain = type(tensor) is self._paddle.Tensor and tensor.is_dense() and tensor._is_initialized()
        if is_plain and not tensor.ndim and self._formats.get(tensor.dtype) == "f4" and self.on_host(tensor):
            return float(sys.modules["ctypes"].c_float.from_address(tensor.data_ptr()).value)
        return None

    def is_sharded(self, parameter: Any) -> bool:
        return bool(getattr(parameter, "is_distributed", False))

    def rounds_updates(self, optimizer: Any, parameter: Any) -> bool:
        is_half = parameter.dtype in (self._paddle.bfloat16, self._paddle.float16)
        return is_half and not getattr(optimizer, "_multi_precision", False)

    def gradient(self, parameter: Any) -> Any:
        main = vars(parameter).get("main_grad") if hasattr(parameter, "__dict__") else None
        return None if self.threaded else parameter._grad_ivar() if main is None else main

    def address(self, tensor: Any) -> int:
        return int(tensor.data_ptr()) if self._is_plain(tensor) else 0

    def on_gradient(self, parameter: Any, notice: Callable[[Any], None]) -> Callable[[], object] | None:
        return parameter.register_hook(lambda gradient: notice([gradient])).remove  # type: ignore[no-any-return]

    def has_compiled(self) -> bool:
        cache = getattr(sys.modules.get(_SOT_CACHE), "OpcodeExecutorCache", None)
        return cache is not None and bool(cache().cache)

    def world_size(self) -> int:
        distributed = self._paddle.distributed
        return int(distributed.get_world_size()) if distributed.is_initialized() else 1

    def members(self, module: Any) -> list[int] | None:
        if isinstance(module, self._paddle.DataParallel):
            group = vars(module).get("group")
        else:  # fleet's wrappers for tensor and pipeline parallelism
            hybrid = vars(module).get("_hcg")
            group = None if hybrid is None else hybrid.get_data_parallel_group()
        return None if group is None else [int(rank) for rank in group.ranks]

    def pass_mark(self, wrapper: Any) -> object:
        return self.passes.get(wrapper).get("count")

    def broadcasts(self, wrapper: Any) -> int:
        return 0

    def keeps_copies_equal(self, wrapper: Any) -> bool:
        return True

    def is_exempt(self, wrapper: Any, name: str, parameter: Any) -> bool:
        return bool(getattr(parameter, "no_sync", False))

    def sync_is_off(self, wrapper: Any) -> bool:
        return not vars(wrapper).get("grad_need_sync", True)

    def may_read(self) -> bool:
        return bool(self._paddle.in_dynamic_mode()) and not self._capturing()

    def sample(self, tensor: Any) -> Any:
        kind = self._formats.get(tensor.dtype) if self._is_plain(tensor) and tensor.is_contiguous() else None
        size = kind and tensor._numel()
        if not kind or not size:
            return None
        stride = stride_for(size)
        if self.on_host(tensor):
            loss = self.number(tensor)
            if loss is not None:
                return [loss]
            values = sys.modules["numpy"].asarray(_Memory(tensor.data_ptr(), kind, min(size, SAMPLE), stride))
            return ((values.astype("u4") << 16).view("f4") if kind == "u2" else values).tolist()
        if not self._has_views(tensor):
            return None
        return self._uncast(lambda: tensor.detach().reshape([-1])[: SAMPLE * stride : stride])

    def _has_views(self, tensor: Any) -> bool:
        """Without them, or on another card than the current one, taking a sample would copy the whole tensor."""
        return bool(
            self.on_current_gpu(tensor)
            and "FLAGS_use_stride_kernel" in self._flags
            and self._flags["FLAGS_use_stride_kernel"]
        )

    def _uncast(self, operation: Callable[[], Any]) -> Any:
        """Under `auto_cast`, any operator may first copy its whole input to 16 bits."""
        tracer = self._paddle.framework._dygraph_tracer()
        level, tracer._amp_level = tracer._amp_level, self._core.AmpLevel.O0
        try:
            return operation()
        finally:
            tracer._amp_level = level

    def on_current_gpu(self, tensor: Any) -> bool:
        place = tensor.place
        return bool(place.is_gpu_place() and place._equals(self._paddle.framework._current_expected_place_()))

    def on_host(self, tensor: Any) -> bool:
        return bool(tensor.place.is_cpu_place())

    def place(self, view: Any) -> tuple[object, object]:
        return None, view.dtype  # only the current card is read

    def stream(self, device: Any) -> object:
        stream = self._paddle.device.current_stream()
        return str(stream.device), stream.stream_base.cuda_stream

    def joined(self, views: list[Any]) -> Any:
        if len(views) > _AT_ONCE:
            return self.joined([self.joined(views[at : at + _AT_ONCE]) for at in range(0, len(views), _AT_ONCE)])
        return self._uncast(lambda: self._paddle._C_ops.concat(views, 0))

    def send_home(self, copies: list[Any], stream: Any) -> tuple[Any, Callable[[], bool]] | None:
        """Paddle's streams can be destroyed, so we never go back to one that the script has left."""
        if stream != self.stream(None):
            return None
        paddle, whole = self._paddle, self.joined(copies)
        whole = whole.astype(paddle.float32) if whole.dtype == paddle.bfloat16 else whole
        parcel, event = whole._copy_to(paddle.CUDAPinnedPlace(), False), paddle.device.Event()
        event.record()
        return parcel, event.query
