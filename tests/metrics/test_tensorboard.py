"""What a real TensorBoard server makes of a run."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from support import column, tiny, wait_until


@contextlib.contextmanager
def tensorboard(fast):
    command = [sys.executable, "-m", "tensorboard.main", "--logdir=runs", "--host=127.0.0.1", "--port=0"]
    with open("server.log", "w") as log:
        server = subprocess.Popen([*command, f"--load_fast={fast}", "--reload_interval=1"], stdout=log, stderr=log)
    try:
        url = wait_until(lambda: re.search(r"http://127.0.0.1:\d+", Path("server.log").read_text()))[0]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

        def get(path, body=None):
            data, headers = body and json.dumps(body).encode(), {"Content-Type": "text/plain"}
            try:
                return json.load(opener.open(urllib.request.Request(f"{url}/data/plugin/{path}", data, headers)))
            except urllib.error.HTTPError:
                return []

        yield get
    finally:
        server.terminate()
        server.wait()


@pytest.mark.parametrize("fast", ["true", "false"])
def test_each_step_of_a_thrice_killed_run_is_served_once(fast):
    # An evaluation makes each row reach the event file before the kill.
    options = ("eval.every_steps=1", "checkpoint.keep_best=0", "+model.classes=4")
    tiny("runs/killed", *options, FAULTS="kill@4,kill@9,kill@19")
    tiny("runs/other", *options, "optimizer.lr=0.01")
    assert len(list(Path("runs/killed/tensorboard").iterdir())) == 4
    with tensorboard(fast) as get:

        def served(tag, run="killed"):
            return get(f"scalars/scalars?run={run}/tensorboard&tag={tag}")

        wait_until(
            lambda: all(
                served("work/samples_per_second", run)[-1:] and served("train/loss", run)[-1][1] == 21
                for run in ("killed", "other")
            )
        )
        for tag in ("train/loss", "train/lr", "val/accuracy"):
            assert [point[1:] for point in served(tag)] == [
                [n, np.float32(v)] for n, v in enumerate(column("runs/killed", tag), 1)
            ]
        assert served("work/checkpoint_stall_ms") and served("work/peak_memory_mib")
        assert [one["title"] for one in get("custom_scalars/layout")["category"]][:2] == ["Training", "Scores"]
        wait_until(lambda: "finished" in str(get("text/text?run=killed/tensorboard&tag=seams")))
        assert "Attempt 4" in get("text/text?run=killed/tensorboard&tag=seams")[-1]["text"]
        assert "mine.Net" in get("text/text?run=killed/tensorboard&tag=config")[-1]["text"]
        query = {"startIndex": 0, "sliceSize": 9, "allowedStatuses": ["STATUS_SUCCESS"]}
        groups = wait_until(lambda: len(found := get("hparams/session_groups", query)["sessionGroups"]) == 2 and found)
        assert sorted(group["hparams"]["optimizer.lr"] for group in groups) == [0.01, 0.05]
        assert all("val/accuracy" in str(group["metricValues"]) for group in groups)


@pytest.mark.parametrize(
    "lose",
    [lambda: shutil.rmtree("run/tensorboard"), lambda: tiny("run", "log.tensorboard=false", "trainer.stop_at=12")],
)
def test_steps_that_tensorboard_missed_are_filled_in_from_the_metrics(lose):
    tiny("run", "trainer.stop_at=6")
    lose()
    tiny("run")
    assert [event.step for event in EventAccumulator("run/tensorboard").Reload().Scalars("train/loss")] == list(
        range(1, 22)
    )
