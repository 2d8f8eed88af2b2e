"""Warms up on a side stream, captures a whole step while values are on their way, replays it, and steps plainly."""

import learner
import torch
from card import device

WARM_UP, REPLAYS, AFTER = 5, 200, 5
model = learner.network()
optimizer = torch.optim.Adam(model.parameters(), capturable=True)
batches, held = learner.batches(WARM_UP + REPLAYS + AFTER), torch.zeros(learner.BATCH, learner.WIDTH, device=device)
(side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
with torch.cuda.stream(side):
    for _ in range(WARM_UP):
        learner.step(model, optimizer, next(batches))
torch.cuda.current_stream().wait_stream(side)
optimizer.zero_grad()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    learner.step(model, optimizer, held)
for _ in range(REPLAYS):
    held.copy_(next(batches))
    graph.replay()
for batch in batches:
    learner.step(model, optimizer, batch)
learner.finish(WARM_UP + REPLAYS + AFTER, model)
