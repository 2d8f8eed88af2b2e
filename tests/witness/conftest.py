"""Real processes under a real hub."""

import json
import os
import queue
import signal
import subprocess
import sys
import textwrap

import pytest

from firstfault.events.failure import Raised
from firstfault.events.witnessed import Hello
from firstfault.witness.server import WitnessServer
from jobs import JOB_PYTHON, find_python

PATIENCE = 120

IMPORTS = {
    "torch": """\
import torch as fw, torch.distributed as dist
from torch import nn
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset
tensor = fw.tensor
""",
    "paddle": """\
import paddle as fw, paddle.distributed as dist
from paddle import nn
from paddle.io import DataLoader, Dataset
from paddle.nn import Layer as Module
tensor = fw.to_tensor
""",
}
# Importing a framework is most of the cost of a test, so one script forks a child for each of its cases.
RUN_CASES = """
import json, multiprocessing
outcomes = {}
for name, case in list(globals().items()):
    if name.startswith("case_"):
        child = multiprocessing.get_context("fork").Process(target=case)
        child.start()
        child.join()
        outcomes[name[5:]] = child.pid, child.exitcode
print(json.dumps(outcomes))
"""


@pytest.fixture(
    scope="session",
    params=[pytest.param("3.7", marks=pytest.mark.slow), "ours", pytest.param("3.13", marks=pytest.mark.slow)],
)
def python(request):
    return sys.executable if request.param == "ours" else find_python(request.param)


@pytest.fixture(scope="session", params=["2.7", "3.6"])
def ancient_python(request):
    return find_python(request.param)


class Bench:
    def __init__(self, folder, debug):
        self.folder = folder
        self.events = []
        self.warnings = []
        self._arrivals = queue.SimpleQueue()
        self._processes = []
        self.hub = WitnessServer(self._deliver, debug=debug, warn=self.warnings.append)

    def _deliver(self, event):
        self.events.append(event)
        self._arrivals.put(event)

    def start(self, source, python=JOB_PYTHON, *, env=None, witnessed=True):
        self.source = textwrap.dedent(source)
        (self.folder / "train.py").write_text(self.source)
        base = {"PATH": os.environ["PATH"], "HOME": str(self.folder), "OMP_NUM_THREADS": "1", **(env or {})}
        process = subprocess.Popen(
            [python, "train.py"],
            cwd=self.folder,
            env=base | (self.hub.environment(base) if witnessed else {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        self._processes.append(process)
        return process

    def ready(self, source, python=JOB_PYTHON, **options):
        """Start a script and wait until it prints `ready`."""
        process = self.start(source, python, **options)
        assert process.stdout.readline() == "ready\n", process.communicate(timeout=PATIENCE)
        return process

    def finish(self, process):
        out, err = process.communicate(timeout=PATIENCE)
        self.hub.drain(PATIENCE)
        return process.returncode, out, err

    def run(self, source, python=JOB_PYTHON, **options):
        return self.finish(self.start(source, python, **options))

    def assert_same(self, source, python=JOB_PYTHON, **options):
        """The script succeeds alone, and does just the same with the witness. Returns its output."""
        alone = self.run(source, python, witnessed=False, **options)
        assert alone[0] == 0, alone
        assert self.run(source, python, **options) == alone
        assert self.of(Hello)
        return alone[1]

    def imports(self, framework):
        return IMPORTS[framework]

    def run_with(self, framework, source):
        return self.run(IMPORTS[framework] + textwrap.dedent(source))

    def run_cases(self, framework, source):
        code, out, err = self.run_with(framework, textwrap.dedent(source) + RUN_CASES)
        assert code == 0, err
        self.output = out + err
        self.outcomes = json.loads(out.splitlines()[-1])

    def case(self, name, kind):
        """The events of that case's process and of its children."""
        pid = self.outcomes[name][0]
        family = {pid, *(hello.pid for hello in self.of(Hello) if hello.parent == pid)}
        return [event for event in self.of(kind) if event.pid in family]

    def wait_for(self, kind):
        while not isinstance(event := self._arrivals.get(timeout=PATIENCE), kind):
            pass
        return event

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    def raised(self, fate):
        return [event for event in self.of(Raised) if event.fate == fate]

    def line(self, mark="# FAULT"):
        return next(number for number, line in enumerate(self.source.splitlines(), 1) if mark in line)

    def close(self):
        for process in self._processes:
            with process:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)
        self.hub.close()


@pytest.fixture
def bench(request, tmp_path):
    made = Bench(tmp_path, debug=getattr(request.module, "DEBUG", False))
    yield made
    made.close()
    assert made.warnings == []


@pytest.fixture(scope="module", params=IMPORTS)
def cases(request, tmp_path_factory):
    """A bench that has run the module's CASES, shared and for this framework."""
    made = Bench(tmp_path_factory.mktemp(request.param), debug=getattr(request.module, "DEBUG", False))
    made.framework = request.param
    made.run_cases(request.param, request.module.CASES["shared"] + request.module.CASES[request.param])
    yield made
    made.close()
    assert made.warnings == []
