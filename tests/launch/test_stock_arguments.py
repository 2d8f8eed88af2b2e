"""Whatever the stock launcher would run, we run: ourselves, or by handing the job to it."""

import json
import os
import shlex
import socket
import sys

import pytest

from firstfault.cli import handover, main, torch_flags
from firstfault.cli.flags import JobParser
from jobs import FIRSTFAULT, JOB_PYTHON, unshared
from versions import older_than

TOUCH = "open(f'ran{rank}', 'w').close()"
QUOTED = "\"--rdzv-conf='join_timeout=5,last_call_timeout=1,timeout=5'\""
GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2"}


def words(text):
    with socket.create_server(("127.0.0.1", 0)) as free:
        return shlex.split(text.replace("PORT", str(free.getsockname()[1])))


def ranks_that_ran(jobs):
    return len(list(jobs.folder.glob("ran*")))


@pytest.mark.parametrize(
    ("arguments", "env", "ranks"),
    [
        ("run --nnodes=1 --nproc-per-node=2 --rdzv-id=7 --monitor-interval=1 --start-method=spawn", {}, 2),
        ("run --start_method=fork --master_addr=localhost --master_port=PORT --node_rank=0 --use_env", {}, 1),
        ("run", {"PET_NNODES": "1", "PET_NPROC_PER_NODE": "2", "PET_MODULE": "0", "PET_STANDALONE": "2"}, 2),
        ("run --nproc-per-node=auto", {"CUDA_VISIBLE_DEVICES": ""}, len(os.sched_getaffinity(0))),
        (f"run --rdzv-backend=c10d --rdzv-endpoint=localhost:PORT {QUOTED}", {}, 1),
        (f"run --nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=localhost:PORT {QUOTED}", {}, 1),
        ("run --nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=localhost:PORT --rdzv_conf=last_call_timeout=.5", {}, 1),
        ("run --standalone --nnodes=1:4 --rdzv-backend=etcd --rdzv-endpoint=x:y --rdzv-conf=timeout=x", {}, 1),
        ("run --rdzv-backend=c10d --master-port=-1 --node-rank=-1", {}, 1),
        ("run --rdzv-conf= --rdzv-id= --rdzv-endpoint= --log-dir= --local-ranks-filter= --local-addr= --role=", {}, 1),
        ("run --signals-to-handle= --duplicate-stdout-filters= --local-ranks-filter=-1 --master-port=0", {}, 1),
        ("run '--nnodes= 1 : 1' --nproc-per-node=+2 --monitor-interval=0.01", {}, 2),
        ("run --redirect=3 --tee=3 --log-dir=/dev/null", {}, 1),
        ("run --run-path --logs_specs=default --event-log-handler=null", {"PYTHON_EXEC": "/gone"}, 1),
        ("paddle --job_id one --devices 0,1 --log_dir logs", GPUS, 2),
        ("paddle --nproc_per_node 0 --nnodes= --ran -2 --max_restart -1 --elastic_level 3", GPUS, 3),
        ("paddle --master 127.0.0.1 --legacy false --enable_gpu_log 0 --auto_tuner_json=", {"PYTHON_EXEC": "/gone"}, 1),
        ("paddle --run_mode ps --gpus 5", {}, 1),
    ],
)
def test_we_run_it_ourselves(jobs, arguments, env, ranks):
    job = jobs.run(*words(arguments), jobs.script(TOUCH), env=env)

    assert (job.code, ranks_that_ran(jobs)) == (0, ranks), job.err
    assert "stock launcher" not in job.err


def test_short_flags_may_be_joined(jobs):
    jobs.script("print('hello')")

    assert jobs.run("run", "-mt1", "train").out == "[default0]:hello\n"


def test_quotes_hide_a_timeout_from_us_as_from_torchrun():
    """To strip them would cut the wait for other nodes from 600 s to 5."""
    parser = JobParser("run", usage="", description="", example="")
    torch_flags.add(parser)

    settings = torch_flags.rendezvous(parser.read(words(f"--nnodes=2 --rdzv-backend=c10d {QUOTED}"))).settings

    assert "join_timeout" not in settings and settings["last_call_timeout"] == "1"


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_run_path_gives_the_script_torchruns_start_method(jobs, method):
    script = jobs.script("""
        import multiprocessing
        def child():
            print(multiprocessing.get_start_method())
        if __name__ == "__main__":
            process = multiprocessing.Process(target=child)
            process.start()
            process.join()
    """)
    flags = ("--run-path", f"--start-method={method}", script)

    stock, ours = jobs.spawn([JOB_PYTHON, "-m", "torch.distributed.run", *flags]).wait(), jobs.run("run", *flags)

    assert (ours.out, ours.err) == (stock.out, "") == (f"{method}\n", "")


@pytest.mark.root
@pytest.mark.parametrize(("address", "expected"), [("127.0.1.1", "box.example"), ("192.0.2.7", "127.0.0.1")])
def test_master_addr_on_one_node_is_the_hosts_name_if_that_leads_here(jobs, address, expected):
    (jobs.folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} box.example box\n")
    apart = [*unshared("net", "ip link set lo up"), *unshared("uts", "hostname box")]
    apart += unshared("mount", "mount --bind hosts /etc/hosts")

    job = jobs.spawn([*apart, *FIRSTFAULT, "run", jobs.script("print(os.environ['MASTER_ADDR'])")]).wait()

    assert job.out == f"{expected}\n", job.err


