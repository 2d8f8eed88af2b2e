"""How far this rank has come in each process group, from torch's Flight Recorder."""

from __future__ import annotations

import os
import sys
from time import monotonic, sleep

from _firstfault_witness import facts, identity, link, stacks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterable

C10D = "torch.distributed.distributed_c10d"

_RECORDERS = {"gloo": "_dump_fr_trace", "nccl": "_dump_nccl_trace"}  # each has a buffer of its own
_RECENT = 6
_FRAMES = 24
_WATCHDOG = b"Name:\tpt_nccl_watchdg\n"
_WATCHDOG_ROUND = 0.25  # seconds; it sleeps for 0.1

# The recorder counts by a number that is local to the process, and only its entries give the name for it.
_names: dict[tuple[str, str], str | None] = {}


def read(entries: bool) -> list[dict[str, Any]]:
    """Listing NCCL's entries queries CUDA events, so it is not done after a CUDA error."""
    return _groups(() if not entries else ("gloo",) if facts.gpu_failed() else tuple(_RECORDERS))


def part() -> None:
    """Send the counts while they can still be read."""
    counts = _groups(("gloo",))
    if counts:
        link.send("parted", {"groups": counts})


def _groups(listing: tuple[str, ...]) -> list[dict[str, Any]]:
    if not identity.has_joined("torch"):  # a forked child has a copy of the groups, and perhaps of a held lock
        return []
    try:
        return _merged(sys.modules[C10D], listing)
    except Exception as error:  # the groups are changing under us, or this torch keeps them elsewhere
        stacks.reraise_if_theirs(error)
        return []


def _merged(c10d: Any, listing: tuple[str, ...]) -> list[dict[str, Any]]:
    handles = _registry(c10d, "pg_names")
    begun = _nccl_groups(handles)
    recorded: dict[str, dict[str, Any]] = {}
    for backend in _RECORDERS if handles else ():
        for group in _recorded(backend, backend in listing):
            if backend == "nccl" and group["name"] in begun:
                group.update(_without_exchanges(begun[group["name"]], group["enqueued"], group["completed"]))
            if group["enqueued"] >= recorded.get(group["name"], group)["enqueued"]:  # `cpu:gloo,cuda:nccl` has both
                recorded[group["name"]] = group
    members, found = _registry(c10d, "pg_group_ranks"), []
    for handle, name in handles.items():
        counts = recorded.get(str(name)) or _counted(c10d, handle, name)
        if counts is not None:
            found.append({**counts, "members": sorted(int(rank) for rank in members.get(handle, ()))})
    return found


def _registry(c10d: Any, name: str) -> dict[Any, Any]:
    """torch 2 keeps these in `_world`; torch 1 kept them in the module."""
    return dict(getattr(getattr(c10d, "_world", None), name, None) or getattr(c10d, "_" + name, {}))


def _nccl_groups(handles: dict[Any, Any]) -> dict[str, int]:
    """Learns their names, and how many collectives each has begun, with no call of CUDA."""
    torch, begun = sys.modules["torch"], {}
    for handle, name in handles.items() if hasattr(torch._C._distributed_c10d, _RECORDERS["nccl"]) else ():
        try:
            backend = handle._get_backend(torch.device("cuda"))
            _names["nccl", str(backend.uid)] = str(name)
            begun[str(name)] = int(backend._get_sequence_number_for_group())
        except (AttributeError, RuntimeError):  # not an NCCL group
            continue
    return begun


def _without_exchanges(begun: int, queued: int, ended: int) -> dict[str, int]:
    """NCCL's status holds the number of the last operation, and sends and receives have numbers of their own.

    Those differ from rank to rank in a healthy job, so only the count of collectives begun can be compared.
    """
    in_collective = queued != ended and begun - queued in (0, 1)  # one more may be waiting for room in the GPU's queue
    completed = max(0, min(ended, begun - 1)) if in_collective else begun
    return {"enqueued": begun, "completed": completed, "last_ended": ended}


