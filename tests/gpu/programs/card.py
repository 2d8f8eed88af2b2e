"""This rank's GPU."""

import functools
import os
import time

import torch

_rank, _cards = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
if int(os.environ["WORLD_SIZE"]) > _cards:
    # NCCL refuses two ranks on one card only if their hosts are the same. Between hosts it would try InfiniBand,
    # a vendor's plug-in and NVLink before it tries sockets.
    os.environ.update(NCCL_HOSTID=f"rank-{_rank}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
device = torch.device("cuda", _rank % _cards)
torch.cuda.set_device(device)
EXACT_BACKEND = "nccl"


def compute(seconds):
    """Queues matrix products for that long, and returns while the last of them have yet to run."""
    matrix = torch.randn(16384, 16384, dtype=torch.half, device=device)
    product = matrix @ matrix
    torch.cuda.synchronize()
    began = time.monotonic()
    for _ in range(3):
        torch.mm(matrix, matrix, out=product)
    torch.cuda.synchronize()
    for _ in range(1 + int(3 * seconds / (time.monotonic() - began))):
        torch.mm(matrix, matrix, out=product)


@functools.cache
def _cycles_a_second():
    began, ended = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10**8)  # so that the card's clock has risen
    began.record()
    torch.cuda._sleep(10**8)
    ended.record()
    ended.synchronize()
    return 10**8 / began.elapsed_time(ended) * 1000


def occupy(seconds):
    """Queues one kernel of about that length. Only the first call waits."""
    torch.cuda._sleep(int(seconds * _cycles_a_second()))


def event():
    """Returns a function that says whether all that is queued now has ended."""
    return torch.cuda.current_stream().record_event().query


def forbid_waits(forbidden=True):
    torch.cuda.set_sync_debug_mode("error" if forbidden else "default")


def versions():
    return {"cuda": torch.version.cuda, "nccl": torch.cuda.nccl.version()}
