"""Output arrives complete and in whole lines, and trouble with it never reaches the job."""

import contextlib
import fcntl
import mmap
import os
import re
import struct
import subprocess
import sys
import termios
import textwrap
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from firstfault.process.output import backlog, console, relay, sink, spool
from jobs import FIRSTFAULT, need, wait_until


def test_lines_written_in_pieces_by_many_ranks_arrive_whole_and_in_order(jobs):
    job = jobs.launch(
        """
        for number in range(3000):
            for piece in (f"rank {rank} ", f"line {number} ", "x" * (number % 7 * 900), "\\n"):
                os.write(1, piece.encode())
        """,
        ranks=4,
    ).wait()

    lines = [re.fullmatch(r"rank (\d) line (\d+) x*", line) for line in job.out.splitlines()]
    assert all(lines)
    for rank in "0123":
        assert [int(line[2]) for line in lines if line[1] == rank] == list(range(3000))


def test_bytes_pass_unchanged_and_each_stream_keeps_its_place(jobs):
    data = b"\xff\x00\x1b[31m\r\n" + b"y" * 3_000_000 + b"\nno newline"
    (jobs.folder / "data").write_bytes(data)

    jobs.launch("sys.stdout.buffer.write(open('data', 'rb').read()); os.write(2, b'err\\n')", ranks=1).wait()

    assert (jobs.folder / "job0.out").read_bytes() == data
    assert (jobs.folder / "job0.err").read_bytes() == b"err\n"


def test_streams_bound_for_one_file_keep_their_order(jobs):
    body = "for number in range(500):\n    os.write(1 + number % 2, b'%d\\n' % number)"

    job = jobs.launch(body, ranks=1, stderr=subprocess.STDOUT).wait()

    assert job.out.split() == list(map(str, range(500)))


def test_an_unfinished_line_shows_at_once_and_holds_no_one_up_for_long(jobs):
    job = jobs.launch("""
        if rank:
            wait_for("seen")
            print("other")
        else:
            os.write(1, b"prompt> ")
        wait_for("go")
    """)

    job.wait_for_text("prompt> ")
    (jobs.folder / "seen").touch()
    job.wait_for_text("other")
    (jobs.folder / "go").touch()

    assert job.wait().out == "prompt> \nother\n"


def test_a_rank_that_ends_does_not_cut_into_the_line_of_another(monkeypatch, tmp_path):
    monkeypatch.setattr(console, "SETTLE", 0)
    monkeypatch.setattr(console, "TURN", 3000)
    with (tmp_path / "out").open("wb") as file:
        screen = console.Screen(sink.Sink(file.fileno(), pytest.fail))
        slow, ending = console.Writer(), console.Writer()
        for writer, data in ((slow, b"loss "), (ending, b"done\n"), (ending, b""), (slow, b"0.5\n")):
            screen.write(writer, data)
        assert screen.sink.wait_until_written(screen.sink.queued, 60)

    assert (tmp_path / "out").read_bytes() == b"loss 0.5\ndone\n"


def test_a_flood_waits_for_the_end_of_the_line_of_another(monkeypatch, tmp_path):
    monkeypatch.setattr(console, "SETTLE", 0)
    monkeypatch.setattr(console, "TURN", 3000)
    flood = b"step\n" * 1_000_000
    with (tmp_path / "out").open("wb") as file:
        screen = console.Screen(sink.Sink(file.fileno(), pytest.fail))
        slow, flooding = console.Writer(), console.Writer()
        screen.write(slow, b"loss ")
        screen.write(flooding, flood)
        assert flooding.is_full
        screen.write(slow, b"0.5\n")
        assert screen.sink.wait_until_written(screen.sink.queued, 60)

    assert (tmp_path / "out").read_bytes() == b"loss 0.5\n" + flood


