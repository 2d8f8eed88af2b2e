import json
import sys

import pytest

from firstfault.agent import alerts
from firstfault.agent.options import Options
from firstfault.verdict import Verdict
from report.samples import TOKEN, failed, saying

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="launching needs Linux")


@pytest.fixture(autouse=True)
def outside_kubernetes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.delenv("FIRSTFAULT_TERMINATION_LOG", raising=False)
    monkeypatch.setattr(alerts, "_TERMINATION_LOG", str(tmp_path / "termination-log"))


def send(verdict, **options):
    warnings = []
    alerts.send(verdict, Options(**options), warnings.append)
    return warnings


def test_the_command_reads_the_masked_verdict_and_log_text_is_not_run(tmp_path):
    assert send(saying(f"$(touch ran) `touch ran` {TOKEN}"), on_failure="cat > got.json") == []
    assert json.loads((tmp_path / "got.json").read_text())["notes"] == ["$(touch ran) `touch ran` ***"]
    assert not (tmp_path / "ran").exists()


def test_a_job_that_succeeded_sends_nothing(tmp_path):
    send(Verdict(status="ok"), on_failure="touch ran")
    assert not (tmp_path / "ran").exists()


def test_a_command_that_fails_without_reading_is_only_a_warning():
    assert send(saying("x" * 20_000), on_failure="exit 3") == ["the --on-failure command exited with code 3"]


@pytest.mark.slow
def test_a_stuck_command_is_killed_with_its_children(tmp_path):
    import psutil

    warnings = send(saying("x" * 20_000), on_failure="sleep 600 & echo $! > pid; wait", on_failure_timeout=3)
    assert warnings == ["the --on-failure command was stopped after 3 s"]
    try:
        child = psutil.Process(int((tmp_path / "pid").read_text()))
        if child.status() != psutil.STATUS_ZOMBIE:
            child.wait(60)
    except psutil.NoSuchProcess:
        pass


def test_on_kubernetes_the_termination_message_is_one_bounded_line(tmp_path, monkeypatch):
    message = tmp_path / "termination-log"
    message.touch()
    send(failed())
    assert message.read_bytes() == b""

    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    send(saying("显存\n" * 2000))
    assert 4090 < len(message.read_bytes()) <= 4096
    assert "\n" not in message.read_text(encoding="utf-8")
    send(failed())
    assert message.read_text().endswith("(not GPU memory) [host-oom.cgroup-limit, confirmed]")


def test_a_chosen_termination_file_that_cannot_be_written_is_a_warning(monkeypatch):
    monkeypatch.setenv("FIRSTFAULT_TERMINATION_LOG", "missing/message")
    assert send(failed()) == ["cannot write missing/message: No such file or directory"]


@pytest.mark.slow
def test_a_real_job_alerts_and_keeps_its_own_exit_code(jobs):
    job = jobs.launch("if rank == 1: sys.exit(7)\ntime.sleep(600)", "--on-failure", "cat > got.json; exit 3").wait()
    assert job.code == 7
    assert json.loads((jobs.folder / "got.json").read_text())["cause"]["rank"] == 1
    assert "exited with code 3" in job.err
