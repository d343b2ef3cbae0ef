"""Each loop shape is stopped cleanly and killed, in mid-epoch and at an epoch's edge."""

import signal
from pathlib import Path

import pytest
import torch

from harness.evidence.check import check
from harness.record.folder import RunFolder

import shapes
from support import PROJECT, Command, assert_equal_tensors, assert_same, column, harness, tensors

SHAPES = PROJECT / "shapes.py"
# A kill comes two steps after the checkpoint that it falls back on.
INTERRUPTIONS = {
    "stopped in mid-epoch": {"STOP": "term@7"},
    "stopped at an edge": {"STOP": "term@10"},
    "killed in mid-epoch": {"STOP": "kill@14", "EVERY": "12"},
    "killed at an edge": {"STOP": "kill@17", "EVERY": "15"},
}


def status_of(interruption):
    return 128 + signal.SIGTERM if interruption["STOP"].startswith("term") else -signal.SIGKILL


def findings(folder):
    return check(RunFolder(Path(folder)))


def test_the_table_has_at_least_forty_shapes():
    assert len(shapes.EXACT) + len(shapes.FLAGGED) >= 40


@pytest.mark.parametrize("shape", shapes.EXACT)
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
@pytest.mark.parametrize("shape", [shape for shape in shapes.FLAGGED if shape != "second_loader_without_a_name"])
def test_the_drill_fails_each_unsound_shape(shape):
    assert harness("drill", "--json", SHAPES, shape, "run", status=1).json["verdict"] == "not resumable"
