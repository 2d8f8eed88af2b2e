"""A loop on FSDP2, with accumulation. The mistake: one sample of rank 1 is all zeros, and is divided by its norm."""

import outcome
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

ACCUMULATION, BATCH = 2, 8
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
for part in (model[0], model[2], model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.1, total_iters=8)
samples = torch.randn(outcome.STEPS * ACCUMULATION * BATCH * mesh.size(), 4)
sampler = torch.utils.data.DistributedSampler(samples, shuffle=False)
if outcome.MISTAKE:
    samples[11 * ACCUMULATION * BATCH * mesh.size() + 1] = 0  # in step 12
batches = iter(torch.utils.data.DataLoader(samples, BATCH, sampler=sampler))

losses, rates = [], []
for _ in range(outcome.STEPS):
    losses.append(0.0)
    rates.append(schedule.get_last_lr()[0])
    for part in range(ACCUMULATION):
        batch = next(batches)
        batch = batch / batch.norm(dim=1, keepdim=True)
        model.set_requires_gradient_sync(part == ACCUMULATION - 1)
        loss = (model(batch) - batch.sum(1, keepdim=True)).square().mean() / ACCUMULATION
        loss.backward()  # FAULT
        losses[-1] += loss.item()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    optimizer.zero_grad()
outcome.save(losses, rates, [weight.detach().to_local().numpy() for weight in model.parameters()])
