"""Runs inside each Python process of a job and reports what only it can see.

It uses only the standard library of Python 3.7, and of that only what is built in, in C or already loaded,
because every Python that the job starts pays for it. Whatever reports a failure is imported up front:
a process that has run out of descriptors or memory can import nothing. Functions are imported by name,
because gevent, mocks and sandboxes replace the attributes of their modules.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import sys

_started = False


def start() -> None:
    """Report to the hub that FIRSTFAULT_WITNESS names, if it is there."""
    global _started
    if _started or _in_subinterpreter():
        return
    _started = True
    # The script may have a `select.py` of its own. We must not run it, nor leave the standard one in its place.
    path, loaded = sys.path[:], set(sys.modules)
    theirs = {os.path.abspath(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry}
    standard = os.path.dirname(os.__file__)
    sys.path[:] = [entry for entry in path if entry not in theirs or entry.startswith(standard)]
    try:
        from _firstfault_witness import lifecycle

        lifecycle.begin()
    finally:
        sys.path[:] = path
        for name in set(sys.modules).difference(loaded, sys.builtin_module_names):
            if not name.startswith(__name__):
                del sys.modules[name]


def introduce() -> None:
    """Say who this process is once more. For a fork server's child, after it has set its rank's variables."""
    from _firstfault_witness import lifecycle

    lifecycle.begin_as_rank()


def _in_subinterpreter() -> bool:
    """It shares its process, and before 3.12 its built-in types, with one that has a witness already."""
    try:
        _signal.signal(_signal.SIGKILL, _signal.SIG_DFL)
    except ValueError:
        return True
    except OSError:  # only the main interpreter gets as far as the kernel's refusal
        pass
    return isinstance(vars(SystemExit)["code"], property)  # Python 3.7 lets any interpreter ask
