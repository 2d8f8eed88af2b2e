"""Ordinary programs do the same with the training checks as without them."""

import pytest
from training import forked

from firstfault.events.weights import Learning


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
    assert 0 < len({one.optimizer for one in cases["sweeps"].readings if isinstance(one, Learning)}) <= 32


@pytest.mark.slow
def test_with_no_checks_no_tensor_is_read(jobs):
    body = """
    model = fw.nn.Linear(4, 4)
    optimizer = fw.optim.SGD(model.parameters(), 0.1)
    optimizer.param_groups[0]["lr"] = fw.tensor(0.1)
    readers = set()
    def note(frame, event, function):
        if event == "c_call" and function.__name__ in ("item", "tolist", "data_ptr", "as_strided"):
            readers.add(frame.f_globals["__name__"].partition(".")[0])
    sys.setprofile(note)
    for batch in fw.utils.data.DataLoader(fw.ones(8, 4)):
        model(batch).sum().backward()
        optimizer.step()
        fw.save(model.state_dict(), "last.pt")
    print("_firstfault_witness" in readers)
    """
    seen = [
        jobs.launch(body, "--training-checks", checks, ranks=1, framework="torch").wait().out
        for checks in ("none", "numerics")
    ]

    assert seen == ["False\n", "True\n"]
