"""What `harness.Run` shows, and what its members do wherever they are called."""

import contextlib
import itertools
import re
import shutil
import signal

import pytest
import torch
from torch import nn

from harness import InputError, Run

import shapes
from support import ROOT, assert_same, column, contents, harness, kept, manifest, rows, seams, status


@contextlib.contextmanager
def training(folder="run", **options):
    """Yield a run, its model, and a function that trains on one batch."""
    with Run(folder, progress=False, tensorboard=False, keep_last=99, **options) as run:
        model, optimizer = shapes.tracked(run)
        yield run, model, lambda batch=None: shapes.update(run, model, optimizer, batch or shapes.noise())


def test_every_member_that_shows_is_documented():
    documented = set(re.findall(r"`run\.(\w+)", (ROOT / "docs/own-loop.md").read_text()))
    assert {name for name in dir(Run("run")) if not name.startswith("_")} == documented


def test_reading_a_property_changes_no_file_and_printing_it_no_random_number():
    def fit(steps):
        with training() as (run, _, update):
            print(f"from step {run.step}")
            drawn = torch.rand(())
            while run.step < steps:
                update(), run.end_step()
        return drawn

    first = fit(3)
    before = contents("run")
    with training() as (run, *_):
        position = run.step, run.epoch
    assert position == (3, 0) and contents("run") == before
    assert fit(5) == first


def test_save_takes_the_next_boundary_which_just_after_end_step_is_now():
    with training() as (run, _, update):
        run.save(), run.flush()
        while run.step < 9:
            update()
            if run.step == 2:
                run.save()
            run.end_step()
            if run.step == 6:
                run.save(), run.flush()
                assert kept("run")[-1] == 6
    run.save(), run.flush()
    assert kept("run") == [1, 3, 6, 9]


@pytest.mark.parametrize(("where", "step"), [("above", 6), ("inside", 8), ("below", 10)])
def test_pause_stops_at_the_next_boundary_wherever_it_is_called(where, step):
    def fit(folder, pause_at=None):
        with training(folder) as (run, _, update):
            for epoch in run.epochs(3):
                if (pause_at, epoch) == ("above", 1):
                    run.pause()
                for batch in run.batches(shapes.shuffled()):
                    update(batch)
                    if (pause_at, run.step) == ("inside", 7):
                        run.pause()
                if (pause_at, epoch) == ("below", 1):
                    run.pause()

    fit("straight")
    with pytest.raises(SystemExit, match="0"):
        fit("run", where)
    assert (status("run")["state"], kept("run")[-1], len(rows("run"))) == ("stopped", step, step)
    fit("run")
    assert_same("run", "straight")
    assert seams("run") == ["exact"]


def test_pause_just_after_end_step_leaves_at_once():
    with pytest.raises(SystemExit), training() as (run, _, update):
        while run.step < 9:
            update(), run.end_step()
            run.pause()
            pytest.fail("the code after the pause ran")
    assert kept("run")[-1] == 1


@pytest.mark.parametrize(("where", "step"), [("above", 5), ("inside", 8), ("below", 10), ("before the break", 10)])
def test_pause_stops_a_loop_that_is_left_by_break(where, step):
    def fit(folder, leave_at=None):
        with training(folder) as (run, _, update):
            for epoch in run.epochs(3):
                if (leave_at, epoch) == ("above", 1):
                    break
                for batch in run.batches(shapes.shuffled()):
                    update(batch)
                    if (leave_at, run.step) == ("inside", 7):
                        break
                if leave_at and epoch == 1:
                    if leave_at == "before the break":
                        run.pause()
                    break
            if leave_at not in (None, "before the break"):
                run.pause()
                pytest.fail("the code after the pause ran")

    fit("straight")
    with pytest.raises(SystemExit, match="0"):
        fit("run", where)
    assert (status("run")["state"], kept("run")[-1]) == ("stopped", step)
    fit("run")
    assert_same("run", "straight")


def test_save_and_pause_act_at_once_below_a_loop_of_own_steps():
    with pytest.raises(SystemExit, match="143"), training() as (run, _, update):
        for _ in range(3):
            update(), run.end_step()
        run.save(), run.flush()
        assert kept("run")[-1] == 3
        run.pause(signal.SIGTERM)
        pytest.fail("the code after the pause ran")
    assert status("run")["state"] == "stopped"


def test_a_loop_on_its_own_counter_resumes_after_only_printing_the_step():
    def fit(folder, steps):
        with training(folder) as (run, _, update):
            run.track(done=(done := {"steps": 0}))
            print(run.step)
            while done["steps"] < steps:
                done["steps"] += 1
                update(), run.end_step()

    fit("straight", 6), fit("run", 3), fit("run", 6)
    assert_same("run", "straight")


