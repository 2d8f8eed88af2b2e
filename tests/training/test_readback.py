"""Values that come back late, as from a GPU, give the same findings as those that are read at once."""

import json
import os
import subprocess
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from firstfault import log
from firstfault.diagnose.training.examiner import Examiner
from firstfault.events.training import Reading, Steps
from firstfault.witness.server import WitnessServer
from jobs import JOB_PYTHON, TIMEOUT

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).parent / "programs" / "read_late.py"
FOUND = {
    "healthy": [],
    "tiny_steps_in_float64": [],
    "nan_loss": [("numerics.loss-turned-nan", 0, 30)],
    "nan_in_the_last_step": [("numerics.loss-turned-nan", 0, 30)],
    "never_cleared": [("optimizer.never-cleared", None, None)],
    "left_out": [("optimizer.weights-in-no-optimizer", None, None)],
    "never_stepped": [("optimizer.never-stepped", None, None)],
    "streams": [("numerics.loss-turned-nan", 0, 30)],
    "two_healthy": [],
    "two_bypass": [("replicas.forward-bypasses-wrapper", None, 1)],
    "two_one_nan": [("numerics.loss-turned-nan", 1, 20)],
    "scaler_skips": [("numerics.scaler-skips-every-step", None, 1)],
}
OTHERS = ["values:immediate", "values:late", "captured:late", "failed:late", "long:never", "nan_loss:never"]


class Outcomes:
    def __init__(self, framework, folder):
        self.framework, self._folder, self._events = framework, folder, []
        names = [f"{case}:{mode}" for case in FOUND if self.has(case) for mode in ("immediate", "late")]
        hub = WitnessServer(self._events.append, debug=False, warn=pytest.fail)
        env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        try:
            command = [JOB_PYTHON, "-B", PROGRAM, framework, *names, *OTHERS]
            with mock.patch.object(log, "debug") as debug:
                subprocess.run(command, cwd=folder, env=env | hub.environment(env), check=True, timeout=TIMEOUT)
                hub.drain(TIMEOUT)
        finally:
            hub.close()
        self.given_up = [call.args[-1] for call in debug.call_args_list if "gave up" in str(call)]
        self._pids = json.loads((folder / "pids.json").read_text())

    def has(self, case):
        return self.framework == "torch" or case != "scaler_skips"  # Paddle's scaler is off on a CPU

    def returned(self, name):
        return json.loads((self._folder / f"{self._pids[name][0]}.json").read_text())

    def readings(self, name, kind=Reading):
        pids = self._pids[name]
        theirs = (event for event in self._events if isinstance(event, kind) and event.pid in pids)
        return [replace(event, rank=pids.index(event.pid)) for event in theirs]

    def findings(self, name):
        examiner = Examiner(("numerics", "replicas", "optimizer"))
        for reading in self.readings(name):
            examiner.add(reading)
        found = examiner.findings(len(self._pids[name]), ended=True, finished=True)
        found = [
            finding for finding in found if finding.id.startswith("numerics")
        ] or found  # which explains the others
        return [(finding.id, finding.rank, finding.step) for finding in found]

    def losses(self, name):
        return [point for steps in self.readings(name, Steps) for point in steps.losses]


@pytest.fixture(scope="module", params=["torch", "paddle"])
def outcomes(request, tmp_path_factory):
    return Outcomes(request.param, tmp_path_factory.mktemp(request.param))


@pytest.mark.parametrize("case", FOUND)
def test_late_values_give_the_same_findings(outcomes, case):
    if outcomes.has(case):
        assert outcomes.findings(f"{case}:late") == outcomes.findings(f"{case}:immediate") == FOUND[case]
        assert outcomes.readings(f"{case}:late", Steps)[-1].on_device


def test_late_values_are_the_same_values(outcomes):
    values = outcomes.returned("values:immediate")

    assert outcomes.returned("values:late") == values
    assert [one and len(one) for one in values[:4] + values[-2:]] == [None, None, 3, 6, 32, 32]


def test_no_loss_is_missing_from_the_curve(outcomes):
    losses = outcomes.losses("healthy:late")

    assert losses == outcomes.losses("healthy:immediate")
    assert [step for step, _ in losses] == list(range(1, 61))


def test_a_capture_is_left_alone_and_each_replay_is_a_step(outcomes):
    assert outcomes.readings("captured:late", Steps)[-1].count == 3 + 50
    assert [step for step, _ in outcomes.losses("captured:late")] == [1, 2, 3]


def test_only_the_gpus_error_makes_the_witness_give_up(outcomes):
    assert outcomes.given_up == ["read gave up: RuntimeError: CUDA error: an illegal memory access was encountered"]


def test_the_call_that_meets_a_gpu_error_is_the_last(outcomes):
    assert outcomes.returned("failed:late") == 1
    assert outcomes.readings("failed:late", Steps)[-1].count == 20


def test_values_that_never_arrive_take_no_more_memory_and_give_no_finding(outcomes):
    before, after = outcomes.returned("long:never")

    assert after - before < 200  # in 400 steps
    assert outcomes.readings("long:never", Steps)[-1].count == 800
    assert outcomes.findings("long:never") == outcomes.findings("nan_loss:never") == []
