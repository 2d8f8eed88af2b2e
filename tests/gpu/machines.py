"""Runs the scenarios on this machine's GPUs, or rehearses them on the tests' stand-in for one."""

import contextlib
import functools
import importlib.metadata
import json
import os
import re
import shlex
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pynvml
import pytest

from gpu import driver
from gpu.recordings import FIXTURES, Recording
from gpu.scrubbing import Scrubber
from jobs import JOB_PYTHON, Jobs

_HERE = Path(__file__).parent
_INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "LD_LIBRARY_PATH", "PYTHONPATH")
_MOST_RANKS = 3


class Machine:
    """Each kind also has `versions()`, `obstacle(scenario)`, `nvml_indices()` and `reports_use()`."""

    name: str
    limit: int  # seconds, for one job

    def __init__(self, scratch, fixtures):
        self._scratch, self._fixtures = scratch, fixtures

    def prepare(self, jobs):
        shutil.copytree(_HERE / "programs", jobs.folder, dirs_exist_ok=True)
        jobs.env |= {name: os.environ[name] for name in _INHERITED if name in os.environ}
        jobs.env |= {"PYTHONUSERBASE": site.getuserbase(), "NCCL_SOCKET_IFNAME": "lo"}
        jobs.env["NCCL_RAS_ADDR"] = f"127.0.0.1:{_free_port()}"  # all other jobs here share the usual port

    def folder(self):
        label = f"{self.name} torch {self.versions()['torch']}"
        return self._fixtures / re.sub(r"[^a-z0-9.]+", "-", label.lower())

    def scrubber(self, jobs):
        python = Path(shutil.which(JOB_PYTHON) or JOB_PYTHON)
        folders = {python.resolve().parents[1]: "/python", python.absolute().parents[1]: "/env"}
        folders |= {sys.prefix: "/env", _HERE.parents[1]: "/firstfault", jobs.folder: "/job"}
        return Scrubber.for_this_machine(folders)

    def play(self, name, scenario, jobs):
        """The job is saved before it is judged, since a wrong verdict is what most needs a fixture."""
        versions = self.versions()
        if why := self.obstacle(scenario):
            pytest.skip(why)
        self.prepare(jobs)
        program = shlex.split(scenario.program)
        flags = [f"--nproc-per-node={scenario.ranks}", "--oversubscribe", "--run-dir=run", *scenario.flags.split()]
        env = scenario.env | ({} if scenario.findings is None else {"FIRSTFAULT_LOG": "debug"})
        job = jobs.start("run", *flags, *program, env=env, stderr=subprocess.STDOUT)
        ended = self._ended(job)
        line = jobs.marked_line(program[0]) if scenario.at_mark else None
        expected = {"cause": scenario.cause, "rank": scenario.rank, "line": line, "alone": scenario.alone}
        expected["findings"] = scenario.findings
        about = {"device": self.name, "ranks": scenario.ranks, "versions": versions, "expected": expected}
        recording = Recording.save(self.folder() / name, about, job.out, jobs.folder / "run", self.scrubber(jobs))
        print(f"saved in {recording.folder}\n{recording.console[-6000:]}")
        assert ended, f"still running after {self.limit} s"
        assert (job.code == 0) == (scenario.cause is None)
        recording.assert_explained()
        for check in scenario.checks:
            check(recording, self)
        if scenario.findings is not None:  # the witness swallows its own errors, a forbidden wait among them
            assert [line for line in recording.console.splitlines() if "gave up" in line] == []
        if scenario.same_weights:
            ours = (jobs.folder / "weights").read_text()
            (jobs.folder / "weights").unlink()
            assert self._ended(stock := self._torchrun(jobs, scenario.ranks, program)) and stock.code == 0, stock.out
            assert (jobs.folder / "weights").read_text() == ours

    def _torchrun(self, jobs, ranks, program, env=None):
        flags = [f"--nproc_per_node={ranks}", "--master_addr=127.0.0.1", f"--master_port={_free_port()}"]
        return jobs.spawn([JOB_PYTHON, "-m", "torch.distributed.run", *flags, *program], env, stderr=subprocess.STDOUT)

    def _ended(self, job):
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(self.limit)
            return True
        job.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            job.process.wait(15)
        return False


class Gpus(Machine):
    limit = 75

    def __init__(self, scratch):
        super().__init__(scratch, FIXTURES)
        self._cards = driver.cards()
        self.name = self._cards[0].name
        self._trials = {}

    def versions(self):
        found, why = self._trial(1)
        if why:
            pytest.exit(f"{JOB_PYTHON} cannot train on this GPU, even without firstfault: {why}", 1)
        return found | {"driver_cuda": driver.cuda_version(), "cards": len(self._cards)}

    def obstacle(self, scenario):
        why = scenario.ranks > 1 and self._trial(_MOST_RANKS)[1]
        return why and f"{_MOST_RANKS} ranks cannot use NCCL here, even without firstfault: {why}"

    def nvml_indices(self):
        return [pynvml.nvmlDeviceGetIndex(handle) for handle in self._handles]

    def reports_use(self):
        try:
            return bool(pynvml.nvmlDeviceGetUtilizationRates(self._handles[0]))
        except pynvml.NVMLError as error:
            pytest.skip(f"the verdict was right, but NVML does not give this card's use, as under MIG: {error}")

    def _trial(self, ranks):
        """Under torchrun, so that no fault of ours passes for the machine's. Gives the versions, or else why not."""
        if ranks not in self._trials:
            self.prepare(jobs := Jobs(tempfile.mkdtemp(dir=self._scratch)))
            try:
                ended = self._ended(job := self._torchrun(jobs, ranks, ["trial.py"], {"NCCL_DEBUG": "WARN"}))
            finally:
                jobs.clean_up()
            if ended and job.code == 0:
                self._trials[ranks] = json.loads((jobs.folder / "versions.json").read_text()), ""
            else:
                errors = [line for line in job.out.splitlines() if re.search("Error|NCCL WARN|No module", line)]
                ending = f"it exited with {job.code}" if ended else f"it was still running after {self.limit} s"
                self._trials[ranks] = None, "\n".join([ending, *errors[:4], f"its output is in {jobs.folder}"])
        return self._trials[ranks]

    @functools.cached_property
    def _handles(self):
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByUUID(card.uuid) for card in self._cards]


class Rehearsal(Machine):
    """Its recordings stay in the scratch folder, under a name that no GPU has."""

    name = "rehearsal"
    limit = 180

    def __init__(self, scratch):
        super().__init__(scratch, scratch / "recordings")

    def prepare(self, jobs):
        super().prepare(jobs)
        shutil.copy(_HERE / "stand_in_card.py", jobs.folder / "card.py")
        jobs.env["PYTHONPATH"] = str(_HERE.parent / "hang")

    def versions(self):
        return {"torch": importlib.metadata.version("torch")}

    def obstacle(self, scenario):
        return scenario.needs_cuda and "the stand-in has nothing like this"

    def nvml_indices(self):
        return []

    def reports_use(self):
        return False


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