def by_while(run, update, steps):
    while run.step < steps:
        update(), run.end_step()


def by_range(run, update, steps):
    start = run.step
    for _ in range(start, steps):
        update(), run.end_step()


def by_break(run, update, steps):
    for _ in itertools.count(run.step):
        update(), run.end_step()
        if run.step == 2 * (steps // 2):
            break


def by_a_function(run, update, steps):
    while (lambda: run.step < steps)():
        update(), run.end_step()


@pytest.mark.parametrize("loop", [by_while, by_range, by_break])
@pytest.mark.parametrize("raises", [False, True])
def test_the_last_checkpoint_is_of_the_last_step_whatever_the_code_after_the_loop_does(loop, raises):
    with training("straight") as (run, _, update):
        loop(run, update, 8)
    with contextlib.suppress(ZeroDivisionError), training() as (run, model, update):
        loop(run, update, 4)
        model.eval(), nn.init.zeros_(model[0].weight)
        1 / (not raises)
    assert kept("run")[-1] == 4
    with training() as (run, _, update):
        loop(run, update, 8)
    assert_same("run", "straight")


def test_after_a_loop_whose_end_cannot_be_foreseen_modes_are_put_back_and_other_changes_are_named(capsys):
    with training("straight") as (run, _, update):
        by_a_function(run, update, 4)
    for steps in (2, 4):
        with training() as (run, model, update):
            by_a_function(run, update, steps)
            model.eval()
    assert_same("run", "straight")
    assert not model.training and not capsys.readouterr().err
    for steps in (6, 8):
        with training() as (run, model, update):
            by_a_function(run, update, steps)
            nn.init.zeros_(model[0].weight)
    assert "Move that code below the with-block" in capsys.readouterr().err and seams("run")[-1] == "broken"


def test_a_validation_after_the_loop_can_make_its_last_step_the_best():
    with training() as (run, _, update):
        by_while(run, update, 3)
        run.log(val_loss=0.5)
    assert manifest("run")["notes"]["best"]["step"] == 3
    harness("check", "run")


def test_a_signal_in_the_last_step_lets_the_run_finish():
    with pytest.raises(SystemExit, match="143"), training() as (run, _, update):
        while run.step < 3:
            update()
            if run.step == 2:
                signal.raise_signal(signal.SIGTERM)
            run.end_step()
        run.log(test_loss=1)
    assert status("run")["state"] == "finished" and rows("run")[-1]["test/loss"] == 1
    harness("check", "run")


def test_an_optimizer_that_is_not_the_tracked_one_is_named_at_its_first_step(capsys):
    with training() as (run, model, _):
        run.begin()
        finer = torch.optim.SGD(model.parameters(), 0.1)
        finer.step()
        assert "finer has stepped, and is not the optimizer that was tracked" in capsys.readouterr().err


def test_a_loop_that_stops_drawing_or_collects_its_batches_is_told(capsys):
    with training("stops") as (run, _, update):
        batches = iter(run.batches(shapes.shuffled()))
        while run.step < 4:
            update(next(batches) if run.step < 2 else None), run.end_step()
    assert "Step 3 drew no batch from run.batches" in capsys.readouterr().err
    with training("collects") as (run, _, update):
        for _ in run.epochs(1):
            for batch in list(run.batches(shapes.shuffled())):
                update(batch)
    assert "collects the batches of run.batches" in capsys.readouterr().err


def test_a_named_loader_has_an_order_of_its_own_and_gives_each_sample_once_in_a_pass():
    with training() as (run, _, update):
        loader = torch.utils.data.DataLoader(range(6), 2, shuffle=True)
        both = zip(run.batches(loader, endless=True), run.batches(loader, name="second", endless=True), strict=True)
        drawn = []
        while run.step < 9:
            drawn.append([batch.tolist() for batch in next(both)])
            update(), run.end_step()
    first, second = ([index for pair in drawn for index in pair[side]] for side in (0, 1))
    passes = [tuple(order[start : start + 6]) for order in (first, second) for start in (0, 6, 12)]
    assert all(sorted(order) == list(range(6)) for order in passes) and len(set(passes)) > 3


def test_an_endless_first_loader_is_refused_in_epochs():
    with pytest.raises(InputError, match="would never end"), training() as (run, *_):
        for _ in run.epochs(1):
            next(iter(run.batches(shapes.shuffled(), endless=True)))


@pytest.mark.slow
def test_the_reinforcement_learning_example_goes_on_with_equal_bits():
    example = ROOT / "examples/cartpole.py"
    harness(example, 260)
    shutil.move("runs/cartpole", "straight")
    harness(example, 230), harness(example, 260)
    assert len(column("straight")) == 60 and column("runs/cartpole") == column("straight")
    assert column("runs/cartpole", "train/episode_reward") == column("straight", "train/episode_reward")
