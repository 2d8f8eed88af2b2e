"""Compilers do no more work with the witness than without it, and the clock still counts."""

import json
from pathlib import Path

import pytest

from jobs import JOB_PYTHON

PROGRAMS = Path(__file__).parent / "programs"


@pytest.mark.parametrize(("framework", "command"), [("torch", "run"), ("paddle", "paddle")])
def test_compiled_training_gains_no_graph_break_recompile_or_warning(jobs, framework, command):
    program = PROGRAMS / f"compiled_{framework}.py"
    flags = ["--nproc_per_node=1", "--run-dir=run"]

    alone = jobs.spawn([JOB_PYTHON, program, "alone.json"], {"OMP_NUM_THREADS": "1"})
    ours = jobs.start(command, *flags, program, "ours.json", env={"OMP_NUM_THREADS": "1", "FIRSTFAULT_LOG": "debug"})

    assert alone.wait().code == 0, alone.err
    assert ours.wait().code == 0, ours.out + ours.err
    assert "gave up" not in ours.err
    # The cases compile one function many times, which is a finding of the family `slow`.
    assert [one["id"] for one in jobs.verdict("run")["findings"] if one["family"] != "slow"] == []
    before, after = (json.loads((jobs.folder / name).read_text()) for name in ("alone.json", "ours.json"))
    assert any(seen["graphs"] for seen in before.values())
    for case, seen in before.items():
        # Where torch's optimizer breaks the graph, our hook does so a little earlier, and saves a compilation.
        fewer = {count: min(seen[count], after[case][count]) for count in ("compilations", "breaks")}
        assert after[case] == seen | fewer | {"steps": 6}, case
