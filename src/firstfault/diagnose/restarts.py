"""What the attempts of one job say together: whether another is worth starting, and whether one machine is to blame."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from firstfault.diagnose.scene import Scene
from firstfault.diagnose.wording import without_subject
from firstfault.events.checkpoints import Saved, TrainingState
from firstfault.events.job import Launched, RankStarted
from firstfault.events.logged import Progress, Setting
from firstfault.events.stall import Snapshot
from firstfault.events.training import Steps
from firstfault.language import Lang, tr
from firstfault.patterns import lazy
from firstfault.verdict import Cause

_BRIEF = 300.0  # a silent attempt that ran for longer may well have saved a checkpoint
_EPOCH = lazy(r"epoch\W{0,3}(\d+)", re.I)
_OF_THE_GPU = ("gpu-hardware", "gpu-error")
_OF_THE_MACHINE = (*_OF_THE_GPU, "network", "hang", "native-crash", "killed", "unknown")


class Failure(Struct, frozen=True):
    """One failed attempt."""

    cause: Cause | None
    scene: Scene
    deterministic: bool = False  # by the catalogue


def is_futile(earlier: Failure, later: Failure) -> bool:
    """The same deterministic fault, at the same point of training. Any doubt is a reason to restart."""
    first, second = earlier.cause, later.cause
    if not (first and second and later.deterministic and second.confidence == "confirmed"):
        return False
    # Which ranks meet a bug before the job is stopped is chance.
    if (first.id, first.location, without_subject(first)) != (second.id, second.location, without_subject(second)):
        return False
    reached = _counters(earlier.scene), _counters(later.scene)
    if reached[0] != reached[1] or _steps(earlier.scene) != _steps(later.scene):
        return False
    # Steps count from 1 in each attempt, and so may the script's own counter: the weights tell where they began.
    began = _first_weights(earlier.scene), _first_weights(later.scene)
    if began[0] and began[0] == began[1]:
        return _last_save(later.scene) in ((), _last_save(earlier.scene))
    if _last_save(earlier.scene) or _last_save(later.scene):
        return False
    if any(reached):
        return True
    if _steps(later.scene):  # it may have resumed from a checkpoint that we did not see
        return False
    return _lasted(later.scene) < _BRIEF and _collectives(later.scene) <= _collectives(earlier.scene)


def repeat_offender(failures: Sequence[Failure], lang: Lang) -> list[str]:
    """A note if most of the first faults, and at least two, came from one GPU or one node."""
    causes = [(failure.cause, failure.scene) for failure in failures if failure.cause and failure.cause.host]
    gpus = Counter((cause.host, _gpu(cause, scene)) for cause, scene in causes if cause.family in _OF_THE_GPU)
    nodes = Counter(cause.host for cause, scene in causes if cause.family in _OF_THE_MACHINE and _nodes(scene) > 1)
    tags = {tag for failure in failures for setting in failure.scene.of(Setting) for tag in setting.tags}
    for (host, gpu), count in gpus.most_common(1):
        if gpu is not None and count > max(1, len(failures) // 2):
            en = f"GPU {gpu} on {host} was the first fault {count} times: leave it out of CUDA_VISIBLE_DEVICES"
            zh = f"{host} 的 GPU {gpu} 已 {count} 次最先出错：请把它从 CUDA_VISIBLE_DEVICES 中去掉"
            return [tr(lang, en, zh) + _exclusion(host or "", tags, lang)]
    for host, count in nodes.most_common(1):
        if count > max(1, len(failures) // 2):
            en = f"{host} was the first fault {count} times: run `firstfault check` there"
            zh = f"{host} 已 {count} 次最先出错：请在该节点上运行 `firstfault check`"
            return [tr(lang, en, zh) + _exclusion(host or "", tags, lang)]
    return []


def _counters(scene: Scene) -> tuple[object, ...]:
    last = {progress.rank: progress for progress in scene.of(Progress)}
    return max(((_EPOCH.findall(progress.text), progress.step or 0) for progress in last.values()), default=())


def _steps(scene: Scene) -> int:
    return max((clock.count for clock in scene.of(Steps)), default=0)


def _first_weights(scene: Scene) -> list[tuple[int, ...]]:
    """What the first rank's optimizers began from, or were restored to."""
    states = [state for state in scene.of(TrainingState) if state.after != "save"]
    first = min((state.rank or 0 for state in states), default=0)
    return [state.digests for state in states if (state.rank or 0) == first]


def _last_save(scene: Scene) -> tuple[object, ...]:
    return max(((save.step, save.path) for save in scene.of(Saved) if save.step), default=())


def _lasted(scene: Scene) -> float:
    times = [event.time for event in scene.events if event.time]
    began = [launched.time for launched in scene.of(Launched) if launched.time]
    return max(times) - min(began) if began else float("inf")


def _collectives(scene: Scene) -> int:
    processes = (process for snapshot in scene.of(Snapshot) for process in snapshot.processes)
    return max((group.completed for process in processes for group in process.groups), default=0)


def _nodes(scene: Scene) -> int:
    return max((launched.nodes for launched in scene.of(Launched)), default=1)


def _gpu(cause: Cause, scene: Scene) -> str | None:
    """By the custom that local rank N uses the Nth visible GPU."""
    local = next((started.local_rank for started in scene.of(RankStarted) if started.rank == cause.rank), None)
    for launched in scene.of(Launched):
        if local is not None and launched.host == cause.host:
            visible = launched.environment.get("CUDA_VISIBLE_DEVICES", "").split(",")
            return visible[local] if local < len(visible) and visible[local] else str(local)
    return None


def _exclusion(host: str, tags: set[str], lang: Lang) -> str:
    if "slurm" in tags and re.fullmatch(r"[\w.-]+", host):
        command = f"sbatch --exclude={host.partition('.')[0]} ..."
    elif "kubernetes" in tags and re.fullmatch(r"[\w.-]+", host):
        command = f"kubectl cordon $(kubectl get pod {host} -o jsonpath={{.spec.nodeName}})"
    else:
        return tr(lang, ", or run without that node.", "，或换掉这个节点。")
    return tr(lang, f", or exclude the node with `{command}`.", f"，或用 `{command}` 排除该节点。")
