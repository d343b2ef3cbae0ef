import contextlib
import os
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from harness import InputError, Run

from support import (
    PROJECT,
    Command,
    assert_same,
    column,
    harness,
    kept,
    refused,
    rows,
    seams,
    status,
    waiting_process,
)

SCRIPT = PROJECT / "script.py"


@pytest.fixture
def uninterrupted():
    harness(SCRIPT, "straight")
    assert Path("straight.done").read_text() == "21 {'starts': 3, 'ends': 3}"
    return "straight"


@pytest.mark.parametrize("every", ["1", "7"])
def test_kills_anywhere_leave_the_code_around_the_batches_run_once(every, uninterrupted):
    for fault in ({"FAULTS": "kill@4"}, {"DIE_AFTER_EPOCH": "0"}, {"FAULTS": "kill@9"}, {"FAULTS": "kill@15"}):
        harness(SCRIPT, "run", EVERY=every, status=-signal.SIGKILL, **fault)
    harness(SCRIPT, "run", WORKERS="2")
    assert_same("run", uninterrupted)
    assert Path("run.done").read_text() == Path("straight.done").read_text()
    assert column("run", "val/loss") == column(uninterrupted, "val/loss") and rows("run")[-1]["test/accuracy"] == 0.5
    assert "exact" in seams("run") and status("run")["state"] == "finished"
    harness("check", "run"), harness("report", "run")


@pytest.mark.parametrize("step", [7, 9])
def test_a_signal_saves_and_skips_the_code_after_the_loop(step, uninterrupted):
    command = Command(SCRIPT, "run", FAULTS=f"wait@{step}")
    os.kill(waiting_process(), signal.SIGTERM)
    Path("go").touch()
    command.ends(143)
    assert kept("run")[-1] == step and not Path("run.done").exists()
    harness(SCRIPT, "run")
    assert_same("run", uninterrupted)


def test_break_finishes_the_run_and_running_it_again_trains_no_further(uninterrupted):
    for _ in range(2):
        harness(SCRIPT, "run", LEAVE_AT="9")
        assert kept("run")[-1] == len(rows("run")) == 9 and status("run")["state"] == "finished"
        assert rows("run")[-1]["test/accuracy"] == 0.5
    assert column("run") == column(uninterrupted)[:9]


def test_more_epochs_continue_a_finished_run(uninterrupted):
    harness(SCRIPT, "run", EPOCHS="2")
    harness(SCRIPT, "run")
    assert_same("run", uninterrupted)


def test_a_changed_recipe_or_dataset_is_refused(uninterrupted):
    assert "lr 0.05 -> 0.1" in harness(SCRIPT, uninterrupted, RATE="0.1", status=1).text
    assert "samples 54 -> 60" in harness(SCRIPT, uninterrupted, COUNT="60", EPOCHS="4", status=1).text
    assert "only that script" in refused("train", f"resume={uninterrupted}")
    assert len(rows(uninterrupted)) == 21


def test_a_logged_name_stays_text_in_a_spreadsheet(uninterrupted):
    assert ",'=1+1/x," in Path(uninterrupted, "epochs.csv").read_text()


class Interrupted(Exception):
    pass


def fit(folder, body, fail_at=None):
    """Train with a loop body of the test's. Gives the list that it may append to."""
    data, seen = TensorDataset(torch.linspace(-1, 1, 80).view(20, 4)), []
    with contextlib.suppress(Interrupted), Run(folder, every_steps=1, progress=False) as run:
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Dropout(), nn.Linear(4, 1))
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer, notes={"seen": seen})
        loader = run.batches(data, 4)
        assert len(loader) == 5

        def backward(batch):
            if run.step == fail_at:
                raise Interrupted
            (loss := model(batch[0]).square().mean()).backward()
            seen.append(run.step)
            run.log(loss=loss)

        for epoch in run.epochs(3):
            body(run, epoch, loader, model, optimizer, backward)
    return seen


def accumulating(run, epoch, loader, model, optimizer, backward):
    for batch in loader:
        backward(batch)
        if run.step % 4 == 3:
            optimizer.step(), optimizer.zero_grad()


def thawing_and_forgetting_train_mode(run, epoch, loader, model, optimizer, backward):
    if epoch == 1:
        model.requires_grad_(True)
    for batch in loader:
        optimizer.zero_grad(), backward(batch), optimizer.step()
    model.eval()


def holding_on_to_the_iterator(run, epoch, loader, model, optimizer, backward):
    model.held = iter(loader)
    for batch in model.held:
        optimizer.zero_grad(), backward(batch), optimizer.step()
        if run.step % 4 == 3:
            break


@pytest.mark.parametrize("body", [accumulating, thawing_and_forgetting_train_mode, holding_on_to_the_iterator])
def test_what_no_state_dict_holds_is_resumed_too(body):
    seen = fit("straight", body)
    fit("run", body, fail_at=6), fit("run", body, fail_at=11)
    assert fit("run", body) == seen == [row["step"] - 1 for row in rows("run")]
    assert_same("run", "straight")
    assert "broken" not in seams("run")


def test_an_epoch_that_bypasses_run_batches_is_refused():
    with pytest.raises(InputError, match="took no batch"):
        fit("run", lambda *_: None)


def test_a_clean_exit_finishes_the_run_like_break():
    def exiting(run, epoch, loader, model, optimizer, backward):
        for batch in loader:
            backward(batch)
            if run.step == 6:
                sys.exit()

    with pytest.raises(SystemExit):
        fit("run", exiting)
    assert (status("run")["state"], kept("run")[-1]) == ("finished", 7)
