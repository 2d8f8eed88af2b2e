"""How fast jobs start, fail and restart under firstfault, and what it costs them, beside the stock launchers.

    python benchmarks/launch.py [--rounds 5] [--only start first ...]

Each time is the median of its rounds, in which the launchers take turns. Exits 1 if a figure misses its target.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

Command = Sequence[str]

BIN = Path(sys.executable).parent
RUN, PADDLE = (str(BIN / "firstfault"), "run"), (str(BIN / "firstfault"), "paddle")
PRELOAD = (*RUN, "--preload=torch")
TORCHRUN, PADDLE_LAUNCH = (str(BIN / "torchrun"),), (sys.executable, "-m", "paddle.distributed.launch")
# An installed package has its bytecode, so a checkout may keep its own.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo"}
RECOVERING = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # without it, torchrun's restarts fail

MARK = """\
import os, sys, time
def mark(name):
    open(name, "a").write(f"{time.time()}\\n")
"""
JOIN = {
    "torch": "import torch as fw, torch.distributed as dist\ndist.init_process_group('gloo')\n",
    "paddle": "import paddle as fw, paddle.distributed as dist\ndist.init_parallel_env()\n",
}
REDUCE = "dist.all_reduce(fw.ones([4]))\n"
FAULT = """\
if dist.get_rank() == 1:
    mark("fault")
    raise KeyError("weight")
"""
DEATH = """\
if os.path.exists("fault"):
    mark("again")
else:
    dist.barrier()
    if dist.get_rank() == 1:
        time.sleep(1)
        mark("fault")
        os.kill(os.getpid(), 9)
    dist.barrier()
"""
TRAINING = """\
weights = fw.randn(256, 256)
while not os.path.exists("stop"):
    for _ in range(10):
        weights = (weights @ weights).tanh()
    dist.all_reduce(weights)
    if dist.get_rank() == 0:
        print("step", time.time())
        mark("step")
os._exit(0)
"""
FLOOD = """\
mark("began")
for step in range(100_000):
    print("step", step, "loss 0.123456 lr 0.0003 grad norm 1.234 tokens/s 123456")
