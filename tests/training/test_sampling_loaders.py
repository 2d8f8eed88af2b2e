"""The witness follows the loaders, and a script cannot tell."""

import pytest

from jobs import JOB_PYTHON

pytestmark = pytest.mark.slow

SETUP = {
    "run": """
import torch as fw
from torch.utils.data import DataLoader, Dataset, IterableDataset
fw.manual_seed(0)
model = fw.nn.Linear(4, 1)
optimizer = fw.optim.SGD(model.parameters(), lr=0.01)
""",
    "paddle": """
import paddle as fw
from paddle.io import DataLoader, Dataset, IterableDataset
fw.seed(0)
model = fw.nn.Linear(4, 1)
optimizer = fw.optimizer.SGD(0.01, parameters=model.parameters())
""",
}
ROWS = """
import numpy as np
np.random.seed(0)
class Rows(Dataset):
    def __init__(self, read=None):
        self.read = read
    def __len__(self):
        return 8
    def __getitem__(self, index):
        if self.read:
            self.read(index)
        return np.full(4, index, "float32")
def step(x):
    model(x).mean().backward()
    optimizer.step()
"""
NOTICED = """
import copy, inspect, pickle, traceback, warnings
sys.stdout = open(sys.argv[1], "w")
def fails(call):
    try:
        call()
    except Exception as error:
        print(type(error), [(frame.filename, frame.name) for frame in traceback.extract_tb(error.__traceback__)])
for workers in (0, 2):
    loader = DataLoader(Rows(), batch_size=2, shuffle=True, num_workers=workers, persistent_workers=workers > 0)
    print(sorted(vars(pickle.loads(pickle.dumps(loader.batch_sampler)))), sorted(vars(loader)))
    for epoch in range(2):
        for x in loader:
            step(x)
            print(x.tolist())
batches = iter(DataLoader(Rows(), batch_size=4))
fetch = batches.__next__
print(fetch().tolist(), fetch().tolist(), inspect.ismethod(fetch), fetch == batches.__next__, sorted(vars(batches)))
fails(fetch)
print(fw.rand([1]).tolist(), np.random.rand())
"""
NOTICED_IN_TORCH = """
fails(lambda: next(iter(DataLoader(Rows(lambda index: 1 / 0)))))
next(iter(DataLoader(Rows(lambda index: print([frame.filename for frame in traceback.extract_stack()])))))
fails(lambda: pickle.dumps(batches))
print(len(pickle.dumps(DataLoader(Rows()))), len(copy.deepcopy(DataLoader(Rows()))))
print(next(iter(DataLoader(Rows()))).resize_(100).shape)

class Longer(IterableDataset):
    __len__ = lambda self: 1
    __iter__ = lambda self: iter(range(2))
with warnings.catch_warnings(record=True) as warned:
    list(DataLoader(Longer()))
    loader = DataLoader(Longer())
    len(loader), [x for x in loader]
print([(warning.filename, warning.lineno) for warning in warned])

class Doubled(type(batches)):
    def __next__(self):
        return 2 * super().__next__()
print([x.tolist() for x in Doubled(DataLoader(Rows()))])

odd = [fw.eye(2).to_sparse(), fw.empty(2, device="meta"), fw.ones(2, 0), fw.ones(()), fw.ones(2, 3).bfloat16().t()]
odd += [np.array([None, 1]), np.array(["a", "b"]), np.float32(1), object(), {}, [[], "text"], fw.ones(2).expand(9, 2)]
from torch.nested import nested_tensor
print(len([x for x in DataLoader([*odd, nested_tensor([fw.ones(1), fw.ones(2)])], None, collate_fn=lambda x: x)]))

@fw.compile(backend="eager")
def epoch(loader):
    return sum(model(x).sum() for x in loader)
epoch(DataLoader(fw.ones(4, 4), 2))
counters = fw._dynamo.utils.counters
print(counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))
"""


@pytest.mark.parametrize("command", SETUP)
def test_a_script_sees_what_it_would_without_the_witness(jobs, command):
    script = jobs.script(SETUP[command] + ROWS + NOTICED + (NOTICED_IN_TORCH if command == "run" else ""))

    plain = jobs.spawn([JOB_PYTHON, jobs.folder / script, "plain"]).wait()
    ours = jobs.run(command, "--nproc_per_node", 1, jobs.folder / script, "ours", env={"FIRSTFAULT_LOG": "debug"})

    assert (plain.code, ours.code) == (0, 0), plain.err + ours.out + ours.err
    assert (jobs.folder / "ours").read_text() == (jobs.folder / "plain").read_text()
    assert "gave up" not in ours.err


def test_waits_are_counted_once_and_evaluation_is_not_taken_for_training(jobs):
    script = """
from _firstfault_witness.training import clock, loaders
now = 0
loaders.monotonic = lambda: now
loaders._note_raise = lambda _: loaders._raised_at.update({threading.get_ident(): now})
def takes(seconds):
    def read(index):
        global now
        now += seconds
    return read
class Nested(IterableDataset):
    def __iter__(self):
        takes(1000)(0)
        return iter(DataLoader(Rows(takes(1)), 2))
step(fw.ones(4))
for x in DataLoader(Nested(), None):
    step(x)
    list(DataLoader(Rows(takes(10)), 2))
print(clock.state.spent["loader"], loaders.state.training.trained)

seen = []
loaders.at_batch.add(lambda run, _, batch: seen.append(run.indices == batch[:, 0].tolist()))
batches = iter(DataLoader(Rows(lambda index: 1 / (index - 3)), 2))
for _ in range(4):
    try:
        next(batches)
    except ZeroDivisionError:
        pass
print(seen)
"""
    job = jobs.launch(SETUP["run"] + ROWS + script, ranks=1).wait()

    assert job.out.splitlines() == ["1328.0 4", "[True, True, True]"], job.err
