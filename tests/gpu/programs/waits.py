"""The CPU waits for a loader or a save while kernels are queued. That is a loss only if the GPU runs out of them."""

import sys

import card
import learner
import torch

SECONDS = 8
loading, computing, saves = float(sys.argv[1]), float(sys.argv[2]), sys.argv[3] == "yes"
steps, model = int(SECONDS / max(loading, computing)), learner.network()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
card.occupy(0)
for batch in learner.batches(steps, seconds=loading):
    card.occupy(computing)
    learner.step(model, optimizer, batch)
    if saves:
        torch.save(model.state_dict(), "last.pt")
learner.finish(steps, model)
