"""The exception that ended a process is reported whatever the script does, and no other is."""

import textwrap
import time

import pytest

from firstfault.events.failure import Raised
from firstfault.events.witnessed import Leaving

MAIN = """\
import atexit, os, sys, threading, time, traceback
def main():
    secret = "hunter2"
    return {}["weight"]  # FAULT
"""


def caught(handler, after=""):
    return f"try:\n    main()\nexcept Exception as e:\n    {handler}\n{after}"


FATAL = {
    "uncaught": "main()",
    "hook replaced": "sys.excepthook = lambda *_: None\nmain()",
    "hook exits hard": "sys.excepthook = lambda *_: os._exit(4)\nmain()",
    "hook exits": "sys.excepthook = lambda *_: sys.exit(4)\nmain()",
    "printed, sys.exit": caught("traceback.print_exc(); sys.exit(1)"),
    "silent, sys.exit with text": caught("sys.exit('failed')"),
    "raise SystemExit": caught("raise SystemExit(2)"),
    "raise SystemExit from None": caught("raise SystemExit(2) from None"),
    "exit()": caught("exit(1)"),
    "os._exit": caught("os._exit(1)"),
    "os.abort": caught("os.abort()"),
    "exit in finally": "try:\n    main()\nfinally:\n    sys.exit(1)",
    "stderr closed": "sys.stderr.close()\nmain()",
    "descriptors closed": "os.closerange(3, 2048)\nmain()",
    "out of descriptors": "import resource\nresource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))\nmain()",
}


@pytest.mark.parametrize("entry", FATAL.values(), ids=FATAL)
def test_fatal_exception_is_reported_once_and_the_job_ends_as_it_would_have(bench, python, entry):
    alone = bench.run(MAIN + entry, python, witnessed=False)
    began = time.time()
    witnessed = bench.run(MAIN + entry, python)

    [event] = bench.of(Raised)
    assert (event.fate, event.error.kind, event.error.message) == ("fatal", "KeyError", "'weight'")
    assert (event.error.frames[-1].line, event.error.frames[-1].function) == (bench.line(), "main")
    assert began < event.time < time.time()
    assert "hunter2" not in repr(bench.events)
    assert not bench.of(Leaving)
    assert witnessed[:2] == alone[:2]
    assert witnessed[2] == alone[2] or "lost sys.stderr" in alone[2]  # that message holds addresses


LATER = {
    "flag": caught("traceback.print_exc()", "time.sleep(0)\nsys.exit(1)"),
    "raise SystemExit": caught("traceback.print_exc()", "raise SystemExit(1)"),
    "logged": "import logging\n" + caught("logging.error('failed: %s', e)", "os._exit(1)"),
    "returned": "def run():\n" + textwrap.indent(caught("print(e); return 1"), "    ") + "\nsys.exit(run())",
}


@pytest.mark.parametrize("entry", LATER.values(), ids=LATER)
def test_exception_printed_just_before_a_failing_exit_is_reported_as_less_certain(bench, python, entry):
    bench.run(MAIN + entry, python)

    [event] = bench.of(Raised)
    assert (event.fate, event.error.frames[-1].line) == ("in-flight", bench.line())
    assert [leaving.code for leaving in bench.of(Leaving)] == [1]


def test_exception_whose_handler_kills_the_process_is_reported_as_less_certain(bench, python):
    code, _, _ = bench.run(MAIN + caught("os.kill(os.getpid(), 9)"), python)

    [event] = bench.of(Raised)
    assert (code, event.fate, event.error.frames[-1].line) == (-9, "in-flight", bench.line())


@pytest.mark.parametrize("leave", ["sys.exit(1)", "os._exit(1)", "raise SystemExit(1)"])
def test_exception_that_a_signal_interrupts_is_not_called_fatal(bench, python, leave):
    handler = f"import signal\ndef stop(number, frame): {leave}\nsignal.signal(15, stop)\n"
    process = bench.ready(MAIN + handler + caught("os.write(1, b'ready\\n'); time.sleep(600)"), python)
    process.terminate()

    assert bench.finish(process)[0] == 1
    assert not bench.raised("fatal")


def in_loop(rounds, body):
    return f"for step in range({rounds}):\n" + textwrap.indent(body, "    ") + "\n"


SURVIVED = {
    "printed": (caught("traceback.print_exc()"), None),
    "exit with success": (caught("sys.exit(0)"), 0),
    "exit that is caught": ("try:\n" + textwrap.indent(caught("sys.exit(1)"), " ") + "except SystemExit: pass", None),
    "exit by a signal handler": (
        "import signal\nsignal.signal(15, lambda *_: sys.exit(143))\n"
        + "def preempt(): os.kill(os.getpid(), 15)\n"
        + caught("preempt()"),
        143,
    ),
    "handler used again and again": (in_loop(5, caught("traceback.print_exc()")) + "sys.exit(3)", 3),
    "exit in a later round": (
        in_loop(5, caught("step or traceback.print_exc()", "if step == 4:\n    sys.exit(3)")),
        3,
    ),
    "console": ("import code\ncode.InteractiveInterpreter({'main': main}).runsource('main()')", None),
    "hook called by hand": (caught("sys.excepthook(*sys.exc_info())"), None),
}


