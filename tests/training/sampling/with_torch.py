"""Mistakes of sampling in torch, and healthy trainings that look like them. For two ranks."""

import dataclasses
import itertools
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from scenario import RANK, finds, run_all
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

RANKS, WORKERS, SEED, EPOCHS = (
    "same-data-on-ranks",
    "workers-repeat-data",
    "workers-share-seed",
    "same-order-every-epoch",
)


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def table(size=256, seed=0):
    generator = seeded(seed)
    return TensorDataset(torch.randn(size, 8, generator=generator), torch.randint(4, (size,), generator=generator))


class Training:
    def __init__(self, *layers, wrap=DistributedDataParallel):
        self.model = wrap(nn.Sequential(*layers, nn.Linear(8, 4)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)

    def backward(self, x, y, *_):
        nn.functional.cross_entropy(self.model(x), y).backward()

    def step(self, *batch):
        self.optimizer.zero_grad()
        self.backward(*batch)
        self.optimizer.step()

    def fit(self, loader, epochs=3, before=lambda epoch: None, unpack=lambda batch: batch):
        for epoch in range(epochs):
            before(epoch)
            for batch in loader:
                self.step(*unpack(batch))


def sharded(dataset, batch_size=16, **options):
    sampler = DistributedSampler(dataset, **options)
    return {"loader": DataLoader(dataset, batch_size, sampler=sampler), "before": sampler.set_epoch}


class Augmented(data.Dataset):
    def __init__(self, inner):
        self.inner, self.noise = inner, seeded(100 + RANK)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        x, y = self.inner[index]
        return x + torch.randn(8, generator=self.noise), y


class Stream(data.IterableDataset):
    def __init__(self, by_rank=True, by_worker=True, own_order=False):
        self.by_rank, self.by_worker, self.own_order, self.epoch = by_rank, by_worker, own_order, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        rows, order, worker = table(), list(range(256)), data.get_worker_info()
        random.Random(self.epoch).shuffle(order)
        order = order[RANK::2] if self.by_rank else order
        order = order[worker.id :: worker.num_workers] if worker and self.by_worker else order
        if self.own_order:
            random.Random(f"{self.epoch} {RANK} {worker and worker.id}").shuffle(order)
        return (rows[index] for index in order)


# Ranks


@finds()
def distributed_sampler_that_pads():
    Training().fit(**sharded(table(251)))


@finds(RANKS)
def no_sampler_and_one_shuffle():
    Training().fit(DataLoader(table(), 16, shuffle=True, generator=seeded(1)), 1)


@finds(RANKS)
def no_sampler_and_no_shuffle_with_dropout():
    torch.manual_seed(RANK)
    Training(nn.Dropout()).fit(DataLoader(table(), 16))


@finds(RANKS)
def no_sampler_and_a_shuffle_for_each_rank():
    Training().fit(DataLoader(table(20_000), 500, shuffle=True, generator=seeded(RANK)), 1)


@finds(RANKS)
def no_sampler_behind_augmentation():
    Training().fit(DataLoader(Augmented(table()), 16, shuffle=True, generator=seeded(RANK)))


@finds(RANKS)
def wrong_rank_and_no_wrapper():
    Training(wrap=lambda model: model).fit(**sharded(table(), rank=0))


@finds(RANKS)
def wrong_rank_behind_augmentation():
    Training().fit(**sharded(Augmented(table()), rank=0), epochs=1)


@finds(RANKS)
def sampler_seeded_by_rank_behind_augmentation():
    Training().fit(**sharded(Augmented(table()), seed=7 * RANK), epochs=1)


@finds(RANKS)
def wrong_size():
    Training().fit(**sharded(table(), rank=0, num_replicas=1))


@finds(RANKS)
def sampler_seeded_by_rank():
    Training().fit(**sharded(table(), seed=100 * RANK))


@finds(RANKS)
def stream_not_split_by_rank():
    Training().fit(DataLoader(Stream(by_rank=False, own_order=True), 16), 1)


@dataclasses.dataclass
class Texts:
    parts: dict
    names: list


@finds(RANKS)
def padded_tokens_in_a_dataclass():
    rows = [torch.randint(1, 999, (8 + index % 9,), generator=seeded(index)) for index in range(256)]

    def collate(batch):
        return Texts({"ids": nn.utils.rnn.pad_sequence(batch, batch_first=True).numpy()}, ["web"] * len(batch))

    def unpack(batch):
        ids = torch.from_numpy(batch.parts["ids"])
        return ids[:, :8] / 999, ids[:, 0] % 4

    Training().fit(DataLoader(rows, 4, shuffle=True, generator=seeded(RANK), collate_fn=collate), 1, unpack=unpack)


@finds(RANKS)
def no_loader_and_one_seed():
    training, rows, generator = Training(), table(), seeded(0)
    for _ in range(40):
        training.step(*rows[torch.randint(256, (16,), generator=generator)])


@finds()
def no_loader_and_one_batch():
    training, rows = Training(), table(16)
    for _ in range(40):
        training.step(*rows.tensors)


@finds()
def no_loader_and_a_loss_over_all_ranks():
    training, rows = Training(), table(1280, RANK)
    for x, _ in zip(*(tensor.split(32) for tensor in rows.tensors), strict=True):
        own = training.model(x)
        parts = [torch.empty_like(own) for _ in range(2)]
        dist.all_gather(parts, own.detach())
        parts[RANK] = own
        torch.cat(parts).square().mean().backward()
        training.optimizer.step()
        training.optimizer.zero_grad()


@finds()
def shards_made_beforehand():
    Training().fit(DataLoader(table(seed=RANK), 16, shuffle=True, generator=seeded(1)))


@finds()
def augmented_shards_whose_labels_cycle():
    rows = TensorDataset(table(seed=RANK).tensors[0], torch.arange(256) % 4)
    Training().fit(DataLoader(Augmented(rows), 16, shuffle=True, generator=seeded(1)))


@finds()
def loader_of_indices_into_a_shard():
    rows = table(seed=RANK)
    Training().fit(DataLoader(range(256), 16, shuffle=True, generator=seeded(1)), unpack=rows.__getitem__)


@finds()
def each_rank_slices_one_batch():
    loader = DataLoader(table(), 32, shuffle=True, generator=seeded(1))
    Training().fit(loader, unpack=lambda batch: [part[RANK::2] for part in batch])


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_, part):
        total = part.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_, gradient):
        return gradient


