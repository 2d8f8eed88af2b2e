"""A loop on DeepSpeed's ZeRO 2, with accumulation. The mistake: the loader has no distributed sampler."""

import deepspeed
import outcome
import torch

ACCUMULATION, BATCH = 2, 8
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled first; gloo does its work
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
config = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_accumulation_steps": ACCUMULATION,
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.02, "warmup_num_steps": 8}},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
samples = torch.randn(outcome.STEPS * ACCUMULATION * BATCH * engine.world_size, 4)
sampler = None if outcome.MISTAKE else torch.utils.data.DistributedSampler(samples)

losses, rates = [], []
for batch in torch.utils.data.DataLoader(samples, BATCH, sampler=sampler):  # FAULT
    if len(losses) == engine.global_steps:
        losses.append(0.0)
        rates.append(engine.get_lr()[0])
    loss = (engine(batch) - batch.sum(1, keepdim=True)).square().mean()
    engine.backward(loss)
    engine.step()
    losses[-1] += loss.item() / ACCUMULATION
outcome.save(losses, rates, [weight.detach().numpy() for weight in model.parameters()])
