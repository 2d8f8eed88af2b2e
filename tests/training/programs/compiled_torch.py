"""Trains in many compiled ways. Writes down what the compiler did in each, and how many steps the clock counted."""

import io
import json
import os
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch._dynamo import compiled_autograd, config, convert_frame, utils
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed import fake_pg  # noqa: F401
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS = 6
compiled = partial(torch.compile, backend=os.environ.get("BACKEND", "aot_eager"))
whole = partial(compiled, fullgraph=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.layers(inputs), labels)


class Builds(Net):
    def forward(self, inputs, labels):
        return nn.CrossEntropyLoss()(self.layers[2](self.layers[:2](inputs)), labels)


class BuildsWeights(Net):
    def forward(self, inputs, labels):
        return super().forward(nn.LayerNorm(4)(inputs), labels)


class Unbroken(torch.optim.Optimizer):
    """Unlike most of torch's own, its step does not break the graph."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad


def loader():
    data = TensorDataset(torch.randn(2 * STEPS, 4), torch.randint(3, (2 * STEPS,)))
    return DataLoader(data, batch_size=2, sampler=DistributedSampler(data, 1, 0))


def ddp(model):
    return DistributedDataParallel(model, process_group=group)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)


def train(model, optimizer=None, step=None, passes=None):
    optimizer = optimizer or sgd(model)
    for number, batch in enumerate(loader()):
        model.zero_grad()
        if passes:
            passes(number, batch)
        else:
            model(*batch).backward()
        (step or optimizer.step)()
    return model


def compiled_late():
    """At a step in which the witness listens for the layer that has had no gradient."""
    model = Net()
    model.spare, fast = nn.Linear(4, 4), whole(model)
    return train(model, passes=lambda number, batch: (model if number < 4 else fast)(*batch).backward())


def adam_step():
    optimizer = torch.optim.Adam((model := Net()).parameters(), torch.tensor(0.01))
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    return train(model, optimizer, compiled(lambda: (optimizer.step(), scheduler.step())))


def unbroken_step():
    optimizer = Unbroken((model := Net()).parameters())
    return train(model, optimizer, whole(optimizer.step))


def unbroken_beside_sgd():
    first, *rest = (model := Net()).parameters()
    unbroken, other = Unbroken([first]), torch.optim.SGD(rest, 0.1)
    step = whole(lambda: unbroken.step())
    return train(model, other, lambda: (other.step(), step()))


def train_step():
    model = ddp(Net())
    optimizer, scaler, batches = sgd(model), torch.amp.GradScaler("cpu"), iter(loader())

    @compiled
    def step():
        optimizer.zero_grad()
        scaler.scale(model(*next(batches))).backward()
        scaler.step(optimizer)
        scaler.update()

    for _ in range(STEPS):
        step()
    return model


@compiled
def whole_script():
    model = train(Net())
    torch.save(model.state_dict(), io.BytesIO())
    model.load_state_dict(model.state_dict())
    return model


def backward_inside(wrap=lambda model: model, compile=compiled, **options):
    with config.patch(**options):
        model = wrap(Net())
        both = compile(lambda batch: model(*batch).backward())
        return train(model, passes=lambda _, batch: both(batch))


def compiled_autograd_late():
    def passes(number, batch):
        if number < 3:
            model(*batch).backward()
        else:
            loss = model(*batch)
            with compiled_autograd._enable(whole):
                loss.backward()

    with config.patch(optimize_ddp="python_reducer"):
        return train(model := ddp(Net()), passes=passes)


def example():
    return torch.ones(2, 4), torch.ones(2, dtype=torch.long)


CASES = {
    "compiled-late": compiled_late,  # first, since the witness listens only while nothing has been compiled
    "model": lambda: train(whole(Net())),
    "model-in-ddp": lambda: train(ddp(whole(Net()))),
    "ddp-inside": lambda: train(compiled(ddp(Net()))),
    "builds-modules": lambda: train(whole(Builds())),
    "builds-weights": lambda: train(compiled(BuildsWeights())),
    "adam-step": adam_step,
    "unbroken-step": unbroken_step,
    "unbroken-beside-sgd": unbroken_beside_sgd,
    "train-step": train_step,
    "whole-script": whole_script,
    "traced-backward": partial(backward_inside, compile=whole, trace_autograd_ops=True),
    "compiled-autograd": partial(backward_inside, ddp, compiled_autograd=True, optimize_ddp="python_reducer"),
    "compiled-autograd-late": compiled_autograd_late,
    "export": lambda: train(torch.export.export(Builds(), example(), strict=False).module()),
    "export-strict": lambda: train(torch.export.export(Builds(), example(), strict=True).module()),
    "script": lambda: train(torch.jit.script(Net())),
    "trace": lambda: train(torch.jit.trace(Builds(), example())),
}


def observe(case):
    torch._dynamo.reset()
    utils.counters.clear()
    utils.clear_compilation_metrics()
    torch.manual_seed(0)
    files.clear()
    clock = sys.modules.get("_firstfault_witness.training.clock")
    if clock:  # each case is a job of its own
        before, clock.state.leader = clock.state.steps, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = case()
    if clock:
        clock.at_request()  # as a next batch would
    metrics, counters = utils.get_compilation_metrics(), utils.counters
    given_up = {message.splitlines()[0] for message in counters["unimplemented"]}  # one in a loop is there twice
    return {
        "weights": [weight.sum().item() for weight in model.parameters()],
        "graphs": [(one.co_name, one.graph_op_count) for one in metrics if one.graph_op_count],
        "warnings": [f"{one.filename}:{one.lineno} {one.message}" for one in caught],
        "compilations": len(metrics),
        "breaks": sum(counters["graph_break"].values()) + len(given_up),
        "our_frames": [file for file in files if "_firstfault_witness" in file],
        "steps": clock and clock.state.steps - before,
    }


def convert(self, frame, *arguments, **keywords):
    files.append(frame.f_code.co_filename)
    return original(self, frame, *arguments, **keywords)


files, original, convert_frame.ConvertFrame.__call__ = [], convert_frame.ConvertFrame.__call__, convert
# One process that takes itself for one of two ranks, so that the witness hooks a gradient too.
torch.distributed.init_process_group("fake", store=torch.distributed.HashStore(), rank=0, world_size=2)
group = torch.distributed.new_group([0], backend="gloo")
Path(sys.argv[1]).write_text(json.dumps({name: observe(case) for name, case in CASES.items()}))
