"""Lightning, with accumulation, clipping, validation and checkpoints. The mistake: no rank gets a shard of the data."""

import sys

import lightning
import outcome
import torch

ACCUMULATION = 2
losses, rates = [], []


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))

    def loss(self, batch):
        return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

    def training_step(self, batch):
        loss = self.loss(batch)
        if len(losses) == self.global_step:
            losses.append(0.0)
            rates.append(self.optimizers().param_groups[0]["lr"])
        losses[-1] += loss.item() / ACCUMULATION
        return loss

    def validation_step(self, batch):
        self.log("validation_loss", self.loss(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 0.02)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


lightning.seed_everything(0)
model = Model()
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=2,
    strategy="ddp",
    max_steps=outcome.STEPS,
    accumulate_grad_batches=ACCUMULATION,
    gradient_clip_val=1.0,
    use_distributed_sampler=not outcome.MISTAKE,
    default_root_dir=sys.argv[1],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
training = torch.utils.data.DataLoader(torch.randn(320, 4), batch_size=8, shuffle=True)
validation = torch.utils.data.DataLoader(torch.randn(32, 4), batch_size=8)
trainer.fit(model, training, validation)  # FAULT
assert trainer.strategy.cluster_environment.creates_processes_externally
outcome.save(losses, rates, [weight.detach().numpy() for weight in model.parameters()])