def _recorded(backend: str, entries: bool) -> list[dict[str, Any]]:
    trace = _trace(backend, entries)
    listed: dict[str, list[dict[str, Any]]] = {}
    for entry in trace.get("entries", ()):
        listed.setdefault(str(entry["pg_id"]), []).append(entry)
    found = []
    for number, counts in trace.get("pg_status", {}).items():
        own, key = listed.get(str(number), []), (backend, str(number))
        name = _names[key] = str(own[-1]["process_group"][0]) if own else _names.get(key)
        calls = [entry for entry in own if entries and not entry.get("is_p2p")]  # a send repeats the last number
        if name is not None:
            found.append(
                {
                    "name": name,
                    "backend": backend,
                    "enqueued": max(0, int(counts["last_enqueued_collective"])),
                    "completed": max(0, int(counts["last_completed_collective"])),
                    "recent": [_collective(entry) for entry in calls[-_RECENT:]],
                }
            )
    return found


def _trace(backend: str, entries: bool) -> dict[str, Any]:
    """The recorder's counts, and its entries if they are wanted and safe to list. The GIL is held meanwhile."""
    torch, pickle = sys.modules["torch"], sys.modules["pickle"]  # torch has imported it
    dump = getattr(torch._C._distributed_c10d, _RECORDERS[backend], None)
    # On ROCm even the counts come with a dump of every communicator, which is logged and may hang.
    if dump is None or (backend == "nccl" and getattr(torch.version, "hip", None)):
        return {}
    try:
        trace: dict[str, Any] = pickle.loads(dump(False, False, False))
    except TypeError:  # before 2.4 it took no arguments, and always listed everything
        return {}
    status = trace.get("pg_status", {})
    if backend == "nccl":
        listing = entries and _may_query_events(status)
    else:
        listing = entries or any((backend, str(number)) not in _names for number in status)
    if listing:
        # To write out stacks torch looks up `torch._inductor`, which would import it: seconds of work, inside the job.
        trace = pickle.loads(dump(True, entries and "_inductor" in vars(torch), False))
    return trace


def _may_query_events(status: dict[str, Any]) -> bool:
    """Listing NCCL's entries queries the CUDA event of each one that is not yet retired.

    With nothing in flight, those come from a graph's capture, which a query would spoil, or from blocking waits,
    whose events may have been freed. And a query can wait for as long as another thread is stuck inside CUDA, which
    would freeze all of Python. torch's watchdogs query the same events, so we do only while they keep going round.
    """
    if all(counts["last_enqueued_collective"] == counts["last_completed_collective"] for counts in status.values()):
        return False
    before, deadline = _watchdog_rounds(), monotonic() + _WATCHDOG_ROUND
    while before and monotonic() < deadline:
        sleep(0.02)
        if not before.items() & _watchdog_rounds(before).items():
            return True
    return False


def _watchdog_rounds(among: Iterable[str] = ()) -> dict[str, bytes]:
    """How often each watchdog thread has gone to sleep."""
    rounds = {}
    for thread in among or os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/status", "rb") as file:
                status = file.read()
        except OSError:  # it has ended
            continue
        if status.startswith(_WATCHDOG):
            rounds[thread] = status.partition(b"\nvoluntary_ctxt_switches:")[2].partition(b"\n")[0]
    return rounds


def _collective(entry: dict[str, Any]) -> dict[str, Any]:
    frames = entry.get("frames", ())[:_FRAMES]  # innermost first
    return {
        "sequence": entry.get("collective_seq_id", 0),
        "name": entry.get("profiling_name", "").rpartition(":")[2],
        "sizes": entry.get("input_sizes", ())[:8],
        "dtypes": entry.get("input_dtypes", ())[:8],
        "done": bool(entry.get("retired")) or entry.get("state") == "completed",
        "created": entry.get("time_created_ns", 0) / 1e9 or None,
        "frames": [{"file": at["filename"], "line": at["line"], "function": at["name"]} for at in reversed(frames)],
    }


def _counted(c10d: Any, group: Any, name: object) -> dict[str, Any] | None:
    """With no recorder there is only the number of collectives begun, so that stands for both counts."""
    try:
        count, backend = int(group._get_sequence_number_for_group()), str(c10d.get_backend(group))
    except (AttributeError, RuntimeError, ValueError):  # not every backend counts
        return None
    return {"name": str(name), "backend": backend, "enqueued": count, "completed": count}
