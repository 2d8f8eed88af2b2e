"""What is stored of a job's saves and loads, and that following them changes nothing."""

import os
import sys

import pytest

from firstfault.events.checkpoints import Loaded, Restored, Saved
from firstfault.record import checkpoints, reading
from firstfault.record.recorder import Recorder
from jobs import JOB_PYTHON

TORCH = """
    import io, pickle, warnings, numpy, safetensors.torch, torch.distributed.checkpoint as dcp
    from torch import save
    from torch.distributed.checkpoint.stateful import Stateful
    fw.manual_seed(1)
    model = fw.nn.Sequential(fw.nn.Linear(4, 8), fw.nn.Linear(8, 2))
    optimizer = fw.optim.Adam(model.parameters())
    def step():
        model(fw.ones(4)).sum().backward()
        optimizer.step()
    class App(Stateful):
        def state_dict(self): return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        def load_state_dict(self, state): pass
"""


def stored(jobs, kind):
    return [event for event in reading.load(jobs.folder / "run") if isinstance(event, kind)]


def saves(jobs):
    latest = {save.number: save for save in stored(jobs, Saved)}.values()
    return {
        save.path and os.path.relpath(save.path, jobs.folder): (save.step, save.weights, save.optimizer)
        for save in latest
    }


@pytest.mark.slow
def test_every_way_of_saving_with_torch_is_stored_though_the_rank_is_killed(jobs):
    body = """
    save(model.state_dict(), "initial.pt")
    model.load_state_dict({"module." + key: value for key, value in fw.load("initial.pt").items()}, strict=False)
    step()
    save(App().state_dict(), "last.tmp")  # FAULT
    os.replace("last.tmp", "last.pt")
    os.mkdir("draft")
    save(optimizer.state_dict(), "draft/optimizer.pt")
    os.rename("draft", "step1")
    save({"inputs": fw.ones(9, 4), "weight": fw.ones(9)}, "dataset.pt")
    pickle.dumps(model.state_dict())
    step()
    save(model, io.BytesIO())
    safetensors.torch.save_file(model.state_dict(), filename="model.safetensors")
    with open("model.pickle", "wb") as file:
        pickle.dump(model.state_dict(), file)
    numpy.savez("arrays", **{key: value.numpy() for key, value in model.state_dict().items()})
    dcp.save({"app": App()}, checkpoint_id="sync")
    written = threading.Event()
    later = dcp.async_save({"app": App()}, storage_writer=dcp.FileSystemWriter("async"))
    later.add_done_callback(lambda _: written.set())
    step()
    written.wait()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    job = jobs.launch(TORCH + body, "--run-dir", "run", ranks=1, framework="torch").wait()

    assert job.code == 137, job.err
    assert saves(jobs) == {
        "initial.pt": (0, True, False),
        "last.pt": (1, True, True),
        "step1/optimizer.pt": (1, False, True),
        "": (2, True, False),
        "model.safetensors": (2, True, False),
        "model.pickle": (2, True, False),
        "arrays.npz": (2, True, False),
        "sync": (2, True, True),
        "async": (2, True, True),
    }
    assert stored(jobs, Saved)[1].frames[-1].line == jobs.marked_line()
    assert [(load.path, load.weights) for load in stored(jobs, Loaded)] == [(str(jobs.folder / "initial.pt"), True)]
    assert [(each.matched, each.first_unexpected) for each in stored(jobs, Restored)] == [(0, "module.0.bias")]


@pytest.mark.slow
def test_paddles_saves_and_loads_are_stored(jobs):
    body = """
    model = fw.nn.Sequential(fw.nn.Linear(4, 8), fw.nn.Linear(8, 2))
    optimizer = fw.optimizer.Adam(parameters=model.parameters())
    model(fw.ones([1, 4])).sum().backward()
    optimizer.step()
    fw.save(model.state_dict(), "last.pdparams")
    fw.save(optimizer.state_dict(), "last.pdopt")
    fw.save({"inputs": fw.ones([9, 4])}, "dataset.pd")
    dist.save_state_dict(model.state_dict(), "sharded")
    model.set_state_dict(fw.load("last.pdparams"))
    optimizer.set_state_dict(fw.load("last.pdopt"))
    dist.load_state_dict(model.state_dict(), "sharded")
    """
    job = jobs.launch(body, "--run-dir", "run", ranks=1, framework="paddle").wait()

    assert job.code == 0, job.err
    assert saves(jobs) == {
        "last.pdparams": (1, True, False),
        "last.pdopt": (1, False, True),
        "sharded": (1, True, False),
    }
    assert [os.path.basename(load.path) for load in stored(jobs, Loaded)] == ["last.pdparams", "last.pdopt", "sharded"]
    assert [(each.part, each.matched) for each in stored(jobs, Restored)] == [("weights", 4), ("optimizer", None)]


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info < (3, 11), reason="an older Python shows the stand-in's frame in a traceback")
def test_bytes_warnings_and_tracebacks_are_as_without_us(jobs):
    body = """
    import copy, hashlib, inspect, traceback
    step()
    save(App().state_dict(), "last.pt")
    print(hashlib.sha256(open("last.pt", "rb").read()).hexdigest())
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    with warnings.catch_warnings(record=True) as caught:
        fw.load("last.pt")
    print([(os.path.basename(each.filename), each.lineno) for each in caught])
    failing = [
        lambda: save(1, "no/folder.pt"), lambda: save(lambda: 1, "f.pt"), lambda: fw.load("none.pt"), lambda: save(),
        lambda: model.load_state_dict({}), lambda: pickle.dump(1), lambda: numpy.savez("no/folder", self=[1]),
    ]
    for call in failing:
        try:
            call()
        except Exception as error:
            print(type(error), [(frame.name, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)])
    for function in (save, fw.serialization.load, pickle.dump, numpy.savez, dcp.save, fw.nn.Module.load_state_dict):
        print(inspect.signature(function), pickle.loads(pickle.dumps(function)) is copy.deepcopy(function) is function)
    print(inspect.ismethod(model.load_state_dict), inspect.signature(model.load_state_dict))
    print(save is fw.serialization.save)
    def saving(x):
        save(x + 1, "compiled.pt")
        numpy.save("compiled", (x + 2).numpy())
        return x * 2
    print(fw.compile(saving, backend="eager")(fw.ones(2)), fw.load("compiled.pt"), numpy.load("compiled.npy"))
    print(dict(fw._dynamo.utils.counters["stats"]))
    """
    script = jobs.script("import torch as fw\n" + "\n".join(line[4:] for line in (TORCH + body).splitlines()))
    alone = jobs.spawn([JOB_PYTHON, script]).wait()
    ours = jobs.run("run", "--run-dir", "run", script)

    assert (alone.code, ours.code) == (0, 0), alone.err + ours.err
    assert "[('train.py', " in alone.out
    assert ours.out == alone.out
    assert "last.pt" in saves(jobs)


def test_the_first_and_the_latest_saves_of_a_long_job_are_kept(tmp_path):
    recorder = Recorder(str(tmp_path / "run"), lambda *_: None)
    for step in range(1, 3001):
        recorder.add(Saved(rank=0, number=step, step=step, weights=True))
    recorder.close()

    steps = [event.step for event in reading.load(tmp_path / "run") if isinstance(event, Saved)]
    assert steps == [event.step for event in recorder.events()]
    assert steps[: checkpoints.FIRST] == list(range(1, checkpoints.FIRST + 1))
    assert steps[-checkpoints.LATEST :] == list(range(3001 - checkpoints.LATEST, 3001))
    assert len(steps) < 400


def test_other_nodes_get_the_latest_saves_of_the_rank_that_saved():
    events = [Loaded(rank=8), *(Saved(rank=rank, step=step) for step in range(60) for rank in (9, 10))]

    sent = checkpoints.abridged(events)

    assert {event.rank for event in sent} == {9}
    assert len(sent) < 30
    assert sent[-1].step == 59
