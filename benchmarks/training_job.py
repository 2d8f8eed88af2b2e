"""The job of benchmarks/training.py.

Its arguments are torch or paddle, the layers, the steps, the seconds of a step, and other steps to note the totals at.
It times the five places of a step at which the witness can be entered, and leaves out the work between them.
"""

import gc
import importlib
import json
import os
import sys
from pathlib import Path
from time import monotonic, thread_time

import numpy
import psutil

fw = importlib.import_module(sys.argv[1])
layers, steps, length = int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
TORCH, WIDTH, BATCH, EPOCH = fw.__name__ == "torch", 72, 8, 200
PLACES = ("batch", "backward", "gradient", "before step", "after step")
rank = int(os.environ.get("RANK") or os.environ["PADDLE_TRAINER_ID"])
ranks = int(os.environ.get("WORLD_SIZE") or os.environ["PADDLE_TRAINERS_NUM"])
data = fw.utils.data if TORCH else fw.io
spent, since = dict.fromkeys(PLACES, 0.0), [0.0]


def start(*_):
    since[0] = thread_time()


def stop(place):
    spent[place] += thread_time() - since[0]


class Samples(data.Dataset):
    values = numpy.random.default_rng(0).normal(size=(EPOCH * BATCH * ranks, WIDTH)).astype("float32")

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


class Optimizer(fw.optim.SGD if TORCH else fw.optimizer.SGD):
    def step(self):
        stop("before step")
        update(self)
        start()


def batches():
    if TORCH:
        sampler = data.DistributedSampler(Samples(), ranks, rank)
        loader = data.DataLoader(Samples(), BATCH, sampler=sampler)
    else:
        sampler = data.DistributedBatchSampler(Samples(), BATCH, ranks, rank, shuffle=True)
        loader = data.DataLoader(Samples(), batch_sampler=sampler)
    for epoch in range(steps):
        sampler.set_epoch(epoch)
        yield from loader


def build():
    (fw.manual_seed if TORCH else fw.seed)(0)
    net = fw.nn.Sequential(*[fw.nn.Linear(WIDTH, WIDTH) for _ in range(layers)])
    for weight in list(net.parameters())[:2]:  # the witness hooks the gradient of the first bias
        weight.register_hook(start)
        after = weight.register_post_accumulate_grad_hook if TORCH else weight._register_backward_hook
        after(lambda *_: stop("gradient"))
    if ranks == 1:
        return net
    if TORCH:
        fw.distributed.init_process_group("gloo")
        return fw.nn.parallel.DistributedDataParallel(net)
    fw.distributed.init_parallel_env()
    return fw.DataParallel(net)


def forward(inputs):
    """Each layer adds to its input, so that no gradient vanishes."""
    for layer in net:
        inputs = inputs + 0.1 * layer(inputs)
    return inputs


def totals():
    listener = sys.modules.get("_firstfault_witness.listener")
    path = listener and Path(f"/proc/self/task/{listener.native_id()}/schedstat")
    return spent | {"own thread": int(path.read_text().split()[0]) / 1e9 if path else 0.0, "wall": monotonic()}


def stop_at(owner, name):
    """The engine that runs the backward pass takes far longer than we do, and varies by more."""
    engine = getattr(owner, name)

    def run(*arguments, **keywords):
        stop("backward")
        return engine(*arguments, **keywords)

    setattr(owner, name, run)


stop_at(*((fw.autograd, "_engine_run_backward") if TORCH else (fw.base.core.eager, "run_backward")))
model = build()
net = getattr(model, "module", getattr(model, "_layers", model))
net.forward = forward
update = Optimizer.__base__.step
optimizer = Optimizer(model.parameters(), 1e-3) if TORCH else Optimizer(1e-3, model.parameters())
ballast, feed, marks = numpy.ones(1 << 20), batches(), {}
for step in range(1, steps + 1):
    began = thread_time()
    model.zero_grad() if TORCH else optimizer.clear_grad()
    start()
    batch = next(feed)
    stop("batch")
    loss = model(batch).square().mean()
    start()
    loss.backward()
    start()
    optimizer.step()
    stop("after step")
    while thread_time() - began < length:  # it also empties the caches, as real work would
        ballast += 1
    if str(step) in sys.argv[5:] or step == steps:
        marks[step] = totals()
        if not length:
            gc.collect()
            marks[step]["memory"] = psutil.Process().memory_info().rss
clock = sys.modules.get("_firstfault_witness.training.clock")
assert "FIRSTFAULT_WITNESS" not in os.environ or clock.state.steps == steps, "the witness has not followed the job"
if rank == 0:
    Path("marks.json").write_text(json.dumps(marks))
