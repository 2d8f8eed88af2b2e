"""The job under chaos. It needs no framework, and keeps its own account of what it has printed.

usage: worker.py (rank | launcher) CONTROL_FOLDER RANKS FATE
"""

import mmap
import os
import struct
import sys
import time

LEDGER = struct.Struct("qq?")  # rank, lines printed, reached its end
WIDTH = 100
BATCH = 40  # lines in one write, which a pipe takes whole
CULPRIT = 1
OWN_CODE = 7


def line(pid, number):
    return (b"%d %d " % (pid, number)).ljust(WIDTH - 1, b"x") + b"\n"


def start_children(fate):
    """One in our process group, and one that has left it, as a daemon does."""
    sessions = (False,) if fate == "untidy" else (False, True)
    return [os.posix_spawnp("sleep", ["sleep", "600"], os.environ, setsid=own) for own in sessions]


def open_ledger(control, rank):
    draft = f"{control}/draft{os.getpid()}"
    with open(draft, "w+b", buffering=0) as file:
        file.write(LEDGER.pack(rank, 0, False))
        os.rename(draft, f"{control}/ledger{os.getpid()}")
        return mmap.mmap(file.fileno(), 0)


def be_rank(control, fate):
    rank = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])
    children, ledger, pid = start_children(fate), open_ledger(control, rank), os.getpid()
    printed, flooded, told_to_end = 0, False, False
    while not told_to_end:
        told_to_end, batches = os.path.exists(f"{control}/end"), [1]
        if not flooded and os.path.lexists(f"{control}/flood"):
            flooded, batches = True, [BATCH] * (int(os.readlink(f"{control}/flood")) // (BATCH * WIDTH))
        for count in batches:
            os.write(1, b"".join(line(pid, printed + more) for more in range(count)))
            printed += count
            ledger[:] = LEDGER.pack(rank, printed, False)  # `pack_into` clears it first, and a kill may come then
        time.sleep(0.02)
    ledger[:] = LEDGER.pack(rank, printed, True)
    if fate in ("exit", "raise") and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0":
        if rank != CULPRIT:
            time.sleep(600)
        if fate == "raise":
            raise KeyError("weight")
        sys.exit(OWN_CODE)
    if fate != "untidy":
        for child in children:
            os.kill(child, 9)


def be_launcher(control, ranks, fate):
    """For `watch`: the least that a launcher does. At a failure it leaves the other ranks running."""
    for rank in map(str, range(ranks)):
        environment = dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=str(ranks))
        os.posix_spawn(sys.executable, [sys.executable, __file__, "rank", control, str(ranks), fate], environment)
    for _ in range(ranks):
        if code := os.waitstatus_to_exitcode(os.wait()[1]):
            os._exit(128 - code if code < 0 else code)


if __name__ == "__main__":
    role, control, ranks, fate = sys.argv[1:]
    if role == "rank":
        be_rank(control, fate)
    else:
        be_launcher(control, int(ranks), fate)