@pytest.fixture
def handed(tmp_path, monkeypatch):
    """Gives the stock launcher's words and our line, for a call that is handed over."""
    calls = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {"PATH": os.environ["PATH"]})
    monkeypatch.setattr(handover, "watch", lambda command, _, __, said: calls.append((command, said)) or 0)
    (tmp_path / "tune.json").write_text('{"tuner_run_mode": "tuner_and_run"}')

    def call(arguments, env):
        os.environ.update(env)
        assert main(arguments.split()) == 0
        ((command, (line,)),) = calls
        assert command[:2] == (sys.executable, "-m")
        return " ".join(command[3:]), line

    return call


@pytest.mark.parametrize(
    ("arguments", "env", "stock", "said"),
    [
        ("run --logs_specs mine --debug -r3 t.py --debug", {}, "--logs-specs=mine -r=3 -- t.py --debug", "mine"),
        ("run --preload torch t.py", {"TORCHELASTIC_HEALTH_CHECK_PORT": "80"}, "-- t.py", "--preload has no effect"),
        ("run --pass-local-rank t.py", {"PET_EVENT_LOG_HANDLER": "x"}, "-- t.py --local-rank=${local_rank}", "event"),
        ("run --rdzv-backend p --rdzv-e p://a:1 t.py", {}, "--rdzv-backend=p --rdzv-endpoint=p://a:1 -- t.py", " p,"),
        ("run t${local_rank}.py", {}, "-- t${local_rank}.py", "t${local_rank}.py"),
        ("run --virtual t.py", {"CUDA_VISIBLE_DEVICES": ""}, "--virtual-local-rank -- t.py", "CUDA_VISIBLE_DEVICES"),
        ("paddle --auto-tuner-json a.json --lang zh t.py", {}, "--auto_tuner_json=a.json t.py", "原生启动器"),
        ("paddle --auto_parallel_config tune.json t.py", {}, "--auto_parallel_config=tune.json t.py", "tuner"),
        ("paddle --worker_num 2 --backend gloo t.py -x", {}, "--worker_num=2 --backend=gloo t.py -x", "--worker_num"),
        ("paddle --enable_gpu_log 1 --fixed_port 9 t.py", {}, "--enable_gpu_log=1 t.py", "--enable_gpu_log"),
        ("paddle run_check", {}, "run_check", "run_check"),
    ],
)
def test_the_stock_launcher_gets_its_flags_and_none_of_ours(handed, arguments, env, stock, said):
    given, line = handed(arguments, env)

    assert given == stock
    assert said in line


@pytest.mark.slow
def test_a_script_finds_torchruns_file_timer(jobs):
    if older_than("torch", 2):
        pytest.skip("the timer is newer")
    body = "print(os.path.exists(os.environ['TORCHELASTIC_TIMER_FILE']), sys.argv[1:])"

    job = jobs.run("run", jobs.script(body), "--r=16", "--", env={"TORCHELASTIC_ENABLE_FILE_TIMER": "1"})

    assert (job.code, job.out) == (0, "True ['--r=16', '--']\n"), job.err
    assert job.err.count("firstfault:") == 1


@pytest.mark.slow
@pytest.mark.parametrize("arguments", ["run --event-log-handler=console", "paddle --legacy=true --backend=gloo"])
def test_a_job_that_was_handed_over_still_gets_its_verdict(jobs, arguments):
    script = jobs.script("{}['weight'] if rank == 1 else time.sleep(300)")

    job = jobs.run(*arguments.split(), "--nproc_per_node=2", script)

    cause = jobs.verdict()["cause"]
    assert "only the stock launcher supports" in job.err
    assert cause["rank"] == 1 and "KeyError" in cause["summary"]


NEWER = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("--warm-spares", "--warm_spares")
parser.add_argument("-z", action="store_true")
parser.add_argument("--nnodes")
parser.add_argument("rest", nargs="*")
print(json.dumps(vars(parser.parse_args())))
"""


@pytest.mark.parametrize(
    ("command", "module"), [("run", "torch/distributed/run"), ("paddle", "paddle/distributed/launch")]
)
def test_a_flag_of_a_newer_release_is_handed_over_and_a_typo_is_not(jobs, command, module):
    (file := jobs.folder / f"site/{module}.py").parent.mkdir(parents=True)
    file.write_text(NEWER)
    for package in file.parents[:2]:
        (package / "__init__.py").touch()
    env = {"PYTHONPATH": str(jobs.folder / "site")}

    job = jobs.run(command, "--warm_spares", 2, "--stall-after", 9, "--nnodes", 1, "-z", "train.py", env=env)
    typo = jobs.run(command, "--warm-spears", 2, "train.py", env=env)

    assert json.loads(job.out) == {"warm_spares": "2", "z": True, "nnodes": "1", "rest": ["train.py"]}
    assert typo.code == 2 and "did you mean --warm_spares?" in typo.err
