"""Facts, DataLoader workers, crashes, `spawn` and process groups, with real torch and Paddle."""

import signal

import pytest

from firstfault.events.failure import Crashed, Raised
from firstfault.events.logged import Setting
from firstfault.events.witnessed import Hello, Joined, ProcessGroupDestroyed
from versions import needs_torch, older_than

pytestmark = pytest.mark.slow

CASES = {
    "shared": """
import contextlib, ctypes, os, resource
import numpy as np

class Net(Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4)
        self.encoder = nn.Sequential(nn.Embedding(50, 4))
        self.aux_head = nn.Linear(4, 2)

    def forward(self, x):
        return self.encoder(x)

class Clips(Dataset):
    def __init__(self, crash):
        self.crash = crash

    def __len__(self):
        return 1

    def __getitem__(self, i):
        return ctypes.string_at(8, 64) if self.crash else {}["clip"]  # WORKER

def case_token(): Net()(tensor([[3, 77, 41]]))
def case_negative_token(): Net()(tensor([[3, -2]]))
def case_label(): nn.functional.cross_entropy(fw.ones([3, 4]), tensor([1, -100, 7]))
def case_shape(): nn.functional.cross_entropy(fw.ones([3, 4]), tensor([1, 7]))
def case_tensor_as_key(): {}[tensor([31337])]
def case_segfault(): ctypes.string_at(8, 64)  # FAULT
def case_worker_raises(): list(DataLoader(Clips(False), num_workers=1))
def case_worker_crashes(): list(DataLoader(Clips(True), num_workers=1))

def case_truncated():
    fw.save({"w": fw.ones([100, 100])}, "last.bin")
    os.truncate("last.bin", 20000)
    fw.load("last.bin")

def case_no_room():
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    fw.save({"w": fw.ones([100, 100])}, "step4.bin")

def case_replays():
    from importlib import import_module
    from _firstfault_witness import replays
    graphs = import_module("torch.cuda.graphs" if fw.__name__ == "torch" else "paddle.device.cuda.graphs")
    try:  # with no GPU it can be neither made nor replayed
        graph = object.__new__(graphs.CUDAGraph)
    except TypeError:  # a build for CUDA
        graph = graphs.CUDAGraph.__new__(graphs.CUDAGraph)
    for _ in range(3):
        with contextlib.suppress(Exception):
            graph.replay()
    os._exit(replays.count)

def case_save_refused():
    fw.save({"w": fw.ones([2])}, "good.bin")
    fw.save({}, "good.bin", 9)  # neither a pickle module nor a protocol
""",
    "torch": """
def case_unused():
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=0, world_size=1)
    net = Net()
    net.frozen.requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(net)  # it imports the compiler, so collectives get their stacks
    for _ in range(2):
        model(tensor([1])).sum().backward()

class Unexportable(Module):
    @fw.jit.ignore
    def augment(self, x):
        return x

    def forward(self, x):
        return self.augment(x)

def case_jit_save(): fw.jit.script(Unexportable()).save("init.zip")

def case_safetensors():
    import safetensors.torch
    open("model.safetensors", "w").write("<html>")
    safetensors.torch.load_file("model.safetensors")
""",
    "paddle": """
def case_jit_save(): fw.jit.save(Net(), "init.zip", input_spec=5)
""",
}


def facts(cases, name):
    [event] = [event for event in cases.case(name, Raised) if event.fate == "fatal"]
    return event.facts


def test_index_outside_a_table_comes_with_the_size_and_the_module(cases):
    assert facts(cases, "token") == {"index": "77", "size": "50", "module": "encoder.0 (Embedding)"}
    assert facts(cases, "negative_token")["index"] == "-2"


def test_label_outside_the_classes_is_not_confused_with_the_ignored_one(cases):
    assert facts(cases, "label") == {"index": "7", "size": "4", "module": "cross_entropy"}


def test_error_about_shapes_is_not_given_an_index(cases):
    assert facts(cases, "shape") == {}


def test_tensor_in_an_exception_is_not_recorded(cases):
    [event] = cases.case("tensor_as_key", Raised)
    assert (event.error.kind, event.error.message) == ("KeyError", "<Tensor>")


def test_failed_load_names_the_file(cases):
    assert facts(cases, "truncated") == {"file": "last.bin", "action": "load", "file_size": "20000"}


def test_failed_save_tells_a_partial_file_from_an_untouched_one(cases):
    assert facts(cases, "no_room")["partial_file"] == "step4.bin"
    assert facts(cases, "save_refused").keys() == {"file", "action", "file_size"}


def test_failed_export_names_the_file(cases):
    known = facts(cases, "jit_save")
    assert (known["file"], known["action"]) == ("init.zip", "save")
    assert ("partial_file" in known) == (cases.folder / "init.zip").exists()


def test_replays_of_a_cuda_graph_are_counted(cases):
    assert cases.outcomes["replays"][1] == 3


def test_segfault_gives_its_line_and_the_framework_still_has_its_say(cases):
    [crash] = cases.case("segfault", Crashed)
    assert (crash.frames[-2].line, cases.outcomes["segfault"][1]) == (cases.line(), -signal.SIGSEGV)
    assert ("C++ Traceback" in cases.output) == (cases.framework == "paddle")


def test_dataloader_worker_reports_the_original_exception(cases):
    event = cases.case("worker_raises", Raised)[0]
    assert (event.fate, event.error.kind, event.error.frames[-1].line) == ("printed", "KeyError", cases.line("WORKER"))
    assert event.pid != cases.outcomes["worker_raises"][0]


