"""Nothing that leaves the recorder, to disk or to a reader, holds a credential."""

import json
import random
import subprocess
import sys

import pytest

from firstfault import redact
from firstfault.events.failure import Error, Raised
from firstfault.events.job import Launched, Notice
from firstfault.events.status import STATUS_FILE
from firstfault.record import codec, layout, reading
from firstfault.record.recorder import Recorder
from firstfault.record.tail import OutputTail

SECRET = "Tr0ub4dorHorse"
TOKEN = "hf_" + "q7Zr2LmX9vB4nK8pW3sT5yHc"


def recorder_in(folder):
    return Recorder(str(folder), lambda path, error: pytest.fail(f"{path}: {error}"))


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file()).decode()


def test_starting_workers_does_not_wait_for_the_rules(tmp_path):
    script = f"""
import sys
from firstfault.events.job import RankStarted
from firstfault.record.recorder import Recorder
recorder = Recorder({str(tmp_path)!r}, print)
recorder.tail(0, 0)
recorder.add(RankStarted(rank=0, pid=1, host="node1"))
recorder.close()
print([name for name in sys.modules if name.startswith("firstfault.redact.")])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_events_output_and_status_lose_a_variable_of_the_job(tmp_path, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", SECRET)
    recorder = recorder_in(tmp_path)
    recorder.add(Raised(error=Error("E", f"raised {SECRET}")))
    recorder.tail(0, 0).append(f"printed {SECRET}\n".encode())
    recorder.publish(STATUS_FILE, json.dumps({"ranks": [{"last_output": f'"last" {SECRET}'}]}).encode())
    recorder.close()

    assert SECRET not in on_disk(tmp_path) + repr(recorder.events())
    assert all(f"{word} ***" in on_disk(tmp_path) for word in ("raised", "printed"))
    assert json.loads((recorder.part / STATUS_FILE).read_text()) == {"ranks": [{"last_output": '"last" ***'}]}


def test_a_command_that_arrives_late_masks_what_came_before_it(tmp_path):
    recorder = recorder_in(tmp_path)
    recorder.add(Notice(text=f"saw {SECRET}"))
    recorder.tail(0, 0).append(f"saw {SECRET}\n".encode())
    assert repr(recorder.events()).count(SECRET) == 2

    recorder.add(Launched(mode="spawn", command=("t.py", "--password", SECRET), cwd="/"))
    recorder.close()

    assert SECRET not in on_disk(tmp_path) + repr(recorder.events())
    assert recorder.events()[1].command == ("t.py", "--password", "***")


def test_a_message_that_was_stored_unmasked_is_masked_when_it_is_read(tmp_path):
    recorder = recorder_in(tmp_path)
    recorder.close()
    (recorder.part / layout.JOURNAL).write_bytes(codec.encode(Raised(error=Error("E", f"password={SECRET}"))))

    assert reading.load(tmp_path) == [Raised(error=Error("E", "password=***"))]


def test_output_is_masked_alike_however_it_is_split_into_writes(tmp_path):
    written = f"a {TOKEN} 显存\r50%\npassword:  {SECRET}\n- name: HF_TOKEN\n  value: abc\nend {TOKEN}".encode()
    for seed in range(20):
        tail, done, chance = OutputTail("out"), 0, random.Random(seed)
        while done < len(written):
            tail.append(written[done : (done := done + chance.randint(1, 12))])
            tail.update_file()
            tail.file.mirror(tmp_path)
        assert (tmp_path / "out").read_bytes() == tail.content()
        assert tail.content() == redact.text(written.decode()).encode()


def test_no_cut_of_the_output_leaves_part_of_a_credential():
    written = f"{'x' * 20_000} postgres://ana:{SECRET}@db and --password {SECRET} and {TOKEN} ok".encode()
    for size in range(1, 120):
        tail = OutputTail("out")
        tail.append(written)
        last = tail.content(last=size)
        tail.keep_last(size)
        assert last == tail.content()
        assert last.endswith(b"k")
        assert not set(last.decode()) & set("T04H7Z5")


def test_a_job_keeps_its_own_output_while_its_record_and_report_are_masked(jobs):
    body = "import os\nprint('using', os.environ['DB_PASS'])\nraise ValueError(os.environ['DB_PASS'] + ' was refused')"
    job = jobs.launch(body, "--run-dir", "run", env={"DB_PASS": SECRET}).wait()

    assert f"using {SECRET}" in job.out
    assert SECRET not in on_disk(jobs.folder / "run")
    assert "*** was refused" in jobs.run("explain", "run").out
