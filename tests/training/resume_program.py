"""Many ways to restart, two attempts for each. Every attempt but the job's last ends with a SIGKILL."""

import os
import pickle
import signal
import sys

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

ATTEMPT = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
CASE, AGAIN = sys.argv[1 + ATTEMPT // 2], bool(ATTEMPT % 2)
os.makedirs(CASE, exist_ok=True)
os.chdir(CASE)


def build(seed=None):
    torch.manual_seed(100 + ATTEMPT if seed is None else seed)
    return torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.Tanh(), torch.nn.Linear(32, 4))


def adam(model):
    return torch.optim.Adam(model.parameters(), 3e-3)


def whole(model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.tmp")
    os.replace("last.tmp", "last.pt")


def train(model, optimizer, save=whole, steps=45):
    for step in range(1, steps + 1):
        inputs = torch.randn(8, 16)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :4]).square().mean().backward()
        optimizer.step()
        if save and step % 20 == 0:
            save(model, optimizer)


def resume(model=None, optimizer=None):
    if AGAIN:
        state = torch.load("last.pt")
        if model:
            model.load_state_dict(state["model"])
        if optimizer:
            optimizer.load_state_dict(state["optimizer"])


def resumes():
    model = build()
    resume(model, optimizer := adam(model))
    train(model, optimizer)


def never_loads():
    train(model := build(), adam(model))


def never_applies():
    resume()
    train(model := build(1), adam(model))


def initialises_last():
    resume(model := build(), optimizer := adam(model))
    model.load_state_dict(build().state_dict())
    train(model, optimizer)


def builds_the_optimizer_again():
    resume(model := build(), adam(model))
    train(model, adam(model))


def kills_at_the_save():
    resume(model := build())
    train(model, adam(model), steps=40)


def warms_up_first():
    train(model := build(1), optimizer := adam(model), steps=3)
    resume(model, optimizer)
    train(model, optimizer)


def pickles_and_never_loads():
    def save(model, _):
        with open("last.pickle", "wb") as file:
            pickle.dump([each.detach().numpy() for each in model.parameters()], file)

    train(model := build(1), adam(model), save)


def rounds_with_numpy():
    model = build()
    for parameter, array in zip(model.parameters(), np.load("last.npz").values() if AGAIN else (), strict=False):
        parameter.data.copy_(torch.from_numpy(array))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, optimizer, lambda *_: np.savez("last", *(each.detach().half().numpy() for each in model.parameters())))


def saves_no_checkpoint():
    torch.save((model := build()).state_dict(), "initial.pt")
    train(model, adam(model), lambda *_: torch.save({"features": torch.ones(64, 16)}, "cache.pt"))


def goes_on_to_a_student():
    teacher = build()
    resume(teacher)
    if not AGAIN:
        train(teacher, adam(teacher), steps=40)
    train(student := build(200 + ATTEMPT), adam(student), save=None)


def builds_an_optimizer_each_epoch():
    resume(model := build())
    for _ in range(2):
        train(model, adam(model), steps=20)
    train(model, adam(model), steps=5)


def distributed(with_optimizer=True):
    def save(model, optimizer):
        dcp.save(dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True)), checkpoint_id="last")

    optimizer = adam(model := build())
    if AGAIN:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights} | ({"optimizer": state} if with_optimizer else {}), checkpoint_id="last")
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    train(model, optimizer, save)


def distributed_without_state():
    distributed(with_optimizer=False)


globals()[CASE]()
if 2 * len(sys.argv[1:]) > ATTEMPT + 1:
    os.kill(os.getpid(), signal.SIGKILL)
