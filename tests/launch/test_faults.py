"""Real faults in real jobs of each framework, from the launch to the verdict."""

import pytest

pytestmark = pytest.mark.slow

TRAINING = """
    for step in range(8):
        dist.all_reduce(fw.ones([4]))
        if (rank, step) == (1, 3):
            {fault}
"""
BOTH = {
    "exception": ("{}['weight']  # FAULT", "exception", 1, "KeyError"),
    "segfault": ("ctypes.string_at(8, 64)  # FAULT", "native-crash", 139, "SIGSEGV"),
    "bad index": ("fw.nn.Embedding(50, 4)(fw.arange(60, 61))  # FAULT", "bad-index", 1, "60"),
    "truncated checkpoint": (
        "fw.save({'w': fw.ones([99, 99])}, 'last.bin'); os.truncate('last.bin', 9000); fw.load('last.bin')  # FAULT",
        "checkpoint",
        1,
        "last.bin",
    ),
}


@pytest.mark.parametrize("framework", ["torch", "paddle"])
@pytest.mark.parametrize("kind", BOTH)
def test_the_rank_the_line_and_the_exit_code(jobs, framework, kind):
    fault, family, code, said = BOTH[kind]

    job = jobs.launch(TRAINING.format(fault=fault), framework=framework).wait()

    cause = jobs.verdict()["cause"]
    assert (cause["family"], cause["rank"], cause["location"]["line"]) == (family, 1, jobs.marked_line())
    aborted_at_exit = "terminate called without an active exception" in job.err  # a race in torch's own Gloo group
    assert job.code in ((code, 134) if aborted_at_exit else (code,))
    assert cause["confidence"] == "confirmed"
    assert said in cause["summary"] + str(cause["evidence"])
    assert jobs.run("explain").out.partition("More:")[0] in job.err


@pytest.mark.parametrize("holds_it_up", ["atexit.register(time.sleep, 300)", "time.sleep(300)"])
def test_the_first_to_fail_is_named_though_its_victim_exits_first(jobs, holds_it_up):
    job = jobs.launch(
        f"""
        import atexit
        try:
            dist.barrier()
            if rank == 1:
                {{}}["weight"]  # FAULT
            dist.barrier()
        finally:
            dist.destroy_process_group()
            if rank == 1:
                {holds_it_up}
        """,
        framework="torch",
    ).wait()

    verdict = jobs.verdict()
    assert (job.code, verdict["cause"]["rank"], verdict["cause"]["location"]["line"]) == (1, 1, jobs.marked_line())
    assert [consequence["ranks"] for consequence in verdict["consequences"]] == [[0]]


def test_an_error_that_an_innocent_rank_is_handling_does_not_beat_the_real_one(jobs):
    jobs.launch("""
        if rank == 0:
            try:
                open("shard.bin")
            except OSError:
                ready()
                time.sleep(300)
        wait_for("ready0")
        1 / 0  # FAULT
    """).wait()

    cause = jobs.verdict()["cause"]
    assert (cause["rank"], cause["location"]["line"]) == (1, jobs.marked_line())


def test_the_same_error_on_all_ranks_is_shown_once(jobs):
    body = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        ready()
        for other in range(4):
            wait_for(f"ready{other}")
        import absent_ops
    """

    job = jobs.launch(body, ranks=4).wait()

    verdict = jobs.verdict()
    assert (verdict["cause"]["family"], verdict["cause"]["ranks"]) == ("install", [0, 1, 2, 3])
    assert verdict["other_failures"] == [] and job.err.count("firstfault: ") == 1
