"""A small DDP job that runs on CPUs: it learns which half of a vocabulary a sentence is drawn from.

firstfault run --nproc-per-node 4 ddp.py              # trains
firstfault run --nproc-per-node 4 ddp.py --bad-token  # one sample on rank 1 is outside the vocabulary
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY = 1000


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, sentences: torch.Tensor) -> torch.Tensor:
        return self.head(self.tokens(sentences).mean(dim=1))


def batch() -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.randint(2, (32,))
    return torch.randint(VOCABULARY // 2, (32, 12)) + labels[:, None] * (VOCABULARY // 2), labels


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--bad-token", action="store_true")
    parser.add_argument("--bypass", action="store_true", help="exits 0, but the ranks never share their gradients")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = nn.parallel.DistributedDataParallel(Classifier())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    forward = model.module if args.bypass else model
    for step in range(args.steps):
        sentences, labels = batch()
        if args.bad_token and (rank, step) == (1, 45):
            sentences[7, 3] = VOCABULARY + 24  # a token was added to the tokenizer, but not to the model
        loss = nn.functional.cross_entropy(forward(sentences), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 10 == 0:
            print(f"step {step} loss {loss.item():.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
