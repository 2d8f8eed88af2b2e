"""Captures a step and replays it. The arguments are the seconds to pause inside the capture, and those to replay."""

import sys
import time

import torch
import torch.distributed as dist
import training
from card import device

WIDTH = 2048
pause, seconds = map(float, sys.argv[1:])
table, tokens = torch.ones(WIDTH, WIDTH, device=device), training.tokens()


def step():
    total = torch.nn.functional.embedding(tokens, table @ table)[0, :1].clone()
    dist.all_reduce(total)
    return total


def replay():
    graph.replay()
    torch.cuda.synchronize()


torch.cuda.synchronize()
training.join()
with torch.cuda.stream(torch.cuda.Stream()):  # a capture needs a warm-up on a side stream
    step().item()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    result = step()
    time.sleep(pause)
table.fill_(2)
replays = training.times_in(seconds, replay)
print("under way", flush=True)
for _ in range(replays):
    replay()
assert result.item() == 4 * WIDTH * training.world_size
graph.reset()  # NCCL does not destroy a communicator while a graph refers to it
training.finish()
