"""Each example is killed in mid-epoch, ends with the same bits, and agrees with another library's figure."""

import csv
import json
import math
import os
import shutil
import statistics
from pathlib import Path

import pytest
import torch

import harness as package

from support import ROOT, assert_same, checkpoints, column, harness, needs, rows, seams, status

pytestmark = pytest.mark.slow


def example(name, experiment):
    shutil.copytree(ROOT / "examples" / name, ".", dirs_exist_ok=True)
    return "train", "-cd", "conf", f"experiment={experiment}", "device=cpu"


def killed_once(step):
    return {"plant": [("faults.kill_once_at", step)]}


@needs("HARNESS_CIFAR10", "a folder with CIFAR-10")
@pytest.mark.long
def test_imbalanced_images():
    from sklearn.metrics import f1_score

    train = (*example("imbalanced_images", "animals"), "data.size=32", "eval.patience=1")
    harness("make_data.py", os.environ["HARNESS_CIFAR10"])
    assert "Stopping early" in harness(*train, "run.dir=straight").text
    harness(*train, "run.dir=run", "checkpoint.every_steps=8", "data.workers=1", **killed_once(28))
    assert_same("run", "straight")
    assert seams("run") == ["exact"]
    harness("predict", "run", "data/animals/val", "--best", "-o", "predicted.csv")
    with open("predicted.csv", newline="") as file:
        true, predicted = zip(
            *((Path(row["file"]).parent.name, row["prediction"]) for row in csv.DictReader(file)), strict=True
        )
    best = status("run")["best"]
    assert best["value"] == pytest.approx(f1_score(true, predicted, average="macro"), abs=1e-6)


@pytest.mark.long
def test_lora(monkeypatch):
    train = (*example("lora", "lora"), "trainer.max_steps=8", "checkpoint.keep_last=9")
    harness(*train, "run.dir=straight")
    harness(*train, "run.dir=run", **killed_once(8))
    assert_same("run", "straight")
    sizes = [sum(path.stat().st_size for path in folder.iterdir()) for folder in checkpoints("run")]
    assert seams("run") == ["exact"] and max(sizes) < 5e6 and len(list(Path("run/checkpoints").glob("frozen-*"))) == 1

    monkeypatch.syspath_prepend(".")
    import lora

    model, total, count = package.load("run"), 0.0, 0
    with torch.no_grad():
        for sample in lora.paragraphs(0, 16, 48):
            tokens = torch.tensor([sample["input_ids"]])
            total += model(input_ids=tokens, labels=tokens).loss.item() * (tokens.numel() - 1)
            count += tokens.numel() - 1
    assert rows("run")[-1]["val/perplexity"] == pytest.approx(math.exp(total / count), rel=1e-5)

    for parts in (1, 4):  # without dropout, whose masks follow the shape of a micro-batch
        quiet = ("model.dropout=0", "trainer.eval_modules=keep", "trainer.stop_at=3")
        harness(*train, *quiet, f"trainer.micro_batches={parts}", f"run.dir=in{parts}")
    assert column("in4") == pytest.approx(column("in1"), rel=1e-5)


@pytest.mark.long
def test_a_table_swept_over_seeds():
    sweep = (*example("table", "wine"), "-m", "seed=0,1,2", "optimizer.lr=0.001,0.01", "checkpoint.every_steps=10")
    harness("make_data.py")
    harness(*sweep, "run.root=straight")
    text = harness(*sweep, **killed_once(14)).text
    for run in Path("runs/wine").iterdir():
        assert_same(run, Path("straight/wine", run.name))
    found = [one for one in harness("status", "--json").json if "lr-0.01" in one["dir"]]
    values = [one["best"]["value"] for one in found]
    mean, spread = statistics.fmean(values), statistics.stdev(values)
    assert found[0]["seeds"] == {"metric": "val/loss", "mean": mean, "std": spread, "count": 3}
    assert f"optimizer.lr=0.01 val/loss {mean:.4g} {spread:.4g} 3" in " ".join(text.split())
    assert "exact" in json.dumps(harness("status", "--json").json)
    harness("report", "runs")
    assert f"<td>{mean:.4g}</td><td>{spread:.4g}</td><td>3</td>" in Path("report.html").read_text()
