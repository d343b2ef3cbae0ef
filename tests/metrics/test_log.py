from pathlib import Path

import pytest
import torch

from harness.metrics.epochs import Epochs
from harness.metrics.log import MetricsLog

from support import Clock, column, rows


def test_values_on_a_device_are_read_twice_a_second_and_speed_is_logged_once():
    clock = Clock()
    log = MetricsLog(Path("metrics.jsonl"), torch.device("cpu"), Epochs(Path("epochs.csv"), 0, None), clock=clock)
    written = []
    for step in range(1, 6):
        clock.now += 0.25
        log.add({"step": step, "train/loss": torch.tensor(float(step))}, 8, {}, last=False)
        written.append(len(rows(".")))
    assert written == [0, 2, 2, 4, 4]
    assert [row.get("work/samples_per_second") for row in rows(".")] == [None, None, None, 32]


@pytest.mark.parametrize(("waited", "remarks"), [(0.125, 1), (0.03125, 0)])
def test_the_wait_for_data_is_logged_and_a_large_one_is_remarked_on_once(waited, remarks, capsys):
    clock = Clock()
    epochs = Epochs(Path("epochs.csv"), 0, None)
    log = MetricsLog(Path("metrics.jsonl"), torch.device("cpu"), epochs, clock=clock, data_remedy="Add workers")
    for step in range(1, 161):
        clock.now += 0.25
        log.add({"step": step, "train/loss": 1.0}, 8, {}, last=False, waited=waited)
    assert column(".", "work/data_wait_share") == [waited / 0.25] * 40
    assert "".join(capsys.readouterr()).count("50% of their time waiting for data. Add workers") == remarks
