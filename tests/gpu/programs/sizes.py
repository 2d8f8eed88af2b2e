"""Rank 1 reduces a far longer tensor. With similar sizes NCCL may return a wrong sum instead of hanging."""

import torch
import torch.distributed as dist
import training
from card import device

training.join()
for number in range(20):
    size = 1 << 20 if (training.rank, number) == (1, 5) else 256
    dist.all_reduce(gradients := torch.ones(size, device=device))
    print("sum", gradients[0].item(), flush=True)
training.finish()
