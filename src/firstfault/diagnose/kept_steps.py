"""Which of a run's steps its result rests on. Each restart is traced back to the checkpoint that it began from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Literal

from msgspec import Struct

from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.lineage import Lineage
from firstfault.events.checkpoints import Loaded, Restored, Saved, TrainingState
from firstfault.events.job import Ended, Stopping
from firstfault.events.machine import CutOff
from firstfault.events.training import Finding, Steps

_Point = tuple[int, int]  # an attempt's place in its chain, and a count of its steps
_LOOK_BACK = 16  # attempts in which a restart's checkpoint is sought, so that a thousand restarts stay cheap


class Kept(Struct, frozen=True):
    """An attempt's first steps. Its later ones were lost."""

    steps: int = 0
    surely: bool = True


def kept_steps(scenes: Sequence[Scene]) -> Iterator[Kept]:
    """For each attempt. Under `watch`, one that follows a success is a job of its own."""
    begins = 0
    for ends, scene in enumerate(scenes, 1):
        if ends == len(scenes) or not was_cut_short(scene):
            yield from _traced(scenes[begins:ends])
            begins = ends


def was_cut_short(scene: Scene) -> bool:
    ends = scene.of(Ended)
    return bool(scene.of(CutOff)) or (not all(ended.ok for ended in ends) if ends else bool(scene.of(Stopping)))


def step_count(scene: Scene) -> int:
    return max((clock.count for clock in scene.of(Steps)), default=0)


def _traced(chain: Sequence[Scene]) -> list[Kept]:
    kept, surely = [Kept()] * len(chain), True
    trained = [at for at, scene in enumerate(chain) if step_count(scene)]
    saves = any(map(_saves, chain))

    def last_save(at: int) -> _Point:
        """A job in which no save was seen may have a way of its own to save."""
        return at, max((save.step for save in _saves(chain[at])), default=0) if saves else step_count(chain[at])

    if not trained:
        return kept
    at, steps = trained[-1], step_count(chain[trained[-1]])
    if was_cut_short(chain[at]):
        (at, steps), surely = last_save(at), saves
    while True:
        kept[at] = Kept(steps, surely)
        earlier = [before for before in trained if before < at]
        origin = _origin(chain[: at + 1], earlier[-_LOOK_BACK:]) if earlier else "scratch"
        if origin == "scratch":
            return kept
        (at, steps), surely = (last_save(earlier[-1]), False) if origin == "unknown" else (origin, surely)


def _origin(chain: Sequence[Scene], recent: Sequence[int]) -> _Point | Literal["scratch", "unknown"]:
    """Where the last of these attempts began. `recent` are the places of the latest others that trained."""
    *earlier, restart = chain
    if any(finding.id == "resume.from-scratch" for finding in restart.of(Finding)):
        return "scratch"
    began = {mark for mark, _ in _states(restart, "start")}
    first = next((states for scene in earlier if (states := _states(scene, "start"))), [])
    as_at_first = any(mark in began for mark, _ in first)
    saves = [((at, save.step), save) for at in recent for save in _saves(chain[at])]
    saved = [(mark, (at, step)) for at in recent for mark, step in _states(chain[at], "save")]
    by_weights = [point for mark, point in saved if mark in began]
    if as_at_first and saved and not by_weights:  # whatever it has read, it does not train that
        return "scratch"
    read = {loaded.path for loaded in restart.of(Loaded) if loaded.path}
    by_path = [point for point, save in saves if any(_overlap(save.path, path) for path in read)]
    if by_path or by_weights:
        return max(by_path or by_weights)
    if as_at_first or (saves and not restart.of(Loaded) and not restart.of(Restored)):
        return "scratch"
    return "scratch" if _is_drawn_anew(chain[recent[-1]], restart) else "unknown"


def _is_drawn_anew(before: Scene, restart: Scene) -> bool:
    """As the weights of a script without a seed are: nothing is restored, and they are unlike any that it had."""
    states = restart.of(TrainingState)
    lineage = Lineage(min((state.rank or 0 for state in states), default=0))
    lineage.add_attempt(before.events)
    matches = [lineage.match(state, restart.events) for state in states if state.rank == lineage.rank]
    return bool(matches) and not restart.of(Restored) and all(match and match.point.is_root for match in matches)


def _saves(scene: Scene) -> list[Saved]:
    return [save for save in scene.of(Saved) if save.path]


def _states(scene: Scene, after: str) -> list[tuple[object, int]]:
    """What tells one set of weights from another, and the step at which the job had them."""
    states = (state for state in scene.of(TrainingState) if state.after == after and state.digests)
    return [((state.layout, state.digests), state.step) for state in states]


def _overlap(one: str, other: str) -> bool:
    """The same file, or a folder and a file in it."""
    one, other = f"{one.rstrip('/')}/", f"{other.rstrip('/')}/"
    return one.startswith(other) or other.startswith(one)