class HalfOfTheSequence(nn.Linear):
    def forward(self, x):
        return SumOverRanks.apply(super().forward(x.chunk(2, 1)[RANK]))


@finds()
def sequence_parallel_inside_the_wrapper():
    Training(HalfOfTheSequence(4, 8)).fit(DataLoader(table(), 16, shuffle=True, generator=seeded(1)))


class OwnPositions(nn.Module):
    def forward(self, x):
        return x.chunk(2, 1)[RANK].repeat(1, 2)


@finds()
def model_takes_its_own_positions():
    Training(OwnPositions()).fit(DataLoader(table(), 16, shuffle=True, generator=seeded(1)))


@finds(RANKS)
def no_sampler_and_gradients_averaged_by_hand():
    torch.manual_seed(0)
    training = Training(wrap=lambda model: model)
    for parameter in training.model.parameters():
        parameter.register_post_accumulate_grad_hook(lambda each: dist.all_reduce(each.grad.div_(2)))
    training.fit(DataLoader(table(), 16), 1)


class SplitInPlace(nn.Linear):
    def forward(self, x):
        part = super().forward(x.chunk(2, 1)[RANK])
        dist.all_reduce(part.detach())
        return part


@finds()
def tensor_parallel_with_one_loss():
    torch.manual_seed(0)
    training = Training(SplitInPlace(4, 8), wrap=lambda model: model)
    training.optimizer.register_step_pre_hook(lambda *_: dist.barrier())
    training.fit(DataLoader(table(), 16))


@finds()
def ranks_that_are_no_replicas():
    torch.manual_seed(0)
    Training(wrap=lambda model: model).fit(DataLoader(table(), 16, shuffle=True, generator=seeded(1)))


@finds()
def sampling_with_replacement():
    sampler = data.WeightedRandomSampler(torch.ones(256), 256, generator=seeded(RANK))
    Training().fit(DataLoader(table(), 16, sampler=sampler))


class RepeatedAugmentation(DistributedSampler):
    def __iter__(self):
        return iter(torch.randperm(256, generator=seeded(self.epoch)).repeat_interleave(2)[RANK:256:2].tolist())


@finds()
def repeated_augmentation():
    sampler = RepeatedAugmentation(table())
    Training().fit(DataLoader(table(), 16, sampler=sampler), before=sampler.set_epoch)


