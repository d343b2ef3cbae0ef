"""After a clean stop, one more step runs outside the curve, and the resume repeats it."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch
from torch import nn

from harness import Run
from harness.checkpoint.state import State
from harness.run import overlap

from support import (
    PROJECT,
    TINY,
    Command,
    assert_same,
    harness,
    kept,
    rows,
    seams,
    status,
    tiny,
    wait_until,
    waiting_process,
)


def seam_detail(run):
    return status(run)["attempts"][-1]["seam_detail"]


def assert_stands_at(run, step):
    found = status(run)
    assert (found["state"], found["step"], found["attempts"][-1]["end_step"]) == ("stopped", step, step)
    assert kept(run)[-1] == len(rows(run)) == step and not Path(run, "set-aside").exists()
    harness("check", run)


@pytest.mark.parametrize("step", [0, 6, 7, 20], ids=["start", "before an evaluation", "epoch's end", "last but one"])
def test_a_pause_ends_at_its_step_everywhere_and_its_resume_is_exact(step, straight):
    text = tiny("run", f"trainer.stop_at={step}").text
    assert f"Paused at step {step}, and saved" in text.splitlines()[-1] and f"step {step + 1}" not in text
    assert_stands_at("run", step)
    assert "1 repeated step identical" in tiny("run").text
    assert_same("run", straight())


def test_hidden_state_breaks_the_seam_of_a_clean_stop_with_its_first_differing_value():
    tiny("run", "model._target_=mine.Counting", "trainer.stop_at=9")
    tiny("run", "model._target_=mine.Counting")
    assert seams("run") == ["broken"] and seam_detail("run").startswith("at step 10, train/loss is")


def test_an_update_that_differs_is_found_although_the_loss_does_not():
    tiny("run", "trainer.stop_at=9")
    tiny("run", plant=[("faults.tamper", "momentum")])
    assert seams("run") == ["broken"] and "at step 10, the state of model, optimizer is not" in seam_detail("run")


def test_another_batch_is_named_at_an_epochs_end():
    tiny("run", "trainer.stop_at=7")
    tiny("run", plant=[("faults.shift_data_order",)])
    assert "the batch is another one" in seam_detail("run")


def test_several_steps_can_be_asked_for_or_none(straight):
    tiny("run", "trainer.stop_at=5", "checkpoint.overlap=3")
    assert "3 repeated steps identical" in tiny("run", "trainer.stop_at=11", "checkpoint.overlap=0").text
    tiny("run")
    assert seams("run") == ["exact", "restored"] and "was not checked" in seam_detail("run")
    assert_same("run", straight())


def test_the_proof_outlasts_an_attempt_that_pauses_where_it_began():
    tiny("run", "trainer.stop_at=5"), tiny("run", "trainer.stop_at=5"), tiny("run")
    assert seams("run") == ["restored", "exact"]


@pytest.mark.parametrize("fault", ["bug", "segfault", "kill", "lost"])
def test_a_failure_in_the_extra_step_costs_only_the_proof(fault, straight):
    tiny("run", "trainer.stop_at=9", FAULTS=f"{fault}@10")
    assert_stands_at("run", 9)
    tiny("run")
    assert seams("run") == ["restored"]
    assert_same("run", straight())


@pytest.mark.parametrize("ended_by", ["a second signal", "the deadline"])
def test_a_slow_extra_step_is_broken_off(ended_by):
    plant = [("faults.set_constant", "harness.run.overlap.DEADLINE_SECONDS", 0.1)] * (ended_by == "the deadline")
    command = Command("train", *TINY, "run.dir=run", FAULTS="wait@8,hang@9", plant=plant)
    attempt = waiting_process()
    os.kill(attempt, signal.SIGTERM)
    Path("go").touch()
    if ended_by == "a second signal":
        wait_until(Path("seen-hang@9").exists)
        os.kill(attempt, signal.SIGTERM)
    assert "no step to compare" in command.ends(128 + signal.SIGTERM).text
    assert_stands_at("run", 8)


def test_a_damaged_overlap_is_not_compared_with():
    tiny("run", "trainer.stop_at=9")
    *lines, last = Path("run/attempts.jsonl").read_text().splitlines()
    event = json.loads(last)
    event["rows"][0]["train/loss"] += 1
    Path("run/attempts.jsonl").write_text("\n".join([*lines, json.dumps(event), ""]))
    tiny("run")
    assert seams("run") == ["restored"]


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_of_the_trainer_and_of_a_script_prove_a_clean_stop(strategy):
    tiny("trained", f"strategy={strategy}", "trainer.stop_at=7", ranks=2)
    tiny("trained", f"strategy={strategy}", ranks=2)
    script = (PROJECT / "ranks_loop.py", strategy, "scripted")
    command = Command(*script, ranks=2, FAULTS="wait@3", FAULTY_RANK="1")
    os.kill(waiting_process(), signal.SIGTERM)
    Path("go").touch()
    command.wait()
    assert_stands_at("scripted", 3)
    harness(*script, ranks=2)
    assert seams("trained") == seams("scripted") == ["exact"]


def test_a_script_holds_its_objects_as_they_were_saved():
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), {"steps": []}
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    with pytest.raises(SystemExit), Run("run", progress=False) as run:
        run.track(model=model, optimizer=optimizer, seen=seen)
        while run.step < 9:
            optimizer.zero_grad()
            (loss := model(torch.randn(3, 4)).square().mean()).backward()
            optimizer.step(), seen["steps"].append(run.step)
            if run.step == 3:
                signal.raise_signal(signal.SIGTERM)
                at_the_stop = {key: value.clone() for key, value in model.state_dict().items()}
            run.end_step(loss=loss)
    assert run.step == 4 and seen == {"steps": [0, 1, 2, 3]} and optimizer.state[model[0].bias]["step"] == 4
    assert all(torch.equal(value, at_the_stop[key]) for key, value in model.state_dict().items())


def test_a_parameter_group_that_the_extra_step_added_is_taken_back():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model[1].parameters(), 0.1)
    with pytest.raises(SystemExit) as stop, Run("run", progress=False) as run:
        run.track(model=model, optimizer=optimizer)
        while run.step < 9:
            if run.step == 3:
                optimizer.add_param_group({"params": model[0].parameters()})
            optimizer.zero_grad()
            (loss := model(torch.randn(3, 4)).square().mean()).backward()
            optimizer.step()
            if run.step == 2:
                signal.raise_signal(signal.SIGTERM)
            run.end_step(loss=loss)
    assert stop.value.code == 143 and len(optimizer.param_groups) == 1 and len(optimizer.state) == 2


def test_a_run_that_is_lengthened_at_the_end_of_its_warm_up_has_an_exact_seam():
    schedule = ("scheduler=cosine", "scheduler.warmup_steps=4")
    tiny("run", *schedule, "trainer.stop_at=4")
    tiny("run", *schedule, "trainer.epochs=4")
    assert seams("run") == ["exact"]


def test_a_tensor_is_compared_whatever_its_name_and_a_time_is_not():
    state = State()
    state.add({"carried": {"memory": torch.zeros(2), "time": 0.3}})
    assert list(overlap.comparable_leaves(state)) == ["carried/memory"]
