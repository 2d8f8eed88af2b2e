"""torch, as the checks see it."""

from __future__ import annotations

import sys

from _firstfault_witness import stacks
from _firstfault_witness.training import hooks
from _firstfault_witness.training.framework import SAMPLE, Framework, stride_for

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

_PLAIN, _DISTRIBUTED, _UNKNOWN = range(3)
# Other hooks may be meant to let the copies drift, as in local SGD and gossip.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks")


class Torch(Framework):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._kinds = {torch.Tensor: _PLAIN, torch.nn.Parameter: _PLAIN}
        self._floats = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
        self._modes = getattr(torch._C, "_len_torch_dispatch_stack", int)
        self._transforms = getattr(torch._C, "_are_functorch_transforms_active", bool)

    def groups(self, optimizer: Any) -> list[list[Any]]:
        return [group["params"] for group in optimizer.param_groups]

    def rates(self, optimizer: Any) -> list[float | None]:
        rates = [group.get("lr") for group in optimizer.param_groups]
        return [rate if type(rate) is float else self._number(rate) for rate in rates]

    def _number(self, value: Any) -> float | None:
        on_host = type(value) is self._torch.Tensor and value.is_cpu and value.numel() == 1
        on_host = on_host and hooks.reads_tensors() and self.may_read()
        return float(value.item()) if on_host else float(value) if isinstance(value, (int, float)) else None

    def overflow(self, optimizer: Any) -> Any:
        return vars(optimizer).get("found_inf")

    def scale(self, scaler: Any) -> Any:
        return vars(scaler).get("_scale")

    def round_of(self, scaler: Any) -> object:
        return vars(scaler).get("_per_optimizer_states")

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        return vars(module).get("_modules", {}).items()  # type: ignore[no-any-return]

    def _kind(self, tensor: Any) -> int:
        """A subclass may run any code when it is touched, a collective included."""
        cls = type(tensor)
        if cls not in self._kinds:
            is_ours = cls.__module__.startswith("torch.distributed.")
            names = {"DTensor": _DISTRIBUTED, "FlatParameter": _PLAIN}
            self._kinds[cls] = names.get(cls.__name__, _UNKNOWN) if is_ours else _UNKNOWN
        return self._kinds[cls]

    def describe(self, parameter: Any) -> tuple[bool, int, int] | None:
        kind = self._kind(parameter)
        if kind == _UNKNOWN:
            return None
        local = parameter if kind == _PLAIN else parameter._local_tensor
        return parameter.requires_grad and parameter.is_leaf, local.numel(), local.dim()

    def is_scalar(self, tensor: Any) -> bool:
        if type(tensor) is self._torch.Tensor:
            return bool(tensor.numel() == 1)
        return (self.describe(tensor) or (0, 0))[1] == 1

    def number(self, tensor: Any) -> float | None:
        is_plain = type(tensor) is self._torch.Tensor and tensor.is_cpu and not tensor.ndim
        return tensor.item() if is_plain and tensor.dtype in self._floats and not self._modes() else None

    def is_sharded(self, parameter: Any) -> bool:
        return type(parameter) is not self._torch.nn.Parameter or "_fsdp_flattened" in vars(parameter)

    def accumulates_elsewhere(self, parameter: Any) -> bool:
        """FSDP does until it reduces the sum, Megatron does in `main_grad`, and a hook may."""
        hooked = getattr(parameter, "_post_accumulate_grad_hooks", None)
        return self.is_sharded(parameter) or "main_grad" in vars(parameter) or bool(hooked)

    def rounds_updates(self, optimizer: Any, parameter: Any) -> bool:
        """Optimizers from elsewhere may keep what is rounded off."""
        is_stock = type(optimizer).__module__.startswith("torch.optim.")
        return is_stock and parameter.dtype in (self._torch.bfloat16, self._torch.float16)

    def gradient(self, parameter: Any) -> Any:
        return parameter.grad if parameter.is_leaf and not self.threaded else None  # any other would print a warning

    def address(self, tensor: Any) -> int:
        local = self._local(tensor)
        return 0 if local is None else int(local.data_ptr())

    def on_gradient(self, parameter: Any, notice: Callable[[Any], None]) -> Callable[[], object] | None:
        """On the node that adds up its gradient: a hook on the parameter itself would be met by `torch.save`."""
        traced = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
        if traced or self.is_sharded(parameter) or not parameter.requires_grad:
            return None
        with self._torch.enable_grad():
            node = parameter.view_as(parameter).grad_fn.next_functions[0][0]
        return node.register_prehook(notice).remove  # type: ignore[no-any-return]

    def has_compiled(self) -> bool:
        return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))

    def world_size(self) -> int:
        distributed = self._torch.distributed
        return int(distributed.get_world_size()) if distributed.is_available() and distributed.is_initialized() else 1

    def members(self, module: Any) -> list[int] | None:
        names = [cls.__name__ for cls in type(module).__mro__]
        if "DistributedDataParallel" in names or "FullyShardedDataParallel" in names:
            groups = [vars(module).get("process_group")]
        elif "DeepSpeedEngine" in names:
            groups = [vars(module).get("data_parallel_group")]
        elif "FSDPModule" in names:
            state = module._get_fsdp_state()
            sharded = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
            meshes = [one.mesh_info for one in sharded[:1] if one is not None]
            groups = [
                getattr(mesh, name, None)
                for mesh in meshes
                for name in ("replicate_process_group", "shard_process_group")
            ]
        else:
            return None
        world = getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)
        known = getattr(world, "pg_group_ranks", {})
        return next((list(known[group]) for group in groups if len(known.get(group, ())) > 1), None)

    def pass_mark(self, wrapper: Any) -> object:
        """The nanoseconds at which each gradient was ready."""
        return hash(tuple(wrapper.reducer.get_backward_stats()))

    def broadcasts(self, wrapper: Any) -> int:
        return len({buffer.dtype for buffer in wrapper.modules_buffers}) if wrapper.will_sync_module_buffers() else 0

    def keeps_copies_equal(self, wrapper: Any) -> bool:
        """Under `Join`, a rank that has run out of data stops stepping."""
        known = vars(wrapper)
        if "_comm_hooks" not in known or known.get("_use_python_reducer") or wrapper._join_config.enable:
            return False
        homes = (str(getattr(hook, "__module__", "")) for hook, _ in known["_comm_hooks"])
        return all(home.startswith("torch.") and home.endswith(_AVERAGING_HOOKS) for home in homes)

    def is_exempt(self, wrapper: Any, name: str, parameter: Any) -> bool:
        ignored = wrapper.parameters_to_ignore
        return name in ignored or "." + name in ignored or type(parameter) is not self._torch.nn.Parameter

    def sync_is_off(self, wrapper: Any) -> bool:
        known = vars(wrapper)
        return not (known.get("require_backward_grad_sync", True) and known.get("require_forward_param_sync", True))

    def may_read(self) -> bool:
        torch = self._torch
        if self._modes() or self._transforms() or torch._C._get_tracing_state():
            return False
        return not (torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing())

    def _local(self, tensor: Any) -> Any:
        kind = self._kind(tensor)
        if kind == _DISTRIBUTED:
            tensor = tensor._local_tensor
            kind = self._kind(tensor)
        return tensor if kind == _PLAIN and tensor.layout is self._torch.strided and not tensor.is_nested else None

    def sample(self, tensor: Any) -> Any:
        tensor = self._local(tensor)
        if tensor is None or tensor.dtype not in self._floats or not (tensor.is_cpu or tensor.is_cuda):
            return None
        size = tensor.numel()
        try:  # it checks the bounds, so a parameter whose memory FSDP has freed is refused
            if size == 1 and self.on_host(tensor) and type(tensor) is self._torch.Tensor:  # the loss
                return [tensor.item()]
            view = tensor.detach().as_strided((min(size, SAMPLE),), (stride_for(size),))
        except RuntimeError as error:
            stacks.reraise_if_theirs(error)
            return None
        return None if not size else view.tolist() if self.on_host(view) else view

    def on_host(self, tensor: Any) -> bool:
        return bool(tensor.is_cpu)

    def place(self, view: Any) -> tuple[object, object]:
        return view.device, view.dtype

    def stream(self, device: Any) -> object:
        return self._torch.cuda.current_stream(device)

    def joined(self, views: list[Any]) -> Any:
        return self._torch.cat(views)

    def send_home(self, copies: list[Any], stream: Any) -> tuple[Any, Callable[[], bool]] | None:
        """torch takes pinned memory for such a copy from a cache of its own."""
        cuda = self._torch.cuda
        if cuda.current_stream(stream.device) != stream:
            # Only if need be: leaving this block makes a context on the current device, which may be an unused one.
            with cuda.stream(stream):
                return self.send_home(copies, stream)
        parcel, event = self.joined(copies).to("cpu", non_blocking=True), cuda.Event()
        event.record(stream)
        return parcel, event.query
