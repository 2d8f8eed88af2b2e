"""The witness's thread is in no script's way, and only the processes that need it have it."""

import subprocess

import pytest

from firstfault.events.failure import Raised
from firstfault.events.witnessed import Hello

RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1"}

SCRIPTS = {
    "frames are named by their threads": """
        import sys, threading
        names = {thread.ident: thread.name for thread in threading.enumerate()}
        print([names[ident] for ident in sys._current_frames()])
        print(len(sys._current_frames()), sys._current_frames()[threading.get_ident()] is sys._getframe())
        print(set(getattr(sys, "_current_exceptions", dict)()) <= set(names))
    """,
    "every thread is joined": """
        import _thread, threading, time
        threading.Thread(target=time.sleep, args=(0.05,)).start()
        for thread in threading.enumerate():
            if thread is not threading.current_thread():
                thread.join()
        while threading.active_count() > 1 or _thread._count():
            time.sleep(0.01)
    """,
    "a child has one thread": """
        import os, subprocess, sys
        count = "import os; print(len(os.listdir('/proc/self/task')), flush=True)"
        subprocess.run([sys.executable, "-c", count])
        if os.fork() == 0:
            exec(count)
        else:
            os.wait()
    """,
    "fork leaves no warning filter behind": """
        import pickle, subprocess, warnings
        before = list(warnings.filters)
        subprocess.run(["true"], preexec_fn=int)
        print(warnings.filters == before, pickle.loads(pickle.dumps(warnings.filters)) == before)
    """,
    "every real-time signal can be waited for": """
        import os, signal, time
        for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])
            os.kill(os.getpid(), number)
            time.sleep(0.002)
            print(signal.sigtimedwait([number], 5).si_signo)
    """,
    "every real-time signal can be handled": """
        import os, signal
        for number in range(signal.SIGRTMIN, signal.SIGRTMAX + 1):
            print(signal.signal(number, lambda number, _: print(number)))
            os.kill(os.getpid(), number)
    """,
}


@pytest.mark.parametrize("source", SCRIPTS.values(), ids=SCRIPTS)
def test_script_cannot_tell(bench, python, source):
    bench.assert_same(source, python, env=RANK)


def test_psutil_lists_the_threads_that_threading_does(bench):
    source = """
        import psutil, threading
        names = {thread.native_id: thread.name for thread in threading.enumerate()}
        print([names[thread.id] for thread in psutil.Process().threads()], psutil.Process().num_threads())
    """
    bench.assert_same(source, env=RANK)


NEW_USER = "print(ctypes.CDLL(None).unshare(0x10000000), flush=True)"
UNSHARING = {
    "rank": NEW_USER,
    "os.unshare": f"print(os.unshare(os.CLONE_NEWUSER)) if hasattr(os, 'unshare') else {NEW_USER}",
    "forked child": f"os.wait() if os.fork() else {NEW_USER}",
    "new Python": f"subprocess.run([sys.executable, '-c', 'import ctypes; {NEW_USER}'])",
}


@pytest.mark.parametrize("entry", UNSHARING.values(), ids=UNSHARING)
def test_process_can_enter_a_user_namespace(bench, python, entry):
    if subprocess.run(["unshare", "--user", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")

    assert bench.assert_same(f"import ctypes, os, subprocess, sys\n{entry}", python, env=RANK) in ("0\n", "None\n")


def test_rank_with_threads_of_its_own_keeps_ours_when_it_prepares_a_sandbox(bench):
    source = """
        import ctypes, threading, time
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        unshare = ctypes.CDLL(None).unshare
        print("ready", flush=True); input()
    """
    process = bench.ready(source, env=RANK)

    assert list(bench.hub.probe([process.pid], 30)) == [process.pid]


def test_finalizers_never_run_on_our_thread(bench, python):
    source = """
        import gc, os, threading, time
        for _ in range(40):
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        class Window:
            def __del__(self): os.write(1, threading.current_thread().name.encode())
        def drop():
            window = Window()
            window.cycle = window
        gc.collect(); gc.set_threshold(40); gc.collect()
        drop()
        os.write(1, b"ready\\n"); os.read(0, 1)
        gc.collect()
    """
    process = bench.ready(source, python)

    for _ in range(5):  # each answer makes far more objects than the threshold allows
        assert len(bench.hub.probe([process.pid], 30)[process.pid].threads) == 41

    assert bench.finish(process) == (0, "MainThread", "")


def test_rank_answers_after_it_has_taken_the_signal(bench, python):
    source = "import signal\nsignal.pthread_sigmask(0, [signal.SIGRTMAX - 5])\nprint('ready', flush=True); input()"
    process = bench.ready(source, python)

    assert list(bench.hub.probe([process.pid], 30)) == [process.pid]


CHILD = """
import os, subprocess, sys
subprocess.run([sys.executable, "-c", "print('ready', flush=True); input()"], env=dict(os.environ, **{variables}))
"""


@pytest.mark.parametrize(
    ("outer", "inner", "answers"),
    [(RANK, {}, False), ({}, {}, False), ({}, RANK, True), ({"SLURM_PROCID": "0"}, RANK, True)],
    ids=["a rank's helper", "a script's helper", "a launcher's worker", "a worker of a launcher that srun started"],
)
def test_only_a_child_with_rank_variables_of_its_own_answers(bench, outer, inner, answers):
    process = bench.ready(CHILD.format(variables=inner), env=outer)
    bench.hub.drain(30)
    child = bench.of(Hello)[-1].pid

    assert set(bench.hub.probe([process.pid, child], 60)) == ({process.pid, child} if answers else {process.pid})


def test_helper_still_reports_its_exception(bench, python):
    bench.run("import subprocess, sys\nsubprocess.run([sys.executable, '-c', '1 / 0'])", python, env=RANK)

    [event] = bench.of(Raised)
    assert (event.fate, event.error.kind, event.pid) == ("fatal", "ZeroDivisionError", bench.of(Hello)[-1].pid)


SAVE = """
import atexit, os, sys, threading
def save():
    if threading.current_thread() is not threading.main_thread():
        threading.main_thread().join()
    os.write(1, b"ready\\n"); os.read(0, 1)  # FAULT
"""


@pytest.mark.parametrize("ending", ["1 / 0", "sys.exit(1)", "pass"])
@pytest.mark.parametrize("lingering", ["threading.Thread(target=save).start()", "atexit.register(save)"])
def test_rank_that_lives_on_after_its_end_gives_its_stacks(bench, python, lingering, ending):
    process = bench.ready(f"{SAVE}{lingering}\n{ending}", python, env=RANK)

    threads = bench.hub.probe([process.pid], 30, entries=True)[process.pid].threads

    assert ("save", bench.line()) in [(thread.frames[-1].function, thread.frames[-1].line) for thread in threads]


LOADER = """
import os
class Stuck(Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, i):
        os.write(1, b"ready\\n"); os.read(os.pipe()[0], 1)  # FAULT

list(DataLoader(Stuck(), num_workers=1))
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_dataloader_worker_gives_its_stack(bench, framework):
    process = bench.ready(bench.imports(framework) + LOADER, env=RANK)
    bench.hub.drain(30)

    answers = bench.hub.probe({hello.pid for hello in bench.of(Hello)} - {process.pid}, 60)

    assert [answer.threads[0].frames[-1].line for answer in answers.values()] == [bench.line()]
