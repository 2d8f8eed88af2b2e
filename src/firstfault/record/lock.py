"""A held lock says that a run is alive. A pid could not: it is reused, and means nothing in another container."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from firstfault import log

if sys.platform != "win32":
    import fcntl


def hold(path: Path) -> int:
    """Held until the descriptor is closed, or its process dies."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    with log.suppress(OSError):  # some cluster file systems are mounted without locks
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return descriptor


def is_held(path: Path) -> bool | None:
    """None where locks cannot be asked about."""
    if sys.platform == "win32":
        return None
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False
