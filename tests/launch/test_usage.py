"""Flags and variables, and the one clear line for a wrong call."""

import json
import socket

import pytest

from firstfault.cli import run
from firstfault.launchers import devices, interpreter
from firstfault.launchers.numa import Topology
from firstfault.launchers.spec import Placement
from firstfault.launchers.torchrun import TorchJob, TorchSpec

SHOW = "import json\nprint(json.dumps({'argv': sys.argv[1:], **os.environ}))"


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        ("run --nproc-per-nod3 2 train.py", {}, "did you mean --nproc-per-node"),
        ("run --master x train.py", {}, "--master-addr or --master-port"),
        ("run --nproc-per-node 0 train.py", {}, "'0' is not a whole number"),
        ("run --nnodes 3:2 train.py", {}, "MIN:MAX"),
        ("run --tee 4 train.py", {}, "'4' is not"),
        ("run --hang-timeout soon train.py", {}, "'soon' is not a number of seconds"),
        ("run train.py", {"PET_MAX_RESTARTS": "many"}, "PET_MAX_RESTARTS"),
        ("run train.py", {"PYTHON_EXEC": "/no/python"}, "PYTHON_EXEC names '/no/python'"),
        ("run --python /no/python train.py", {}, "--python names '/no/python'"),
        ("run absent.py", {}, "'absent.py' does not exist"),
        ("run", {}, "no script"),
        ("run --no-python -m train", {}, "cannot go together"),
        ("run --no-python train.py", {}, "chmod +x"),
        ("run --log-dir train.py train.py", {}, "--log-dir train.py cannot be used"),
        ("run --standalone --nnodes 2 train.py", {}, "--standalone is for one node"),
        ("run --master-port 70000 train.py", {}, "70000 is not a port"),
        ("run --master-port 1 --node-rank -1 train.py", {}, "outside a job"),
        ("run --rdzv-backend c10d --rdzv-conf join_timeout=long train.py", {}, "'long' is not a number"),
        ("run --rdzv-conf timeout train.py", {}, "is not a list like"),
        ("run --causes absent.toml train.py", {}, "absent.toml"),
        ("run --virtual-local-rank --nproc-per-node 2 train.py", {"CUDA_VISIBLE_DEVICES": "3"}, "needs 2 entries"),
        ("paddle --gpus 0 train.py", {}, "none is visible"),
        ("paddle --log_dri=x train.py", {}, "did you mean --log_dir"),
        ("paddle --master 127.0.0.1:1 --hang-timout 5 train.py", {}, "did you mean --hang-timeout"),
        ("paddle --master 127.0.0.1 --nnodes 2 train.py", {}, "has no port"),
        ("paddle --auto_parallel_config train.py train.py", {}, "not a readable JSON object"),
        ("paddle --log_overwrite perhaps train.py", {}, "neither true nor false"),
        ("watch -- absent-program", {}, "'absent-program' was not found"),
        ("watch", {}, "no command"),
        ("walk", {}, "not a command"),
    ],
)
def test_a_wrong_call_gets_one_line_and_starts_nothing(jobs, arguments, env, said):
    jobs.script("print('started')")

    job = jobs.run(*arguments.split(), env=env)

    assert (job.code, job.out, job.err.count("\n")) == (2, "", 1)
    assert job.err.startswith("firstfault: ") and said in job.err
    assert not list(jobs.folder.glob(".firstfault/2*"))


