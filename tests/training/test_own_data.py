"""A run on the user's own table, from its first step to its last lines, and the metrics that such runs ask for."""

import math
import re
from pathlib import Path

import pytest
import torch

from harness import InputError
from harness.data.order import in_order
from harness.data.sources import DatasetSource
from harness.metrics.progress import metrics_text
from harness.runtime.ranks import Ranks
from harness.training.evaluating.metric_objects import MetricObjects
from harness.training.inputs.splits import Split
from harness.training.tasks import Classify, Regress

from support import assert_same, column, harness, manifest, rows


def test_a_table_run_names_its_best_step_and_lends_its_encoding_to_eval_and_to_new_runs():
    samples = [(f"${row % 10}", row % 7, "up" if row % 10 > 4 else "down") for row in range(50)]
    Path("one.csv").write_text("price,noise,label\n" + "".join(f"{a},{b},{y}\n" for a, b, y in samples))
    Path("two.csv").write_text("noise,price,label\n" + "".join(f"{b},{a},{y}\n" for a, b, y in samples))
    Path("ups.csv").write_text("noise,price,label\n" + "".join(f"{b},{a},{y}\n" for a, b, y in samples if y == "up"))
    recipe = ("train", "experiment=table", "data.target=label", "device=cpu", "trainer.epochs=4")
    reason, best, finished = harness(*recipe, "data.path=one.csv", "run.dir=run").stdout.splitlines()[-3:]
    row = min((row for row in rows("run") if "val/loss" in row), key=lambda row: row["val/loss"])
    assert reason == "Stopping as planned: trainer.epochs=4." and finished.startswith("Finished at step 8.")
    scores = metrics_text({key: row[key] for key in ("val/loss", "val/accuracy")})
    assert best == f"The best val/loss came at step {row['step']}.  {scores}"
    assert harness("eval", "run", "data.path=two.csv", "--json").json["val/loss"] == column("run", "val/loss")[-1]

    tuning = (*recipe, "data.path=ups.csv", "init_from=run")
    harness(*tuning, "run.dir=tuned")
    harness(*tuning, "run.dir=paused", "trainer.stop_at=2")
    harness("train", "resume=paused")
    assert_same("paused", "tuned")
    harness("train", "fork=run", "data.path=ups.csv", "trainer.epochs=6", "run.dir=forked")
    for name in ("paused", "forked"):
        assert manifest(name)["notes"]["description"] == manifest("run")["notes"]["description"]


def test_regression_reports_rmse_and_mae():
    task = Regress()
    values = task.evaluate(torch.nn.Identity(), (torch.tensor([[1.0], [-7.0]]), torch.zeros(2, 1)))
    means = {key: value.mean().item() for key, value in values.items()}
    assert means | task.summarise(means) == {"loss": 25, "mae": 4, "rmse": 5}


def test_a_long_vector_metric_takes_one_place_in_a_line():
    scores = {"val/loss": 0.5, "val/top_1": 0.25, "val/top_5": 1.0, "val/f1_0": math.nan}
    scores |= {f"val/f1_{number}": number / 100 for number in range(1, 100)}
    assert metrics_text(scores) == "val/loss 0.5  val/top_1 0.25  val/top_5 1  val/f1_* 0.01 to 0.99 (100 values)"


def test_a_binary_metric_gets_the_probability_of_the_second_class():
    pytest.importorskip("torchmetrics")
    settings = {
        "auc": {"_target_": "torchmetrics.classification.BinaryAUROC"},
        "recall": {"_target_": "torchmetrics.Recall", "task": "binary"},
        "accuracy": {"_target_": "torchmetrics.classification.MulticlassAccuracy", "num_classes": 2},
    }
    objects = MetricObjects(settings, ".", torch.device("cpu"), Ranks())

    def scores(logits):
        model = torch.nn.Identity()
        batch = torch.tensor(logits), torch.tensor([0, 0, 1, 1])
        with objects.watching(model):
            model(batch[0])
            objects.take(Classify(), batch)
            objects.update()
        return objects.compute()

    assert scores([[9.0, 1.0], [9.0, 8.0], [9.0, 7.0], [0.0, 0.5]]) == {"auc": 0.75, "recall": 0.5, "accuracy": 0.75}
    with pytest.raises(InputError, match=re.escape("eval.metrics.auc is for two classes")):
        scores([[1.0, 2.0, 3.0]] * 4)


@pytest.mark.parametrize("when_empty", [torch.utils.data.default_collate, lambda _: None, lambda _: [torch.empty(0)]])
def test_the_first_batch_reaches_past_samples_that_the_collate_function_drops(when_empty):
    def readable(samples):
        kept = [sample for sample in samples if sample is not None]
        return torch.utils.data.default_collate(kept) if kept else when_empty(kept)

    source = DatasetSource([None, None, None, (7, 1), (8, 0)], 0, collate=readable)
    assert Split(source, in_order(5)).first(1)[0].tolist() == [7]