def test_dataloader_worker_reports_its_crash_and_the_framework_still_does(cases):
    [crash] = cases.case("worker_crashes", Crashed)
    assert (crash.signal, crash.frames[-2].line) == (signal.SIGSEGV, cases.line("WORKER"))
    assert "Unexpected segmentation fault encountered in" in cases.output


@pytest.mark.parametrize("cases", ["torch"], indirect=True)
def test_torch_names_unused_parameters(cases):
    assert facts(cases, "unused") == {"unused_parameters": "aux_head.weight, aux_head.bias"}


@needs_torch(2, 8, why="a recorder for Gloo")
@pytest.mark.parametrize("cases", ["torch"], indirect=True)
def test_torch_gives_the_stack_of_a_collective_and_a_safetensors_file(cases):
    [parted] = cases.case("unused", ProcessGroupDestroyed)
    assert "case_unused" in [frame.function for frame in parted.groups[0].recent[0].frames]
    assert facts(cases, "safetensors") == {"file": "model.safetensors", "action": "load", "file_size": "6"}


SPAWN = {
    "torch": """
        def work(rank):
            dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
            train()
        if __name__ == "__main__":
            fw.multiprocessing.spawn(work, nprocs=2)
    """,
    "paddle": """
        def work():
            dist.init_parallel_env()
            train()
        if __name__ == "__main__":
            dist.spawn(work, nprocs=2, backend="gloo")
    """,
}
TRAIN = """
        import os, time
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        def train():
            dist.barrier()
            {}["weight"] if dist.get_rank() == 1 else time.sleep(600)  # FAULT
"""


@pytest.mark.parametrize("framework", SPAWN)
def test_child_of_spawn_gives_its_rank_and_the_exception_that_spawn_catches(bench, framework):
    bench.run_with(framework, TRAIN + SPAWN[framework])

    ranks = {hello.pid: hello.claimed_rank for hello in bench.of(Hello) if hello.certain}
    first = bench.raised("fatal")[0]
    assert sorted(ranks.values()) == [0, 1]
    assert (ranks[first.pid], first.error.kind, first.error.frames[-1].line) == (1, "KeyError", bench.line())
    assert [(joined.framework, joined.backend, joined.world_size) for joined in bench.of(Joined)] == 2 * [
        (framework, "gloo", 2)
    ]
    assert {tag for setting in bench.of(Setting) for tag in setting.tags} == {framework, "spawn", "gloo"}


COLLECTIVES = """
    import os, sys, torch, torch.distributed as dist
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", "file://" + os.path.abspath("store"), rank=rank, world_size=2)
    alone, both = dist.new_group([1]), dist.new_group([0, 1])
    for _ in range(3):
        dist.all_reduce(torch.ones(5), group=both)
    if rank == 0:
        dist.all_reduce(torch.ones(7), group=both, async_op=True)
        print("ready", flush=True)
    loaded = set(sys.modules)
    sys.stdin.read()
    print(sorted(set(sys.modules) - loaded), flush=True)
    os._exit(0)
"""


@pytest.mark.parametrize("recorder", [pytest.param(True, marks=needs_torch(2, 8, why="a recorder for Gloo")), False])
def test_probe_counts_collectives_by_the_groups_shared_name(bench, recorder):
    env = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": "100" if recorder else "0"}
    process = bench.ready(COLLECTIVES, env=env)
    pids = [bench.wait_for(Joined).pid, bench.wait_for(Joined).pid]

    brief, full = bench.hub.probe(pids, 60), bench.hub.probe(pids, 60, entries=True)
    _, out, _ = bench.finish(process)

    assert out == "[]\n[]\n", "a probe made the job import something"
    ahead, behind = (brief[pid].groups[-1] for pid in sorted(pids, key=lambda pid: pid != process.pid))
    assert (ahead.name, ahead.members, ahead.recent) == (behind.name, (0, 1), ())
    start = behind.enqueued - 3 if older_than("torch", 2, 2) else 0  # there Gloo counts from a random number
    assert (ahead.enqueued - start, behind.enqueued - start) == (4, 3)
    assert sorted(parted.groups[-1].enqueued - start for parted in bench.of(ProcessGroupDestroyed)) == [3, 4]
    if recorder:
        last = full[process.pid].groups[-1].recent[-1]
        assert (last.name, last.sizes, last.done) == ("all_reduce", ((7,),), False)
        assert 1 <= ahead.completed <= 3  # Gloo's threads write it in any order


COMPILED = """
    import random, sys, torch
    from torch._dynamo.utils import counters

    @torch.compile(backend="eager")
    def step(x, last):
        x = x.sin()
        print("between graphs")
        if last:
            sys.exit(3)
        return x.cos()

    random.seed(0); torch.manual_seed(0)
    print(step(torch.rand(2), False), random.random(), counters["stats"]["unique_graphs"])
    step(torch.rand(2), True)
"""


@needs_torch(2, why="torch.compile")
def test_compiled_code_that_prints_and_exits_behaves_as_it_does_alone(bench):
    (code, out, err), alone = bench.run(COMPILED), bench.run(COMPILED, witnessed=False)

    assert (code, out) == alone[:2]
    assert err.count("Warning") == alone[2].count("Warning")  # either way Dynamo says that it cannot trace the exit
