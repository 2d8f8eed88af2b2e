"""The little that we read from the tensors and modules of either framework."""

from __future__ import annotations

from _firstfault_witness import stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterable, Mapping

TABLES = ("embedding", "embedding_bag")
LOSSES = ("cross_entropy", "nll_loss", "softmax_with_cross_entropy")

# The methods through which a module is called.
_CALLS = {
    ("torch.nn.modules.module", "_call_impl"),
    ("paddle.nn.layer.layers", "__call__"),
    ("paddle.fluid.dygraph.layers", "__call__"),
}
_WRAPPERS = ("DistributedDataParallel", "DataParallel", "OptimizedModule")


def is_plain(value: Any) -> bool:
    """A tensor that holds its own numbers. Reading a sharded one would start a collective."""
    kind = type(value)
    return (
        kind.__name__ in ("Tensor", "Parameter", "EagerParamBase")
        and kind.__module__.partition(".")[0] in ("torch", "paddle")
        and not getattr(value, "is_meta", False)
        and not (hasattr(kind, "is_dist") and value.is_dist())
    )


def on_cpu(tensor: Any) -> bool:
    return bool(tensor.place.is_cpu_place() if hasattr(tensor, "place") else tensor.device.type == "cpu")


def bad_index(function: str, arguments: Mapping[str, Any], *, gpu: bool) -> tuple[int, int] | None:
    """The index that lies furthest outside the table or the classes of this call, and their number."""
    if function in TABLES:
        indices, size = _first(arguments, "x", "input"), arguments["weight"].shape[0]
        ignored = None if "x" not in arguments else arguments.get("padding_idx")  # Paddle does not look that one up
    else:
        indices, scores = _first(arguments, "target", "label"), _first(arguments, "input", "logits")
        size = scores.shape[arguments.get("axis", 1 if len(scores.shape) > 1 else 0)]
        ignored = arguments.get("ignore_index")
    if not is_plain(indices) or "int" not in str(indices.dtype).lower() or not (gpu or on_cpu(indices)):
        return None
    if 0 in indices.shape or arguments.get("soft_label"):
        return None
    if ignored is not None:
        indices = indices - indices * _like(indices == ignored, indices)
    low, high = int(indices.min()), int(indices.max())
    return (high, int(size)) if high >= size else (low, int(size)) if low < 0 else None


def modules_of(frames: Iterable[FrameType]) -> list[Any]:
    """The modules that these frames are calling, outermost first."""
    return [frame.f_locals["self"] for frame in frames if stacks.name_of(frame) in _CALLS]


def module_name(modules: list[Any]) -> str:
    """The innermost of these as the model names it, `encoder.tokens (Embedding)`, or else its class."""
    module = modules[-1]
    for root in modules[:-1]:
        if type(root).__name__ not in _WRAPPERS:
            named = root.named_modules() if hasattr(root, "_modules") else root.named_sublayers()
            for name, candidate in named:
                if candidate is module:
                    return f"{name} ({type(module).__name__})"
    return type(module).__name__


def _first(arguments: Mapping[str, Any], *names: str) -> Any:
    return next(arguments[name] for name in names if name in arguments)


def _like(mask: Any, tensor: Any) -> Any:
    return mask.astype(tensor.dtype) if hasattr(mask, "astype") else mask.to(tensor.dtype)
