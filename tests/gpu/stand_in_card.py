"""Takes the place of programs/card.py in a rehearsal."""

import async_device
import torch

device = torch.device("cpu")
compute = async_device.kernel
occupy, event = async_device.kernel, async_device.event
EXACT_BACKEND = "gloo"  # under the stand-in for NCCL, DDP's averages come too late to be used


def forbid_waits(forbidden=True):
    """The stand-in has no such mode. A wait shows only in that the host does not stay ahead."""
