"""The comparison on which most tests rest must see each kind of difference."""

import shutil
from pathlib import Path

import pytest

from support import assert_same, assert_same_training, checkpoints

WITH_TEST_SET = ("data.test._target_=mine.Samples", "+data.test.count=11")


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("metrics.jsonl", '"val/loss": ', '"val/loss": -'),
        ("metrics.jsonl", '"test/loss": ', '"test/loss": -'),
        ("attempts.jsonl", '"mode": "max"', '"mode": "min"'),
        ("manifest.json", '"mode": "max"', '"mode": "min"'),
        ("manifest.json", '"since_best": ', '"since_best": 7, "was": '),
    ],
)
def test_assert_same_sees_a_difference_that_training_does_not_show(name, before, after, straight):
    shutil.copytree(straight(*WITH_TEST_SET), "run")
    assert_same("run", straight(*WITH_TEST_SET))
    path = checkpoints("run")[-1] / name if name == "manifest.json" else Path("run", name)
    path.write_text(path.read_text().replace(before, after))
    assert_same_training("run", straight(*WITH_TEST_SET))
    with pytest.raises(AssertionError):
        assert_same("run", straight(*WITH_TEST_SET))
