"""Pid 1 of one side: runs the case's shell, then waits for all that the job has left running.

usage: init.py SECONDS COMMAND...
"""

import contextlib
import os
import signal
import sys

TIMED_OUT = 199


def give_up(*_):
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline") as command:
            print("still running:", command.read().replace("\0", " ")[:200], file=sys.stderr, flush=True)
    os._exit(TIMED_OUT)


def main(seconds, *command):
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(int(seconds))
    # Python ignores these two, and a user's shell does not.
    shell = os.posix_spawnp(command[0], command, os.environ, setsid=True, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ))
    while (ended := os.wait())[0] != shell:
        pass
    open(os.path.join(os.environ["MARKS"], "over"), "w").close()
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()
    return 1 if ended[1] else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
