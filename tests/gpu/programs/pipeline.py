"""The last stage stops, and the first waits for it only through the middle one. The argument is `single` or `batch`."""

import sys
import time

import torch
import torch.distributed as dist
import training
from card import device

rank, last = training.rank, training.world_size - 1
activations = torch.ones(1024, device=device)


def transfer(call, peer):
    if 0 <= peer <= last:
        batched = sys.argv[1] == "batch"
        works = dist.batch_isend_irecv([dist.P2POp(call, activations, peer)]) if batched else [call(activations, peer)]
        for work in works:
            work.wait()


training.join()
for number in range(20):
    transfer(dist.irecv, rank - 1)
    transfer(dist.isend, rank + 1)
    if (rank, number) == (last, 5):
        time.sleep(600)  # FAULT
    transfer(dist.irecv, rank + 1)
    transfer(dist.isend, rank - 1)
    print("gradient", activations[0].item(), flush=True)
training.finish()
