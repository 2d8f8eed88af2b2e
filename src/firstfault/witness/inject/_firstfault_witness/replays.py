"""Counts the replays of CUDA graphs. Their collectives are not recorded, and their loop may never leave one line."""

from __future__ import annotations

from _firstfault_witness.taps import OnLookup, PerObject, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

count = 0
captured = False  # whether a capture has ever begun
_capture: list[Callable[[], object]] | None = None  # what to do at each replay of the graph that is being captured
_graphs = PerObject()


def watch() -> None:
    when_imported("torch.cuda.graphs", _watch_graphs)
    when_imported("paddle.device.cuda.graphs", _watch_graphs)


def _watch_graphs(module: Any) -> None:
    graph: Any = getattr(module, "CUDAGraph", None)
    if hasattr(graph, "replay"):
        OnLookup(graph, "replay", _replayed)
    if hasattr(graph, "capture_begin") and hasattr(graph, "capture_end"):
        OnLookup(graph, "capture_begin", _capturing)
        OnLookup(graph, "capture_end", _capture_ends)


def is_capturing() -> bool:
    """On any thread."""
    return _capture is not None


def put_off(action: Callable[[], object]) -> bool:
    """During a capture, keep the action for each replay, since only then is the work done. Returns whether it was."""
    if _capture is not None:
        _capture.append(action)
    return _capture is not None


def _capturing(graph: object) -> None:
    global captured, _capture
    captured, _capture = True, []
    _graphs.setdefault(graph)["actions"] = _capture


def _capture_ends(_: object) -> None:
    global _capture
    _capture = None


def _replayed(graph: object) -> None:
    global count
    count += 1
    for action in _graphs.get(graph).get("actions", ()):
        action()
