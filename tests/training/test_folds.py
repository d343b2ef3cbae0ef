"""`data.folds` and `data.fold`."""

import statistics
from pathlib import Path

import numpy as np
import pytest
import torch

from harness import InputError
from harness.config.compose import Composer
from harness.training.inputs import datasets

from support import PROJECT, column, harness

FOLDS = ("experiment=tiny", "data.val._target_=null", "~data.val.count", "data.folds=3")


def splits(*overrides):
    config = Composer(config_dir=str(PROJECT / "conf")).config(overrides)
    return datasets.load(config, torch.device("cpu"), 2)


def table():
    kinds = ["rare"] * 6 + ["common"] * 54
    Path("table.csv").write_text("x,kind\n" + "".join(f"{row / 7},{kind}\n" for row, kind in enumerate(kinds)))
    return "data=csv", "data.path=table.csv", "data.target=kind", "data.test_fraction=0", "data.folds=3"


@pytest.mark.parametrize("overrides", [lambda: FOLDS, table])
def test_each_sample_validates_once_and_each_fold_has_its_share_of_each_class(overrides):
    all_splits = [splits(*overrides(), f"data.fold={fold}") for fold in range(3)]
    everything = list(range(len(all_splits[0].train.source)))
    held = [fold.named["val"] for fold in all_splits]
    assert sorted(np.concatenate([split.indices for split in held])) == everything
    for fold, split in zip(all_splits, held, strict=True):
        assert sorted([*fold.train.indices, *split.indices]) == everything
    counts = np.array([np.bincount(split.first(len(split))[1], minlength=10) for split in held])
    assert np.ptp(counts, axis=0).max() <= 1
    assert list(splits(*overrides(), "data.fold=0", "seed=5").named["val"].indices) == list(held[0].indices)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (FOLDS, "needs a data.fold from 0 to 2"),
        ((*FOLDS, "data.fold=3"), "needs a data.fold from 0 to 2"),
        (("data.fold=0",), "Add that"),
        (("data.folds=2", "data.fold=0"), "has a validation split already"),
        ((*FOLDS[:-1], "data.folds=55", "data.fold=0"), "more than the 54"),
    ],
)
def test_impossible_folds_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        splits(*overrides)


def test_a_sweep_over_the_folds_ends_with_their_mean_and_spread():
    small = ("model.hidden=[4]", "data.samples=60", "data.val_samples=0", "trainer.epochs=1")
    text = harness("train", "-m", *small, "data.folds=2", "data.fold=range(2)").text
    scores = [min(column(f"runs/mlp/fold-{fold}", "val/loss")) for fold in range(2)]
    row = text.partition("over folds")[2].splitlines()[1].split()
    assert row == ["(all)", "val/loss", f"{statistics.mean(scores):.4g}", f"{statistics.stdev(scores):.4g}", "2"]
