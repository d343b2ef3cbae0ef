import contextlib
import math
import os
import random
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from harness import InputError, Run, RunError
from harness.config.schema import CheckpointConfig, LogConfig
from harness.record.folder import RunFolder
from harness.run.core import RunCore
from harness.run.options import Host, RunOptions
from harness.runtime.ranks import Ranks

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


def fit(folder, body, fail_at=None, every_steps=1):
    """Train with a loop body of the test's. Gives the list that it may append to."""
    data, seen = TensorDataset(torch.linspace(-1, 1, 80).view(20, 4)), []
    with contextlib.suppress(Interrupted), Run(folder, every_steps=every_steps, progress=False) as run:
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


def draw_own_batches(folder, steps=12, fail_at=None, validate="before end_step", **options):
    with contextlib.suppress(Interrupted), Run(folder, progress=False, **{"every_steps": 4, **options}) as run:
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 1))
        run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters(), 0.1)))
        run.track(scheduler=(scheduler := torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)))
        torch.rand(3 + bool(run.resumed))  # set-up that draws differently on a resume
        while run.step < steps:
            if validate == "at the top" and run.step and run.step % 3 == 0:
                run.log(val_loss=abs(run.step - 6))
            if run.step == fail_at:
                raise Interrupted
            optimizer.zero_grad()
            (loss := (model(torch.randn(3, 4)) * random.random() * np.random.rand()).square().mean()).backward()
            optimizer.step(), scheduler.step()
            if validate == "before end_step" and (run.step + 1) % 3 == 0:
                run.log(val_loss=abs(run.step + 1 - 6))
            run.end_step(loss=loss)
        run.log(test_loss=1)


@pytest.mark.parametrize("validate", ["before end_step", "at the top"])
def test_a_loop_that_draws_its_own_batches_resumes_exactly(validate):
    draw_own_batches("straight", validate=validate)
    for fail_at in (2, 5, 11, None, None):
        draw_own_batches("run", fail_at=fail_at, validate=validate)
    assert_same("run", "straight")
    assert seams("run")[:3] == ["exact"] * 3 and status("run")["best"]["step"] == 6
    assert [row["step"] for row in rows("run") if "val/loss" in row][:3] == [3, 6, 9]
    assert column("run", "train/lr")[:2] == [0.1, 0.05] and rows("run")[-1]["test/loss"] == 1


def test_end_step_is_refused_where_it_would_count_wrongly():
    with pytest.raises(InputError, match="is a step already"):
        fit("nested", lambda run, epoch, loader, *_: [run.end_step() for _ in loader])
    for resumed in (False, True):
        with pytest.raises(InputError, match="before the run had resumed") if resumed else contextlib.nullcontext():  # noqa: SIM117
            with Run("run", progress=False) as run:
                run.track(model=nn.Linear(1, 1))
                run.end_step(loss=1)


def test_accumulation_by_enumerate_is_saved_after_an_update_and_so_resumes_exactly():
    def by_enumerate(run, epoch, loader, model, optimizer, backward):
        for index, batch in enumerate(loader):
            backward(batch)
            if index % 2 == 1:
                optimizer.step(), optimizer.zero_grad()

    fit("straight", by_enumerate), fit("run", by_enumerate, fail_at=8)
    assert kept("run")[-1] == 7
    fit("run", by_enumerate)
    assert_same("run", "straight")


def test_validation_above_the_batches_is_logged_on_time_and_keeps_its_checkpoint():
    def validating_first(run, epoch, loader, model, optimizer, backward):
        run.state.objects["notes"]["seen"].append(-1)
        if epoch:
            run.log(val_loss=epoch)
        for batch in loader:
            optimizer.zero_grad(), backward(batch), optimizer.step()

    seen = fit("straight", validating_first, every_steps=None)
    fit("run", validating_first, fail_at=7, every_steps=None)
    assert kept("run") == [0, 5] and fit("run", validating_first, every_steps=None) == seen
    assert {row["step"]: row["val/loss"] for row in rows("run") if "val/loss" in row} == {5: 1, 10: 2}


def test_an_edited_learning_rate_is_named(capsys):
    for lr in (0.1, 0.1, 0.003):
        with Run("run", progress=False) as run:
            optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), lr)
            run.track(model=model, optimizer=optimizer, decay=torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5))
            run.begin(), optimizer.step(), run.state.objects["decay"].step(), run.end_step(loss=1)
        assert ("lr 0.1 -> 0.003" in capsys.readouterr().err) == (lr != 0.1)


def test_a_nan_in_a_loss_of_another_name_stops_the_run():
    with pytest.raises(RunError, match=r"At step 3, train/mse is nan.\nNothing more is saved"), Run("run") as run:
        run.track(model=nn.Linear(1, 1))
        while run.step < 9:
            run.end_step(mse=math.nan if run.step == 2 else 1.0)


def test_each_rank_draws_its_own_numbers_in_a_step():
    def draw(rank):
        (folder := RunFolder(Path(f"run{rank}"))).path.mkdir()
        rules = CheckpointConfig(None, None, 1, None, 0), LogConfig(False, False)
        with RunCore(RunOptions(folder, {"seed": 0}, Host(""), *rules, ranks=Ranks(rank))) as core:
            core.track(model=nn.Linear(1, 1)), core.begin()
            return torch.rand(()).item()

    assert draw(0) != draw(1)
