"""The step clock in `top`, in --status-every and in the HTML report."""

import json
import math
import re
import time

import pytest
from msgspec.structs import replace
from training.timelines import attempt

from firstfault import api, catalogue
from firstfault.diagnose.goodput import goodput
from firstfault.diagnose.training.pace import pace
from firstfault.events.base import Frame
from firstfault.events.logged import Progress
from firstfault.events.status import FindingStatus, NodeStatus, RankStatus
from firstfault.events.training import Finding, Steps
from firstfault.logs import reader
from firstfault.report import table, top
from firstfault.report.html import curves, page
from firstfault.report.wrapping import cells
from jobs import wait_until

GIB = 1 << 30
RANK = RankStatus(
    rank=0,
    pid=1,
    state="running",
    cpu=1.0,
    memory=4 * GIB,
    gpu=0,
    gpu_use=0.97,
    gpu_memory=60 * GIB,
    collectives_per_second=12.5,
    location=Frame("/job/train.py", 88, "step"),
    steps=123456,
    step_time=0.3521,
    loader_share=0.12,
    loss=2.31415,
    learning_rate=3e-4,
)


def view(ranks, findings=0, **node):
    found = tuple(
        FindingStatus(id=f"slow.n{n}", summary="a\x1b[2J b " * 40, summary_zh="很慢" * 60) for n in range(findings)
    )
    node = NodeStatus(host="a", time=time.time(), started=0, ranks=tuple(ranks), findings=found, **node)
    return top.View(run="run", running=True, nodes=(node,))


def clock(**fields):
    return next(event for event in attempt(**fields) if isinstance(event, Steps))


def test_the_pace_is_that_of_the_latest_steps():
    seconds = tuple((step, 9.0 if step <= 70 else 2.0) for step in range(2, 101))

    lately = pace(clock(loader=0.5, seconds=seconds, loss=lambda step, _: 1 / step))

    assert (lately.steps, lately.step_time, lately.loader_share, lately.loss) == (100, 2.0, 0.25, 0.01)
    assert pace(Steps()).step_time is None


def test_a_loss_that_is_no_longer_finite_is_not_shown_but_one_that_comes_late_from_a_gpu_is():
    def loss(step, _):
        return 2.0 if step <= 90 else None

    assert pace(clock(loss=loss)).loss is None
    assert pace(clock(loss=loss, on_device=True)).loss == 2.0


@pytest.mark.parametrize("lang", ["en", "zh"])
@pytest.mark.parametrize("findings", [0, 1, 3, 12])
def test_top_fits_a_small_terminal_and_keeps_the_step_and_the_line(lang, findings):
    share = goodput(attempt(loader=0.2, spent={"save": 9.0, "compile": 9.0}, end="killed", on_device=True))
    shown = view((replace(RANK, rank=rank) for rank in range(1000)), findings, goodput=share, on_device=True)

    above, rows = top.screen(shown, lang, width=80, height=24)

    assert len(above) + 1 + len(rows) <= 24
    assert max(map(cells, [*above, *rows])) <= 80
    assert all(line.isprintable() for line in above)
    assert re.search("step 123456.*352 ms.*12%.*2.314.*3e-4", "".join(above))
    assert "".join(above).count("GPU") == 1
    assert ("! slow.n0" in "".join(above)) == bool(findings)
    assert re.search("123456.*train.py:88", rows[1])


def test_a_rank_that_waits_for_its_loader_stands_out_and_one_with_another_loss_does_not():
    odd = {500: {"loader_share": 0.9}, 400: {"loss": 9.0}}
    nodes = view(replace(RANK, rank=rank, **odd.get(rank, {})) for rank in range(1000)).nodes

    _, *rows = table.lines(nodes, "en", width=160, most=3)

    assert [row.split()[0] for row in rows] == ["500", "0", "998"]


def test_a_job_that_makes_no_steps_shows_nothing_new():
    lines = table.compact(view([RankStatus(rank=0, pid=1, state="running")]).nodes[0], "en")

    assert lines[1:] == ["RANK  STATE", "   0  running"]