def test_a_rank_may_reopen_and_close_its_streams(jobs):
    job = jobs.launch("""
        print("before")
        if rank:
            with open("/dev/stdout", "w") as again:  # which would empty a file that it wrote to directly
                again.write("reopened\\n")
        os.closerange(1, 1000)
        time.sleep(0.2)
        os._exit(0)
    """).wait()

    assert (job.code, sorted(job.out.split()), job.err) == (0, ["before", "before", "reopened"], "")


@contextlib.contextmanager
def terminal():
    ours, theirs = os.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 41, 133, 0, 0))
    screen = bytearray()

    def read():
        with contextlib.suppress(OSError):
            while data := os.read(ours, 4096):
                screen.extend(data)

    threading.Thread(target=read, daemon=True).start()
    yield {"stdin": theirs, "stdout": theirs, "stderr": theirs}, screen, lambda keys: os.write(ours, keys)
    os.close(theirs)


def test_on_a_terminal_the_ranks_see_one_and_the_debugger_works(jobs):
    body = """
        print("\\x1b[32m", sys.stdout.isatty(), sys.stderr.isatty(), tuple(os.get_terminal_size()))
        if rank == 1:
            answer = 6 * 7
            breakpoint()
            print("resumed")
    """
    with terminal() as (streams, screen, type_in):
        job = jobs.launch(body, **streams)
        wait_until(lambda: b"(Pdb) " in screen, "the prompt")
        type_in(b"p answer + 1\n")
        wait_until(lambda: b"43\r\n" in screen, "the answer")
        type_in(b"c\n")
        wait_until(lambda: b"resumed\r\n" in screen, "the rest")

        assert job.wait().code == 0
        assert screen.count(b"\x1b[32m True True (133, 41)\r\n") == 2


def test_a_progress_bar_is_redrawn_in_place_as_it_goes(jobs):
    body = """
        from tqdm import tqdm
        for step in tqdm(range(3), mininterval=0):
            wait_for(f"step{step}")
    """
    with terminal() as (streams, screen, _):
        job = jobs.launch(body, ranks=1, **streams)
        for step in range(3):
            wait_until(lambda step=step: f"{step}/3".encode() in screen, "the bar")
            (jobs.folder / f"step{step}").touch()

        assert job.wait().code == 0
        wait_until(lambda: screen.endswith(b"\n"), "the last bar")
        assert screen.count(b"\n") == 1


FLOOD = "for _ in range(3000):\n    print('x' * 999)\nopen(f'finished{rank}', 'w').close()"


def test_a_reader_that_leaves_costs_one_warning(jobs):
    job = jobs.launch(FLOOD, stdout=subprocess.PIPE)

    job.process.stdout.close()

    assert job.wait().code == 0
    assert job.err.count("\n") == job.err.count("firstfault: warning: cannot write to stdout") == 1


def test_the_job_runs_on_while_its_reader_pauses_and_nothing_is_lost(jobs):
    job = jobs.launch(FLOOD, stdout=subprocess.PIPE)

    wait_until(lambda: len(list(jobs.folder.glob("finished*"))) == 2, "the job to finish unread")

    assert job.process.communicate()[0] == (b"x" * 999 + b"\n") * 6000
    assert (job.code, job.err) == (0, "")


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full 2>&1", "<&- >&- 2>&-"])
def test_the_exit_code_survives_closed_and_full_streams(jobs, redirection):
    script = jobs.script("print('hello')\nsys.exit(5)")

    job = jobs.spawn(["sh", "-c", f'exec "$@" {redirection}', "sh", *FIRSTFAULT, "run", script]).wait()

    assert job.code == 5
    assert jobs.verdict()["cause"]["exit_code"] == 5


NUMBERED = """
    for number in range(40_000):
        os.write(1, b"%d %d " % (rank, number) + b"x" * 990 + b"\\n")
        if number == 1000:
            ready()
    open(f"finished{rank}", "w").close()
"""


