import pytest
import torch
import torch.nn.functional as F

import mine
from support import (
    DICTS,
    column,
    manifest,
    rows,
    tensors,
    tiny,
)

STEADY = ("+model.dropout=0", "+model.norm=false")


def test_one_update_is_clipped_sgd_on_the_whole_batch_and_the_ema_follows():
    recipe = (*STEADY, "data.train._target_=mine.Fixed", "data.batch_size=54", "trainer.micro_batches=4")
    recipe += ("trainer.clip_norm=0.1", "trainer.ema=0.75")
    tiny("run", *recipe, "trainer.stop_at=0")
    before = {name[6:]: one for name, one in tensors("run").items() if name.startswith("model/")}
    tiny("run", *recipe, "trainer.stop_at=1")

    model, data = mine.Net(dropout=0, norm=False), mine.Fixed(54)
    model.load_state_dict(before)
    (loss := F.cross_entropy(model(data.images), data.labels)).backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    torch.optim.SGD(model.parameters(), 0.05).step()
    assert rows("run")[0]["train/loss"] == pytest.approx(loss.item())
    assert rows("run")[0]["train/grad_norm"] == pytest.approx(norm.item()) and norm > 0.1
    for name, weight in model.named_parameters():
        torch.testing.assert_close(tensors("run")[f"model/{name}"], weight.detach(), atol=1e-7, rtol=0)
        average = 0.75 * before[name] + 0.25 * weight.detach()
        torch.testing.assert_close(tensors("run")[f"ema/{name}"], average, atol=1e-7, rtol=0)


def test_an_own_task_gets_precision_micro_batches_and_clipping(straight):
    run = straight(*DICTS, "precision=bf16", "trainer.micro_batches=3", "trainer.clip_norm=1")
    assert column(run, "train/order") == pytest.approx(column(straight(*DICTS), "train/order"))
    assert len(column(run, "train/grad_norm")) == 21
    assert column(run, "val/index") == [9.0] * 3  # each of 19 samples once


def test_a_step_that_the_fp16_scaler_skips_is_normal():
    recipe = ("precision=fp16", "trainer.clip_norm=1", "model._target_=mine.Loud")
    tiny("run", *recipe, "trainer.stop_at=9")
    assert None in column("run", "train/grad_norm")
    assert manifest("run")["state"]["scaler"]["scale"] < 2**16
    tiny("run", *recipe)
