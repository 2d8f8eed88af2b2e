"""A witnessed script behaves as it does alone."""

import signal

import pytest

from firstfault.events.witnessed import Hello

SCRIPTS = {
    "what a script sees of its process": """
        import _signal, faulthandler, os, sys, threading
        print(sys.path, sys.excepthook is sys.__excepthook__, sys.gettrace(), sys.getprofile())
        print(threading.active_count(), faulthandler.is_enabled(), os.open(os.devnull, os.O_RDONLY))
        print([_signal.getsignal(n) for n in range(1, 32)], _signal.pthread_sigmask(0, []))
    """,
    "exit functions pickle and show as themselves": """
        import copy, os, pickle, sys
        print([pickle.loads(pickle.dumps(f)) is copy.deepcopy(f) is f for f in (sys.exit, os._exit)])
        print(sys.exit, sys.exit.__name__, os._exit.__doc__, copy.deepcopy(sys.stdout.write)("x"))
        error = SystemExit(1); error.code = 5
        print(pickle.loads(pickle.dumps(error)).code)
        raise error
    """,
    "a stream's write shows as itself": """
        import inspect, sys
        write = sys.stdout.write
        print(write.__name__, write.__qualname__, write.__self__ is sys.stdout, inspect.signature(write))
    """,
    "a blocked signal stays pending": """
        import os, signal, time
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.05)
        print(signal.sigwait([signal.SIGTERM]))
    """,
    "fork gives no warning": """
        import os, time, warnings
        warnings.simplefilter("always")
        before = list(warnings.filters)
        time.sleep(0.05)
        if os.fork() == 0:
            os._exit(warnings.filters != before)
        print(os.wait()[1], warnings.filters == before)
    """,
    "an exception from a signal handler is not swallowed": """
        import os, signal, sys
        def alarm(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, alarm)
        for _ in range(20):
            try:
                try:
                    {}["x"]
                except KeyError:
                    signal.setitimer(signal.ITIMER_REAL, 0.0005)
                    while True:
                        sys.stdout.write("")
            except TimeoutError:
                print("timed out")
    """,
    "a failed write": "import sys\nsys.stdout.write(5)",
    "a failed import of a framework": "open('paddle.py', 'w').write('import speech_ops')\nimport paddle",
    "output from a destructor is flushed": """
        import sys
        class Last:
            def __del__(self, out=sys.stdout): out.write("last words")
        last = Last()
    """,
    "its files take our numbers": """
        import os, resource
        os.closerange(3, 1024)
        files = [open("file%d" % n, "w") for n in range(300)]
        try:
            {}["x"]
        except KeyError:
            if os.fork() == 0:
                os._exit(1)
        os.wait()
        print(sum(os.fstat(file.fileno()).st_size for file in files))
    """,
    "a handled exception is freed": """
        import traceback, weakref
        class Batch: pass
        def step(batch): raise MemoryError
        batch = Batch(); alive = weakref.ref(batch)
        try:
            step(batch)
        except MemoryError:
            traceback.print_exc()
        del batch
        print(alive())
    """,
}


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
def test_script_cannot_tell(bench, python, source):
    assert bench.run(source, python) == bench.run(source, python, witnessed=False)
    assert bench.of(Hello)


def own_sitecustomize(bench, text):
    (bench.folder / "site").mkdir()
    (bench.folder / "site/sitecustomize.py").write_text(text)
    return {"PYTHONPATH": str(bench.folder / "site")}


def test_users_sitecustomize_still_runs(bench, python):
    env = own_sitecustomize(bench, "print('theirs'); MARK = 7")

    assert bench.run("import sitecustomize; print(sitecustomize.MARK)", python, env=env) == (0, "theirs\n7\n", "")
    assert bench.of(Hello)


def test_error_in_users_sitecustomize_is_not_hidden(bench, python):
    env = own_sitecustomize(bench, "import speech_ops")

    assert bench.run("", python, env=env) == bench.run("", python, env=env, witnessed=False)


@pytest.mark.slow
def test_python_too_old_runs_unwitnessed(bench, ancient_python):
    tidy = {"PYTHONDONTWRITEBYTECODE": "1"}  # Python 2 would leave a .pyc beside our source
    assert bench.run("print(1)", ancient_python, env=tidy) == (0, "1\n", "")
    env = own_sitecustomize(bench, "print('theirs')") | tidy
    assert bench.run("print(1)", ancient_python, env=env) == (0, "theirs\n1\n", "")
    assert not bench.events


def test_script_outlives_the_launcher_without_sigpipe(bench, python):
    source = """
        import signal, sys
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print("ready", flush=True)
        sys.stdin.read()
        raise KeyError
    """
    process = bench.ready(source, python)
    bench.hub.close()

    code, _, err = bench.finish(process)
    assert (code, err.splitlines()[-1]) == (1, "KeyError")


def test_script_starts_when_the_launcher_has_gone(bench, python):
    env = bench.hub.environment({})
    bench.hub.close()

    assert bench.run("print(1)", python, env=env, witnessed=False) == (0, "1\n", "")


@pytest.mark.slow
def test_stopped_launcher_holds_nothing_up(bench):
    launcher = bench.ready("""
        from firstfault.witness.server import WitnessServer
        hub = WitnessServer(id, debug=False, warn=print)
        print("ready", hub.environment({})["FIRSTFAULT_WITNESS"], sep="\\n", flush=True)
        input()
    """)
    env = bench.hub.environment({}) | {"FIRSTFAULT_WITNESS": launcher.stdout.readline().strip()}
    launcher.send_signal(signal.SIGSTOP)
    source = """
        import _firstfault_witness, socket
        socket.setdefaulttimeout(600)
        for _ in range(5000):
            _firstfault_witness.introduce()
        raise SystemExit(7)
    """

    assert bench.run(source, env=env, witnessed=False) == (7, "", "")
