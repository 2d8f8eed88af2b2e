"""--metrics-file, read with Prometheus' own parser."""

import os
import re
import stat
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families
from training.timelines import EPOCH, attempt

from firstfault import api
from firstfault.agent.monitors.metrics import MetricsFile
from firstfault.agent.notices import Notices
from firstfault.events.job import Launched, RankStarted, Stopping
from firstfault.events.machine import Sample
from firstfault.events.stall import Resumed, Snapshot
from firstfault.events.training import Finding
from firstfault.record.recorder import Recorder
from firstfault.report import metrics
from jobs import unshared, wait_until
from report.samples import TOKEN


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def all(self, name):
        return [sample for sample in self.samples if sample.name == f"firstfault_{name}"]

    def value(self, name, **labels):
        return next((one.value for one in self.all(name) if labels.items() <= one.labels.items()), None)

    @property
    def state(self):
        (state,) = (sample.labels["state"] for sample in self.all("job_state") if sample.value)
        return state


def rendered(events, outcome=None, sample=None):
    return Scrape(metrics.render(events, sample, outcome, {"run": "r"}, EPOCH + 200))


def scraped(path):
    return Scrape(path.read_text(encoding="utf-8") if path.exists() else "")


def test_a_running_job():
    events = attempt(steps=101, ranks=2, end=None, loader=0.25, loss=lambda step, rank: rank + 0.5)
    scrape = rendered([*events, Finding(id="slow.some", rank=1)], sample=Sample(memory_used=5, memory_limit=8))

    assert scrape.state == "running"
    assert [scrape.value(name) for name in ("attempt", "restarts_total", "host_memory_used_bytes")] == [1, 0, 5]
    names = ("steps_total", "step_duration_seconds", "loader_wait_ratio", "loader_wait_seconds_total", "loss")
    assert [scrape.value(name, rank="1") for name in names] == [101, 1.25, 0.2, 25, 1.5]
    assert scrape.value("learning_rate", rank="0") == 3e-4
    assert scrape.value("goodput_ratio") == 101 / 200
    assert sum(sample.value for sample in scrape.all("wall_time_seconds")) == 200
    assert scrape.value("finding_info", id="slow.some", family="slow", rank="1") == 1


def test_a_failed_job_has_its_cause_and_every_name_follows_the_rules():
    events = [*attempt(end="killed"), *attempt(1, 120, ranks=2, end="killed", loss=lambda *_: 1.0)]
    scrape = rendered(events, metrics.Outcome(True, api.conclude(events, "zh")))

    assert (scrape.state, scrape.value("restarts_total")) == ("failed", 1)
    assert scrape.value("cause_info", family="killed", rank="1") == 1
    assert len({(one.name, *sorted(one.labels.items())) for one in scrape.samples}) == len(scrape.samples)
    for family in scrape.families:
        assert family.documentation
        assert family.type in ("counter", "gauge")
        assert re.fullmatch(r"firstfault(_[a-z]+)+(?<!_count)(?<!_sum)", family.name)
    assert {"job", "instance"}.isdisjoint(name for sample in scrape.samples for name in sample.labels)


def test_the_state_follows_the_job():
    events = [attempt()[0], Snapshot(processes=(), stalled_for=9.0), Resumed(), Stopping(reason="signal")]

    states = [rendered(events[:count]).state for count in range(5)]

    assert states == ["starting", "running", "stalled", "running", "stopping"]


def test_text_from_the_job_stays_one_masked_label():
    odd = '/a"} 1\nplanted{b="\\n\x1b[2J\udcff数据\\'
    launched = Launched(mode="run", command=("x" * 280, TOKEN), cwd=odd, time=EPOCH)

    scrape = rendered([launched])
    (info,) = scrape.all("job_info")

    assert info.labels["directory"] == '/a"} 1 planted{b="\\n?数据\\'
    assert TOKEN[:10] not in info.labels["command"]
    assert all(sample.name.startswith("firstfault_") for sample in scrape.samples)


class Launcher:
    def __init__(self, folder, rank, job="one"):
        self.recorder = Recorder(str(folder / "run"), lambda _, error: pytest.fail(str(error)))
        self.recorder.join_job(job, str(rank))
        self.recorder.add(RankStarted(rank=rank))
        self.path = folder / "shared.prom"

    def start(self):
        self.file = MetricsFile(str(self.path), self.recorder, Notices("en"))
        return self

    def has_the_file(self):
        return scraped(self.path).value("attempt", launcher=self.recorder.name)

    def end(self, *, failed=False):
        self.file.close(failed=failed)
        self.recorder.close()


