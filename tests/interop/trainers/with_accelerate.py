"""A loop on accelerate, with accumulation. The mistake: it calls the model that it had before `prepare`."""

import accelerate
import outcome
import torch

ACCUMULATION = 4
accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
accelerate.utils.set_seed(0)
bare = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
optimizer = torch.optim.AdamW(bare.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, outcome.STEPS * accelerator.num_processes)
loader = torch.utils.data.DataLoader(torch.randn(640, 4), batch_size=8, shuffle=True)
model, optimizer, loader, schedule = accelerator.prepare(bare, optimizer, loader, schedule)
forward = bare if outcome.MISTAKE else model

losses, rates, total = [], [], 0.0
while len(losses) < outcome.STEPS:
    for batch in loader:
        with accelerator.accumulate(model):
            loss = (forward(batch) - batch.sum(1, keepdim=True)).square().mean()
            accelerator.backward(loss)
            total += loss.item() / ACCUMULATION
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                losses.append(total)
                rates.append(schedule.get_last_lr()[0])
                total = 0.0
            optimizer.step()  # FAULT
            schedule.step()
            optimizer.zero_grad()
outcome.save(losses, rates, [weight.detach().numpy() for weight in model.parameters()])
