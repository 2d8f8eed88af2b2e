"""What the checks need of torch and of Paddle. No method waits for a device."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

SAMPLE = 32  # values of a tensor, evenly spaced


def stride_for(size: int) -> int:
    """Odd, so that the sample of a matrix does not keep to one column."""
    return 1 if size <= SAMPLE else (size // SAMPLE - 1) | 1


class Framework:
    # Backward passes have begun on several threads. A gradient may then be replaced while we take it, which crashes.
    threaded = False

    # Optimizers and loss scalers.

    def groups(self, optimizer: Any) -> list[list[Any]]:
        """The parameters of each group. The lists are the optimizer's own."""
        raise NotImplementedError

    def parameters(self, optimizer: Any) -> list[Any]:
        return [parameter for group in self.groups(optimizer) for parameter in group]

    def rates(self, optimizer: Any) -> list[float | None]:
        """Of each group; None where there is none, or it is kept on a device."""
        raise NotImplementedError

    def overflow(self, optimizer: Any) -> Any:
        """The tensor by which a loss scaler tells the optimizer to skip this step, if it does."""
        raise NotImplementedError

    def scale(self, scaler: Any) -> Any:
        """A tensor, or None if the scaler is not in use."""
        raise NotImplementedError

    def round_of(self, scaler: Any) -> object:
        """An object that each `update` replaces."""
        raise NotImplementedError

    # Modules and their parameters.

    def children(self, module: Any) -> Iterable[tuple[str, Any]]:
        raise NotImplementedError

    def describe(self, parameter: Any) -> tuple[bool, int, int] | None:
        """Whether it is meant to learn, its size and its number of dimensions. None for a kind that we do not know."""
        raise NotImplementedError

    def is_scalar(self, tensor: Any) -> bool:
        """Whether it is of a kind that we know, and holds one number."""
        raise NotImplementedError

    def number(self, tensor: Any) -> float | None:
        """Of a plain loss in host memory, with as few calls as can be. It does not raise."""
        raise NotImplementedError

    def is_sharded(self, parameter: Any) -> bool:
        raise NotImplementedError

    def accumulates_elsewhere(self, parameter: Any) -> bool:
        """Whether `gradient` may find nothing between two backward passes, although their sum is kept."""
        return False

    def rounds_updates(self, optimizer: Any, parameter: Any) -> bool:
        """Whether it is stepped in 16 bits, with no master copy."""
        raise NotImplementedError

    def gradient(self, parameter: Any) -> Any:
        """None once training is `threaded`. That is tested with no call after it, at which threads could switch."""
        raise NotImplementedError

    def address(self, tensor: Any) -> int:
        raise NotImplementedError

    def on_gradient(self, parameter: Any, notice: Callable[[Any], None]) -> Callable[[], object] | None:
        """Give `notice` a list of this rank's own gradient, before any averaging. Returns what undoes that."""
        raise NotImplementedError

    def has_compiled(self) -> bool:
        """Whether any model's code has been traced, so that a change to its class could have it traced again."""
        raise NotImplementedError

    # Data parallelism.

    def world_size(self) -> int:
        raise NotImplementedError

    def members(self, module: Any) -> list[int] | None:
        """The global ranks with which this module averages its gradients, if it does."""
        raise NotImplementedError

    def pass_mark(self, wrapper: Any) -> object:
        """Changes with each pass whose gradients the wrapper averages."""
        raise NotImplementedError

    def broadcasts(self, wrapper: Any) -> int:
        """The collectives with which it copies rank 0's buffers in a forward pass."""
        raise NotImplementedError

    def keeps_copies_equal(self, wrapper: Any) -> bool:
        raise NotImplementedError

    def is_exempt(self, wrapper: Any, name: str, parameter: Any) -> bool:
        """Whether the wrapper was told to leave this parameter to each rank."""
        raise NotImplementedError

    def sync_is_off(self, wrapper: Any) -> bool:
        """Whether the backward pass that now begins is under `no_sync`."""
        raise NotImplementedError

    # Reading values.

    def may_read(self) -> bool:
        """Not while operations are traced, counted or captured in a graph."""
        raise NotImplementedError

    def sample(self, tensor: Any) -> Any:
        """A list of floats if it is in host memory; a flat view if it is on a GPU; None if it cannot be read."""
        raise NotImplementedError

    def place(self, view: Any) -> tuple[object, object]:
        """Its device and its type of number."""
        raise NotImplementedError

    def stream(self, device: Any) -> object:
        """The current one of that device. Equal to any other for the same stream."""
        raise NotImplementedError

    def joined(self, views: list[Any]) -> Any:
        """A copy of views with one place, end to end."""
        raise NotImplementedError

    def send_home(self, copies: list[Any], stream: Any) -> tuple[Any, Callable[[], bool]] | None:
        """In the stream that made them, queue one copy of them all to pinned memory, if that stream can be reached.

        Returns the copy, and a function that says whether it has arrived.
        """
        raise NotImplementedError
