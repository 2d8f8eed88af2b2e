import pytest


@pytest.mark.slow
def test_a_rank_that_is_early_is_not_refused_by_paddles_store(jobs):
    body = """
        import paddle.distributed as dist
        ready()
        if rank == 0:
            wait_for("ready1")
            time.sleep(0.3)
        dist.init_parallel_env()
    """

    job = jobs.run("paddle", "--nproc_per_node=2", jobs.script(body))

    log = (jobs.folder / "log/workerlog.1").read_text()
    assert (job.code, job.err) == (0, "")
    assert "Successfully connected" in log and "Retry" not in log


# One rank, which is also the agent. A client that finds no server gives up, which is the hang in miniature.
TORCH_STORES = """
    import datetime, os, socket, torch.distributed as dist
    def free_port():
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            return probe.getsockname()[1]
    def agent():
        store = dist.TCPStore("127.0.0.1", free_port(), is_master=True, wait_for_workers=False)
        store.set("agent", "here")
        return store
    def meets(url, **variables):
        os.environ.update(variables)
        store, _, _ = next(dist.rendezvous(url, 0, 1, timeout=datetime.timedelta(seconds=10)))
        return "agent" if store.num_keys() > 1 and store.get("agent") == b"here" else "own"

    ours, nested = agent(), agent()
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_ERROR_FILE="a")
    os.environ.update(FIRSTFAULT_STORE_PORT=str(ours.port), FIRSTFAULT_STORE_RUN="a")
    print(meets("env://", MASTER_PORT=str(ours.port)), meets("tcp://127.0.0.1:%d" % ours.port))
    print(meets("env://", MASTER_PORT=str(free_port())), meets("tcp://127.0.0.1:%d" % free_port()))
    print(meets("env://", MASTER_PORT=str(nested.port), TORCHELASTIC_ERROR_FILE="b"))
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["listening", "gone"])
def test_torch_opens_its_own_store_only_on_a_port_that_no_agent_has(bench, launcher):
    env = bench.hub.environment({})
    if launcher == "gone":
        bench.hub.close()

    code, out, err = bench.run(TORCH_STORES, env=env, witnessed=False)

    assert (code, out.split()) == (0, ["agent", "agent", "own", "own", "agent"]), err
