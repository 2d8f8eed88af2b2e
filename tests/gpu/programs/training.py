"""What the programs share: a tiny model, and joining the group."""

import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from card import device

VOCABULARY = 100
rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def join(backend="nccl"):
    """The ranks meet in the folder first, so that a short timeout need not cover their imports."""
    Path(f"here{rank}").touch()
    while not all(Path(f"here{other}").exists() for other in range(world_size)):
        time.sleep(0.01)
    dist.init_process_group(backend, timeout=timedelta(seconds=int(os.environ.get("GROUP_TIMEOUT", 600))))
    assert total(1) == world_size


def total(number):
    dist.all_reduce(tensor := torch.tensor([float(number)], device=device))
    return tensor.item()


def tokens():
    return torch.randint(VOCABULARY, (64,), device=device)


def build():
    """Whatever is slow the first time happens before the join, while no time limit applies."""
    model = torch.nn.Sequential(torch.nn.Embedding(VOCABULARY, 256), torch.nn.Linear(256, 256)).to(device)
    update(model, model(tokens()).square().mean()).item()
    if world_size == 1:
        return model
    join()
    return torch.nn.parallel.DistributedDataParallel(model)


def update(model, loss):
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    model.zero_grad()
    return loss.detach()


def step(model):
    return update(model, model(tokens()).square().mean())


def times_in(seconds, work):
    """How often `work` can run in that time. All ranks get the same number."""
    count = 1
    while True:
        began = time.monotonic()
        for _ in range(count):
            work()
        torch.cuda.synchronize()
        took = time.monotonic() - began
        took = total(took) / world_size if dist.is_initialized() else took
        if took > 1:
            return int(count * seconds / took)
        count *= 2


def finish():
    torch.cuda.synchronize()
    if dist.is_initialized():
        dist.destroy_process_group()
    print("finished", flush=True)
