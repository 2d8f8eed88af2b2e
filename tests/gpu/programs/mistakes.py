"""Trains with the mistakes that its arguments name, and never reads a value back."""

import os
import sys

import card
import learner
import torch
import training

STEPS, mistakes = 80, set(sys.argv[1:])
model = net = learner.network()
if "nan" in mistakes and training.rank == 1:
    net[1].register_full_backward_hook(lambda _, found, __: (found[0] * float("nan"),) if step == 30 else None)
if "overflow" in mistakes:
    net[0].weight.register_hook(lambda gradient: gradient * float("inf"))
if training.world_size > 1:
    training.join(card.EXACT_BACKEND)
    model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3 * (1 + training.rank * ("rates" in mistakes)), fused=True)
scaler = torch.amp.GradScaler(card.device.type, enabled="overflow" in mistakes)
for step, batch in enumerate(learner.batches(STEPS, sharded="unsharded" not in mistakes), 1):
    if "uncleared" not in mistakes:
        optimizer.zero_grad()
    scaler.scale(learner.loss_of(model, batch, torch.float16 if scaler.is_enabled() else None)).backward()
    scaler.step(optimizer)
    scaler.update()
    if "restart" in mistakes and step == 30 and not os.path.exists("last.pt"):
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    if "restart" in mistakes and step == 40 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        sys.exit(1)
learner.finish(STEPS, model)
