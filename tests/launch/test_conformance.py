"""One job under the stock launcher and under ours: the workers must see the same."""

import json
import re

import pytest

from jobs import FIRSTFAULT, JOB_PYTHON
from versions import older_than

pytestmark = pytest.mark.slow

REPORT = """
    import json
    view = {"argv": sys.argv, "cwd": os.getcwd(), "leader": os.getsid(0) == os.getpid(), "name": __name__,
            "unbuffered": sys.stdout.write_through, "path": sys.path, "stdin": os.readlink("/proc/self/fd/0")}
    json.dump({**os.environ, **view}, open(f"view{rank}.json", "w"))
    os.write(1, f"out {rank} loss\\nout {rank} other\\n".encode())
    os.write(2, f"err {rank}\\n".encode())
"""
OURS = r"FIRSTFAULT_(WITNESS|STORE_PORT|STORE_RUN)|PYTHONPATH|TORCH_FR_DUMP_TEMP_FILE|TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
# Importing the framework in the stock launcher leaves these behind; each worker's own import sets them again.
LEAKED = r"TORCHINDUCTOR_CACHE_DIR|KMP_\w+|CUSTOM_DEVICE_ROOT|LD_LIBRARY_PATH|FLAGS_(?!selected)\w+"
CHOSEN = {
    r"MASTER_PORT|TORCHELASTIC_RUN_ID|POD_NAME": r".+",
    r"MASTER_ADDR|PADDLE_(MASTER|CURRENT_ENDPOINT|TRAINER_ENDPOINTS)": r"[^,]+",
    r"TORCHELASTIC_ERROR_FILE": r".*(?=/attempt_)",
}
STOCK = {"run": "torch.distributed.run", "paddle": "paddle.distributed.launch"}


def both(jobs, command, arguments, env=None, stock=None, ours=(), body=REPORT):
    """For the stock launcher and then ours: the job, the workers' views, and the files it wrote."""
    jobs.script(body)
    (jobs.folder / "stock").mkdir()
    (jobs.folder / "ours").mkdir()
    starts = {"stock": [JOB_PYTHON, "-m", stock or STOCK[command]], "ours": [*FIRSTFAULT, command, *ours]}
    results = []
    for name, start in starts.items():
        job = jobs.spawn([*start, *arguments.split()], env).wait()
        for made in [*jobs.folder.glob("view*.json"), *jobs.folder.glob("log*")]:
            made.rename(jobs.folder / name / made.name)
        views = [json.loads(path.read_text()) for path in sorted((jobs.folder / name).glob("view*.json"))]
        results.append((job, views, jobs.folder / name))
    return results


def comparable(views, exact=()):
    def blurred(name, value):
        patterns = [blur for names, blur in CHOSEN.items() if re.fullmatch(names, name) and name not in exact]
        return re.sub(patterns[0], "*", value) if patterns else value

    kept = [{k: v for k, v in view.items() if not re.fullmatch(f"{OURS}|{LEAKED}", k)} for view in views]
    return [{name: blurred(name, value) for name, value in view.items()} for view in kept]


def assert_same_views(stock, ours, exact):
    stock, ours = comparable(stock, exact), comparable(ours, exact)
    if older_than("torch", 2, 13) or older_than("paddle", 3, 3):
        # We add what newer launchers add. NCCL's old variable is given only where there are GPUs.
        names = stock[0].keys() - {"leader", "NCCL_ASYNC_ERROR_HANDLING"}
        stock, ours = ([{name: view.get(name) for name in names} for view in views] for views in (stock, ours))
    assert ours == stock


def assert_same_torch_views(stock, ours, count, exact=()):
    assert len(ours) == count
    assert_same_views(stock, ours, exact)


def log_files(folder):
    paths = (path for path in folder.glob("logs/*/**/*") if path.is_file())
    return {re.sub(r".*/attempt", "attempt", str(path)): sorted(path.read_text().splitlines()) for path in paths}


def shown(text):
    return sorted(line for line in text.splitlines() if re.search(r"(out|err) \d", line))


def test_torchruns_defaults_and_argument_templates(jobs):
    (_, stock, _), (_, ours, _) = both(jobs, "run", "--nproc_per_node=2 train.py a=${local_rank} $$5 $HOME")

    assert_same_torch_views(stock, ours, 2)
    assert ours[1]["argv"] == ["train.py", "a=1", "$5", "$HOME"]


