import re
import shlex
from pathlib import Path

import pytest

from support import TINY, assert_same, harness, kept, rows, seams, status, tiny


def faulty(what, *more):
    return "model._target_=mine.Faulty", f"+model.what={what}", *more


@pytest.mark.parametrize("supervised", ["true", "false"])
def test_a_nan_that_does_not_come_back_is_a_passing_fault_and_costs_no_bit(supervised, straight):
    text = tiny("run", *faulty("output", "+model.once=true"), f"recovery.enabled={supervised}").text
    assert "passing fault" in text and seams("run") == ["exact"]
    assert [one["passing_fault"] for one in status("run")["attempts"]] == [None, 13]
    tiny("healthy", *faulty("output", "+model.once=true"))
    assert_same("run", "healthy")
    harness("check", "run")


def test_a_nan_that_comes_back_is_named_with_its_module_and_the_command_forks_just_before_it():
    text = tiny("run", *faulty("output"), status=1).text
    assert "At step 13, train/loss is nan, again in a replay" in text and "finite is that of model.head.1." in text
    assert len(status("run")["attempts"]) == 2 and kept("run")[-1] == 10
    harness(*shlex.split(text.rpartition("python -m harness")[2]), "run.dir=fork", "trainer.stop_at=12")
    assert kept("fork") == [12]
    tiny("run", *faulty("output"), status=1)
    assert len(status("run")["attempts"]) == 3  # it was a replay already


def test_a_gradient_is_named_at_its_own_step_although_the_loss_shows_it_a_step_later():
    text = tiny("run", *faulty("gradient"), status=1).text
    assert "At step 14, train/loss is nan.\n" in text and "At step 13, these are not finite" in text
    assert "first gradient that was not finite is that of model.middle." in text and "fork_step=12" in text


def test_the_samples_of_the_batch_are_named():
    text = harness("train", *TINY, "run.dir=run", "data.train._target_=mine.Poisoned", status=1).text
    samples = re.search(r"with the samples ([\d, ]+)\.", text)[1].split(", ")
    assert "17" in samples and len(samples) in (6, 8) and "model.body.0, whose input was not" in text
    assert f"At step {len(rows('run')) + 1}," in text


SCRIPT = """
import torch, harness, mine
model = mine.Faulty("output", once=ONCE)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
with harness.Run("run", every_steps=5) as run:
    run.track(model=model, optimizer=optimizer)
    while run.step < 15:
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 3, 8, 8)).square().mean()).backward()
        optimizer.step()
        run.end_step(loss=loss)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("once", "code", "message"), [(True, 0, "passing fault"), (False, 1, "that of model.head.1")])
def test_a_supervised_script_has_its_nan_looked_into(once, code, message):
    Path("train.py").write_text(SCRIPT.replace("ONCE", str(once)))
    assert message in harness("run", "train.py", status=code).text and len(status("run")["attempts"]) == 2