def test_a_port_in_use_is_named_before_anything_starts(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = jobs.launch("print('started')", "--master-port", port).wait()

    assert (job.code, job.out) == (2, "")
    assert f"port {port} is in use" in job.err


def seen(jobs, *arguments, env=None):
    jobs.script(SHOW)
    job = jobs.run(*arguments, env=env)
    assert job.code == 0, job.err
    return sorted(map(json.loads, job.out.splitlines()), key=lambda worker: worker.get("RANK"))


def test_all_that_follows_the_script_is_the_scripts(jobs):
    arguments = ["--r=16", "--debug", "-m", "--", "--help", ""]

    assert seen(jobs, "run", "--max_restart=1", "-r0", "train.py", *arguments)[0]["argv"] == arguments


def test_torchruns_flags_win_over_their_variables(jobs):
    workers = seen(jobs, "run", "--role", "flag", "train.py", env={"PET_ROLE": "variable", "PET_NPROC_PER_NODE": "2"})

    assert [worker["ROLE_NAME"] for worker in workers] == ["flag", "flag"]


def test_paddles_variables_win_over_its_flags_and_we_say_so(jobs):
    jobs.script("")
    job = jobs.run("paddle", "--log_dir=flag", "train.py", env={"PADDLE_LOG_DIR": "variable"})

    assert (jobs.folder / "variable/workerlog.0").exists()
    assert "PADDLE_LOG_DIR" in job.err


def test_our_own_flags_have_variables(jobs):
    job = jobs.launch("sys.exit(4)", env={"FIRSTFAULT_PLAIN_EXIT": "1", "FIRSTFAULT_RUN_DIR": "chosen"}).wait()

    assert (job.code, jobs.verdict("chosen")["status"]) == (1, "failed")


@pytest.mark.parametrize(
    ("arguments", "env", "said"),
    [
        ("run --standalone --node-rank 3", {}, "only on the static backend"),
        ("run --signals-to-handle SIGTERM,SIGFOO", {}, "SIGFOO cannot be handled"),
        ("run --numa-binding node", {"CUDA_VISIBLE_DEVICES": ""}, "the ranks are not bound"),
        ("paddle --log_level DEBUG", {}, "--log_level has no effect"),
        ("paddle --master 127.0.0.1:1 --log_dri=x", {}, "did you mean --log_dir"),
        ("paddle --gpus 2 --nproc_per_node 2", {"CUDA_VISIBLE_DEVICES": "2,3"}, "2 ranks will run on 1 GPU"),
    ],
)
def test_what_may_be_a_mistake_gets_one_line_and_the_job_runs(jobs, arguments, env, said):
    job = jobs.run(*arguments.split(), jobs.script("print('started')"), env=env)

    assert (job.code, job.out, job.err.count("\n")) == (0, "started\n", 1)
    assert said in job.err


def test_oversubscribe_hides_the_warning(jobs):
    job = jobs.run(
        "paddle",
        "--gpus=2",
        "--nproc_per_node=2",
        "--oversubscribe",
        jobs.script(""),
        env={"CUDA_VISIBLE_DEVICES": "2"},
    )

    assert (job.code, job.err) == (0, "")


@pytest.mark.parametrize("visible", ["", "0"])
def test_a_stray_cuda_variable_does_not_break_a_paddle_job_on_cpus(jobs, visible):
    workers = seen(
        jobs,
        "paddle",
        "--nproc_per_node=2",
        "--log_dir=",
        "train.py",
        env={"CUDA_VISIBLE_DEVICES": visible, "RANK": "0"},
    )

    assert [worker["PADDLE_DISTRI_BACKEND"] for worker in workers] == ["gloo", "gloo"]


def test_no_secret_is_written_to_the_logs_or_the_run_folder(jobs):
    jobs.run("paddle", jobs.script("sys.exit(1)"), "--api-key", "Zq81hunter2Xv93k", env={"HF_TOKEN": "hunter2"})

    written = [path for name in ("log", ".firstfault") for path in (jobs.folder / name).rglob("*") if path.is_file()]
    assert len(written) > 4
    assert [path for path in written if b"hunter2" in path.read_bytes()] == []
    assert next(jobs.folder.glob(".firstfault/2*")).stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("command", ["run", "paddle", "watch", "explain", "top", "check", "causes"])
def test_help_fits_a_screen_and_shows_an_example(jobs, command):
    job = jobs.run(command, "--help", env={"COLUMNS": "80"})

    assert job.code == 0
    assert len(job.out.splitlines()) <= 24 and "example" in job.out


@pytest.mark.parametrize(
    ("cuda", "flags", "warned"),
    [
        ("'12.8'", ["--nproc-per-node=4"], True),
        ("'12.8'", ["--nproc-per-node=4", "--oversubscribe"], False),
        ("'12.8'", ["--nproc-per-node=2"], False),
        ("None", ["--nproc-per-node=4"], False),
    ],
)
def test_more_ranks_than_gpus_get_a_warning_without_an_import_of_torch(tmp_path, monkeypatch, cuda, flags, warned):
    """There is no GPU here, so the device files and torch's build are stood in for."""
    (tmp_path / "version.py").write_text(f"__version__ = '2.13.0'\ncuda: Optional[str] = {cuda}\n")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(devices, "gpu_files", lambda: 2)
    monkeypatch.setattr(devices, "ask", lambda *_: pytest.fail("torch was imported"))
    monkeypatch.setattr(interpreter, "package_folder", lambda *_: str(tmp_path))
    monkeypatch.setattr(run, "launch", lambda job, options, warnings, preload: warnings)

    warnings = run.main([*flags, "--lang=en", "--no-python", "true"])

    assert ("4 ranks will run on 2 GPUs" in "".join(warnings)) == warned


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("node", [{0, 1, 2, 8, 9, 10}, {0, 1, 2, 8, 9, 10}, {6, 7, 14}]),
        ("socket", [{0, 1, 2, 3, 4, 5, 8, 9, 10, 11, 12, 13}] * 2 + [{6, 7, 14}]),
        ("exclusive", [{0, 1, 8, 9}, {2, 10}, {6, 7, 14}]),
        ("core-complex", [{0, 1, 8, 9}, {2, 10}, {6, 7, 14}]),
    ],
)
def test_numa_binding_on_a_machine_of_two_sockets_and_three_nodes(tmp_path, mode, expected):
    files = {f"bus/pci/devices/{gpu}/numa_node": node for gpu, node in zip("abc", (0, 0, 2), strict=True)}
    for node, cpus in enumerate(("0-2,8-10", "3-5,11-13", "6-7,14-15")):
        files[f"devices/system/node/node{node}/cpulist"] = cpus
    for cpu in range(16):
        core, pair, folder = cpu % 8, cpu % 8 // 2 * 2, f"devices/system/cpu/cpu{cpu}"
        files[f"{folder}/topology/physical_package_id"] = int(core > 5)
        files[f"{folder}/topology/thread_siblings_list"] = files[f"{folder}/cache/index0/shared_cpu_list"] = (
            f"{core},{core + 8}"
        )
        files[f"{folder}/cache/index0/level"], files[f"{folder}/cache/index3/level"] = 1, 3
        files[f"{folder}/cache/index3/shared_cpu_list"] = f"{pair}-{pair + 1},{pair + 8}-{pair + 9}"
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")

    assert Topology(tmp_path, frozenset(range(15))).choose(mode, "abc") == expected


