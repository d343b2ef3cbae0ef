"""A real MLflow server, and W&B offline."""

import json
import shutil
import struct
from pathlib import Path

import pytest

from support import TINY, Command, rows, tiny, wait_until, waiting_process

pytestmark = pytest.mark.slow


def curve(run, key="train/loss"):
    return [(row["step"], row[key]) for row in rows(run) if key in row]


def test_mlflow_has_one_run_with_each_step_once_across_kills_outages_and_machines(mlflow_server):
    server, mirror = mlflow_server.start(), f"run.mirror={Path('store').absolute().as_uri()}"
    tiny("first", mirror, "trainer.stop_at=4")
    words = ("train", *TINY, "resume=auto", mirror, f"log.mlflow={server.url}")
    command = Command(*words, "run.dir=first", FAULTS="kill@7,wait@13")
    waiting_process()
    (run,) = wait_until(lambda: server.runs("tiny"))
    wait_until(lambda: len(server.curve(run)) == 9)  # its history too, and nothing that a resume could roll back
    command.end_group(), command.wait()
    shutil.rmtree("first")
    server.stop()
    text = tiny("second", mirror, f"log.mlflow={server.url}").text
    assert "Finished at step 21" in text and "log.mlflow lacks the last steps" in text
    server.start()
    tiny("second")
    (run,) = server.runs("tiny")
    assert server.curve(run) == curve("second") and server.curve(run, "val/loss") == curve("second", "val/loss")
    assert run["info"]["status"] == "FINISHED" and {"key": "optimizer.lr", "value": "0.05"} in run["data"]["params"]


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_offline_has_one_run_with_each_step_once():
    command = Command("train", *TINY, "run.dir=run", "log.wandb=tests", FAULTS="wait@13")
    waiting_process(), wait_until(lambda: list(Path().glob("run/wandb/offline-run-*/*.wandb")))
    command.end_group(), command.wait()
    tiny("run", "log.wandb=tests")
    (path,) = Path().glob("run/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    logged = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in one.history.item}
        for one in records
        if one.HasField("history")
    ]
    assert [(row["_step"], row["train/loss"]) for row in logged] == curve("run")
    assert json.loads(Path("run/attempts.jsonl").read_text().splitlines()[0])["run"] in path.name
    assert "optimizer.lr" in {item.key for one in records for item in one.config.update}
