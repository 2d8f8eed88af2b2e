"""No job fares worse than under the stock launcher: each runs under both, and what came of it is compared."""

import pytest

from differential import scenarios
from differential.outcomes import differences, met_gloos_race, surprises
from differential.sides import Side

RERUNS = 2


def settled(jobs, case, name, side):
    outcome = side.outcome()
    for _ in range(RERUNS):
        if met_gloos_race(case, outcome):
            outcome = Side(jobs, case, name).outcome()
    return outcome


@pytest.mark.parametrize("case", list(scenarios.load()), ids=lambda case: case.name)
def test_same_outcome(jobs, case):
    sides = {name: Side(jobs, case, name) for name in ("stock", "ours")}

    stock, ours = (settled(jobs, case, name, side) for name, side in sides.items())

    if found := list(surprises(case, stock)):
        pytest.fail(f"under the stock launcher: {'; '.join(found)}{stock.report()}", pytrace=False)
    if found := list(differences(stock, ours)):
        pytest.fail(f"under firstfault: {'; '.join(found)}{ours.report()}", pytrace=False)
