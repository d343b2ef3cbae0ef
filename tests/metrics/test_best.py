import pytest

from harness.config.settings import known_mode


@pytest.mark.parametrize(
    ("name", "mode"),
    [("val/cross_entropy", "min"), ("val/ppl", "min"), ("val/top1_error", "min"), ("val/dice", "max"), ("val/x", None)],
)
def test_a_scores_name_tells_which_way_is_better(name, mode):
    assert known_mode(name) == mode
