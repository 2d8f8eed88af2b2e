"""Runs each case in ranks of its own, forked from one import. Writes down their pids and what each returned."""

import gc
import importlib
import json
import multiprocessing
import os
import socket
import sys
from pathlib import Path

import numpy

import _firstfault_witness

fw = importlib.import_module(sys.argv[1])
import late_device  # noqa: E402
from late_device import Card, Stream  # noqa: E402

from _firstfault_witness.training import models, readback  # noqa: E402

TORCH = fw.__name__ == "torch"
LATENESS = {"late": 3, "never": None}


class Run:
    def __init__(self, dtype="float32", rate=0.05, wrap=False):
        self.rank, self.dtype = int(os.environ["RANK"]), dtype
        self.random = numpy.random.default_rng(self.rank)
        (fw.manual_seed if TORCH else fw.seed)(0)
        self.net = fw.nn.Sequential(*[fw.nn.Linear(12, 12) for _ in range(3)])
        self.net.to(dtype=getattr(fw, dtype) if TORCH else dtype)
        self.model = self.net
        if wrap and TORCH:
            fw.distributed.init_process_group("gloo")
            self.model = fw.nn.parallel.DistributedDataParallel(self.net)
        elif wrap:
            fw.distributed.init_parallel_env()
            self.model = fw.DataParallel(self.net)
        self.weights = list(self.net.parameters())
        self.optimizer = self.sgd(self.weights, rate)

    def sgd(self, weights, rate=0.05):
        return fw.optim.SGD(weights, rate) if TORCH else fw.optimizer.SGD(rate, weights)

    def loss(self):
        inputs = self.random.normal(size=(4, 12)).astype("float32")
        inputs = fw.tensor(inputs).to(getattr(fw, self.dtype)) if TORCH else fw.to_tensor(inputs).astype(self.dtype)
        return (self.model(inputs) - 1).square().mean()

    def clear(self):
        self.net.zero_grad() if TORCH else self.net.clear_gradients()

    def train(self, steps, factor=1.0, clear=True):
        for _ in range(steps):
            if clear:
                self.clear()
            (self.loss() * factor).backward()
            self.optimizer.step()
        return self


def healthy():
    Run().train(60)


def tiny_steps_in_float64():
    Run("float64", rate=2e-9).train(60)


def nan_loss():
    Run().train(29).train(30, float("nan"))


def nan_in_the_last_step():
    Run().train(29).train(1, float("nan"))


def never_cleared():
    Run(rate=0.001).train(60, clear=False)


def left_out():
    run = Run()
    run.optimizer = run.sgd(run.weights[:4])
    run.train(60)


def never_stepped():
    run = Run()
    for _ in range(40):
        run.clear()
        run.loss().backward()


def scaler_skips():
    run = Run()
    scaler = fw.amp.GradScaler("cpu")
    run.weights[0].register_hook(lambda gradient: gradient * float("inf"))
    for _ in range(40):
        run.clear()
        scaler.scale(run.loss()).backward()
        scaler.step(run.optimizer)
        scaler.update()


def two_healthy():
    Run(wrap=True).train(60)


def two_bypass():
    run = Run(wrap=True)
    run.wrapper, run.model = run.model, run.net
    run.train(70)


def two_one_nan():
    run = Run(wrap=True).train(19)
    run.train(1, float("nan") if run.rank else 1.0).train(30)


def streams():
    run = Run()
    with late_device.using(Stream(1)):
        run.train(3)
    run.train(26).train(30, float("nan"))


def captured():
    run, graph = Run().train(3), late_device.graph(fw)
    with graph.capture():
        run.train(1)
    for _ in range(50):
        graph.replay()


def failed():
    run = Run().train(10)
    Card.failed, before = True, Card.calls
    run.train(10)
    return Card.calls - before


def long():
    """The objects that are alive after each of two stretches."""
    readback._MOST_WAITING, run, counts = 200, Run(), []
    inputs = fw.ones([4, 12])  # made once, since Paddle's own `to_tensor` leaks a list at each call
    run.loss = lambda: (run.model(inputs) - 1).square().mean()
    for _ in range(2):
        run.train(400)
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts


def values():
    """Of tensors of several kinds in one read, with more of them than Paddle joins at once."""
    run, got = Run(), []
    tensor = fw.tensor if TORCH else fw.to_tensor
    tensors = [tensor(run.random.normal(size=(size, 3))) for size in (*range(150), 5000)]
    kinds = ("float64", "float32", "float16", "bfloat16")
    tensors = [one.to(getattr(fw, kinds[at % 4 * (at % 3 == 0)])) for at, one in enumerate(tensors)]
    run.train(1)
    readback.read(models._State.framework, [None, *tensors, tensors[-1][2:40]], got.extend)
    readback.finish()
    return got


def in_rank(case, mode, rank, ports):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(len(ports)), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(ports[0]))
    endpoints = [f"127.0.0.1:{port}" for port in ports]
    os.environ.update(PADDLE_TRAINER_ID=str(rank), PADDLE_TRAINERS_NUM=str(len(ports)), PADDLE_DISTRI_BACKEND="gloo")
    os.environ.update(PADDLE_TRAINER_ENDPOINTS=",".join(endpoints), PADDLE_CURRENT_ENDPOINT=endpoints[rank])
    _firstfault_witness.introduce()
    readback._SEND_EVERY = 0.003  # these steps are far shorter than real ones
    if mode != "immediate":
        readback._LAST_WAIT = 60 if mode == "late" else readback._LAST_WAIT
        late_device.install(fw, LATENESS[mode])
    Path(f"{os.getpid()}.json").write_text(json.dumps(globals()[case]()))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


if TORCH:
    fw.optim.SGD([fw.ones(1)], 1)  # it imports the compiler
pids = {}
for name in sys.argv[2:]:
    case, mode = name.split(":")
    ports = [free_port() for _ in range(2 if case.startswith("two_") else 1)]
    arguments = [(case, mode, rank, ports) for rank in range(len(ports))]
    ranks = [multiprocessing.get_context("fork").Process(target=in_rank, args=one) for one in arguments]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
        assert rank.exitcode == 0, name
    pids[name] = [rank.pid for rank in ranks]
Path("pids.json").write_text(json.dumps(pids))
