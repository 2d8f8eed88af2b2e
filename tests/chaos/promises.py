"""What must hold after any round. Each check yields what is wrong, in words."""

import contextlib
import json
import mmap
import re
import signal
from pathlib import Path

import worker
from striking import SIGNALS, ends_job

from firstfault.host.processes import program_name
from jobs import wait_until

_OUR_FRAME = re.compile(r'File "[^"]*/firstfault/(?!process/fork_server/server)|server\.py", line.*\n(    .*\n)*\S')
_INSIDE_A_RANK = re.compile(r"/firstfault/(witness/inject/|process/fork_server/server\.py)")
_OUR_BUG = re.compile(r"warning: (our .* failed|witness:).*")
_DROPPED = re.compile(r"([\d.]+) (B|KiB|MiB) of the job's output was dropped")
_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20}
_UNCOUNTED = 1 << 16  # in each stream: what a rank wrote and its ledger does not show, such as a traceback
_CODES = {
    "kill rank": {128 + signal.SIGKILL},
    "kill launcher": {-signal.SIGKILL},
    "kill supervisor": {1},
    "terminate supervisor": {1},
    "terminate launcher": {1},
    "interrupt launcher": {1},
    "terminate everyone": {1, 128 + signal.SIGTERM},
}


def broken(played):
    for node in played.nodes:
        for check in (nothing_is_left, no_traceback_of_ours, exit_code_is_right, output_is_whole, run_folder_opens):
            for problem in check(played, node):
                yield f"{check.__name__}: node {node.index}: {problem}"


def nothing_is_left(played, node):
    if played.hit("kill launcher", "stall stdout", node=node):  # after a stall, the detached writer has to finish
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not node.jobs.survivors(), "the job to be gone", timeout=3)
    survivors = node.jobs.survivors()
    children = [pid for pid in survivors if program_name(pid) == "sleep"]
    untidy = played.plan.fate == "untidy" and all(ended for _, _, ended in node.ledgers().values())
    if untidy and node.job.code == 0 and not played.doomed() and len(children) < played.plan.ranks:
        yield f"only {len(children)} of the children that the ranks left have been spared"
    if children and (untidy or (played.killed and node.job.code == 0)):  # what ranks leave after a success lives on
        survivors = [pid for pid in survivors if pid not in children and program_name(pid) != "ff-output"]
    for pid in survivors:
        with contextlib.suppress(OSError):
            if not _beyond_reach(played, node, pid):
                command = Path(f"/proc/{pid}/cmdline").read_bytes().rstrip(b"\0")
                yield f"{pid} {command[-120:]!r} is still running"


def _beyond_reach(played, node, pid):
    """With both of our processes killed, no one is left to look for one that has left its rank's process group."""
    fields = Path(f"/proc/{pid}/stat").read_text().split()
    both = played.hit("kill launcher", node=node) and played.hit("kill supervisor", node=node)
    return both and fields[1] == "(sleep)" and int(fields[4]) == pid


def no_traceback_of_ours(played, node):
    """A Ctrl-C may find a rank's Python anywhere, our code in it included; that traceback is the job's."""
    err = _INSIDE_A_RANK.sub("", node.job.err) if played.hit("interrupt launcher") else node.job.err
    if found := _OUR_FRAME.search(err) or _OUR_BUG.search(err):
        yield found[0]


def exit_code_is_right(played, node):
    if node.job.code not in (allowed := _allowed_codes(played, node)):
        yield f"it is {node.job.code}, not one of {sorted(allowed)}"
    finished = {rank for rank, _, ended in node.ledgers().values() if ended}
    if node.job.code == 0 and len(finished) < played.plan.ranks:
        yield f"it is 0, though only ranks {sorted(finished)} finished"


def _allowed_codes(played, node):
    plan = played.plan
    own = {"exit": worker.OWN_CODE, "raise": 1}.get(plan.fate, 0)
    allowed = {0 if plan.mode == "restarts" else own} if played.told_to_end else set()
    allowed |= {own} - {0} if played.survivors_told_to_end else set()
    for strike in played.dealt:
        if ends_job(strike, plan):
            allowed |= _CODES[strike.act] if strike.node == node.index or strike.act == "kill rank" else {1}
            if plan.mode == "watch" and strike.act.startswith(("terminate", "interrupt")):
                allowed.add(128 + SIGNALS[strike.act.split()[0]])  # the command's own
            if strike.act == "terminate everyone":
                allowed |= _CODES[strike.act]
            if strike.act.startswith("terminate") and strike.moment == "spawned":
                allowed.add(-signal.SIGTERM)  # before we could catch it, and before anything was started
            if plan.mode == "restarts":  # there is no restart after it, so an earlier failure stands
                allowed |= {own} if played.told_to_end else set()
                allowed |= _CODES["kill rank"] if played.killed else set()
    return allowed


