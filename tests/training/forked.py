"""Runs many small real jobs for the price of one import: a program forks the ranks of each of its cases in turn."""

import json
import os
import subprocess
from pathlib import Path

from msgspec.structs import replace

from firstfault import catalogue
from firstfault.diagnose import findings
from firstfault.diagnose.scene import Scene
from firstfault.diagnose.training.examiner import Examiner
from firstfault.diagnose.training.merging import follows_from_nan
from firstfault.events.logged import Setting
from firstfault.events.training import FINDING_FAMILIES, Reading, Steps
from firstfault.witness.server import WitnessServer
from jobs import JOB_PYTHON

PROGRAMS = Path(__file__).with_name("programs")
FAMILIES = [family for family in FINDING_FAMILIES if family != "slow"]  # toy steps say nothing of speed


class Case:
    def __init__(self, outcome, events, framework):
        self.codes, self.results = outcome["codes"], outcome["results"]
        ranks = {pid: rank for rank, pid in enumerate(outcome["pids"])}
        self.readings = [replace(e, rank=ranks[e.pid]) for e in events if isinstance(e, Reading) and e.pid in ranks]
        self._scene = Scene([Setting(tags=(framework,))])

    def findings(self, *, finished=True):
        """As the launcher would give them: asked after each reading, and never withdrawn."""
        examiner, found = Examiner(FAMILIES), {}
        for reading in self.readings:
            examiner.add(reading)
            found |= {one.id: one for one in examiner.findings(len(self.codes))}
        if finished:
            found |= {one.id: one for one in examiner.findings(len(self.codes), ended=True, finished=True)}
        return [one for one in found.values() if not follows_from_nan(one, found.values())]

    def worded(self, lang):
        return [findings.worded(one, self._scene, catalogue.load(), lang) for one in self.findings()]

    def clock(self, rank=0):
        return [one for one in self.readings if isinstance(one, Steps) and one.rank == rank]


def run(program, framework, folder, *names, witnessed=True):
    """The cases by name, and all that the job and the hub wrote."""
    events, warnings = [], []
    hub = WitnessServer(events.append, debug=False, warn=warnings.append)
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    try:
        done = subprocess.run(
            [JOB_PYTHON, PROGRAMS / program, framework, *names],
            cwd=folder,
            env=env | (hub.environment(env) if witnessed else {}),
            capture_output=True,
            text=True,
        )
        hub.drain(60)
    finally:
        hub.close()
    assert (done.returncode, warnings) == (0, []), done.stderr
    outcomes = json.loads(done.stdout.splitlines()[-1])
    return {name: Case(outcome, events, framework) for name, outcome in outcomes.items()}, done.stderr
