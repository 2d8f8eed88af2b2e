"""The jobs of `make gpu-test`, and what must come of each."""

from dataclasses import dataclass, field

from gpu import checks

_HANG_TIMEOUT = "--hang-timeout 12"  # NVML is read at least every 10 s
# The recorder is off by default before torch 2.11.
_RECORDER = {"TORCH_NCCL_TRACE_BUFFER_SIZE": "2000"}
# The watchdog aborts four times this wait after the timeout, which by default is a minute.
_WATCHDOG = _RECORDER | {"GROUP_TIMEOUT": "12", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000"}


@dataclass(frozen=True)
class Scenario:
    program: str  # in programs/, with its arguments
    ranks: int = 1
    flags: str = ""
    env: dict = field(default_factory=dict)
    cause: str | None = None  # an id or a family; None if the job must succeed
    rank: int | None = None
    at_mark: bool = False  # the verdict must give the program's marked line
    alone: tuple = ()  # `output`, `dumps`: the parts of the run folder that must also be explained by themselves
    findings: dict | None = None  # all that there must be: each id, with its `rank` and `step` where those matter
    same_weights: bool = False  # as under torchrun
    checks: tuple = ()
    needs_cuda: bool = False  # so it has no rehearsal


SCENARIOS = {
    "device-side-assert": Scenario("bad_token.py", cause="bad-index", rank=0, alone=("output",)),
    # Only the check before the call can give the line, since the GPU reports its error later.
    "device-side-assert-debug": Scenario("bad_token.py", flags="--debug", cause="bad-index", rank=0, at_mark=True),
    "device-side-assert-ddp": Scenario("bad_token.py", ranks=2, cause="bad-index", rank=1, alone=("output",)),
    "out-of-memory": Scenario(
        "out_of_memory.py", cause="gpu-oom.torch", rank=0, at_mark=True, alone=("output",), needs_cuda=True
    ),
    "illegal-access": Scenario(
        "illegal_access.py", cause="gpu-error.illegal-access", rank=0, alone=("output",), needs_cuda=True
    ),
    "preload": Scenario("preloaded.py", flags="--preload torch"),
    "long-kernels": Scenario(
        "long_kernels.py", flags="--stall-after 12", checks=(checks.ranks_on_their_cards, checks.card_works)
    ),
    "graph-replay": Scenario("graph.py 0 10", flags="--stall-after 4", checks=(checks.no_alarm,), needs_cuda=True),
    "graph-capture-debug": Scenario(
        "graph.py 7 1", flags="--stall-after 3 --debug", env=_RECORDER, checks=(checks.probed,), needs_cuda=True
    ),
    "graph-with-nccl": Scenario(
        "graph.py 8 10",
        ranks=2,
        flags="--stall-after 4",
        env=_RECORDER,
        checks=(checks.probed, checks.no_alarm),
        needs_cuda=True,
    ),
    "checks-add-no-wait": Scenario("no_wait.py", findings={}, same_weights=True, checks=(checks.clock_is_right,)),
    "checks-captured-step": Scenario(
        "captured_step.py", findings={}, same_weights=True, checks=(checks.clock_is_right,), needs_cuda=True
    ),
    "checks-ddp": Scenario("mistakes.py none", ranks=2, findings={}, same_weights=True),
    "checks-nan-gradient": Scenario(
        "mistakes.py nan", ranks=2, findings={"numerics.gradient-turned-nan": {"rank": 1, "step": 30}}
    ),
    "checks-scaler": Scenario("mistakes.py overflow", findings={"numerics.scaler-skips-every-step": {"step": 1}}),
    "checks-three-families": Scenario(
        "mistakes.py rates uncleared unsharded",
        ranks=2,
        findings={"replicas.rates-differ": {}, "optimizer.never-cleared": {}, "sampling.same-data-on-ranks": {}},
    ),
    "checks-restart": Scenario("mistakes.py restart", flags="--max-restarts 1", findings={"resume.from-scratch": {}}),
    # The seconds that a batch takes, those of a step's kernels, and whether each step is saved.
    "checks-slow-loader": Scenario("waits.py 0.03 0.005 no", findings={"slow.loader": {}}, needs_cuda=True),
    "checks-hidden-loader": Scenario("waits.py 0.03 0.05 no", findings={}, needs_cuda=True),
    "checks-hidden-save": Scenario("waits.py 0 0.1 yes", findings={}, needs_cuda=True),
    "healthy": Scenario(
        "healthy.py", ranks=3, flags="--stall-after 5", checks=(checks.no_alarm, checks.ranks_on_their_cards)
    ),
    "stuck-rank": Scenario(
        "stuck.py",
        ranks=3,
        flags=_HANG_TIMEOUT,
        cause="hang.rank-stuck",
        rank=1,
        at_mark=True,
        checks=(checks.ras_answered, checks.card_waits),
    ),
    "stuck-rank-watchdog": Scenario(
        "stuck.py", ranks=3, env=_WATCHDOG, cause="hang.rank-stuck", rank=1, at_mark=True, alone=("output", "dumps")
    ),
    "stuck-in-backward": Scenario(
        "stuck_in_backward.py", ranks=2, flags=_HANG_TIMEOUT, cause="hang.rank-stuck", rank=1, at_mark=True
    ),
    # Over sockets NCCL may notice the difference and fail, so the id is left open.
    "different-sizes": Scenario("sizes.py", ranks=3, env=_WATCHDOG, cause="hang", rank=1, alone=("output", "dumps")),
    "pipeline": Scenario(
        "pipeline.py single", ranks=3, flags=_HANG_TIMEOUT, cause="hang.rank-stuck", rank=2, at_mark=True
    ),
    "pipeline-watchdog": Scenario(
        "pipeline.py batch",
        ranks=3,
        env=_WATCHDOG,
        cause="hang.rank-stuck",
        rank=2,
        at_mark=True,
        alone=("output", "dumps"),
    ),
}