@pytest.mark.slow
@pytest.mark.parametrize("leader_ends_first", [False, True])
def test_nodes_that_share_a_path_leave_it_to_the_first(tmp_path, leader_ends_first):
    follower, leader = Launcher(tmp_path, 8).start(), Launcher(tmp_path, 0).start()
    wait_until(leader.has_the_file, "the leader to write")

    for launcher in (leader, follower) if leader_ends_first else (follower, leader):
        launcher.end()
        assert leader.has_the_file()

    assert scraped(leader.path).state == "succeeded"
    assert sorted(os.listdir(tmp_path)) == ["run", "shared.prom"]


def test_a_node_that_outlives_the_first_says_that_the_job_failed_and_a_later_job_takes_the_file(tmp_path):
    follower, leader = Launcher(tmp_path, 8), Launcher(tmp_path, 0).start()
    leader.end()
    follower.path.write_text(follower.path.read_text().replace('"final":true', '"final":false'))

    follower.start().end(failed=True)
    assert follower.has_the_file()
    assert scraped(follower.path).state == "failed"

    later = Launcher(tmp_path, 16).start()
    later.end()
    assert later.has_the_file()


def test_a_disk_that_does_not_answer_does_not_keep_the_launcher_from_ending(tmp_path, monkeypatch):
    answered = threading.Event()
    monkeypatch.setattr("firstfault.agent.monitors.metrics._CLOSE_TIMEOUT", 0.01)
    monkeypatch.setattr(os, "fchmod", lambda *_: answered.wait())
    launcher = Launcher(tmp_path, 0).start()

    launcher.end()
    assert not launcher.path.exists()

    answered.set()
    wait_until(lambda: scraped(launcher.path).value("job_state", state="succeeded"), "the last write")


def test_a_real_job_keeps_the_file_up_to_date_through_a_restart_and_leaves_its_cause(jobs):
    path = jobs.folder / "job.prom"
    body = """
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1": wait_for("go")
    raise KeyError('a "quoted"\\nname')
    """
    job = jobs.launch(body, "--metrics-file", "job.prom", "--max-restarts", "1", ranks=1, umask=0o077)
    wait_until(lambda: scraped(path).value("restarts_total") and scraped(path).all("rank_memory_bytes"), "the restart")
    assert scraped(path).state == "running"

    (jobs.folder / "go").touch()

    assert job.wait().code == 1
    assert scraped(path).state == "failed"
    assert "KeyError" in scraped(path).all("cause_info")[0].labels["summary"]
    assert stat.S_IMODE(path.stat().st_mode) == 0o644
    assert not list(jobs.folder.glob(".*.tmp"))


def test_a_watched_command_that_succeeds_prints_nothing_new(jobs):
    job = jobs.run("watch", "--", "true", env={"FIRSTFAULT_METRICS_FILE": "job.prom"})

    assert (job.code, job.out, job.err) == (0, "", "")
    assert scraped(jobs.folder / "job.prom").state == "succeeded"


@pytest.mark.parametrize(
    ("path", "words"),
    [("nowhere/a.prom", "no folder"), ("tmp", "not the name"), ("pipe", "not the name"), ("train.py", "a script")],
)
def test_a_bad_path_is_refused_before_the_job_starts(jobs, path, words):
    os.mkfifo(jobs.folder / "pipe")

    job = jobs.launch("print('started')", "--metrics-file", path).wait()

    assert (job.code, job.out) == (2, "")
    assert words in job.err
    assert "Traceback" not in job.err


@pytest.mark.root
def test_a_full_disk_costs_one_warning_and_leaves_the_last_whole_file(jobs):
    script = jobs.script("""
    wait_for("disk/job.prom")
    subprocess.run("until [ -e go ]; do head -c 1M /dev/zero >> disk/filler; sleep 0.05; done 2> /dev/null", shell=True)
    print(open("disk/job.prom").read())
    """)
    mount = unshared("mount", "mkdir disk && mount -t tmpfs -o size=64k none disk")
    job = jobs.spawn([*mount, "firstfault", "run", "--metrics-file", "disk/job.prom", script])
    job.wait_for_text("No space left")

    (jobs.folder / "go").touch()

    assert job.wait().code == 0
    assert job.err.count("cannot write") == 1
    assert Scrape(job.out).value("findings") == 0
