"""What the cases share, alike in torch and Paddle. `main` forks the ranks of each case."""

import hashlib
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import numpy as np

FRAMEWORK = sys.argv[1]
TORCH = FRAMEWORK == "torch"
if TORCH:
    import torch as fw
    import torch._dynamo
    import torch.distributed as dist
    from torch import nn

    Module, tensor, Wrap = nn.Module, fw.tensor, nn.parallel.DistributedDataParallel
else:
    import paddle as fw
    import paddle.distributed as dist
    from paddle import nn

    Module, tensor, Wrap = nn.Layer, fw.to_tensor, fw.DataParallel

CASES = {}


def case(ranks=1, only=None):
    def add(function):
        if only in (None, FRAMEWORK):
            CASES[function.__name__] = ranks, function
        return function

    return add


def seed(number):
    (fw.manual_seed if TORCH else fw.seed)(number)


def network(depth=1):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(8, 8), nn.Tanh())), nn.Linear(8, 2))


def sgd(parameters, rate=0.05):
    return fw.optim.SGD(parameters, rate) if TORCH else fw.optimizer.SGD(rate, parameters=list(parameters))


def adam(parameters, rate=0.01):
    return fw.optim.AdamW(parameters, rate) if TORCH else fw.optimizer.AdamW(rate, parameters=list(parameters))


def clear(optimizer):
    optimizer.zero_grad() if TORCH else optimizer.clear_grad()


def set_rate(optimizer, rate):
    optimizer.param_groups[0].update(lr=rate) if TORCH else optimizer.set_lr(rate)


def freeze(module, frozen=True):
    for parameter in module.parameters():
        setattr(parameter, *(("requires_grad", not frozen) if TORCH else ("stop_gradient", frozen)))


def assign(parameter, value):
    parameter.data.copy_(value) if TORCH else parameter.set_value(value)


def average(tensors):
    for one in tensors:
        total = one.detach().clone()
        dist.all_reduce(total)
        assign(one, total / dist.get_world_size())


def batches(steps=48, source=None):
    """Each step's number, inputs and targets. Every rank has its own, unless a `source` is given."""
    random = np.random.default_rng(dist.get_rank() if source is None else source)
    for step in range(1, steps + 1):
        x = random.standard_normal((16, 8), dtype="float32")
        yield step, tensor(x), tensor(x[:, :2] * x[:, 2:4] + x[:, 4:6])


def divide_data():
    """Only the making of such a sampler is seen; `batches` gives each rank its own."""
    fw.utils.data.DistributedSampler(range(64)) if TORCH else fw.io.DistributedBatchSampler(range(64), 4)


def error(output, target):
    return ((output - target) ** 2).mean()


def update(loss, optimizer):
    clear(optimizer)
    loss.backward()
    optimizer.step()


def train(model, optimizer=None, steps=48):
    optimizer = optimizer or sgd(model.parameters())
    for _, x, y in batches(steps):
        update(error(model(x), y), optimizer)
    return model


def _rank(function, rank, size, ports):
    addresses = [f"127.0.0.1:{port}" for port in ports]
    if "_firstfault_witness" in sys.modules:  # as a fork server's child does
        sys.modules["_firstfault_witness"].introduce()
    if TORCH:
        dist.init_process_group("gloo", init_method=f"tcp://{addresses[-1]}", rank=rank, world_size=size)
    else:
        os.environ.update(
            PADDLE_TRAINER_ID=str(rank),
            PADDLE_TRAINERS_NUM=str(size),
            PADDLE_MASTER=addresses[-1],
            PADDLE_CURRENT_ENDPOINT=addresses[rank],
            PADDLE_TRAINER_ENDPOINTS=",".join(addresses[:size]),
            PADDLE_DISTRI_BACKEND="gloo",
        )
        if size > 1:
            dist.init_parallel_env()
    seed(0)
    result = function(rank)
    if isinstance(result, Module):
        values = b"".join(np.asarray(one.detach().tolist()).tobytes() for one in result.parameters())
        result = hashlib.sha256(values).hexdigest()
    Path(f"result.{function.__name__}.{rank}").write_text(json.dumps(result))
    if size > 1:
        dist.barrier()


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [one.getsockname()[1] for one in sockets]
    for one in sockets:
        one.close()
    return ports


def main():
    outcomes, context = {}, multiprocessing.get_context("fork")
    for name in [name for name in sys.argv[2:] or CASES if name in CASES]:
        size, function = CASES[name]
        ports = _free_ports(size + 1)
        ranks = [context.Process(target=_rank, args=(function, rank, size, ports)) for rank in range(size)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join(120)
            process.kill()
        results = [json.loads(path.read_text()) for path in sorted(Path().glob(f"result.{name}.*"))]
        outcomes[name] = {
            "pids": [one.pid for one in ranks],
            "codes": [one.exitcode for one in ranks],
            "results": results,
        }
    print(json.dumps(outcomes))
