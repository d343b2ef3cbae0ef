import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from harness import InputError, Run

import loops
from support import PROJECT, assert_same, column, harness, rows, seams, tiny

LOOPS = PROJECT / "loops.py"
REAL = [pytest.param("webdataset", marks=pytest.mark.slow)]
REAL += [pytest.param(kind, marks=pytest.mark.long) for kind in ("parquet", "shuffled parquet")]


def loaded():
    found = Path("loaded").read_text().split()
    Path("loaded").unlink()
    return found


@pytest.mark.parametrize("kind", ["weighted", "buckets", "stream", "stateful", *REAL])
def test_three_kills_and_other_numbers_of_workers_change_no_bit(kind):
    harness(LOOPS, kind, "straight", HF_HUB_OFFLINE="1")
    texts = []
    for step, workers in {6: "2", 12: "0", 17: "1", 0: "0"}.items():
        ending = -signal.SIGKILL if step else 0
        texts.append(
            harness(LOOPS, kind, "run", FAULTS=f"kill@{step}", WORKERS=workers, status=ending, HF_HUB_OFFLINE="1").text
        )
    assert_same("run", "straight")
    assert seams("run") == ["exact"] * 3 and len(rows("run")) == 21
    assert ("leads to another batch" in "".join(texts)) == (kind == "shuffled parquet")


@pytest.mark.parametrize(("kind", "read_again"), [("weighted", 0), ("stateful", 12), ("stream", 32)])
def test_a_resume_loads_no_more_than_it_must(kind, read_again):
    harness(LOOPS, kind, "straight")
    whole = loaded()
    harness(LOOPS, kind, "run", FAULTS="bug@20", status=1)
    loaded()
    harness(LOOPS, kind, "run")  # from step 18, which is 32 samples into the last epoch
    assert loaded() == whole[-(54 - 32 + read_again) :]


def test_data_that_has_changed_breaks_the_seam():
    harness(LOOPS, "stateful", "run", FAULTS="bug@10", status=1)
    assert "the data or its order has changed" in harness(LOOPS, "stateful", "run", SHIFT="3").text
    assert seams("run") == ["broken"]


def test_a_loader_keeps_its_attributes_and_its_own_settings():
    loader, run = DataLoader(range(10), batch_size=4), Run("run")
    batches = run.batches(loader)
    assert (len(batches), batches.dataset, batches.sampler) == (3, loader.dataset, loader.sampler)
    with pytest.raises(InputError, match="has its own batch_size"):
        run.batches(loader, 8)


def test_steps_may_take_several_batches_of_an_endless_stream():
    def fit(folder, steps):
        with Run(folder, progress=False) as run:
            run.track(
                model=(model := torch.nn.Linear(8, 1)), optimizer=(sgd := torch.optim.SGD(model.parameters(), 0.01))
            )
            batches = iter(run.batches(loops.Stateful(count=None), 3, shuffle_window=7))
            while run.step < steps:
                sgd.zero_grad()
                (loss := sum(model(next(batches)[0]).square().mean() for _ in range(2))).backward()
                sgd.step(), run.end_step(loss=loss)

    fit("straight", 9), fit("run", 4), fit("run", 9)
    assert_same("run", "straight")
    assert seams("run") == ["restored"]


@pytest.mark.parametrize("source", ["Counting", "Stateful"])
def test_the_trainer_takes_streams_for_training_and_validation(source):
    recipe = (f"data.train._target_=loops.{source}", f"data.val._target_=loops.{source}", "data.shuffle_window=20")
    recipe += ("trainer.max_steps=17", "+model.norm=false", "+model.dropout=0")
    tiny("straight", *recipe)
    tiny("run", *recipe, "data.workers=2", FAULTS="kill@7,kill@13")
    assert_same("run", "straight")
    assert [row["step"] for row in rows("run") if "val/loss" in row] == [7, 14, 17]
    assert column("run", "val/loss") == column("straight", "val/loss") and "broken" not in seams("run")
    tiny("split", *recipe, "trainer.micro_batches=2")
    assert column("split") == pytest.approx(column("straight"), rel=1e-4)
