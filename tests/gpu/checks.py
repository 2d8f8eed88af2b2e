"""What a job must show besides its verdict. A replay cannot change these, so they are made only as the job runs."""

from firstfault.events.machine import Sample
from firstfault.events.ras import RasReport
from firstfault.events.stall import ProcessState, Snapshot
from firstfault.events.training import Steps


def no_alarm(recording, machine):
    """Start-up is left out: one silent call there can outlast these short limits."""
    _, mark, after = recording.console.partition("under way")
    assert mark
    assert [line for line in after.splitlines() if "no progress for" in line or "is slowing the job" in line] == []


def probed(recording, machine):
    """The pause was reported, so the closest look that we take fell inside the capture."""
    states = [state for snapshot in recording.events(Snapshot) for state in snapshot.states()]
    assert any(state.groups and state.frames[-1].file.endswith("graph.py") for state in states if state.frames)


def ranks_on_their_cards(recording, machine):
    for rank, index in enumerate(machine.nvml_indices()[: recording.about["ranks"]]):
        last = _readings(recording, rank)[-1]
        assert last.gpu == index
        assert last.gpu_shared or any(reading.gpu_memory for reading in _readings(recording, rank))


def card_works(recording, machine):
    """Long kernels are progress, unless the work on the card might be another process's."""
    if machine.reports_use():
        readings = _readings(recording, 0)
        assert "computing" in map(_activity, readings), _shares(readings)
        if not any(reading.gpu_shared for reading in readings):
            no_alarm(recording, machine)


def card_waits(recording, machine):
    """NCCL's kernel keeps rank 0's card in use, but moves no data."""
    if machine.reports_use():
        readings = _readings(recording, 0)
        assert "spinning" in map(_activity, readings[-8:]), _shares(readings)


def ras_answered(recording, machine):
    if machine.versions().get("nccl", []) >= [2, 24]:
        assert recording.events(RasReport)


def clock_is_right(recording, machine):
    """The program prints its count. A loss at the last step shows that values came back from the card to the end."""
    (clock,) = recording.events(Steps)
    assert f"trained for {clock.count} steps" in recording.console
    assert clock.on_device and clock.losses[-1][0] >= clock.count


def _activity(reading):
    return ProcessState(rank=reading.rank, gpu_use=reading.gpu_use, gpu_memory_use=reading.gpu_memory_use).gpu


def _shares(readings):
    return [(reading.gpu_use, reading.gpu_memory_use) for reading in readings]


def _readings(recording, rank):
    usages = [usage for sample in recording.events(Sample) for usage in sample.ranks]
    found = [usage for usage in usages if usage.rank == rank and usage.gpu is not None]
    assert found, f"rank {rank} was never seen on a GPU"
    return found
