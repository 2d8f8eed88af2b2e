"""Finds the job's Python and its script, and asks that Python questions, since we never import a framework."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from firstfault import log, redact
from firstfault.errors import UsageError
from firstfault.host.processes import working_directory

_ASK_TIMEOUT = 300  # importing a framework from a cold network file system can take minutes
_ANSWER = "firstfault-answer "


def choose_python(given: str | None, framework: str, *, runs_script: bool = True) -> str:
    """--python, PYTHON_EXEC, ours if it has the framework, else the one on PATH."""
    variable = os.environ.get("PYTHON_EXEC")
    if variable and not (framework == "torch" and runs_script) and not find_program(variable):
        variable = None  # the stock launcher would not read it, so a stale one must not stop the job
    for origin, name in (("--python", given), ("PYTHON_EXEC", variable)):
        if name:
            if found := find_program(name):
                return found
            raise UsageError(f"{origin} names {name!r}, which is not an executable file; give a Python's full path")
    if find_spec(framework) is None:
        return find_program("python") or find_program("python3") or sys.executable
    return sys.executable


def find_program(name: str) -> str | None:
    """Links are not followed: a virtual environment's python is known by the path it is called by."""
    folders = [""] if os.sep in name else os.get_exec_path()
    paths = (os.path.join(folder, name) for folder in folders)
    return next((os.path.abspath(path) for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), None)


def require_script(path: str) -> None:
    if not os.path.exists(path):
        raise UsageError(f"the script {path!r} does not exist in {working_directory()}; check its path")
    if not os.access(path, os.R_OK):
        raise UsageError(f"the script {path!r} is not readable; check its permissions")


def require_program(name: str) -> None:
    if find_program(name):
        return
    if os.path.isfile(name):
        local = name if os.sep in name else f"./{name}"
        raise UsageError(f"{name!r} cannot be run as a program; `chmod +x` it and call it as {local!r}")
    raise UsageError(f"the program {name!r} was not found; check its name and PATH")


def ask(python: str, code: str, purpose: str) -> Any:
    """Run `code`, which sets `answer` to plain data, in the job's Python."""
    program = f"{code}\nimport json\nprint('\\n{_ANSWER}' + json.dumps(answer))"
    try:
        done = subprocess.run(
            [python, "-c", program], stdin=subprocess.DEVNULL, capture_output=True, timeout=_ASK_TIMEOUT, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{python} could not {purpose} ({type(error).__name__}); try `firstfault check`") from None
    for line in done.stdout.decode(errors="replace").splitlines():
        if line.startswith(_ANSWER):
            return msgspec.json.decode(line.removeprefix(_ANSWER))
    last = done.stderr.decode(errors="replace").strip().rpartition("\n")[2] or f"exit code {done.returncode}"
    raise UsageError(f"{python} could not {purpose} ({redact.text(last)[:200]!r}); try `firstfault check`")


def package_folder(python: str, package: str) -> str | None:
    """Where the job's Python would import it from, found without importing it."""
    if python == sys.executable:
        origin = spec.origin if (spec := find_spec(package)) else None
    else:
        code = f"import importlib.util\nanswer = getattr(importlib.util.find_spec({package!r}), 'origin', None)"
        origin = ask(python, code, f"look for {package}")
    return os.path.dirname(origin) if origin else None


def has_torch_before(python: str, *release: int) -> bool:
    """False if it cannot be told."""
    found = re.search(r"^__version__ = .(\d+)\.(\d+)", _torch_version_file(python), re.M)
    return found is not None and tuple(map(int, found.groups())) < release


def has_cuda_torch(python: str) -> bool:
    return re.search(r"^cuda\b[^=\n]*= .\d", _torch_version_file(python), re.M) is not None


def _torch_version_file(python: str) -> str:
    """It tells of the build without the seconds that an import takes."""
    with log.suppress(OSError, UsageError):
        if folder := package_folder(python, "torch"):
            return Path(folder, "version.py").read_text(errors="replace")
    return ""
