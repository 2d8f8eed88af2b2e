"""Starts firstfault's witness, then hands over to the sitecustomize that this one hides.

Every Python that a job starts reads this file, so it keeps to syntax that Python 2 accepts.
"""

import os
import sys


def _start_witness():
    # type: () -> None
    try:
        if sys.hexversion >= 0x03070000 and os.environ.get("FIRSTFAULT_WITNESS"):
            import _firstfault_witness

            _firstfault_witness.start()
    except Exception:  # the job runs without it
        return


def _hand_over():
    # type: () -> None
    """If there is no other, `site` ignores the ImportError, and the name stays free for the script's own module."""
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [path for path in sys.path if os.path.abspath(path) != folder]
    ours = sys.modules.pop("sitecustomize")  # Python 2 empties a module that nothing refers to
    __import__(ours.__name__)


_start_witness()
if __name__ == "sitecustomize":
    _hand_over()
