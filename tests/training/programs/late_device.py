"""Makes the witness take host tensors for a GPU's. Streams, events and pinned memory are stand-ins; operators are real.

What a GPU would punish is raised as an error, on which the witness gives up and says so.
"""

import contextlib
import sys
from dataclasses import dataclass
from types import SimpleNamespace

from _firstfault_witness.training.paddle_framework import Paddle
from _firstfault_witness.training.torch_framework import Torch


@dataclass(frozen=True)
class Stream:
    cuda_stream: int
    device = "card"

    @property
    def stream_base(self):
        return self


class Card:
    lateness = 0  # queries of an event that fail; None for all
    stream = Stream(0)
    capturing = failed = False
    calls = 0


def _call():
    Card.calls += 1
    assert not Card.capturing, "this would spoil the capture"
    if Card.failed:
        raise RuntimeError("CUDA error: an illegal memory access was encountered")


class Event:
    def __init__(self):
        _call()
        self.queries = 0

    def record(self, stream=None):
        _call()
        assert stream in (None, Card.stream), "the copy is in another stream"

    def query(self):
        _call()
        self.queries += 1
        return Card.lateness is not None and self.queries > Card.lateness


@contextlib.contextmanager
def using(stream):
    before, Card.stream = Card.stream, stream
    yield
    Card.stream = before


def graph(framework):
    """Of the framework's own class, which in a build for the CPU can neither capture nor replay."""
    module = sys.modules["torch.cuda.graphs" if framework.__name__ == "torch" else "paddle.device.cuda.graphs"]
    made = object.__new__(module.CUDAGraph)

    def call(name):
        with contextlib.suppress(Exception):
            getattr(made, name)()

    @contextlib.contextmanager
    def capture():
        call("capture_begin")
        Card.capturing = True
        yield
        call("capture_end")
        Card.capturing = False

    return SimpleNamespace(capture=capture, replay=lambda: call("replay"))


def install(framework, lateness):
    Card.lateness = lateness
    if framework.__name__ == "torch":
        kind = Torch
        framework.cuda.Event, framework.cuda.stream = Event, using
        framework.cuda.current_stream = lambda device=None: Card.stream
    else:
        kind = Paddle
        kind.on_current_gpu = lambda *_: True
        framework.CUDAPinnedPlace, framework.device.Event = framework.CPUPlace, Event
        framework.device.current_stream = lambda: Card.stream
    joined, send_home = kind.joined, kind.send_home

    def joined_in_order(self, views):
        _call()
        assert all(getattr(view, "made_in", Card.stream) == Card.stream for view in views), "it may not be written yet"
        copy = joined(self, views)
        copy.made_in = Card.stream
        return copy

    def send_late(self, copies, stream):
        sent = send_home(self, copies, stream)
        if sent is None or isinstance(sent[0], SimpleNamespace):
            return sent
        parcel, arrived = sent

        def tolist():
            assert arrived.__self__.queries > Card.lateness, "it has not arrived"
            return parcel.tolist()

        return SimpleNamespace(tolist=tolist), arrived

    kind.on_host, kind.joined, kind.send_home = lambda *_: False, joined_in_order, send_late
