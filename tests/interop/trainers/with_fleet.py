"""Paddle's fleet with accumulation, parallel by `dp`, `pp` or `sharding`.

The mistakes: a dataset that is slow to read, a rate that ends after a tenth of the run, and gradients never cleared.
"""

import sys
import time

import numpy as np
import outcome
import paddle
from paddle.distributed import fleet
from paddle.distributed.fleet.meta_parallel import PipelineLayer

KIND = sys.argv[2]
ACCUMULATION, BATCH = 2, 8


class Samples(paddle.io.Dataset):
    rows = np.random.default_rng(0).standard_normal((320, 4), dtype="float32")

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if outcome.MISTAKE and KIND == "dp":
            time.sleep(0.02)  # FAULT
        return self.rows[index], self.rows[index].sum(keepdims=True)


def train_batch(batch):
    total = 0.0
    for inputs, targets in zip(*(tensor.split(ACCUMULATION) for tensor in batch), strict=True):
        loss = paddle.nn.functional.mse_loss(model(inputs), targets) / ACCUMULATION
        loss.backward()  # FAULT
        total += loss.detach()
    optimizer.step()
    schedule.step()
    if not (outcome.MISTAKE and KIND == "sharding"):
        optimizer.clear_grad()
    return total


# All that a pipeline lacks on a CPU is a device's number, and the streams that its batched sends use.
paddle.distributed.ParallelEnv._device_id = 0
strategy = fleet.DistributedStrategy()
strategy.hybrid_configs = {"dp_degree": 1, f"{KIND}_degree": 2}
strategy.hybrid_configs["pp_configs"].use_batch_p2p_comm = False
strategy.pipeline_configs = {"accumulate_steps": ACCUMULATION, "micro_batch_size": BATCH}
fleet.init(is_collective=True, strategy=strategy)
paddle.seed(0)
layers = [paddle.nn.Linear(4, 16), paddle.nn.Tanh(), paddle.nn.Linear(16, 16), paddle.nn.Linear(16, 1)]
if KIND == "pp":
    model, shard = PipelineLayer(layers, num_stages=2, loss_fn=paddle.nn.MSELoss()), {"num_replicas": 1, "rank": 0}
else:
    model, shard = paddle.nn.Sequential(*layers), {}
length = outcome.STEPS // 10 if outcome.MISTAKE and KIND == "pp" else outcome.STEPS
schedule = paddle.optimizer.lr.PolynomialDecay(0.02, length, end_lr=0)
optimizer = fleet.distributed_optimizer(paddle.optimizer.AdamW(schedule, parameters=model.parameters()))
model = fleet.distributed_model(model)
sampler = paddle.io.DistributedBatchSampler(Samples(), ACCUMULATION * BATCH, shuffle=True, **shard)
loader = paddle.io.DataLoader(Samples(), batch_sampler=sampler)

losses, rates = [], []
for epoch in range(outcome.STEPS // len(loader)):
    sampler.set_epoch(epoch)
    for batch in loader:
        rates.append(schedule.get_lr())
        loss = model.train_batch(batch, optimizer, schedule) if KIND == "pp" else train_batch(batch)  # FAULT
        losses.append(loss.item())
outcome.save(losses, rates, [weight.numpy() for weight in model.parameters()])
