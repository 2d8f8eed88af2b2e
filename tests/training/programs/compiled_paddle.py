"""Trains under `to_static` in several ways, and writes down what was translated and what the clock counted."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path

import paddle
from paddle import nn
from paddle.io import DataLoader, DistributedBatchSampler, TensorDataset
from paddle.jit.dy2static.program_translator import ConcreteProgram
from paddle.jit.sot.opcode_translator.executor.executor_cache import OpcodeExecutorCache

STEPS = 6


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
        self.spare = nn.Linear(4, 4)

    def forward(self, inputs, labels):
        return nn.functional.cross_entropy(self.layers(inputs), labels)


class Builds(Net):
    def forward(self, inputs, labels):
        return nn.CrossEntropyLoss()(self.layers[2](self.layers[:2](inputs)), labels)


class Breaks(Net):
    def forward(self, inputs, labels):
        hidden = self.layers[0](inputs)
        hidden.numpy()
        return nn.functional.cross_entropy(self.layers[2](nn.Tanh()(hidden)), labels)


def loader():
    data = TensorDataset([paddle.randn([2 * STEPS, 4]), paddle.randint(0, 3, [2 * STEPS])])
    return DataLoader(data, batch_sampler=DistributedBatchSampler(data, 2))


def model(kind, whole, eager_steps=0):
    net = kind()
    optimizer = paddle.optimizer.Adam(parameters=net.parameters())
    for step, batch in enumerate(loader()):
        if step == eager_steps:
            paddle.jit.to_static(net, full_graph=whole, backend=None)
        net(*batch).backward()
        optimizer.step()
        optimizer.clear_grad()
    return net


def train_step(loop):
    net, scaler = Net(), paddle.amp.GradScaler()
    optimizer = paddle.optimizer.Adam(parameters=net.parameters())

    def step(batches):
        scaler.scale(net(*next(batches))).backward()
        optimizer.step()
        optimizer.clear_grad()

    def epoch(batches):
        for batch in batches:
            net(*batch).backward()
            optimizer.step()
            optimizer.clear_grad()
        paddle.save(net.state_dict(), "net.pdparams")
        net.set_state_dict(net.state_dict())

    if loop:
        paddle.jit.to_static(epoch, full_graph=False, backend=None)(loader())
    else:
        step, batches = paddle.jit.to_static(step, full_graph=False, backend=None), iter(loader())
        for _ in range(STEPS):
            step(batches)
    return net


def exported():
    net = model(Net, True, STEPS)
    paddle.jit.save(net, "exported", input_spec=next(iter(loader())))
    return net


CASES = {
    "late-ast": partial(model, Net, True, 4),  # first, since the witness listens only while nothing is translated
    "late-sot": partial(model, Net, False, 4),
    "builds-ast": partial(model, Builds, True),
    "builds-sot": partial(model, Builds, False),
    "breaks-sot": partial(model, Breaks, False),
    "train-step": partial(train_step, loop=False),
    "whole-loop": partial(train_step, loop=True),
    "export": exported,
}


def observe(case):
    cache = OpcodeExecutorCache()
    cache.clear()
    programs.clear()
    paddle.seed(0)
    clock = sys.modules.get("_firstfault_witness.training.clock")
    if clock:  # each case is a job of its own
        before, clock.state.leader = clock.state.steps, 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        net = case()
    return {
        "weights": [weight.sum().item() for weight in net.parameters()],
        "graphs": programs[:],
        "warnings": [f"{one.filename}:{one.lineno} {one.message}" for one in caught],
        "compilations": cache.translate_count,
        "breaks": len(cache.cache),  # each leads to one more function
        "our_frames": [code.co_filename for code in cache.cache if "_firstfault_witness" in code.co_filename],
        "steps": clock and clock.state.steps - before,
    }


def build(program, *arguments, **keywords):
    original(program, *arguments, **keywords)
    programs.append(len(program.main_program.global_block().ops))


programs, original, ConcreteProgram.__init__ = [], ConcreteProgram.__init__, build
Path(sys.argv[1]).write_text(json.dumps({name: observe(case) for name, case in CASES.items()}))