def test_only_cards_that_can_be_reached_are_counted(tmp_path):
    for name in ("nvidia0", "nvidiactl"):
        (tmp_path / name).touch()
    (tmp_path / "nvidia1").symlink_to("withheld")

    assert devices.gpu_files(str(tmp_path)) == 1


@pytest.mark.parametrize(("version", "prefix"), [("1.13.1+cu117", ""), ("2.1.2", ""), ("2.13.0", "TORCH_")])
def test_nccl_errors_are_switched_on_by_the_name_that_this_torch_knows(tmp_path, monkeypatch, version, prefix):
    (tmp_path / "version.py").write_text(f"__version__ = '{version}'\n")
    monkeypatch.setattr(devices, "gpu_files", lambda: 1)
    monkeypatch.setattr(interpreter, "package_folder", lambda *_: str(tmp_path))
    job = TorchJob(TorchSpec(python="python", program=("train.py",), arguments=(), workers=1))

    [worker] = job.workers(Placement(world_size=1, master_addr="127.0.0.1", master_port=1), 0)

    assert [name for name in worker.environment if "ASYNC_ERROR" in name] == [f"{prefix}NCCL_ASYNC_ERROR_HANDLING"]


@pytest.mark.parametrize(("version", "flag"), [("1.13.1+cu117", "--local_rank=0"), ("2.0.0", "--local-rank=0")])
def test_the_local_rank_is_passed_as_that_torch_spells_it(jobs, version, flag):
    (package := jobs.folder / "site/torch").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "version.py").write_text(f"__version__ = {version!r}\n")

    job = jobs.run("run", "--pass-local-rank", jobs.script(SHOW), env={"PYTHONPATH": str(package.parent)})

    assert json.loads(job.out)["argv"] == [flag]
