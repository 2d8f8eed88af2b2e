"""What the programs of the training checks share: a model with an optimizer, and its data."""

import hashlib
import os
import time
from pathlib import Path

import torch
import training
from card import device
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WIDTH, BATCH = 64, 8
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # or else cuBLAS may round differently in a second stream


class Samples(Dataset):
    def __init__(self, count, seconds):
        self.values = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(0))
        self.seconds = seconds

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return self.values[index]


def batches(count, *, sharded=True, seconds=0):
    data = Samples(count * BATCH * (training.world_size if sharded else 1), seconds / BATCH)
    sampler = DistributedSampler(data, training.world_size, training.rank) if sharded else None
    for batch in DataLoader(data, BATCH, sampler=sampler, pin_memory=device.type == "cuda"):
        yield batch.to(device, non_blocking=True)


def network():
    torch.manual_seed(0)
    layers = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Tanh(), torch.nn.Linear(WIDTH, WIDTH)
    return torch.nn.Sequential(*layers).to(device)


def loss_of(model, batch, precision=None):
    with torch.autocast(device.type, precision, enabled=precision is not None):
        return (model(batch).float() - batch).square().mean()


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def finish(steps, *models):
    """Leaves a digest of the weights, to be compared with that of another run."""
    weights = [weight.detach().cpu().numpy().tobytes() for model in models for weight in model.parameters()]
    if training.rank == 0:
        Path("weights").write_text(hashlib.sha256(b"".join(weights)).hexdigest())
    print(f"trained for {steps} steps", flush=True)
    training.finish()
