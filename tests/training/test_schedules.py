import math

import pytest

from support import (
    column,
)

RATES = {
    "constant": (["scheduler=constant", "scheduler.warmup_steps=4"], lambda done: min(1, (done + 1) / 4)),
    "cosine": ([], lambda done: (1 + math.cos(math.pi * done / 21)) / 2),
    "by epoch": (["scheduler=multistep", "scheduler.milestones=[1,2]"], lambda done: 0.1 ** (done // 7)),
    "by step": (
        ["scheduler=multistep", "scheduler.milestones=[5]", "scheduler.interval=step"],
        lambda done: 0.1 ** (done >= 5),
    ),
    "plateau": (
        ["scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.999"],
        lambda done: 0.1 ** (done >= 14),
    ),
}


@pytest.mark.parametrize(("overrides", "factor"), RATES.values(), ids=RATES)
def test_each_row_holds_the_rate_of_its_own_update(overrides, factor, straight):
    assert column(straight(*overrides), "train/lr") == pytest.approx([0.05 * factor(done) for done in range(21)])
