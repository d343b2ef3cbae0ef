import pytest

from harness.config.compose import Composer
from harness.config.settings import CONF

from support import (
    column,
    harness,
    kept,
    only_run,
    status,
    tensors,
    tiny,
)


def test_the_default_experiment_learns():
    shown = harness("train", "trainer.stop_at=250").stdout
    losses = column(only_run())
    assert losses[0] > 0.8 and losses[-1] < 0.1
    assert kept(only_run()) == [0, 200, 250]
    shapes = [
        list(one.shape)
        for name, one in sorted(tensors(only_run()).items())
        if name.startswith("model") and one.dim() == 2
    ]
    assert shapes == [[500, 10], [1000, 500], [500, 1000], [100, 500]]
    assert "step 1/2400" in shown and "\x1b" not in shown and "\r" not in shown


@pytest.mark.parametrize("experiment", sorted(path.stem for path in (CONF / "experiment").glob("*.yaml")))
def test_any_optimizer_and_scheduler_goes_on_any_experiment(experiment):
    needed = ["data.path=rows.csv", "data.target=label"] if experiment == "table" else []
    config = Composer().config([f"experiment={experiment}", "optimizer=adamw", "scheduler=plateau", *needed])
    assert (config.name, config.optimizer["_kind_"], config.scheduler["_kind_"]) == (experiment, "adamw", "plateau")
    assert "momentum" not in config.optimizer


def test_the_test_split_picks_no_checkpoint():
    tiny("run", "data.val=null", "data.test._target_=mine.Samples", "+data.test.count=9", "checkpoint.keep_last=1")
    assert len(column("run", "test/accuracy")) == 3
    assert kept("run") == [21] and status("run")["best"] is None


def test_a_model_that_comes_in_eval_mode_is_trained_in_train_mode():
    tiny("run", "model._target_=mine.Frozen", "trainer.stop_at=3")
    assert tensors("run")["model/body.1.num_batches_tracked"] == 3
