"""The step clock, and the numerics, replicas and optimizer findings, on real jobs in both frameworks."""

import pytest
from training import forked

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

# The finding; its rank and step; a text in its summary or evidence; whether it comes before the run has finished.
MISTAKES = {
    "bad_sample": ("numerics.loss-turned-nan", 1, 21, "followed at step 22", True),
    "root_of_zero": ("numerics.gradient-turned-nan", 2, 13, "rank 2", True),
    "root_of_zero_averaged_by_hand": ("numerics.gradient-turned-nan", 1, 13, "rank 1", True),
    "guard_hides_bad_weights": ("numerics.weights-turned-nan", 0, 19, "NaN", False),
    "bad_sample_in_a_deep_model": ("numerics.loss-turned-nan", 1, 37, "followed at step 38", True),
    "deep_model_never_cleared": ("optimizer.never-cleared", None, None, "3 of 3", True),
    "deep_model_unwrapped_later": ("replicas.forward-bypasses-wrapper", None, 40, "142 of 142", True),
    "rate_too_high": ("numerics.loss-exploded", None, ..., "the loss grew", True),
    "scaler_finds_no_scale": ("numerics.scaler-skips-every-step", None, 1, "in a row", True),
    "fused_scaler_finds_no_scale": ("numerics.scaler-skips-every-step", None, 1, "in a row", True),
    "inner_model_is_called": ("replicas.forward-bypasses-wrapper", None, 1, "4 of 4", True),
    "no_sync_throughout": ("replicas.always-no-sync", None, 1, "4 of 4", False),
    "unfrozen_after_wrapping": ("replicas.parameters-outside-wrapper", None, 11, "(0.weight, 0.bias)", True),
    "schedule_on_one_rank": ("replicas.rates-differ", 0, 18, "rank 0: 0.01; rank 1: 0.05", True),
    "gradients_scaled_on_one_rank": ("replicas.gradients-differ", 1, 1, "0, 2 | 1", True),
    "loaded_on_one_rank": ("replicas.weights-differ", None, 1, "0.weight", True),
    "averaged_by_hand_from_other_seeds": ("replicas.weights-differ", None, 1, "0.weight", True),
    "wrapper_is_forgotten": ("replicas.not-wrapped", None, 1, "4 of 4", False),
    "head_beside_the_wrapper": ("replicas.part-not-wrapped", None, 1, "(1.weight, 1.bias)", True),
    "norms_are_rounded_away": ("optimizer.weights-never-change", None, None, "never changed: 1.weight", False),
    "head_is_replaced": ("optimizer.weights-in-no-optimizer", None, None, "2.weight, 2.bias", True),
    "model_is_copied_after_the_optimizer": ("optimizer.weights-in-no-optimizer", None, None, "4 parameters", True),
    "layers_in_a_plain_list": ("optimizer.weights-in-no-optimizer", None, None, "blocks[0].weight", False),
    "graph_is_cut": ("optimizer.no-gradient", None, None, ": 0.weight, 0.bias", False),
    "step_is_forgotten": ("optimizer.never-stepped", None, None, "48 backward passes", False),
    "second_optimizer_is_forgotten": ("optimizer.never-stepped", None, None, ": 0.weight, 0.bias", False),
    "backward_is_forgotten": ("optimizer.no-backward", None, None, "4 parameters", False),
    "cleared_too_late": ("optimizer.cleared-before-step", None, 1, "AdamW", True),
    "cleared_once_an_epoch": ("optimizer.never-cleared", None, None, "AdamW", True),
    "cleared_for_each_micro_batch": ("optimizer.batches-discarded", None, None, "3 batches", True),
    "schedule_ends_early": ("optimizer.rate-is-zero", None, 10, "0.045", True),
    "updates_are_rounded_away": ("optimizer.weights-never-change", None, None, "1e-06", False),
}
STEPS = {"accumulation": 48, "sharded_optimizer": 48, "gan": 96, "closure": 48, "step_raises_once": 48}


def _is_within(step, finding):
    return bool(step and finding.values.get("after")) and int(finding.values["after"]) < step <= finding.step


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_each_mistake_gives_its_one_finding(framework, tmp_path):
    cases, output = forked.run("mistakes.py", framework, tmp_path)
    wrong = {}
    for name, case in cases.items():
        id, rank, step, text, early = MISTAKES[name]
        assert not any(case.codes), (name, output)
        # A busy machine may lose a reading. Then the finding gives a range of steps, which must hold the right one.
        found = [
            (one.id, one.rank, step if step is ... or _is_within(step, one) else one.step) for one in case.findings()
        ]
        if found != [(id, rank, step)] or bool(case.findings(finished=False)) != early:
            wrong[name] = found, bool(case.findings(finished=False))
            continue
        [cause], [chinese] = case.worded("en"), case.worded("zh")
        assert text in " ".join([cause.summary, *(one.text for one in cause.evidence)]), cause
        assert cause.evidence and cause.fixes, cause
        assert "?" not in repr(cause) + repr(chinese), (cause, chinese)
        assert name == "second_optimizer_is_forgotten" or "/programs/" in cause.location.file
    assert wrong == {}
    assert len(cases) >= len(MISTAKES) - 5 * (framework == "paddle")


@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_healthy_jobs_give_no_finding_count_their_steps_and_end_as_they_would_alone(framework, tmp_path):
    (tmp_path / "alone").mkdir()
    cases, output = forked.run("healthy.py", framework, tmp_path)
    alone, _ = forked.run("healthy.py", framework, tmp_path / "alone", witnessed=False)

    assert [name for name, case in cases.items() if any(case.codes)] == [], output
    assert {name: found for name, case in cases.items() if (found := case.findings())} == {}
    assert [name for name, case in cases.items() if case.results != alone[name].results] == []
    counts = {name: cases[name].clock()[-1].count for name in STEPS if name in cases}
    assert counts == {name: STEPS[name] for name in counts}
    assert cases["no_optimizer"].clock()[-1].count == 47  # the last is still under way
    for name in {"warm_up_and_decay", "scaler_finds_its_scale"} & set(cases):
        losses = dict(point for steps in cases[name].clock() for point in steps.losses)
        real = cases[name].results[0]
        assert len(losses) > 40
        assert losses == pytest.approx({step: real[step - 1] for step in losses}, rel=1e-3)
    rates = dict(point for steps in cases["warm_up_and_decay"].clock() for point in steps.rates)
    assert (rates[1], rates[21], rates[60]) == (0, 0.05, 0)
