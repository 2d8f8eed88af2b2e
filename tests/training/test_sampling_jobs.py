"""The sampling findings in real trainings."""

import json
from pathlib import Path

import msgspec
import pytest

from firstfault.diagnose.training.examiner import Examiner
from firstfault.events.readings import ANY_READING

pytestmark = pytest.mark.slow

SCENARIOS = Path(__file__).with_name("sampling")


def examined(folder, scenario):
    """What it expects, and what is found. The ranks' readings come in turns, as in a job."""
    examiner, found = Examiner(["sampling"]), set()
    ranks = [(folder / f"{scenario}.{rank}.readings").read_text().split("\n") for rank in range(2)]
    lines = sorted((place, rank, line) for rank in range(2) for place, line in enumerate(ranks[rank][1:]))
    for _, rank, line in lines:
        reading = {**json.loads(line), "rank": rank}
        assert reading["type"] != "trouble", reading
        examiner.add(msgspec.convert(reading, ANY_READING))
        found |= {finding.id for finding in examiner.findings(2)}
    found |= {finding.id for finding in examiner.findings(2, ended=True, finished=True)}
    return {f"sampling.{name}" for name in ranks[0][0].split()}, found


@pytest.mark.parametrize(("command", "program"), [("run", "with_torch.py"), ("paddle", "with_paddle.py")])
def test_each_scenario_raises_its_findings_and_no_others(jobs, command, program):
    job = jobs.run(command, "--nproc_per_node", 2, SCENARIOS / program, env={"PYTHONDONTWRITEBYTECODE": "1"})

    assert job.code == 0, job.out + job.err
    results = {path.name: examined(jobs.folder, path.name.split(".")[0]) for path in jobs.folder.glob("*.0.readings")}
    assert len(results) == (SCENARIOS / program).read_text().count("@finds(")
    assert {name: found for name, (expected, found) in results.items() if found != expected} == {}


def test_a_finding_is_printed_and_names_the_ranks_and_the_loop(jobs):
    job = jobs.launch(
        """
        fw.manual_seed(0)
        model = fw.nn.parallel.DistributedDataParallel(fw.nn.Linear(8, 1))
        optimizer = fw.optim.SGD(model.parameters(), lr=0.01)
        loader = fw.utils.data.DataLoader(fw.randn(256, 8), 16, shuffle=True)
        for epoch in range(3):
            for x in loader:  # FAULT
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
        dist.destroy_process_group()
        """,
        framework="torch",
    ).wait()

    [finding] = [finding for finding in jobs.verdict()["findings"] if finding["family"] != "slow"]
    assert job.code == 0
    assert "sampling.same-data-on-ranks" in job.err
    assert (finding["id"], finding["confidence"], finding["step"]) == ("sampling.same-data-on-ranks", "confirmed", 1)
    assert finding["summary"].lower().startswith("ranks 0")
    assert finding["location"]["line"] == jobs.marked_line()
    assert "DistributedSampler" in finding["fixes"][0]
