import pytest

from cluster.machines import Network


@pytest.fixture
def network(jobs):
    """Three machines with nothing running, and none of ours running on them afterwards."""
    jobs.env["FIRSTFAULT_LINGER_TIMEOUT"] = "2"  # most ranks here only sleep, and are stopped for doing no work
    made = Network(jobs)
    yield made
    left = [pid for node in made.nodes for pid in node.processes()]
    for job in jobs.started:
        print(job.process.args[6:], job.code, job.out[-1500:], job.err[-3000:], sep="\n")
    made.close()
    assert left == []
