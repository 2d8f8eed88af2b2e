"""What the step clock and all the training checks cost a job, beside the same job under the stock launcher.

    python benchmarks/training.py [--rounds 3] [--only step memory] [--frameworks torch paddle]

Two runs of one job differ by more than 1%, so whole steps cannot show the cost. The job instead takes its thread's CPU
time around each place where the witness is entered, and that of the witness's own thread. Exits 1 if a figure misses
its target.
"""

from __future__ import annotations

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from launch import ENVIRONMENT, PADDLE, PADDLE_LAUNCH, RUN, TORCHRUN, Command

JOB = Path(__file__).with_name("training_job.py").resolve()
LAUNCHERS = {"torch": (RUN, TORCHRUN), "paddle": (PADDLE, PADDLE_LAUNCH)}
LAYERS, STEP = 150, 0.020  # each has a weight and a bias
EARLY, LATE = 256, 768  # the checks read most in the first steps, and then all recurs every 512
FEW, MANY = 2_000, 50_000
MOST_RATIO, MOST_GROWTH = 1.01, 1.0  # the second in MB

Marks = dict[str, dict[str, float]]  # totals, by the step


def run(launcher: Command, ranks: int, *arguments: object) -> Marks:
    command = [*launcher, f"--nproc_per_node={ranks}", str(JOB), *map(str, arguments)]
    env = ENVIRONMENT | {"OMP_NUM_THREADS": "1", "FIRSTFAULT_LOG": "debug"}
    with tempfile.TemporaryDirectory() as folder:
        job = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if job.returncode or "gave up" in job.stdout:  # a check that has given up costs nothing
            sys.exit(job.stdout)
        return json.loads(Path(folder, "marks.json").read_text())


def per_step(marks: Marks, first: int, last: int) -> dict[str, float]:
    """The witness's thread wakes by the clock, and so more often in a step that a busy machine draws out."""
    means = {place: (total - marks[str(first)][place]) / (last - first) for place, total in marks[str(last)].items()}
    means["own thread"] *= STEP / means["wall"]
    return means


def measure_step(framework: str, rounds: int) -> Iterator[tuple[str, bool]]:
    for ranks in (1, 2):
        job = (ranks, framework, LAYERS, LATE, STEP, 1, EARLY)
        pairs = [[run(launcher, *job) for launcher in LAUNCHERS[framework]] for _ in range(rounds)]
        unchecked = run([*LAUNCHERS[framework][0], "--training-checks=none"], *job)
        for first, last in ((1, EARLY), (EARLY, LATE)):  # the first step is mostly the framework's start-up
            means = [[per_step(marks, first, last) for marks in pair] for pair in pairs]
            places = [place for place in means[0][0] if place != "wall"]
            added = {place: statistics.median(ours[place] - stock[place] for ours, stock in means) for place in places}
            watching = per_step(unchecked, first, last)["own thread"]  # for crashes and hangs
            added["own thread"] -= watching
            cost = sum(added.values())
            figure, met = f"{cost * (last - first):.2f} s in all, target {MOST_RATIO}", 1 + cost / STEP <= MOST_RATIO
            name = f"{framework}, {'one rank' if ranks == 1 else 'data-parallel'}, steps {first + 1} to {last}"
            parts = ", ".join(f"{place} {seconds * 1e6:.0f}" for place, seconds in added.items())
            wall = statistics.median(ours["wall"] for ours, _ in means)  # the checks look closer at long steps
            remarks = f"with no checks our thread takes {watching * 1e6:.0f} us; a step took {wall * 1e3:.0f} ms"
            yield f"{name:42} {cost * 1e6:6.0f} us, ratio {1 + cost / STEP:.4f}, {figure}\n    {parts}; {remarks}", met


def measure_memory(framework: str, _rounds: int) -> Iterator[tuple[str, bool]]:
    runs = (run(launcher, 2, framework, 2, MANY, 0, FEW) for launcher in LAUNCHERS[framework])
    ours, stock = ((marks[str(MANY)]["memory"] - marks[str(FEW)]["memory"]) / 1e6 for marks in runs)
    name = f"{framework}, a rank's growth from step {FEW:,} to {MANY:,}"
    yield f"{name}: {ours:.2f} MB, stock {stock:.2f} MB, target {MOST_GROWTH} MB more", ours - stock <= MOST_GROWTH


MEASURES = {"step": measure_step, "memory": measure_memory}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--frameworks", nargs="+", choices=LAUNCHERS, default=list(LAUNCHERS))
    options = parser.parse_args(arguments)
    all_met = True
    for name in options.only:
        for framework in options.frameworks:
            for row, met in MEASURES[name](framework, options.rounds):
                print("met   " if met else "MISSED", row, flush=True)
                all_met &= met
    return int(not all_met)


if __name__ == "__main__":
    sys.exit(main())
