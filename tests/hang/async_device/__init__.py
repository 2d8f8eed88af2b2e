"""A stand-in for a GPU and NCCL, for real torch on the CPU. Import it, and `init_process_group("nccl")` works.

A call only queues work. The host waits where it would on a GPU, and spins meanwhile: in `item`, `tolist` and `cpu`,
in `torch.cuda.synchronize`, a barrier or `destroy_process_group`, when the launch queue is full, and at exit.
Calls that do not match never end. The Flight Recorder and the watchdog follow torch's ProcessGroupNCCL.cpp.

Where it differs from the real thing:

- Arithmetic still runs on the host, at once. So `loss.item()` after `all_reduce(loss)` is right, but what is computed
  from a result that has not arrived is not: under DDP or in a pipeline the weights are wrong. Integer tensors carry
  sizes and pickles, which must be right, so `wait` spins for them.
- The first call in a group does not block the host while a communicator is set up.
- A send ends only when it is received, as that of a large tensor does.
- The device and the watchdog are Python threads, and stand still while another thread keeps the GIL.
"""

import atexit
import sys
from datetime import timedelta

import torch
import torch.distributed.distributed_c10d as c10d

from async_device import recorder
from async_device.device import device
from async_device.group import ProcessGroupNCCL
from async_device.native import native

kernel = device.kernel
cut_network = device.cut_network


def _after_the_stream(method):
    def steps(tensor):
        yield from device.wait_for_stream()
        yield method.__get__(tensor)

    return native(steps)


class _Cuda:
    @native
    def __call__(self):
        yield from device.synchronize()
        yield lambda: None

    @native
    def at_exit(self):
        yield from device.synchronize()
        yield device.disconnect


def event():
    """Returns a function that says whether all that the current stream holds now has ended."""
    earlier = list(device.current_stream)
    return lambda: all(launch.completed for launch in earlier)


# The witness reads a GPU's tensors through pinned memory, and so never waits in `tolist`.
if _witness := sys.modules.get("_firstfault_witness.training.torch_framework"):
    _witness.Torch.on_host, _witness.Torch.stream = lambda *_: False, lambda *_: None
    _witness.Torch.send_home = lambda _, copies, stream: (torch.cat(copies).double().numpy(), event())

for _name in ("item", "tolist", "cpu"):
    setattr(torch.Tensor, _name, _after_the_stream(getattr(torch.Tensor, _name)))
torch.cuda.synchronize = _Cuda()
atexit.register(_Cuda().at_exit)

torch._C._distributed_c10d._dump_nccl_trace = recorder.dump
c10d._NCCL_AVAILABLE, c10d.ProcessGroupNCCL = True, ProcessGroupNCCL
c10d.default_pg_nccl_timeout = timedelta(minutes=10)
# `batch_isend_irecv` makes a batch only if `type(group) is ProcessGroup`, and a group in Python has to be a subclass.
c10d.type = lambda value: c10d.ProcessGroup if isinstance(value, ProcessGroupNCCL) else type(value)