def output_is_whole(played, node):
    ledgers = node.ledgers()
    if played.plan.mode == "paddle":
        logs = {rank: node.disk / f"log/workerlog.{rank}" for rank, _, _ in ledgers.values()}
        streams = [(logs[ledger[0]].read_bytes(), {pid: ledger}) for pid, ledger in ledgers.items()]
        streams.append((node.stdout(), {pid: ledger for pid, ledger in ledgers.items() if ledger[0] == 0}))
    else:
        streams = [(node.stdout(), ledgers)]
    missing = torn = 0
    for data, writers in streams:
        seen, pieces = {pid: [] for pid in writers}, []
        for line in data.splitlines(keepends=True):
            if (found := re.fullmatch(rb"(\d+) (\d+) x+\n", line)) and len(line) == worker.WIDTH:
                seen[int(found[1])].append(int(found[2]))
            elif re.match(rb"\d|x", line):  # Paddle's logs hold stderr too
                pieces.append(line.rstrip(b"\n"))
        cut_by_kernel = {_cut_by_kernel(pid, len(seen[pid])) for pid, (_, _, ended) in writers.items() if not ended}
        torn += sum(piece not in cut_by_kernel for piece in pieces)
        for pid, numbers in seen.items():
            if numbers != sorted(set(numbers)):
                yield f"the lines of {pid} are repeated or out of order"
            missing += max(writers[pid][1], numbers[-1] + 1 if numbers else 0) - len(numbers)
    yield from _losses_are_owned(played, node, missing * worker.WIDTH, torn, len(streams))


def _cut_by_kernel(pid, whole_lines):
    """A fatal signal ends a write to a regular file at the end of a page, under any launcher."""
    return worker.line(pid, whole_lines)[: -whole_lines * worker.WIDTH % mmap.PAGESIZE]


def _losses_are_owned(played, node, missing, torn, streams):
    said = _DROPPED.search(node.job.err)
    counted = float(said[1]) * _UNITS[said[2]] if said else 0
    if played.hit("kill supervisor", "close stdout", node=node):  # no one could count, or no one wants it
        may_tear = streams
    elif played.hit("fill disk", node=node):
        may_tear = streams if said else 0
        if not 0.94 * (missing - torn * worker.WIDTH) <= counted <= 1.06 * missing + streams * _UNCOUNTED:
            yield f"{missing} bytes are missing, and {counted:.0f} were counted"
    else:
        may_tear = 0
        if missing or counted:
            yield f"{missing} bytes are missing and {counted:.0f} were counted, though all could be written"
    if torn > may_tear:
        yield f"{torn} line(s) are torn"


def run_folder_opens(played, node):
    cut_off = played.hit("kill supervisor", node=node)
    removed = played.hit("remove folder", node=node)
    # A removal that we have lived to see is made good; one in our last moments, or after them, cannot be.
    gone_for_good = removed and (not played.told_to_end or not removed[-1].early or cut_off)
    if not node.ledgers() or gone_for_good:
        return
    # A removal can leave scraps, and a full disk then sends the record to another place, where `explain` must find it.
    named = played.plan.own_run_dir and any(node.run_folder.glob("*/part.json"))
    explained = node.jobs.run("explain", "--format=json", *([node.run_folder] if named else []), cwd=node.disk)
    if explained.code:
        yield explained.err.strip()[-300:]
    elif not cut_off:
        yield from _verdict_fits(played, node, json.loads(explained.out))


def _verdict_fits(played, node, verdict):
    code, cause = node.job.code, verdict["cause"] or {}
    if code >= 0 and verdict["status"] != ("failed" if code else "ok"):
        yield f"the exit code is {code}, but the record says {verdict['status']} ({cause.get('id')})"
    if code > 0 and not (played.doomed() or played.killed) and cause.get("rank") != worker.CULPRIT:
        yield f"rank {worker.CULPRIT} failed, but the verdict is {cause.get('summary')!r}"
