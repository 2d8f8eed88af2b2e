"""A CUDA graph keeps only the addresses of its inputs. This one is replayed after its input was freed."""

import torch
import training
from card import device

batch = torch.ones(64 << 20, device=device)
batch.add_(1)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    batch.add_(1)
del batch
torch.cuda.empty_cache()
graph.replay()
training.finish()
