"""Each loop shape is stopped cleanly and killed, in mid-epoch and at an epoch's edge."""

import signal
from pathlib import Path

import pytest
import torch

from harness.evidence.check import check
from harness.record.folder import RunFolder

import shapes
from support import PROJECT, WARM_SCRIPTS, Command, assert_equal_tensors, assert_same, column, harness, tensors

SHAPES = PROJECT / "shapes.py"
# A kill comes two steps after the checkpoint that it falls back on.
INTERRUPTIONS = {
    "stopped in mid-epoch": {"STOP": "term@7"},
    "stopped at an edge": {"STOP": "term@10"},
    "killed in mid-epoch": {"STOP": "kill@14", "EVERY": "12"},
    "killed at an edge": {"STOP": "kill@17", "EVERY": "15"},
}
ADVICE = {
    "prefetched_batch_in_a_variable": "ahead starts anew",
    "untracked_replay_buffer": "buffer starts anew",
    "second_loader_outside_the_run": "run.batches(other, name='other')",
    "untracked_scheduler_by_epoch": "scheduler changes in training, and is not tracked",
    "untracked_optimizer": "optimizer changes in training, and is not tracked",
    "optimizer_replaced_in_the_second_epoch": "optimizer was replaced",
    "untracked_average_of_the_weights": "ema changes in training, and is not tracked",
    "untracked_generator_that_is_seldom_used": "draw changes in training, and is not tracked",
    "counter_in_a_variable": "count starts anew",
    "samples_drawn_by_an_enumerate_counter": "index comes from enumerate",
    "batches_cycled": "a cache",
    "hidden_state_of_a_recurrent_net": "hidden starts anew",
}


def status_of(interruption):
    return 128 + signal.SIGTERM if interruption["STOP"].startswith("term") else -signal.SIGKILL


def findings(folder):
    return check(RunFolder(Path(folder)))


def test_the_table_has_at_least_forty_shapes():
    assert len(shapes.EXACT) + len(shapes.FLAGGED) >= 40
    assert ADVICE.keys() == shapes.FLAGGED.keys() - {"second_loader_without_a_name"}  # which is refused


@pytest.mark.parametrize("shape", shapes.EXACT)
@pytest.mark.slow
def test_a_sound_shape_resumes_with_equal_bits_and_proves_it(shape):
    said = harness(SHAPES, shape, "straight").text
    for interruption in INTERRUPTIONS.values():
        said += harness(SHAPES, shape, "run", status=status_of(interruption), **interruption).text
    said += harness(SHAPES, shape, "run").text
    if shape == "opaque_environment":  # equal objects need not have equal pickles
        assert column("run") == column("straight")
        assert_equal_tensors(*({**tensors(run), "walk": torch.zeros(())} for run in ("run", "straight")))
    else:
        assert_same("run", "straight")
    found = findings("run")
    assert not found.problems and [seam.verdict for seam in found.seams] == ["exact"] * 4, found
    assert "Warning" not in said or shape == "untracked_copy_for_evaluation", said


@pytest.mark.parametrize("shape", shapes.FLAGGED)
@pytest.mark.slow
def test_an_unsound_shape_is_exact_by_luck_or_is_called_broken_or_refused_with_the_cause(shape):
    causes = shapes.FLAGGED[shape][1]
    straight = Command(SHAPES, shape, "straight")
    if straight.wait():
        assert "InputError" in straight.text and any(cause in straight.text for cause in causes), straight.text
        return
    flagged = 0
    for name, interruption in INTERRUPTIONS.items():
        harness(SHAPES, shape, name, status=status_of(interruption), **interruption)
        harness(SHAPES, shape, name)
        problems = findings(name).problems
        if problems:
            assert any(cause in problem for cause in causes for problem in problems), (name, problems)
            flagged += 1
        else:
            assert_same(name, "straight")
    assert flagged


@pytest.mark.slow
@pytest.mark.parametrize("shape", ADVICE)
def test_the_drill_fails_each_unsound_shape_with_advice_that_fits(shape):
    result = harness("drill", "--json", SHAPES, shape, "run", status=1, plant=WARM_SCRIPTS).json
    assert result["verdict"] == "not resumable" and ADVICE[shape] in result["cause"], result


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["untracked_copy_for_evaluation", "accumulation_counted_by_the_step"])
def test_the_drill_passes_a_sound_shape_and_warns_of_nothing(shape):
    result = harness("drill", "--json", SHAPES, shape, "run", plant=WARM_SCRIPTS).json
    assert result["note"] is None and result["coverage"]["epoch_ends"] == [5, 10]
