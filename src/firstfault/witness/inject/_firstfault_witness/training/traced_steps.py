"""An optimizer's step under torch.compile, which traces our hooks along with it.

Most of torch's own optimizers break the graph, so there the hooks may run as plain Python. In any other they would add
a break, and fail under `fullgraph`. There the compiled code only sets a flag. The clock reads it at the next batch or
backward pass, and the checks do not see that optimizer.
"""

from __future__ import annotations

from _firstfault_witness.training import clock, hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class TracedSteps:
    def __init__(self, torch: Any) -> None:
        compiler = getattr(torch, "compiler", None)
        self._is_traced = getattr(compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
        self._breaking = tuple([kind for kind in vars(torch.optim).values() if _breaks_graph(kind)])
        self._stepped = self._lulled = False
        self._steps = 0  # on the clock, when the flag was last read
        for moment in (clock.before_backward, clock.at_request, clock.at_exit):
            moment.add(self._catch_up, can_wait=True)

    def hook(self, action: Callable[..., object], ends: bool) -> Callable[..., None]:
        plain, is_traced, breaking = hooks.outside_compiler(action), self._is_traced, self._breaking

        def hook(optimizer: Any, arguments: Any, keywords: Any) -> None:
            if not is_traced():
                if not ends:
                    self._lulled = clock.begins_in_lull(optimizer)
                if not self._lulled:
                    plain(optimizer, arguments, keywords)
                elif ends:
                    self._lulled = False
                    clock.ends_in_lull()
            elif type(optimizer) in breaking:
                plain(optimizer, arguments, keywords)
            elif ends:
                self._stepped = True  # a count would be guarded, and compiled anew for each value

        return hook

    def _catch_up(self, *_: object) -> None:
        if self._stepped:
            self._stepped = False
            if clock.state.steps == self._steps:  # or else another optimizer has ended this step
                clock.tick()
        self._steps = clock.state.steps


def _breaks_graph(kind: Any) -> bool:
    step = getattr(kind, "step", None) if isinstance(kind, type) else None
    return "graph_break" in getattr(getattr(step, "__code__", None), "co_names", ())
