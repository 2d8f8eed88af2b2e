"""A real memory cgroup for a test: a child of the one that scripts/isolate.py made, or else of this process's own."""

import contextlib
import os
import uuid
from pathlib import Path

from firstfault.host.cgroup import find_cgroup
from jobs import missing, wait_until


@contextlib.contextmanager
def limited_cgroup(jobs, megabytes):
    """Gives its `cgroup.procs`, which a process joins by writing 0. At the end the jobs are stopped, to empty it."""
    if Path("/proc/sys/vm/panic_on_oom").read_text().strip() == "2":
        missing("a kernel that does not panic when a cgroup runs out of memory (vm.panic_on_oom is 2)")
    own = find_cgroup()
    parent = os.environ.get("TEST_CGROUP") or (own.folders[0] if own else "/nonexistent")
    group = Path(parent, f"firstfault-test-{uuid.uuid4().hex}")
    try:
        group.mkdir()
    except OSError:
        missing("a writable memory cgroup")
    members = group / "cgroup.procs"
    try:
        limit = group / ("memory.max" if own.version == 2 else "memory.limit_in_bytes")
        if not limit.exists():
            missing("a delegated memory controller")
        limit.write_text(str(megabytes << 20))
        if (swap := group / ("memory.swap.max" if own.version == 2 else "memory.swappiness")).exists():
            swap.write_text("0")
        yield members
    finally:
        jobs.clean_up()
        wait_until(lambda: not members.read_text(), "the cgroup to empty")
        group.rmdir()