def numbers_of(rank, data, prefix=b""):
    lines = [re.fullmatch(re.escape(prefix) + rb"(\d) (\d+) x{990}", line) for line in data.splitlines()]
    assert all(lines)
    return [int(line[2]) for line in lines if int(line[1]) == rank]


def is_held_back(pid):
    return "pipe_w" in Path(f"/proc/{pid}/wchan").read_text()


def test_a_stalled_reader_holds_back_only_those_who_write_to_it(jobs):
    other = """
        if rank == 2:
            wait_for("stalled")
            print("e" * 999_999, "still heard", file=sys.stderr)
            sys.exit()
    """
    job = jobs.launch(textwrap.dedent(other) + textwrap.dedent(NUMBERED), ranks=3, stdout=subprocess.PIPE)
    pids = job.ready(0, 1)

    for _ in range(30):  # longer than an unfinished line may keep its turn
        wait_until(lambda: all(map(is_held_back, pids)), "the ranks to block")
        time.sleep(0.05)
    (jobs.folder / "stalled").touch()
    job.wait_for_text("still heard")

    assert not list(jobs.folder.glob("finished*"))
    out = job.process.communicate()[0]
    assert numbers_of(0, out) == numbers_of(1, out) == list(range(40_000))
    assert (job.code, job.err.count("firstfault")) == (0, 0)


@pytest.mark.parametrize(
    ("command", "log", "prefix"),
    [
        (["run", "--log-dir=log", "--tee=1"], "log/*/*/0/stdout.log", b"[default0]:"),
        (["paddle"], "log/workerlog.0", b""),
    ],
    ids=["tee", "paddle"],
)
def test_a_stalled_reader_holds_back_no_rank_that_has_a_log_file(jobs, command, log, prefix):
    job = jobs.start(*command, "--nproc_per_node=1", jobs.script(NUMBERED), stdout=subprocess.PIPE)

    wait_until((jobs.folder / "finished0").exists, "the job to finish unread")
    (log,) = jobs.folder.glob(log)
    wait_until(lambda: log.read_bytes().count(b"\n") == 40_000, "the whole log")

    assert numbers_of(0, job.process.communicate()[0], prefix) == list(range(40_000))
    assert (job.code, list((jobs.folder / "tmp").glob(".firstfault-*"))) == (0, [])


def test_the_verdict_does_not_wait_for_the_reader_of_stdout_but_our_exit_does(jobs):
    job = jobs.launch(f"{FLOOD}\nsys.exit(4)", ranks=1, stdout=subprocess.PIPE)

    job.wait_for_text("firstfault: rank 0")

    with pytest.raises(subprocess.TimeoutExpired):
        job.process.wait(relay.PATIENCE + 1)
    assert job.process.communicate()[0] == (b"x" * 999 + b"\n") * 3000
    assert (job.code, job.err.count("dropped")) == (4, 0)


