"""The events of runs whose times are known exactly."""

from firstfault.events.checkpoints import Loaded, Saved, TrainingState
from firstfault.events.failure import Exited
from firstfault.events.job import Ended, Launched, RankStarted, Stopping
from firstfault.events.training import Steps

EPOCH = 1_800_000_000.0
STARTUP, SHUTDOWN = 10.0, 5.0


def attempt(number=0, start=0.0, *, steps=100, ranks=1, end="ok", loader=0.0, loss=None, saves=(), reads=(), **clock):
    """It starts up for 10 s, makes steps of 1 s with `loader` seconds before each but the first, and ends 5 s later.

    `end` is `ok`, `killed` or None. `saves` are a step and a path each. `loss` takes a step and a rank.
    """
    start += EPOCH
    began, common = start + STARTUP + 1, {"attempt": number, "host": "node-a"}
    spent = {"loader": loader * (steps - 1), **clock.pop("spent", {})}
    within = sum(spent.values()) - sum(clock.get("unfinished", {}).values()) + clock.get("paused", 0)
    latest, points = began + steps - 1 + within, range(1, steps + 1)
    events = [Launched(mode="run", command=("train.py",), cwd="/job", world_size=ranks, time=start, **common)]
    for rank in range(ranks):
        curves = {
            "seconds": tuple((step, 1 + loader) for step in points[1:]),
            "loader_waits": tuple((step, loader) for step in points[1:]),
            "losses": tuple((step, value) for step in points if loss and (value := loss(step, rank)) is not None),
            "rates": tuple((step, 3e-4 * min(1, step / 20)) for step in points),
        }
        totals = {"count": steps, "began": began, "latest": latest, "spent": spent}
        events.append(RankStarted(rank=rank, pid=100 + rank, time=start, **common))
        events += [Steps(rank=rank, pid=100 + rank, time=latest, **totals, **curves | clock, **common)] * bool(steps)
    events += [Loaded(rank=0, path=path, weights=True, time=start + 5, **common) for path in reads]
    events += [Saved(rank=0, step=step, path=path, weights=True, time=began + step, **common) for step, path in saves]
    if end == "killed":
        events.append(Exited(rank=ranks - 1, pid=99 + ranks, code=-9, time=latest, **common))
        events.append(Stopping(reason="rank-failed", time=latest, **common))
    return [*events, Ended(ok=end == "ok", time=latest + SHUTDOWN, **common)] if end else events


def weights(number, digest, after="start", step=0):
    return TrainingState(attempt=number, rank=0, host="node-a", after=after, step=step, layout=1, digests=(digest,))
