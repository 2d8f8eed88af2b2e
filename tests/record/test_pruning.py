"""Old successful runs go, and nothing that may be the user's goes with them."""

import os

import msgspec
import pytest

from firstfault.events.job import Ended
from firstfault.record import layout, pruning
from firstfault.record.recorder import Recorder

HOST = os.uname().nodename


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(pruning, "KEPT", 0)
    return tmp_path / layout.DEFAULT_HOME


def started(*outcomes, run_dir=None):
    recorder = Recorder(run_dir and str(run_dir), lambda path, error: pytest.fail(f"{path}: {error}"))
    for ok in outcomes:
        recorder.add(Ended(ok=ok, host=HOST, time=1.0))
    recorder.tail(0, 1).append(b"loss 0.5\n")
    recorder.join_job("job7", "0")
    return recorder


def finished(*outcomes, run_dir=None):
    """The part."""
    recorder = started(*outcomes, run_dir=run_dir)
    recorder.close()
    return recorder.part


def contents(folder):
    return sorted(folder.rglob("*"))


def test_only_old_runs_that_succeeded_at_every_attempt_go(home, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT", 1)
    runs = [finished(*outcomes).parent for outcomes in ([True], [False], [False, True], [], [True])]
    for age, run in enumerate(runs):
        os.utime(run, (age, age))

    pruning.prune(home)

    assert [run.exists() for run in runs] == [False, True, True, True, True]


def test_a_run_that_is_alive_stays(home):
    recorder = started(True)
    earlier = finished(True).parent

    pruning.prune(home)

    assert (recorder.part.exists(), earlier.exists()) == (True, False)
    recorder.close()


def test_dumps_drafts_and_the_files_that_tasks_share_are_ours(home):
    part = finished(True)
    (part / "flight").mkdir()
    for name in ("flight/rank_3", "status.json", ".status.json.new", "output/.attempt0.log.new", "../.job7.lead"):
        (part / name).touch()

    pruning.prune(home)

    assert contents(home) == [home / ".gitignore"]


@pytest.mark.parametrize("make", ["touch", "mkdir", "link"])
@pytest.mark.parametrize("name", ["../notes", "../.job8.lead", "notes", "output/train.log", "flight/model.pt"])
def test_anything_foreign_keeps_the_whole_run_but_not_the_others(home, name, make):
    part, other = finished(True), finished(True)
    (part / "flight").mkdir()
    (part / name).symlink_to("absent") if make == "link" else getattr(part / name, make)()
    before = contents(part.parent)

    pruning.prune(home)

    assert (contents(part.parent), other.exists()) == (before, False)


@pytest.mark.parametrize("name", ["..", ".", "output", "events.jsonl"])
def test_what_was_moved_away_and_linked_back_stays(home, tmp_path, name):
    part = finished(True)
    path = (part / name).resolve()
    path.symlink_to(path.rename(tmp_path / "archived"))
    before = contents(tmp_path)

    pruning.prune(home)

    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["slurm-4711", "20260101-000000-aaaa", "baseline"])
def test_a_run_dir_stays_whatever_its_name(home, name):
    part = finished(True, run_dir=home / name)

    pruning.prune(home)

    assert (part / layout.JOURNAL).exists()


def test_a_folder_of_ours_stays_once_it_has_been_given_as_a_run_dir(home):
    first = finished(True)
    second = finished(True, run_dir=first.parent)

    pruning.prune(home)

    assert first.exists() and second.exists()


def test_a_run_dir_stays_even_with_the_very_name_that_we_would_have_chosen(home):
    part = finished(True)
    header = msgspec.structs.replace(layout.new_header(chosen=True), run=part.parent.name)
    (part / layout.HEADER).write_bytes(msgspec.json.encode(header))

    pruning.prune(home)

    assert (part / layout.JOURNAL).exists()
