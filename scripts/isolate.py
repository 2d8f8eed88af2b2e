"""Run a command where a stray signal, mount or allocation cannot reach the rest of the machine.

The command gets private PID, mount, UTS and network namespaces, a session of its own, and a child of our cgroup
that caps its memory and its number of tasks. Whatever it leaves running ends with it.
Where the machine does not permit one of these, the command runs without it, and a line on stderr says so.
"""

import argparse
import contextlib
import ctypes
import os
import resource
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import psutil

MOST_TASKS = 8192
SHARE_OF_FREE_MEMORY = 0.75
_PR_SET_PDEATHSIG = 1
_EMPTYING = 30  # seconds; killed processes leave a cgroup a moment later
# The shell stays as pid 1, where it reaps orphans. The trap lets the command finish its own handling of a signal.
_INIT = 'trap : INT TERM; "$@"; exit $?'


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--share-network", action="store_true", help="keep the machine's network")
    parser.add_argument("--memory", type=int, metavar="MIB", help="the cap (default: three quarters of what is free)")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if not args.command:
        parser.error("give a command")
    memory = args.memory << 20 if args.memory else int(psutil.virtual_memory().available * SHARE_OF_FREE_MEMORY)
    with contextlib.ExitStack() as stack:
        prefix = namespaces(Path(stack.enter_context(tempfile.TemporaryDirectory())), args.share_network)
        if prefix:
            return run([*prefix, *args.command], capped_cgroups(stack, memory))
    say("namespaces need root, `unshare` and `ip`, so the command runs with no isolation and no caps")
    return os.execvp(args.command[0], args.command)


def say(text):
    print(f"isolate: {text}", file=sys.stderr, flush=True)


def namespaces(scratch, share_network):
    """What goes before the command, or None if that does not work here."""
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--propagation=private", "--uts"]
    setup = ""
    if not share_network:
        # Launchers look up the host's own name, whose usual address does not exist in the new network.
        (hosts := scratch / "hosts").write_text(f"127.0.0.1 localhost\n127.0.0.1 {socket.gethostname()}\n")
        hosts.chmod(0o644)
        unshare.append("--net")
        setup = f"ip link set lo up && mount --bind {shlex.quote(str(hosts))} /etc/hosts || exit; "
    prefix = [*unshare, "sh", "-c", setup + _INIT, "init"]
    with contextlib.suppress(FileNotFoundError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return None


def own_cgroup(controller):
    """The folder of our cgroup in the hierarchy that has this controller."""
    paths = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    version_1 = next((path for names, path in paths.items() if controller in names.split(",")), None)
    path = Path(version_1 or paths.get("", "/"))
    for line in Path("/proc/self/mountinfo").read_text().splitlines():
        (root, mount_point), (kind, *_, options) = line.split()[3:5], line.partition(" - ")[2].split()
        fits = kind == "cgroup" and controller in options.split(",") if version_1 else kind == "cgroup2"
        if fits and path.is_relative_to(root):
            return Path(mount_point, path.relative_to(root))
    raise FileNotFoundError("its hierarchy is not mounted")


def capped_cgroups(stack, memory):
    """By controller, the cgroups that the command must join. `stack` removes them."""
    name, leaves = f"firstfault-tests-{uuid.uuid4().hex}", {}
    for controller, cap in (("memory", memory), ("pids", MOST_TASKS)):
        try:
            group = own_cgroup(controller) / name
            if not group.exists():  # version 2 has one hierarchy for both
                group.mkdir()
                stack.callback(remove, group)
            limits = (group / file for file in (f"{controller}.max", f"{controller}.limit_in_bytes"))
            if not (limit := next(filter(Path.exists, limits), None)):
                raise PermissionError("the controller is not delegated to our cgroup")
            limit.write_text(str(cap))
            # In version 2 only a cgroup without processes may have capped children, so the command goes in a leaf.
            if (delegated := group / "cgroup.subtree_control").exists():
                delegated.write_text(f"+{controller}")
            (group / "command").mkdir(exist_ok=True)
            leaves[controller] = group / "command"
        except OSError as error:
            say(f"the command runs with no cap on {controller}: {error}")
    return leaves


def remove(group):
    """Also the cgroups that an interrupted test left inside it."""
    deadline = time.monotonic() + _EMPTYING
    while group.exists() and time.monotonic() < deadline:
        try:
            for folder, _, _ in os.walk(group, topdown=False):
                os.rmdir(folder)
        except OSError:
            time.sleep(0.05)
    if group.exists():
        say(f"{group} is still in use, and was not removed")


def run(command, cgroups):
    def prepare():
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
        # Many tests crash a process on purpose, and the core of one that holds a framework takes gigabytes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
        for group in cgroups.values():
            (group / "cgroup.procs").write_text("0")

    def pass_on(number, _):
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number if number == signal.SIGINT else signal.SIGTERM)

    # Tests make their own small cgroups in this one.
    variables = {"TEST_CGROUP": str(cgroups["memory"].parent)} if "memory" in cgroups else {}
    # A PID namespace does not confine a signal to the sender's own process group. A new session does.
    process = subprocess.Popen(command, env=os.environ | variables, preexec_fn=prepare, start_new_session=True)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)
    code = process.wait()
    return 128 - code if code < 0 else code


if __name__ == "__main__":
    sys.exit(main())