class Twice(DistributedSampler):
    def __iter__(self):
        return iter(torch.randperm(256, generator=seeded(self.epoch))[:128].tolist())


@finds()
def own_sampler_gives_two_views_of_a_sample():
    sampler = Twice(table())
    views = DataLoader(Augmented(TensorDataset(table().tensors[0], torch.zeros(256).long())), 16, sampler=sampler)
    Training().fit(views, before=sampler.set_epoch)


@finds()
def constant_data():
    Training().fit(DataLoader(TensorDataset(torch.ones(256, 8), torch.arange(256) // 64), 16))


@finds()
def evaluation_between_a_batch_and_its_step():
    training, parts = Training(), sharded(table())
    evaluation = DataLoader(table(64, 9), 16, sampler=DistributedSampler(range(64), 1, 0))
    for epoch in range(3):
        parts["before"](epoch)
        for batch in parts["loader"]:
            for x, _ in itertools.islice(evaluation, 4):
                training.model.module(x)
            training.step(*batch)


@finds(RANKS)
def batches_of_a_step_fetched_first():
    training, batches = Training(), iter(DataLoader(table(), 8))
    while group := list(itertools.islice(batches, 8)):
        for batch in group:
            training.backward(*batch)
        training.optimizer.step()
        training.optimizer.zero_grad()


# Workers


@finds(WORKERS)
def stream_not_split_by_worker():
    Training().fit(DataLoader(Stream(by_worker=False), 16, num_workers=2), 1)


@finds(WORKERS)
def workers_shuffle_the_same_samples():
    Training().fit(DataLoader(Stream(by_worker=False, own_order=True), 16, num_workers=2), 1)


class Drawn(data.Dataset):
    def __init__(self, mask):
        self.mask, self.rows, self.generator = mask, table(), np.random.default_rng(RANK)

    def __len__(self):
        return 256

    def __getitem__(self, index):
        return (*self.rows[index], self.generator.random(8)) if self.mask else self.rows[self.generator.integers(256)]


@finds(SEED)
def workers_draw_samples_from_one_seed():
    Training().fit(DataLoader(Drawn(mask=False), 16, num_workers=2), 1)


@finds(SEED)
def workers_draw_masks_from_one_seed():
    Training().fit(DataLoader(Drawn(mask=True), 16, sampler=DistributedSampler(range(256)), num_workers=2), 1)


@finds()
def stream_split_by_rank_and_worker():
    stream = Stream()
    Training().fit(DataLoader(stream, 16, num_workers=2), before=stream.set_epoch)


# Epochs


@finds(EPOCHS)
def epoch_lost_to_persistent_workers():
    stream = Stream()
    Training().fit(DataLoader(stream, 16, num_workers=2, persistent_workers=True), before=stream.set_epoch)


@finds(EPOCHS)
def no_set_epoch_behind_a_batch_sampler_and_augmentation():
    sampler = data.BatchSampler(DistributedSampler(range(256)), 16, drop_last=True)
    Training().fit(DataLoader(Augmented(table()), batch_sampler=sampler))


@finds(EPOCHS)
def two_epochs_with_a_new_loader_each():
    training = Training()
    for _ in range(2):
        training.fit(sharded(table())["loader"], 1)


@finds(EPOCHS)
def generator_seeded_in_each_epoch():
    Training().fit(DataLoader(table(seed=RANK), 16, shuffle=True), before=lambda _: torch.manual_seed(0))


@finds()
def never_meant_to_shuffle():
    Training().fit(**sharded(table(), shuffle=False))


@finds()
def curriculum():
    rows = table(seed=RANK)
    Training().fit(DataLoader(rows, 16, sampler=rows.tensors[0][:, 0].argsort().tolist()))


@finds()
def new_data_in_one_order():
    training = Training()
    for chunk in range(4):
        training.fit(sharded(table(seed=chunk))["loader"], 1)


@finds()
def new_models_with_one_order():
    parts = sharded(table())
    for _ in range(4):
        Training().fit(**parts, epochs=1)


@finds()
def peek_warm_up_and_skipped_batches():
    training, parts = Training(), sharded(table(512))
    next(iter(parts["loader"]))
    for batch in itertools.islice(parts["loader"], 5):
        training.step(*batch)
    for batch in itertools.islice(parts["loader"], 6, None):
        training.step(*batch)
    training.fit(**parts, epochs=2)


dist.init_process_group("gloo")
run_all(sys.argv[1:])
dist.destroy_process_group()