def test_after_a_signal_we_exit_and_the_reader_still_gets_everything_with_the_verdict_last(jobs):
    script = jobs.script(textwrap.dedent(NUMBERED) + "time.sleep(300)")
    job = jobs.start("run", "--log-dir=log", "--tee=1", script, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    wait_until((jobs.folder / "finished0").exists, "the job to finish unread")

    job.process.terminate()

    assert job.wait().code == 1
    out, _, verdict = job.process.communicate()[0].partition(b"firstfault: ")
    assert numbers_of(0, out, b"[default0]:") == list(range(40_000))
    assert b"SIGTERM" in verdict


def test_the_detached_writer_ends_when_its_reader_leaves(jobs):
    job = jobs.launch(f"{FLOOD}\ntime.sleep(300)", ranks=1, stdout=subprocess.PIPE)
    wait_until((jobs.folder / "finished0").exists, "the job to finish unread")
    job.process.terminate()
    job.wait()
    assert len(jobs.survivors()) == 1

    job.process.stdout.close()

    wait_until(lambda: not jobs.survivors(), "the writer to end")


LEFT_RUNNING = "while [ ! -e go ]; do sleep 0.05; done; seq 30000; echo done >>/dev/stderr; touch uploaded"


@pytest.mark.parametrize("piped", [False, True], ids=["file", "pipe"])
def test_what_the_job_leaves_running_loses_no_line(jobs, piped):
    streams = {"stdout": subprocess.PIPE} if piped else {}
    job = jobs.launch(f"subprocess.Popen({LEFT_RUNNING!r}, shell=True)", "--keep-children", **streams).wait()

    (jobs.folder / "go").touch()

    out = job.process.communicate()[0]
    wait_until(lambda: not jobs.survivors(), "the writer to end after them")
    assert sorted(map(int, (out or job.out).split())) == sorted([*range(1, 30_001)] * 2)
    assert (job.code, job.err.count("done\n")) == (0, 2)


def test_stdout_ends_with_the_job_if_what_is_left_running_has_only_stderr(jobs):
    body = f"subprocess.Popen({LEFT_RUNNING!r}, shell=True, stdout=subprocess.DEVNULL)\nprint('bye')"
    job = jobs.launch(body, "--keep-children", ranks=1, stdout=subprocess.PIPE)

    assert job.process.communicate()[0] == b"bye\n"

    (jobs.folder / "go").touch()
    wait_until(lambda: "done\n" in job.err, "the child's output")


AS_A_FILE = """
    import fcntl, stat
    for stream in (sys.stdout, sys.stderr):
        fcntl.lockf(stream, fcntl.LOCK_EX)
        start = stream.tell()
        print(f"step of rank {rank}", file=stream, flush=True)
        os.fsync(stream.fileno())
        os.fdatasync(stream.fileno())
        status = os.fstat(stream.fileno())
        assert stat.S_ISREG(status.st_mode) and start + 15 == stream.tell() <= status.st_size
        fcntl.lockf(stream, fcntl.LOCK_UN)
    subprocess.run("sync /dev/stdout /dev/stderr && dd conv=fsync status=none </dev/null", shell=True, check=True)
"""


@pytest.mark.parametrize(
    ("command", "logs"),
    [
        (["run", "--nproc_per_node=1"], "job0.*"),
        (["run", "--nproc_per_node=1", "--preload=json"], "job0.*"),
        (["run", "--nproc_per_node=1", "--log-dir=log", "--redirects=3"], "log/**/std*.log"),
        (["run", "--nproc_per_node=1", "--log-dir=log", "--tee=3", "--preload=json"], "job0.*"),
        (["paddle", "--nproc_per_node=1"], "log/workerlog.0"),
        (["watch", "--", sys.executable], "job0.*"),
    ],
    ids=["console", "preloaded", "redirects", "tee", "paddle", "watch"],
)
def test_a_stream_is_a_file_where_the_stock_launcher_gives_one(jobs, command, logs):
    job = jobs.run(*command, jobs.script(AS_A_FILE))

    assert job.code == 0, job.err
    assert "".join(log.read_text() for log in jobs.folder.glob(logs)).count("step of rank 0\n") == 2


def test_output_that_is_thrown_away_can_be_sought_and_is_still_recorded(jobs):
    job = jobs.launch("sys.stdout.tell()\nprint('loss of', rank)\nsys.exit(3)", ranks=1, stdout=subprocess.DEVNULL)

    assert job.wait().code == 3
    assert [log.read_text() for log in jobs.folder.glob(".firstfault/*-*/*/output/*")] == ["loss of 0\n"]


def test_a_log_file_of_its_own_holds_a_line_as_soon_as_the_rank_has_written_it(jobs):
    body = """
        import glob
        print("step 1")
        assert open(*glob.glob("log/*/*/0/stdout.log")).read() == "step 1\\n"
    """

    job = jobs.launch(body, "--log-dir=log", "--redirects=1", ranks=1).wait()

    assert (job.code, job.err) == (0, "")


def test_ranks_that_share_a_file_are_recorded_apart(jobs):
    body = "print('from', rank)\nready()\nwait_for(f'ready{1 - rank}')\nsys.exit(3) if rank else time.sleep(300)"

    jobs.launch(body, stderr=subprocess.STDOUT).wait()

    logs = sorted(jobs.folder.glob(".firstfault/*-*/*/output/*"))
    assert [log.read_text() for log in logs] == ["from 0\n", "from 1\n"]


def test_a_shell_may_append_to_its_streams_by_name(jobs):
    script = "for n in $(seq 100); do echo $n; echo $n >>/dev/stdout; echo $n >>/dev/stderr; done"

    job = jobs.run("run", "--no-python", "sh", "-c", script)

    assert job.err.split() == job.out.split()[::2] == job.out.split()[1::2] == list(map(str, range(1, 101)))


def read_out(source):
    return b"".join(iter(source.read, b""))


def test_a_spool_keeps_only_what_is_unread():
    source, theirs = spool.open_spool()
    with open(theirs, "wb", buffering=0) as stream:
        for _ in range(2000):
            stream.write(b"\0x" * 1500)
            assert read_out(source) == b"\0x" * 1500

        assert os.fstat(theirs).st_blocks * 512 <= 2 * mmap.PAGESIZE


def test_a_spool_gives_up_what_a_second_descriptor_writes_over_its_start():
    source, theirs = spool.open_spool()
    with open(theirs, "wb", buffering=0) as stream, ThreadPoolExecutor() as pool:
        stream.write(b"first\n")
        reopening, seen = pool.submit(open, f"/proc/self/fd/{theirs}", "wb", 0), bytearray()
        wait_until(lambda: seen.extend(source.read()) or reopening.done(), "the spool to let it")
        with reopening.result() as again:
            for writer, line in ((again, b"second\n"), (stream, b"third\n"), (again, b"4th\n")):
                writer.write(line)
                seen += read_out(source)

    assert seen == b"first\nsecond\nthird\n4th\n"


def test_what_a_full_disk_would_not_take_is_counted(jobs):
    with open("/dev/full", "wb") as full:
        job = jobs.launch("print('x' * 1023)", stdout=full).wait()

    assert (job.code, job.err.count("warning"), job.err.count("2 KiB of the job's output was dropped")) == (0, 1, 1)


@pytest.mark.root
def test_nothing_is_lost_to_a_disk_that_is_full_for_a_while(jobs):
    need("unshare")
    script = jobs.script("""
        subprocess.run("cat /dev/zero >small/filler 2>/dev/null", shell=True)
        print(*range(20_000), sep="\\n")
        wait_for("go")
        os.remove("small/filler")
    """)
    shell = 'mkdir small && mount -t tmpfs -o size=1m tmpfs small && "$@" >small/out && cat small/out'
    job = jobs.spawn(["unshare", "--mount", "sh", "-c", shell, "sh", *FIRSTFAULT, "run", script])

    job.wait_for_text("cannot write to stdout")
    (jobs.folder / "go").touch()

    assert job.wait().out.split() == list(map(str, range(20_000)))


def test_with_no_room_anywhere_the_loss_is_counted_and_no_line_is_made_of_the_two_sides_of_the_gap(monkeypatch):
    monkeypatch.setattr(backlog, "_spill", lambda _: None)
    reading, writing = os.pipe()
    blocked = sink.Sink(writing, pytest.fail)
    before = b"x" * 999_999 + b"\nloss 0."

    blocked.write(before)
    with monkeypatch.context() as short:
        short.setattr(backlog, "MOST_IN_MEMORY", 0)
        blocked.write(b"5\nloss 0.")
    blocked.write(b"4\nloss 0.3\n")

    with open(reading, "rb") as pipe:
        assert (pipe.read(len(before) + 10), blocked.dropped) == (before + b"\nloss 0.3\n", 11)
