"""Trains in three ways that never wait for the GPU by themselves, the last steps behind one long kernel."""

import time

import card
import learner
import torch
import training

# A kernel's first launch may wait while it is loaded. The others must fit into the queue of launches, of about 1,000.
FIRST, BEHIND = 34, 4
LONG = 4  # seconds


def fused_with_scaler(model):
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler(card.device.type)

    def step(batch):
        optimizer.zero_grad()
        scaler.scale(learner.loss_of(model, batch, torch.float16)).backward()
        scaler.step(optimizer)
        scaler.update()

    return step


def capturable(model):

    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(1e-3, device=card.device), capturable=True)
    return lambda batch: learner.step(model, optimizer, batch)


def accumulating(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)

    def step(batch):
        for half in batch.chunk(2):
            learner.loss_of(model, half, torch.bfloat16 if has_bfloat16 else None).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


on_gpu = card.device.type == "cuda"
has_bfloat16 = not on_gpu or torch.cuda.get_device_capability() >= (8, 0)
training.join()
card.occupy(0)
ways = [fused_with_scaler, capturable, accumulating] if on_gpu else [fused_with_scaler, accumulating]
models = [learner.network() for _ in ways]
steps = [way(model) for way, model in zip(ways, models, strict=True)]
card.forbid_waits()
for number, batch in enumerate(learner.batches(FIRST + BEHIND)):
    if number == FIRST:
        card.occupy(LONG if on_gpu else 5 * LONG)
        has_ended = card.event()
    for step in steps:
        step(batch)
    time.sleep(0.15 if number >= FIRST else 0.01)  # so that values are sent home at each step
assert not has_ended(), "something has waited for the GPU"
card.forbid_waits(False)
torch.cuda.synchronize()
learner.finish(FIRST + BEHIND, *models)
