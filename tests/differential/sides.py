"""Runs a case under the stock launcher or under ours.

Each side has its own pids, ports and /dev/shm, and sees its own folder at the same path as the other does.
"""

import functools
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from differential.init import TIMED_OUT
from differential.outcomes import Outcome, read_files
from jobs import FIRSTFAULT, JOB_PYTHON, missing, need

HERE = Path(__file__).parent
SECONDS = 100

LAUNCH = {
    ("stock", "torch"): [JOB_PYTHON, "-m", "torch.distributed.run"],
    ("stock", "paddle"): [JOB_PYTHON, "-m", "paddle.distributed.launch"],
    ("ours", "torch"): [*FIRSTFAULT, "run"],
    ("ours", "paddle"): [*FIRSTFAULT, "paddle"],
}
WATCH = {"stock": [], "ours": [*FIRSTFAULT, "watch", "--"]}
SPAWNING = {
    ("stock", "torch"): "from torch.multiprocessing import spawn, start_processes",
    ("stock", "paddle"): "from paddle.distributed import spawn",
    ("ours", "torch"): "from firstfault.torch import spawn, start_processes",
    ("ours", "paddle"): "from firstfault.paddle import spawn",
}
# A short TMPDIR leaves room for the names of multiprocessing's sockets.
_SET_UP = """
    ip link set lo up; hostname localhost
    mount -t tmpfs -o size=1g tmpfs /dev/shm; mkdir /dev/shm/tmp
    mount --bind "$1" "$2"; cd "$2/work"; shift 2
    TMPDIR=/dev/shm/tmp exec "$@"
"""


@functools.cache
def _namespaces():
    need("unshare", "ip", "bash")
    user = ["--map-root-user"] if os.geteuid() else []
    command = ["unshare", *user, "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--uts"]
    if subprocess.run([*command, "true"], capture_output=True).returncode:
        missing("root or user namespaces")
    return command


class Side:
    """It starts when it is made."""

    def __init__(self, jobs, case, name):
        self._folder, seen = jobs.folder / name, jobs.folder / "job"
        seen.mkdir(exist_ok=True)
        self._lay_out(case, name)
        env = {
            "PATH": f"{seen / 'bin'}{os.pathsep}{jobs.env['PATH']}",
            "PYTHONPATH": str(seen / "lib"),
            "HOME": str(seen / "home"),
            "MARKS": str(seen / "marks"),
            "PRELUDE": str(HERE / "prelude.sh"),
            "OMP_NUM_THREADS": "1",
        }
        init = [sys.executable, "-IS", HERE / "init.py", SECONDS, "bash", "-c", f'. "$PRELUDE"\n{case.shell}']
        self._job = jobs.spawn([*_namespaces(), "sh", "-ec", _SET_UP, "sh", self._folder, seen, *init], env)

    def _lay_out(self, case, name):
        shutil.rmtree(self._folder, ignore_errors=True)
        for part in ("bin", "lib", "home", "marks", "work"):
            (self._folder / part).mkdir(parents=True)
        programs = {"launch": LAUNCH[name, case.framework], "watch": WATCH[name], "python": [JOB_PYTHON]}
        for program, command in programs.items():
            (path := self._folder / "bin" / program).write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
            path.chmod(0o755)
        (self._folder / "lib/spawning.py").write_text(SPAWNING[name, case.framework])
        script = (HERE / "prelude.py").read_text(encoding="utf-8") + case.script
        (self._folder / "work/train.py").write_text(script, encoding="utf-8")

    def outcome(self):
        job = self._job.wait()
        ending = {0: "succeeded", TIMED_OUT: "timed out"}.get(job.code, "failed")
        return Outcome(ending, read_files(self._folder / "work"), {"stdout": job.out, "stderr": job.err})