def test_torchruns_static_address_module_role_and_variables(jobs):
    env = {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "3", "OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "5,2"}
    flags = "--master_addr 127.0.0.1 --master_port 29871 --rdzv_id=j7 --role=actor --monitor_interval 0.2"
    newer = "--virtual-local-rank --signals-to-handle SIGTERM,SIGUSR1 --shutdown-timeout 5"
    more = "-m train" if older_than("torch", 2, 13) else f"{newer} -m train"

    (_, stock, _), (_, ours, _) = both(jobs, "run", f"{flags} {more}", env | {"RANK": "9", "MASTER_PORT": "1"})

    assert_same_torch_views(stock, ours, 2, exact=("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"))


def test_torchruns_log_files_prefixes_and_filters(jobs):
    flags = "--nproc_per_node 4 --log_dir logs -r 0:1,3:2 --tee 1:3,2:1"
    filters = "" if older_than("torch", 2, 13) else "--local-ranks-filter 0,1 --duplicate-stdout-filters loss"
    # The stock launcher finds lines to copy only while a worker still runs.
    body = REPORT + "    time.sleep(1)"

    stock, ours = both(jobs, "run", f"{flags} {filters} train.py", body=body)

    assert log_files(ours[2]) == log_files(stock[2])
    assert log_files(ours[2]).get("attempt_0/filtered_stdout.log") == (["[default1]:out 1 loss"] if filters else None)
    assert (shown(ours[0].out), shown(ours[0].err)) == (shown(stock[0].out), shown(stock[0].err))


def test_torch_distributed_launch(jobs):
    old = {"stock": "torch.distributed.launch", "ours": ["--pass-local-rank"]}

    (_, stock, _), (_, ours, _) = both(jobs, "run", "--standalone --nproc_per_node cpu train.py --lr 1", **old)

    assert_same_torch_views(stock, ours, len(stock))
    flag = "--local_rank" if older_than("torch", 2) else "--local-rank"
    assert ours[0]["argv"] == ["train.py", f"{flag}=0", "--lr", "1"]


def test_the_error_file_of_record_reaches_whoever_started_the_launcher(jobs):
    body = """
        from torch.distributed.elastic.multiprocessing.errors import record
        record(lambda: {}["weight"])()
    """
    own = {"TORCHELASTIC_ERROR_FILE": str(jobs.folder / "log.json")}

    results = both(jobs, "run", "--log_dir logs train.py", own, body=body)

    stock, ours = (json.loads((folder / "log.json").read_text())["message"] for _, _, folder in results)
    assert (ours["message"], ours["errorCode"]) == ("KeyError: 'weight'", 1)
    assert [*log_files(results[1][2])] == [*log_files(results[0][2])] == ["attempt_0/0/error.json"]
    assert "KeyError: 'weight'" in stock["message"]


def test_run_path_runs_the_script_as_main(jobs):
    jobs.run("run", "--run-path", "--no-python", jobs.script(REPORT), "x")

    view = json.loads((jobs.folder / "view0.json").read_text())
    assert (view["name"], view["argv"]) == ("__main__", ["train.py", "x"])


@pytest.mark.parametrize(
    ("flags", "env", "exact"),
    [
        ("--nproc_per_node 2", {"http_proxy": "http://localhost:9"}, ()),
        ("--gpus 6,4 --log_dir logs --job_id j7", {"CUDA_VISIBLE_DEVICES": "4,5,6"}, ()),
        (
            "--nproc_per_node 2 --ips 127.0.0.1 --start_port 29881",
            {"POD_IP": "127.0.0.1"},
            ("PADDLE_TRAINER_ENDPOINTS",),
        ),
    ],
)
def test_paddles_workers_and_logs(jobs, flags, env, exact):
    stock, ours = both(jobs, "paddle", f"{flags} train.py --epochs 2", env)

    assert len(ours[1]) == 2
    assert_same_views(stock[1], ours[1], exact)
    logs = [{path.name: path.read_text() for path in folder.glob("log*/workerlog.*")} for _, _, folder in (stock, ours)]
    assert logs[0] == logs[1]
    assert shown(ours[0].out) == ["err 0", "out 0 loss", "out 0 other"]
