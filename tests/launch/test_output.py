"""Output arrives complete and in whole lines, and trouble with it never reaches the job."""

import contextlib
import fcntl
import os
import re
import struct
import subprocess
import sys
import termios
import threading
import time

import pytest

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
    from firstfault.process.output import console, sink

    monkeypatch.setattr(console, "SETTLE", 0)
    monkeypatch.setattr(console, "TURN", 3000)
    with (tmp_path / "out").open("wb") as file:
        screen = console.Screen(sink.Sink(file.fileno(), pytest.fail))
        slow, ending = console.Writer(), console.Writer()
        for writer, data in ((slow, b"loss "), (ending, b"done\n"), (ending, b""), (slow, b"0.5\n")):
            screen.write(writer, data)
        screen.sink.flush(lambda: 60)

    assert (tmp_path / "out").read_bytes() == b"loss 0.5\ndone\n"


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


def test_a_stopped_reader_loses_only_what_does_not_fit_and_that_is_counted(monkeypatch):
    from firstfault.process.output import sink

    monkeypatch.setattr(sink, "BUFFER", 200_000)
    monkeypatch.setattr(sink, "PATIENCE", 0.3)
    reading, writing = os.pipe()
    troubles = []
    blocked = sink.Sink(writing, troubles.append)

    for _ in range(1000):
        blocked.write(b"x" * 999 + b"\n")
        blocked.wait_for_room()

    assert 0 < blocked.dropped < 800_001
    assert [type(trouble) for trouble in troubles] == [sink.Stalled]
    with open(reading, "rb") as pipe:
        assert pipe.read(1_000_000 - blocked.dropped) == (b"x" * 999 + b"\n") * (1000 - blocked.dropped // 1000)


IMPATIENT = """
import sys
from firstfault.process.output import sink
sink.PATIENCE = 0.3
from firstfault.cli import main
sys.exit(main(sys.argv[1:]))
"""


def with_its_output_unread(jobs, ending, **streams):
    script = jobs.script(f"{FLOOD}\n{ending}")
    return jobs.spawn([sys.executable, "-c", IMPATIENT, "run", script], stdout=subprocess.PIPE, **streams)


def test_a_reader_that_has_stopped_does_not_keep_a_batch_job_from_ending(jobs):
    job = with_its_output_unread(jobs, "sys.exit(4)").wait()

    assert (job.code, len(job.process.communicate()[0]) < 100_000) == (4, True)
    assert re.search(r"firstfault: 2\.[89] MiB of the job's output was dropped.*\nfirstfault: rank 0", job.err)


@pytest.mark.slow
def test_a_pager_may_pause_for_as_long_as_its_user_likes(jobs):
    with terminal() as (streams, _, _):
        job = with_its_output_unread(jobs, "sys.exit(4)", stdin=streams["stdin"])
        job.wait_for_text("firstfault: rank 0")
        time.sleep(1)

        assert job.process.communicate()[0] == (b"x" * 999 + b"\n") * 3000
        assert (job.code, job.err.count("dropped")) == (4, 0)


@pytest.mark.slow
def test_a_signal_ends_the_wait_for_a_pager(jobs):
    with terminal() as (streams, _, _):
        job = with_its_output_unread(jobs, "sys.exit(4)", stdin=streams["stdin"])
        job.wait_for_text("firstfault: rank 0")

        job.process.terminate()

        assert (job.wait().code, job.err.count("dropped")) == (4, 1)
        job.process.stdout.close()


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


def test_no_line_is_made_of_the_two_sides_of_a_gap(monkeypatch):
    from firstfault.process.output import sink

    monkeypatch.setattr(sink, "BUFFER", 100_000)
    monkeypatch.setattr(sink, "PATIENCE", 0)
    reading, writing = os.pipe()
    blocked = sink.Sink(writing, lambda _: None)
    before = b"x" * 999_999 + b"\nloss 0."

    blocked.write(before)
    blocked.write(b"5\nloss 0.")
    with open(reading, "rb") as pipe:
        assert pipe.read(len(before)) == before
        blocked.flush(lambda: 60)
        blocked.write(b"4\nloss 0.3\n")
        assert (pipe.read(10), blocked.dropped) == (b"\nloss 0.3\n", 11)
