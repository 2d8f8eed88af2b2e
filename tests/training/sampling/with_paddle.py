"""Mistakes of sampling in Paddle, and healthy trainings that look like them. For two ranks."""

import sys

import numpy as np
import paddle
from paddle import io, nn
from scenario import RANK, finds, run_all


class Table(io.Dataset):
    def __init__(self, seed=0):
        generator = np.random.default_rng(seed)
        self.x, self.y = generator.normal(size=(256, 8)).astype("float32"), generator.integers(4, size=256)

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return {"x": self.x[index], "y": self.y[index]}


class Stream(io.IterableDataset):
    def __iter__(self):
        return map(Table(RANK).__getitem__, range(128))


def fit(loader, epochs=3, before=lambda epoch: None, rows=slice(None), layers=()):
    model = paddle.DataParallel(nn.Sequential(*layers, nn.Linear(8, 4)))
    optimizer = paddle.optimizer.SGD(0.05, parameters=model.parameters())
    for epoch in range(epochs):
        before(epoch)
        for batch in loader():
            nn.functional.cross_entropy(model(batch["x"][rows]), batch["y"][rows]).backward()
            optimizer.step()
            optimizer.clear_grad()


@finds()
def sampler_advances_its_own_epoch():
    fit(io.DataLoader(Table(), batch_sampler=io.DistributedBatchSampler(Table(), 16, shuffle=True)))


@finds("same-order-every-epoch")
def constant_epoch():
    sampler = io.DistributedBatchSampler(Table(), 16, shuffle=True)
    fit(io.DataLoader(Table(), batch_sampler=sampler), before=lambda _: sampler.set_epoch(0))


@finds("same-order-every-epoch")
def numpy_seeded_in_each_epoch():
    fit(io.DataLoader(Table(RANK), batch_size=16, shuffle=True), before=lambda _: np.random.seed(0))


@finds("same-data-on-ranks")
def no_sampler_with_dropout():
    paddle.seed(RANK)
    fit(io.DataLoader(Table(), batch_size=16), layers=[nn.Dropout()])


@finds("same-data-on-ranks")
def no_sampler_and_a_shuffle_for_each_rank():
    np.random.seed(RANK)
    fit(io.DataLoader(Table(), batch_size=16, shuffle=True), 1)


@finds("same-data-on-ranks")
def no_loader_and_one_seed():
    table, draws = Table(), np.random.default_rng(0).integers(256, size=(40, 16))
    fit(lambda: ({name: paddle.to_tensor(part) for name, part in table[rows].items()} for rows in draws), 1)


@finds()
def each_rank_slices_one_batch():
    fit(io.DataLoader(Table(), batch_size=32), rows=slice(RANK, None, 2))


@finds("workers-repeat-data")
def stream_not_split_by_worker():
    fit(io.DataLoader(Stream(), batch_size=16, num_workers=2), 1)


paddle.distributed.init_parallel_env()
run_all(sys.argv[1:])
