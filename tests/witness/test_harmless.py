"""A witnessed script behaves as it does alone."""

import signal

import pytest

from firstfault.events.witnessed import Hello
from jobs import wait_until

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
    "stand-ins pass for built-in functions": """
        import ctypes, faulthandler, inspect, os, pickle, posix, resource, sys, types
        for f in (sys.exit, os._exit, os.kill, os.execv, sys._current_frames, resource.setrlimit,
                  faulthandler.is_enabled, faulthandler.disable, ctypes.CDLL.__getitem__):
            print(inspect.isbuiltin(f), inspect.isroutine(f), f.__name__, pickle.loads(pickle.dumps(f)) is f)
        print(inspect.getfullargspec(os.kill), inspect.signature(sys.exit), {posix.kill: 1}[os.kill])
        print(isinstance(sys.stdout.write, types.BuiltinMethodType), inspect.getfullargspec(sys.stdout.write))
    """,
    "stand-ins can be mocked": """
        import multiprocessing, os, sys, threading, traceback
        from unittest import mock
        for name in ("sys.exit", "os._exit", "sys.stdout.write"):
            with mock.patch(name, autospec=True) as fake:
                eval(name)("3")
            print(fake.call_args)
        with mock.patch.object(multiprocessing.process.BaseProcess, "run", autospec=True, return_value=5):
            print(multiprocessing.Process().run())
        original = vars(traceback.TracebackException)["format"]
        print(list(original(traceback.TracebackException(KeyError, KeyError(1), None))))
    """,
    "its mocks are not called by us": """
        import sys
        from unittest import mock
        with mock.patch("os.getpid") as a, mock.patch("os.fstat") as b, mock.patch("builtins.open") as c:
            try:
                {}["x"]
            except KeyError:
                print("failed")
                try:
                    sys.exit(1)
                except SystemExit:
                    pass
        print(a.called, b.called, c.called)
    """,
    "stand-ins work while Python shuts down": """
        import builtins, os, sys
        class Last:
            def __del__(self, write=sys.stdout.write, kill=os.kill, pid=os.getpid(), out=os.write, exit=os._exit):
                write(""); kill(pid, 0); out(1, b"last words"); exit(0)
        os.last = Last()
        sys.kept = [sys.modules[name] for name in sys.modules]
    """,
    "the import system is as it was": """
        import json, sys
        print([getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path])
        print(type(json.__spec__), json.__spec__._initializing, bool(getattr(sys.__spec__, "_initializing", False)))
    """,
    "its own modules have standard names": """
        import sys
        for name in {"select", "resource", "fcntl", "sitecustomize"}.difference(sys.builtin_module_names):
            with open(name + ".py", "w") as file:
                file.write("MINE = True")
            __import__("importlib").invalidate_caches()
            print(__import__(name).MINE)
    """,
    "disabling faulthandler leaves its handlers": """
        import faulthandler, os, signal
        signal.signal(signal.SIGABRT, lambda *_: print("handled"))
        print(faulthandler.disable())
        os.kill(os.getpid(), signal.SIGABRT)
    """,
    "an exception from a signal handler passes through our reading of a message": """
        import os, signal, traceback
        def alarm(*_): raise TimeoutError
        signal.signal(signal.SIGALRM, alarm)
        class Slow(Exception):
            armed = False
            def __str__(self):
                if Slow.armed:
                    signal.setitimer(signal.ITIMER_REAL, 0.001)
                    signal.pause()
                return "slow"
        try:
            raise Slow
        except Slow as error:
            summary = traceback.TracebackException.from_exception(error)
            Slow.armed = True
            try:
                list(summary.format())
                str(error)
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
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        os.closerange(3, 2048)
        files = [open("file%d" % n, "w") for n in range(1100)]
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


def test_module_on_the_users_path_is_not_run_in_place_of_a_standard_one(bench, python):
    (bench.folder / "lib").mkdir()
    for name in ("select", "resource", "fcntl"):
        (bench.folder / f"lib/{name}.py").write_text("print('selecting data')")

    bench.assert_same("import os; print(os.environ['PYTHONPATH'].split(':')[0])", python, env={"PYTHONPATH": "lib"})


def test_subinterpreter_comes_and_goes(bench, python):
    pytest.importorskip("_testcapi")
    source = """
        import _testcapi, sys
        for _ in range(2):
            print(_testcapi.run_in_subinterp("print(SystemExit(3).code, flush=True)"), flush=True)
        print(SystemExit(4).code)
        sys.exit(0)
    """
    bench.assert_same(source, python)
    assert len(bench.of(Hello)) == 1


def test_rank_answers_after_its_modules_are_patched_as_gevent_does(bench, python):
    source = """
        import _thread, os, select, time
        _thread.get_ident = lambda: 1
        _thread.allocate_lock = _thread.start_new_thread = select.poll = time.sleep = os.close = None
        os.closerange(3, 2048)
        raise KeyError(os.write(1, b"ready\\n") + len(os.read(0, 1)))  # FAULT
    """
    process = bench.ready(source, python)

    answers = wait_until(lambda: bench.hub.probe([process.pid], 1), "an answer")
    bench.finish(process)

    assert [thread.frames[-1].line for thread in answers[process.pid].threads] == [bench.line()]
    assert [event.error.kind for event in bench.raised("fatal")] == ["KeyError"]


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