@pytest.mark.parametrize(("entry", "code"), SURVIVED.values(), ids=SURVIVED)
def test_survived_exception_is_not_reported(bench, python, entry, code):
    bench.run(MAIN + entry, python)

    assert not bench.of(Raised)
    assert [leaving.code for leaving in bench.of(Leaving)] == [code]


LINGERING = {
    "thread": "threading.Thread(target=time.sleep, args=(600,)).start()\nmain()",
    "thread after exit": "threading.Thread(target=time.sleep, args=(600,)).start()\n" + caught("raise SystemExit(1)"),
    "atexit": "atexit.register(time.sleep, 600)\nmain()",
    "hook": "sys.excepthook = lambda *_: time.sleep(600)\nmain()",
}


@pytest.mark.parametrize("entry", LINGERING.values(), ids=LINGERING)
def test_fatal_exception_is_reported_while_the_process_lingers(bench, python, entry):
    process = bench.start(MAIN + entry, python)

    event = bench.wait_for(Raised)
    assert (event.fate, event.pid, event.source) == ("fatal", process.pid, "witness")
    assert process.poll() is None


def test_exception_that_is_slow_to_describe_is_reported_before_the_answer_that_precedes_a_stop(bench, python):
    process = bench.ready(
        """
        import os, sys, time
        class Slow(Exception):
            def __str__(self):
                os.write(1, b"ready\\n"); time.sleep(0.2)
                return "at last"
        raise Slow  # FAULT
        """,
        python,
    )

    bench.hub.probe([process.pid], 30, entries=True)
    process.kill()
    bench.finish(process)

    assert [event.error.frames[-1].line for event in bench.raised("fatal")] == [bench.line()]


def test_exception_held_by_finally_is_given_on_request_and_keeps_its_time(bench, python):
    process = bench.ready(MAIN + "try:\n    main()\nfinally:\n    os.write(1, b'ready\\n'); os.read(0, 1)", python)

    bench.hub.probe([process.pid], 30)
    assert not bench.of(Raised)
    bench.hub.probe([process.pid], 30, entries=True)
    bench.finish(process)

    held, fatal = bench.of(Raised)
    assert (held.fate, held.error.frames[-1].line, fatal.fate) == ("in-flight", bench.line(), "fatal")
    assert fatal.time == held.time


def test_exception_kept_in_a_variable_is_not_in_flight(bench, python):
    process = bench.ready(MAIN + caught("kept = e", "print('ready', flush=True); input()"), python)

    assert process.pid in bench.hub.probe([process.pid], 30, entries=True)
    assert not bench.of(Raised)


def test_silent_exit_gives_its_line(bench, python):
    bench.run("import sys\nsys.exit(3)  # FAULT", python)

    [leaving] = bench.of(Leaving)
    assert (leaving.code, leaving.frames[-1].line) == (3, bench.line())


def test_exception_in_a_thread_is_told_apart(bench, python):
    bench.run(MAIN + "threading.excepthook = lambda _: None\nthreading.Thread(target=main).start()", python)

    [event] = bench.of(Raised)
    assert (event.fate, event.error.frames[-1].line) == ("thread", bench.line())


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_multiprocessing_child_reports_under_its_own_pid(bench, python, method):
    entry = f"child = multiprocessing.get_context({method!r}).Process(target=main); child.start(); print(child.pid)"
    _, out, _ = bench.run(f"{MAIN}import multiprocessing\nif __name__ == '__main__':\n    {entry}", python)

    [event] = bench.of(Raised)
    assert (event.fate, event.pid, event.error.frames[-1].line) == ("fatal", int(out), bench.line())


def test_chain_is_given_earliest_first(bench, python):
    bench.run(MAIN + "try:\n" + textwrap.indent(caught("raise OSError('b') from e"), " ") + "finally:\n 1/0", python)

    [event] = bench.of(Raised)
    assert [(error.kind, error.link) for error in event.chain] == [("KeyError", "cause"), ("OSError", "context")]
    assert event.error.kind == "ZeroDivisionError"


AWKWARD = {
    "str raises": ("class Odd(Exception):\n    def __str__(self): raise SystemExit(9)\nraise Odd()", "Odd"),
    "str never returns": (
        "class Odd(Exception):\n    def __str__(self): time.sleep(600)\n"
        "try:\n    raise Odd()\nexcept Odd:\n    print('failed'); sys.exit(1)",
        "Odd",
    ),
    "recursion": ("def again(): again()\nagain()", "RecursionError"),
    "memory": ("bytearray(1 << 60)", "MemoryError"),
    "huge and unprintable": ("raise ValueError('\\udc80\\0\"显存' * 100000)", "ValueError"),
    "syntax": ("def broken(:", "SyntaxError"),
    "interrupt": ("raise KeyboardInterrupt", "KeyboardInterrupt"),
}


@pytest.mark.parametrize(("entry", "kind"), AWKWARD.values(), ids=AWKWARD)
def test_awkward_exception_is_still_reported(bench, python, entry, kind):
    code, _, err = bench.run(MAIN + entry, python)

    assert [event.error.kind for event in bench.raised("fatal")] == [kind]
    assert code in (1, -2)
    assert "witness/" not in err.replace(str(bench.folder), "")
