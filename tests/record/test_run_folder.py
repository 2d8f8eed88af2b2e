import itertools
import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

import firstfault
from firstfault.errors import InputError
from firstfault.events.failure import Error, Exited, Raised
from firstfault.events.job import Ended, Launched, Stopping
from firstfault.events.machine import CutOff, RankUsage, Sample
from firstfault.record import reading
from firstfault.record.recorder import Recorder
from jobs import wait_until

HOST = os.uname().nodename


def recorded(run, *events):
    recorder = Recorder(run and str(run), lambda path, error: pytest.fail(f"{path}: {error}"))
    for event in events:
        recorder.add(event)
    return recorder


def ended(ok, time=1.0):
    return Ended(ok=ok, host=HOST, time=time)


def test_what_is_read_back_is_what_the_launcher_judged(tmp_path):
    raised = Raised(error=Error("KeyError", "权重"), rank=1, host=HOST)
    recorder = recorded(tmp_path, raised, Sample(memory_used=5, host=HOST), ended(False))
    recorder.tail(0, 1).append(b"bad \xff byte\n")

    assert reading.is_alive(tmp_path)
    assert recorder.close() == tmp_path
    assert not reading.is_alive(tmp_path)
    assert reading.load(tmp_path) == recorder.events()


def test_a_journal_cut_at_any_byte_gives_the_events_before_the_cut(tmp_path):
    events = [Exited(rank=rank, code=1, text="权重", host=HOST) for rank in range(3)]
    recorded(tmp_path, *events).close()
    journal = next(tmp_path.glob("*/events.jsonl"))
    whole = journal.read_bytes()

    for length in range(len(whole)):
        journal.write_bytes(whole[:length])
        read = [event for event in reading.load(tmp_path) if not isinstance(event, CutOff)]
        assert read == events[: whole[: length + 1].count(b"\n")]


def test_a_record_whose_launcher_died_says_so(tmp_path):
    recorder = recorded(tmp_path, Launched(mode="run", command=("\udcff",), cwd="/", host=HOST, time=3.0))
    assert not any(isinstance(event, CutOff) for event in reading.load(tmp_path))

    recorder.close()

    assert reading.load(tmp_path)[-1] == CutOff(host=HOST, time=3.0)


def test_fields_and_events_of_a_later_version_are_passed_over_but_a_later_format_is_refused(tmp_path):
    recorded(tmp_path).close()
    part = next(tmp_path.iterdir())
    (part / "events.jsonl").write_text('{"type":"novel"}\n{"type":"ended","ok":true,"colour":"red"}\n')
    assert reading.load(tmp_path) == [Ended(ok=True)]

    (part / "part.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="upgrade firstfault"):
        reading.load(tmp_path)


def test_a_run_dir_that_is_used_again_opens_as_its_newest_job_and_keeps_the_older(tmp_path):
    recorded(tmp_path, ended(False)).close()
    recorded(tmp_path, ended(True)).close()

    assert reading.load(tmp_path) == [ended(True)]
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("lost", [".", "*/lock", "*/part.json", "*/output"])
def test_what_is_removed_from_a_run_dir_is_put_back_there(tmp_path, lost):
    recorder = Recorder(str(run := tmp_path / "run"), lambda *_: None)
    recorder.add(ended(False))
    recorder.tail(0, 0).append(b"text\n")
    wait_until(lambda: list(run.glob("*/output/*.log")), "the first writing")

    subprocess.run(["rm", "-rf", *([run] if lost == "." else run.glob(lost))], check=True)

    assert recorder.close() == run
    assert reading.load(run) == recorder.events()


def test_the_tasks_of_one_slurm_step_make_one_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for task in "01":
        for name, value in {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "PROCID": task}.items():
            monkeypatch.setenv(f"SLURM_{name}", value)
        recorded(None, ended(task == "0")).close()

    assert reading.latest_run().name == "slurm-7.0"
    assert sorted(event.ok for event in reading.load(reading.latest_run())) == [False, True]


def test_commands_in_one_interactive_slurm_shell_make_separate_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"JOB_ID": "7", "STEP_ID": "0", "STEP_NUM_TASKS": "2", "PTY_PORT": "4242"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)

    runs = {recorded(None, ended(True)).close().name for _ in range(2)}

    assert len(runs) == 2
    assert "slurm-7.0" not in runs


@pytest.mark.slow
def test_thirty_days_stay_bounded_and_still_span_the_run(tmp_path):
    recorder, days = recorded(tmp_path), 30 * 86400
    usage = tuple(RankUsage(rank=rank, memory=1 << 33, cpu=1.25, open_files=80) for rank in range(8))
    noise = random.Random(0).randbytes(500).hex().encode() + b"\n"
    for second in range(0, days, 20):
        recorder.add(Sample(time=float(second), ranks=usage, host=HOST))
        recorder.add(Raised(error=Error("OSError", "retrying"), fate="thread", rank=0, host=HOST))
        recorder.tail(0, 0).append(noise, 256 << 10)
    recorder.add(Stopping(reason="rank-failed"))
    recorder.add(last := Raised(error=Error("KeyError", "the end"), fate="thread", rank=0, host=HOST))
    recorder.close()

    events = reading.load(tmp_path)
    times = [event.time for event in events if isinstance(event, Sample)]
    assert sum(path.stat().st_size for path in tmp_path.rglob("*")) < 1 << 20
    assert (times[0], times[-1]) == (0, days - 20)
    assert max(later - earlier for earlier, later in itertools.pairwise(times)) < days / 100
    assert last in events


@pytest.mark.parametrize("fixture", sorted((Path(__file__).parent / "format-1").iterdir()), ids=lambda path: path.name)
def test_a_run_folder_of_format_1_opens_whole(fixture, tmp_path):
    """These folders were written by the first release. Never change them: every later one must open them."""
    run = shutil.copytree(fixture, tmp_path / "run")
    expected = json.loads((run / "expected.json").read_text())
    stored = sum(path.read_bytes().count(b"\n") for path in run.glob("*/*.jsonl")) + len([*run.glob("*/output/*")])

    cause = firstfault.explain(run).cause

    assert len(reading.load(run)) == stored
    assert {"id": cause.id, "rank": cause.rank, "line": cause.location and cause.location.line} == expected
