"""Ordinary programs do the same with the training checks as without them."""

import pytest

from training import forked


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_programs_cannot_tell(framework, tmp_path_factory):
    outcomes = []
    for witnessed in (False, True):
        cases, _ = forked.run("ordinary.py", framework, tmp_path_factory.mktemp(framework), witnessed=witnessed)
        outcomes.append({name: (case.codes, case.results) for name, case in cases.items()})
    alone, ours = outcomes

    assert all(codes == [0] for codes, _ in alone.values()), alone
    assert ours == alone
    assert cases["has_a_static_forward"].clock()[-1].count == 8