"""


@dataclass(frozen=True)
class Figure:
    name: str
    ours: float
    peer: float | None
    unit: str
    most: float | None = None
    most_ratio: float | None = None

    @property
    def met(self) -> bool:
        within = self.most is None or self.ours <= self.most
        return within and (self.most_ratio is None or self.ours <= self.most_ratio * (self.peer or 0))

    def row(self) -> str:
        peer = f"{self.peer:8.3f} {self.ours / self.peer:6.2f}" if self.peer else " " * 15
        target = f"{self.most_ratio} x" if self.most_ratio else f"{self.most} {self.unit}" if self.most else ""
        outcome = "" if not target else "met" if self.met else "MISSED"
        return f"{self.name:52} {self.unit:3} {self.ours:8.3f} {peer}  {target:8} {outcome}"


class Job:
    def __init__(self, folder: Path, command: Command, env: dict[str, str]) -> None:
        self.folder = folder
        self.began = time.time()
        self.process = subprocess.Popen(
            command, cwd=folder, env=ENVIRONMENT | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        self.reader = subprocess.Popen(["cat"], stdin=self.process.stdout, stdout=subprocess.DEVNULL)

    def wait(self) -> float:
        """The time at which it ended."""
        self.process.wait()
        self.reader.wait()
        return time.time()

    def marks(self, name: str) -> list[float]:
        return list(map(float, (self.folder / name).read_text().split()))


@contextlib.contextmanager
def started(
    launcher: Command, ranks: int, script: str, env: dict[str, str] | None = None, name: str = "train.py"
) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text((MARK if name.endswith(".py") else "#!/bin/sh\n") + script)
        Path(folder, name).chmod(0o700)
        job = Job(Path(folder), [*launcher, f"--nproc_per_node={ranks}", name], env or {})
        try:
            yield job
        finally:
            Path(folder, "stop").touch()
            job.wait()


def medians(rounds: int, measure: Callable[[Command], float], *launchers: Command) -> list[float]:
    taken = [[measure(launcher) for launcher in launchers] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*taken, strict=True)]


def measure_start(rounds: int) -> Iterator[Figure]:
    def until_started(launcher: Command) -> float:
        with started(launcher, 1, "date +%s.%N >began", name="./train.sh") as job:
            job.wait()
            return job.marks("began")[0] - job.began

    ours, theirs, ours_paddle, paddle = medians(
        rounds, until_started, (*RUN, "--no-python"), (*TORCHRUN, "--no-python"), PADDLE, PADDLE_LAUNCH
    )
    yield Figure("our start to the worker's", ours, theirs, "s", most=0.1)
    yield Figure("the same, Paddle", ours_paddle, paddle, "s", most=0.1)


def measure_first(rounds: int) -> Iterator[Figure]:
    def until_reduced(launcher: Command) -> float:
        framework = "paddle" if launcher in (PADDLE, PADDLE_LAUNCH) else "torch"
        with started(launcher, 4, JOIN[framework] + REDUCE + "mark('reduced')") as job:
            job.wait()
            return max(job.marks("reduced")) - job.began

    ours, forked, theirs = medians(rounds, until_reduced, RUN, PRELOAD, TORCHRUN)
    yield Figure("first collective, 4 ranks", ours, theirs, "s", most_ratio=0.85)
    yield Figure("the same with --preload torch", forked, theirs, "s", most_ratio=0.45)
    yield Figure("the same, Paddle", *medians(rounds, until_reduced, PADDLE, PADDLE_LAUNCH), "s")


def measure_verdict(rounds: int) -> Iterator[Figure]:
    def until_told(launcher: Command) -> float:
        with started(launcher, 4, JOIN["torch"] + REDUCE + FAULT + REDUCE) as job:
            return job.wait() - job.marks("fault")[0]

    yield Figure("fault to verdict and exit, 4 ranks", *medians(rounds, until_told, RUN, TORCHRUN), "s", most=3)


def measure_restart(rounds: int) -> Iterator[Figure]:
    def until_back(launcher: Command) -> float:
        variables = RECOVERING if launcher == TORCHRUN else {}
        with started((*launcher, "--max-restarts=1"), 4, JOIN["torch"] + REDUCE + DEATH, variables) as job:
            job.wait()
            return max(job.marks("again")) - job.marks("fault")[0]

    ours, theirs = medians(rounds, until_back, PRELOAD, TORCHRUN)
    yield Figure("death to next first collective, --preload torch", ours, theirs, "s", most_ratio=0.2)


def measure_relay(rounds: int) -> Iterator[Figure]:
    def printing(launcher: Command) -> float:
        with started(launcher, 8, FLOOD) as job:
            return job.wait() - min(job.marks("began"))

    ours, theirs = medians(rounds, printing, RUN, TORCHRUN)
    yield Figure("8 ranks print 800,000 lines into a pipe", ours, theirs, "s", most_ratio=1.2)


def measure_cost(_rounds: int) -> Iterator[Figure]:
    (memory, cpu, witness), (their_memory, their_cpu, _) = map(_cost_while_training, (RUN, TORCHRUN))
    yield Figure("launcher's memory (PSS), 8 ranks training", memory, their_memory, "MB", most_ratio=0.7)
    yield Figure("launcher's CPU, share of one core", cpu, their_cpu, "%", most=2)
    yield Figure("witness's CPU, share of its worker's", witness, None, "%", most=0.5)


def _cost_while_training(launcher: Command, seconds: float = 40) -> tuple[float, float, float]:
    with started(launcher, 8, JOIN["torch"] + TRAINING) as job:
        while not (job.folder / "step").exists():
            time.sleep(0.2)
        time.sleep(5)
        root = psutil.Process(job.process.pid)
        ranks = [child for child in root.children(recursive=True) if "-u" in child.cmdline()]
        own = [process for process in (root, *root.children(recursive=True)) if process not in ranks]

        def spent() -> tuple[float, float, float]:
            # A worker's threads in the order they began: its main thread, then the witness's.
            witnesses = sum(_thread_seconds(rank.pid, rank.threads()[1].id) for rank in ranks)
            return (
                sum(sum(process.cpu_times()[:4]) for process in own),
                witnesses,
                sum(sum(r.cpu_times()[:2]) for r in ranks),
            )

        before = spent()
        time.sleep(seconds)
        launchers, witnesses, workers = (later - earlier for earlier, later in zip(before, spent(), strict=True))
        memory = sum(process.memory_full_info().pss for process in own)
        return memory / 1e6, 100 * launchers / seconds, 100 * witnesses / workers


def _thread_seconds(pid: int, thread: int) -> float:
    return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[0]) / 1e9


MEASURES = {
    "start": measure_start,
    "first": measure_first,
    "verdict": measure_verdict,
    "restart": measure_restart,
    "relay": measure_relay,
    "cost": measure_cost,
}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    options = parser.parse_args(arguments)
    print(f"{'':56} {'ours':>8} {'stock':>8} {'ratio':>6}  target")
    all_met = True
    for name in options.only:
        for figure in MEASURES[name](options.rounds):
            print(figure.row(), flush=True)
            all_met &= figure.met
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
