from pathlib import Path

import torch

from harness.metrics.epochs import Epochs
from harness.metrics.log import MetricsLog

from support import Clock, rows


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