@pytest.mark.parametrize("lang", ["en", "zh"])
def test_the_status_in_a_log_is_not_taken_for_the_jobs_own_progress(lang):
    ranks = (replace(RANK, steps=step) for step in (7, 8, 9))
    log = "".join(f"firstfault: {line}\n" for rank in ranks for line in table.compact(view([rank]).nodes[0], lang))

    events = reader.read_text(log, catalogue.load().triggers, source="job.log")

    assert not [event for event in events if isinstance(event, Progress)]


def drawn(events, **cause):
    verdict = api.conclude(events, "en")
    return curves.draw(replace(verdict, cause=verdict.cause and replace(verdict.cause, **cause)), events, "en")


def heights(line):
    return [float(point.split(",")[1]) for point in line.points.split()]


def test_attempts_are_drawn_end_to_end_with_findings_and_the_fault_at_their_steps():
    events = [*attempt(steps=50, end="killed"), *attempt(1, 99, steps=150, end="killed")]

    training = drawn([*events, Finding(id="slow.some", step=30, attempt=1)], step=151)

    assert [(mark.at, mark.label) for mark in training.restarts] == [(25, "#2")]
    assert [(flag.at, flag.label) for flag in training.flags] == [(100, "first fault"), (40, "slow")]
    assert [(chart.title, len(chart.lines)) for chart in training.charts][:2] == [
        ("Learning rate", 2),
        ("Step time", 2),
    ]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_loss_that_explodes_leaves_what_came_before_readable(sign):
    def loss(step, _):
        return sign * (10 / step if step <= 20 else min(10.0 ** min(308, 5 * (step - 20)), 1.7e308))

    chart = drawn(attempt(ranks=2, loss=loss)).charts[0]
    before = heights(chart.lines[0])[:20]

    assert max(before) - min(before) > 15
    assert all(0 <= height <= 100 for height in heights(chart.lines[0]))
    assert "reaches" in chart.remark


@pytest.mark.parametrize("value", [0.0, 5e-324, 1e-9, -3.0, 1.7e308])
def test_a_constant_loss_of_any_size_is_a_level_line(value):
    (height,) = set(heights(drawn(attempt(loss=lambda *_: value)).charts[0].lines[0]))

    assert math.isfinite(height)


def test_many_ranks_are_one_line_and_a_band_beside_the_culprit():
    events = attempt(steps=30, ranks=300, end="killed", loss=lambda step, rank: rank + 1 / step)

    chart = drawn(events).charts[0]

    assert [label for _, label in chart.legend] == ["rank 299", "median and range of 300 ranks"]
    assert (len(chart.lines), len(chart.bands)) == (2, 1)


def test_a_run_without_curves_has_the_bar_alone_and_one_without_steps_has_nothing():
    bare, idle = attempt(seconds=(), loader_waits=(), rates=()), attempt(steps=0)
    bare_page, idle_page = (page.render(api.conclude(events, "en"), events, "zh") for events in (bare, idle))

    assert '<rect class="kept"' in bare_page
    assert "<polyline" not in bare_page
    assert 'id="training"' not in idle_page


def test_a_real_job_shows_its_clock_in_top_and_in_its_log(jobs):
    body = """
    import torch
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.125)
    for batch in torch.utils.data.DataLoader(torch.ones(12, 2)):
        optimizer.zero_grad(); model(batch).pow(2).mean().backward(); optimizer.step()
    wait_for("go")
    """
    job = jobs.launch(body, "--status-every", "1", ranks=1)
    job.wait_for_text("firstfault: step 12, ")

    def node():
        nodes = json.loads(jobs.run("top", "--format", "json").out)["nodes"]
        return next((node for node in nodes if node["ranks"][0]["steps"] == 12), None)

    shown = wait_until(node, "the last step")
    (jobs.folder / "go").touch()

    assert job.wait().code == 0
    assert shown["ranks"][0]["learning_rate"] == 0.125
    assert shown["ranks"][0]["step_time"] > 0
    assert 0 < shown["ranks"][0]["loader_share"] <= 1
    assert shown["goodput"]["seconds"]["kept"] > 0
    assert "learning rate 0.125" in jobs.run("top").out
