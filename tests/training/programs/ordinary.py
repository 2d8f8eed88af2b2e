"""Things that programs do to the functions and classes that the checks listen at. Each says what came of it."""

import contextlib
import functools
import inspect
import io
import pickle
import random
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy import save as imported_early

# isort: split
from kit import TORCH, Module, case, fw, main, network, nn, sgd, train, update


@case()
def pickles_functions(rank):
    functions = (imported_early, fw.save, fw.autograd.backward, Module.load_state_dict if TORCH else Module.set_dict)
    return [pickle.loads(pickle.dumps(function)) is function for function in functions], imported_early is np.save


@case()
def wraps_load(rank):
    return hasattr(fw.load, "__wrapped__"), sorted(vars(functools.wraps(fw.load)(lambda: None)))


@case(only="torch")
def sets_defaults(rank):
    fw.save(fw.ones(1), "one.pt")
    fw.load.__defaults__ = ("meta", *fw.load.__defaults__[1:])
    return str(fw.load("one.pt").device)


def saving(x):
    fw.save(x, "scripted.pt")
    return x


@case(only="torch")
def scripts_a_save(rank):
    return fw.jit.script(saving)(fw.ones(1)).tolist()


class Idle(Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Linear(2, 2).weight

    def forward(self, x):
        return x


class Static(Idle):
    forward = staticmethod(lambda x: x)


@case()
def has_a_static_forward(rank):
    return train(nn.Sequential(network(), Static()), steps=8)


@case()
def stores_its_classes_whole(rank):
    """As cloudpickle does, from the attributes of each function."""

    class Optimizer(fw.optim.SGD if TORCH else fw.optimizer.SGD):
        def step(self):
            return super().step()

    model = nn.Sequential(network(), Idle())
    train(model, Optimizer(model.parameters()) if TORCH else Optimizer(parameters=model.parameters()), steps=4)
    functions = vars(Idle)["forward"], vars(Optimizer)["step"]
    return [(one.__module__, sorted(one.__dict__), sorted(inspect.getclosurevars(one).nonlocals)) for one in functions]


@case(only="torch")
def loads_odd_tensors(rank):
    model, plain, freed = network(), fw.ones(4, 8), fw.ones(8, 8)[4:]
    freed.untyped_storage().resize_(0)
    optimizer = sgd(model.parameters())
    for batch in (freed, plain.to_sparse(), plain.to("meta"), plain.cfloat().conj(), plain.to_mkldnn()):
        for _ in fw.utils.data.DataLoader(range(3), collate_fn=lambda _, batch=batch: batch):
            update(model(plain).sum(), optimizer)
    return model


@case(only="torch")
def samples_whole_objects(rank):
    """As Lhotse does: the sampler gives the samples themselves, and one loader reads another."""
    made = []

    def sampler():
        for _ in range(50):
            samples = [fw.ones(1)]
            made.append(weakref.ref(samples[0]))
            yield samples

    class Same:
        def __getitem__(self, sample):
            return sample

    inner = iter(fw.utils.data.DataLoader(Same(), batch_sampler=sampler()))
    list(fw.utils.data.DataLoader(range(49), collate_fn=lambda _: len(next(inner))))
    next(inner)
    return sum(one() is not None for one in made[:-1])


@case(only="torch")
def is_interrupted_anywhere(rank):
    raised, lost = [], []

    def interrupt(*_):
        raised.append(True)
        raise TimeoutError

    model, loader = network(), fw.utils.data.DataLoader(range(1), collate_fn=len)
    train(model, steps=2)
    signal.signal(signal.SIGALRM, interrupt)
    sys.unraisablehook = lambda problem: lost.append(problem.exc_traceback.tb_frame.f_globals["__name__"])
    for _ in range(1000):
        raised.clear()
        with contextlib.suppress(TimeoutError):
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
            while not raised:
                list(loader)
    return [module for module in lost if not module.startswith("torch")]


@case()
def sweeps(rank):
    return [train(network(), steps=2) for _ in range(100)][-1]


@case(only="torch")
def trains_on_threads(rank):
    models = [network() for _ in range(4)]
    data = fw.utils.data.TensorDataset(fw.randn(64, 8))

    def fit(model):
        optimizer = sgd(model.parameters())
        for _ in range(3):
            for (x,) in fw.utils.data.DataLoader(data, 4):
                update(model(x).square().mean(), optimizer)
            fw.save(model.state_dict(), io.BytesIO())

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fit, models))
    return nn.ModuleList(models)


main()
