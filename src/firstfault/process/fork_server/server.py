"""The fork server. The job's Python runs this file by its path, so it keeps to the standard library of 3.7.

usage: server.py DESCRIPTOR MODULES RANK_VARIABLES (SCRIPT | -m MODULE)

It imports the modules and answers on the descriptor whether forking is safe. Then, for each request,
it forks a worker that runs the script. Each message is a line of JSON. A request brings the worker's
streams, and a socket on which the worker tells its pid and waits for leave to run, so that no
worker runs that the supervisor does not know of.
"""

from __future__ import annotations

import array
import builtins
import contextlib
import ctypes
import importlib
import json
import os
import runpy
import signal
import socket
import sys
import time
import types
from importlib.machinery import SourceFileLoader
from typing import Any, Iterator

_FORK_SAFE_THREADS = ("jemalloc",)  # it has fork handlers of its own
_PR_SET_PDEATHSIG = 1


class Unsafe(Exception):
    """Why the workers cannot be forked: a key that the launcher has words for, and a detail."""


def preload(modules: list[str], rank_variables: list[str]) -> None:
    for module in modules:
        threads = _lasting_threads()
        try:
            with _noting_reads(rank_variables) as read, _no_cuda_probe():
                importlib.import_module(module)
        except BaseException as error:
            raise Unsafe("import", module, f"{type(error).__name__}: {error}") from None
        if read:
            raise Unsafe("variable", module, read[0])
        if _accelerator_is_open():
            raise Unsafe("device", module, "")
        if _lasting_threads() > threads:
            raise Unsafe("threads", module, "")


@contextlib.contextmanager
def _noting_reads(names: list[str]) -> Iterator[list[str]]:
    """A module that reads RANK as it is imported would keep one answer for all the ranks."""
    read = []
    kind: Any = type(os.environ)
    original = kind.__getitem__

    def noting(environ: object, name: str) -> object:
        if name in names:
            read.append(name)
        return original(environ, name)

    kind.__getitem__ = noting
    try:
        yield read
    finally:
        kind.__getitem__ = original


@contextlib.contextmanager
def _no_cuda_probe() -> Iterator[None]:
    """With this set, `torch.cuda.is_available()` asks NVML and leaves CUDA uninitialised."""
    name = "PYTORCH_NVML_BASED_CUDA_CHECK"
    ours = name not in os.environ
    os.environ.setdefault(name, "1")
    try:
        yield
    finally:
        if ours:
            os.environ.pop(name, None)


def _accelerator_is_open() -> bool:
    """NVML opens only the control and device files; CUDA and ROCm open these as they initialise."""
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(("/dev/nvidia-uvm", "/dev/kfd", "/dev/davinci")):
                return True
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())


def _lasting_threads() -> int:
    """Those that a forked worker would lack. A pool that knows about forks, like OpenBLAS's, ends at this trial."""
    child = _fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    count = 0
    for task in os.listdir("/proc/self/task"):
        with contextlib.suppress(OSError), open(f"/proc/self/task/{task}/comm") as name:
            count += not name.read().startswith(_FORK_SAFE_THREADS)
    return count


def _fork() -> int:
    try:
        return os.fork()
    except OSError:  # the supervisor starts the workers itself, and says why if it cannot either
        os._exit(0)


def serve(channel: socket.socket) -> dict[str, Any]:
    """Returns only in a worker, with its request."""
    supervisor = os.getppid()
    while True:
        request, (*streams, reply) = _receive(channel)
        # Forking twice leaves the worker to the supervisor, which then treats it like any other.
        between = _fork()
        if between == 0:
            between = os.getpid()
            if _fork():
                os._exit(0)
            channel.close()
            _detach(between, streams)
            _report(supervisor, reply)
            return request
        for descriptor in (*streams, reply):
            os.close(descriptor)
        os.waitpid(between, 0)


def _receive(channel: socket.socket) -> tuple[dict[str, Any], list[int]]:
    streams = array.array("i")
    data, attached, _, _ = channel.recvmsg(1 << 16, socket.CMSG_SPACE(3 * streams.itemsize))
    if not data:
        os._exit(0)
    streams.frombytes(attached[0][2])
    while not data.endswith(b"\n"):
        data += channel.recv(1 << 16) or os._exit(0)
    return json.loads(data), list(streams)


def _detach(between: int, streams: list[int]) -> None:
    os.setsid()
    for number, stream in enumerate(streams, 1):
        os.dup2(stream, number)
        os.close(stream)
    while os.getppid() == between:
        time.sleep(0.0005)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)


def _report(supervisor: int, descriptor: int) -> None:
    with socket.socket(fileno=descriptor) as reply, contextlib.suppress(OSError):
        reply.setblocking(True)  # a preloaded module may have set a default timeout
        if os.getppid() == supervisor and reply.send(b"%d" % os.getpid()) and reply.recv(2):
            return
    os._exit(0)


def become(request: dict[str, Any]) -> None:
    os.environ.update(request["variables"])
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    sys.argv[1:] = request["arguments"]
    # `random` reseeds itself after a fork; these do not.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "_firstfault_witness" in sys.modules:
        sys.modules["_firstfault_witness"].introduce()


def run(target: list[str]) -> None:
    if target[0] == "-m":
        runpy.run_module(target[1], run_name="__main__", alter_sys=True)
        return
    # Not `runpy.run_path`, which takes `__main__` away again before threads and exit handlers have run.
    path = os.path.abspath(target[0]) if sys.hexversion >= 0x03090000 else target[0]  # as Python itself does
    loader = SourceFileLoader("__main__", path)
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(module))


def main() -> None:
    descriptor, modules, rank_variables, *target = sys.argv[1:]
    sys.argv[:] = target[:1]
    sys.path[:] = [os.getcwd() if target[0] == "-m" else os.path.dirname(os.path.realpath(target[0])), *sys.path[1:]]
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)
    try:
        preload(modules.split(","), rank_variables.split(","))
    except Unsafe as why:
        channel.sendall(json.dumps(why.args).encode() + b"\n")
        os._exit(0)
    channel.sendall(b"[]\n")
    try:
        request = serve(channel)
    except (KeyboardInterrupt, OSError):  # a signal to every process, or the supervisor's death
        os._exit(0)
    become(request)
    run(target)


if __name__ == "__main__":
    main()
