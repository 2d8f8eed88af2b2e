"""What every job's script begins with. The script may use these imports too."""

import os
import signal  # noqa: F401
import subprocess
import sys
import threading  # noqa: F401
import time

rank = int(os.environ.get("RANK") or os.environ.get("PADDLE_TRAINER_ID") or 0)
attempt = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"))


def own(text):
    """The tag tells the job's lines from a launcher's."""
    return f"job{rank}: {text}"


def say(text, stream=None):
    """In one write, so that the lines of two ranks cannot mix."""
    stream = stream or sys.stdout
    stream.write(own(text) + "\n")
    stream.flush()


def mark(name):
    """Marks order the steps of a job. They lie outside its folder, and are not compared."""
    open(os.path.join(os.environ["MARKS"], name), "w").close()


def mark_when_gone(name):
    """Once this process has ended and its launcher has reaped it."""
    shell(f"while [ -e /proc/{os.getpid()} ]; do sleep 0.05; done; mark {name}")


def wait_for(*names):
    """The mark `over` appears when the case's shell, and so the launcher, has ended."""
    while not all(os.path.exists(os.path.join(os.environ["MARKS"], name)) for name in names):
        time.sleep(0.02)


def save(name, content="whole"):
    with open(name, "w") as file:
        file.write(str(content))


def save_slowly(name, seconds):
    """A checkpoint that is written bit by bit. The mark of that name says that it has begun."""
    with open(name, "wb", buffering=0) as file:
        for _ in range(int(seconds * 20)):
            file.write(b"." * 4096)
            mark(name)
            time.sleep(0.05)
        file.write(b"whole")


def shell(command, **popen):
    """Starts it with the functions of prelude.sh."""
    return subprocess.Popen(["bash", "-c", f'. "$PRELUDE"; {command}'], **popen)


def python(code, *flags, **run):
    return subprocess.run([sys.executable, *flags, "-c", code], capture_output=True, text=True, **run)
