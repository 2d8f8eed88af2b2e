"""The `slow` findings on real jobs. Ranks that never meet each have a fault of their own, to save on imports.

Each fault takes nearly all of its rank's time, so that it is still large on a machine that is busy.
"""

import pytest

pytestmark = pytest.mark.slow

TORCH = """
import torch
from torch.utils.data import DataLoader, Dataset
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
class Rows(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds
    def __len__(self):
        return self.count
    def __getitem__(self, index):
        time.sleep(self.seconds)  # READ
        return torch.randn(4)
def train(model, batch):
    optimizer.zero_grad()
    model(batch).sum().backward()  # FORWARD
    optimizer.step()
"""


def found(jobs, job):
    """By id: the rank, and the comment that ends the line which is blamed."""
    assert job.wait().code == 0, job.err
    lines = (jobs.folder / "train.py").read_text(encoding="utf-8").splitlines()
    findings = {finding["id"]: finding for finding in jobs.verdict()["findings"] if finding["family"] == "slow"}
    assert all(id in job.out + job.err for id in findings)
    return {id: (one["rank"], lines[one["location"]["line"] - 1].rpartition("# ")[2]) for id, one in findings.items()}


def test_torch_loader_saves_and_recompiling(jobs):
    body = """
class Remote:
    def write(self, data):
        time.sleep(0.03)  # WRITE
    def flush(self):
        pass
def backend(graph, inputs):
    time.sleep(1)
    return graph.forward
if rank == 0:
    for batch in DataLoader(Rows(30, 0.25)):
        train(model, batch)
elif rank == 1:
    began = time.monotonic()
    while time.monotonic() - began < 8:
        train(model, torch.randn(2, 4))
        torch.save(model.state_dict(), Remote())
else:
    compiled = torch.compile(lambda batch: model(batch), backend=backend, dynamic=False, fullgraph=True)
    for size in range(2, 10):
        train(compiled, torch.randn(size, 4))
"""
    assert found(jobs, jobs.launch(TORCH + body, ranks=3)) == {
        "slow.loader": (0, "READ"),
        "slow.saving": (1, "WRITE"),
        "slow.recompiling": (2, "FORWARD"),
    }
    [recompiling] = [finding for finding in jobs.verdict()["findings"] if finding["id"] == "slow.recompiling"]
    assert any("size mismatch at index 0" in item["text"] for item in recompiling["evidence"])


def test_torch_straggler_whichever_call_the_others_wait_in(jobs):
    body = """
parallel = torch.nn.parallel.DistributedDataParallel(model)
for step in range(30):
    train(parallel, torch.randn(2, 4))
    if rank == 1:
        time.sleep(0.3)  # LOG
    if step % 3 == 1:
        dist.barrier()
    if step % 3 == 2:
        dist.all_reduce(torch.ones(1), async_op=True).wait()
dist.barrier()
"""
    assert found(jobs, jobs.launch(TORCH + body, framework="torch")) == {"slow.straggler": (1, "LOG")}


def test_one_compilation_one_evaluation_and_workers_that_keep_up_are_let_be(jobs):
    body = """
def backend(graph, inputs):
    time.sleep(3)
    return graph.forward
parallel = torch.nn.parallel.DistributedDataParallel(model)
score = torch.compile(lambda batch: batch.sum(), backend=backend)
for step, batch in enumerate(DataLoader(Rows(30, 0.05), num_workers=2)):
    time.sleep(0.1)
    train(parallel, batch)
    if step == 10:
        score(batch)
    if step == 20 and rank == 0:
        time.sleep(5)
dist.barrier()
"""
    job = jobs.launch(TORCH + body, framework="torch")
    assert found(jobs, job) == {} and "slow." not in job.out + job.err


def test_paddle_straggler(jobs):
    body = """
model = fw.DataParallel(fw.nn.Linear(4, 4))
optimizer = fw.optimizer.SGD(0.01, parameters=model.parameters())
for step in range(25):
    loss = model(fw.randn([2, 4])).sum()
    if rank == 0:
        time.sleep(0.3)  # LOG
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
"""
    assert found(jobs, jobs.launch(body, framework="paddle")) == {"slow.straggler": (0, "LOG")}


def test_paddle_collate_function_and_recompiling(jobs):
    body = """
import numpy, paddle
model = paddle.nn.Linear(4, 4)
optimizer = paddle.optimizer.SGD(0.01, parameters=model.parameters())
class Rows(paddle.io.Dataset):
    def __len__(self):
        return 30
    def __getitem__(self, index):
        return numpy.full(4, index, "float32")
def collate(samples):
    time.sleep(0.25)  # COLLATE
    return numpy.stack(samples)
def forward(batch):
    time.sleep(0.6)
    return model(batch).sum()
if rank == 0:
    step, batches = lambda batch: model(batch).sum(), paddle.io.DataLoader(Rows(), collate_fn=collate)
else:
    step = paddle.jit.to_static(forward, full_graph=True, backend=None)
    batches = [paddle.randn([size, 4]) for size in range(1, 11)]
for batch in batches:
    step(batch).backward()  # FORWARD
    optimizer.step()
    optimizer.clear_grad()
"""
    job = jobs.start("paddle", "--nproc_per_node", 2, jobs.script(body))
    assert found(jobs, job) == {"slow.loader": (0, "COLLATE"), "slow.recompiling": (1, "FORWARD")}


def test_a_wait_for_the_loader_counts_only_where_the_gpu_is_idle(jobs):
    body = """
from async_device.device import Launch, Meeting, device
from _firstfault_witness.training import device_time
class Event:
    '''As CUDA's: it takes the time when the stream reaches it, and must not be read before.'''
    count = 0
    def __init__(self):
        Event.count += 1
        self.at = None
        device.launch(Launch([Meeting(("event", Event.count), [rank], (), give=tuple, take=self.reached)]))
    def reached(self, _):
        self.at = time.monotonic()
    def query(self):
        return self.at is not None
    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)
device_time.markers[:] = [lambda optimizer: Event]
for batch in DataLoader(Rows(24, 0.3)):
    async_device.kernel(0.5 if rank == 0 else 0.01)
    train(model, batch)
dist.barrier()
"""
    assert found(jobs, jobs.launch(TORCH + body, framework="nccl")) == {"slow.loader": (1, "READ")}
