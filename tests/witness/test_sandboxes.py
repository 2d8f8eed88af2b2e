"""Under limits and seccomp filters a process can do all that it could without the witness, and no more."""

import platform

import pytest

RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}

# Each place runs `confine()` and then `work()`, both from the module `sandbox`.
PLACES = {
    "in the rank": "confine(); work()",
    "after fork": "print(os.wait()[1]) if os.fork() else (confine(), work(), sys.exit())",
    "in a new Python": "print(python('confine(); work()'))",
    "before exec": "print(python('work()', preexec_fn=confine))",
    "fork, then exec": "print(os.wait()[1]) if os.fork() else (confine(), os.execv(sys.executable, of('work()')))",
}
PLACING = """
import os, subprocess, sys
from sandbox import confine, work
def of(code): return [sys.executable, "-c", "from sandbox import *; " + code]
def python(code, **options): return subprocess.run(of(code), **options).returncode
"""

MEMORY = """
import mmap, resource
def confine():
    resource.setrlimit(resource.{kind}, (128 << 20, 128 << 20))
def fits(size):
    try:
        mmap.mmap(-1, size << 20, mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
def work():
    print(resource.getrlimit(resource.{kind}), resource.prlimit(0, resource.{kind}), flush=True)
    print(max(size for size in range(1, 256) if fits(size)), flush=True)
"""


def run_in(bench, place, sandbox, python, **options):
    (bench.folder / "sandbox.py").write_text(sandbox)
    return bench.run(PLACING + place, python, env=RANK, **options)


@pytest.mark.parametrize("kind", ["RLIMIT_AS", "RLIMIT_DATA"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_memory_limit_leaves_as_much_room(bench, python, place, kind):
    alone = run_in(bench, place, MEMORY.format(kind=kind), python, witnessed=False)
    witnessed = run_in(bench, place, MEMORY.format(kind=kind), python)

    (limits, room, *rest), (their_limits, their_room, *their_rest) = (run[1].splitlines() for run in (witnessed, alone))
    assert (witnessed[0], witnessed[2], limits, rest) == (0, "", their_limits, their_rest)
    assert abs(int(room) - int(their_room)) <= 3  # MiB, for our modules


def test_rank_that_starts_under_a_small_memory_limit_has_as_much_room(bench, python):
    (bench.folder / "sandbox.py").write_text(MEMORY.format(kind="RLIMIT_AS"))
    source = "import os, sys\nos.execvp('sh', ['sh', '-c', 'ulimit -v 131072; exec $0 -c \"$1\"', sys.executable, %r])"

    rooms = [
        int(bench.run(source % "import sandbox; sandbox.work()", python, witnessed=witnessed)[1].split()[-1])
        for witnessed in (True, False)
    ]

    assert abs(rooms[0] - rooms[1]) <= 3


DESCRIPTORS = """
import os, resource
def confine():
    resource.setrlimit(resource.RLIMIT_NOFILE, {limits})
def work():
    opened = []
    try:
        while True:
            opened.append(os.dup(0))
    except OSError:
        print(len(opened), resource.getrlimit(resource.RLIMIT_NOFILE), flush=True)
    for number in opened:
        os.close(number)
"""


@pytest.mark.parametrize("limits", [(16, 16), (16, 2048), (1024, 2048)], ids=str)
def test_process_that_starts_with_few_descriptors_has_them_all(bench, python, limits):
    place, sandbox = PLACES["before exec"], DESCRIPTORS.format(limits=limits)

    assert run_in(bench, place, sandbox, python) == run_in(bench, place, sandbox, python, witnessed=False)


# Kills the process for socket, connect, sendmsg or shutdown.
SECCOMP = """
import ctypes, struct
def confine():
    rules = [(0x20, 0, 0, 0)]
    for call in {calls}:
        rules += [(0x15, 0, 1, call), (0x06, 0, 0, 0x80000000)]
    rules.append((0x06, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    prctl, word = ctypes.CDLL(None).prctl, ctypes.c_ulong
    assert prctl(38, word(1), word(0), word(0), word(0)) == 0
    assert prctl(22, word(2), struct.pack("HP", len(rules), ctypes.addressof(code))) == 0
def work():
    print("answer", flush=True)
    {ending}
"""
NETWORK_CALLS = {"x86_64": (41, 42, 46, 48), "aarch64": (198, 203, 211, 210)}


@pytest.mark.skipif(platform.machine() not in NETWORK_CALLS, reason="the filter names system calls by number")
@pytest.mark.parametrize("ending", ["pass", "raise SystemExit(3)"])
@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_filter_that_forbids_sockets_kills_nothing(bench, python, place, ending):
    sandbox = SECCOMP.format(calls=NETWORK_CALLS[platform.machine()], ending=ending)

    alone = run_in(bench, place, sandbox, python, witnessed=False)

    assert alone[1].startswith("answer"), alone
    assert run_in(bench, place, sandbox, python) == alone
