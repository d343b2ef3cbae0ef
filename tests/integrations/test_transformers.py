"""Real scripts around the Trainer of transformers are killed and stopped, and must end as undisturbed ones do."""

import difflib
import json
import shutil
import signal
from pathlib import Path

import pytest
import torch

from support import (
    PROJECT,
    ROOT,
    WARM_SCRIPTS,
    Command,
    Server,
    assert_equal_tensors,
    assert_same,
    checkpoints,
    column,
    harness,
    kept,
    rows,
    seams,
    status,
    tensors,
)

pytestmark = pytest.mark.slow

SCRIPT = PROJECT / "hf_script.py"
SERVER = Server("warm_up_transformers")
STATUS = {"kill": -signal.SIGKILL, "term": 128 + signal.SIGTERM}
BEST = ('save_strategy="epoch"', "load_best_model_at_end=true", "save_total_limit=1")
PLATEAU = ('lr_scheduler_type="reduce_lr_on_plateau"', 'lr_scheduler_kwargs={"patience":0,"factor":0.5}')


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def train(run, *words, status=0, **options):
    return Command(SCRIPT, run, *words, server=SERVER, **options).ends(status)


def result(run):
    return json.loads(Path(f"{run}.json").read_text())


def survives(faults, *words, ranks=None):
    """Train straight, and again with one attempt for each fault. Assert that no bit and no result differs."""
    train("straight", *words, ranks=ranks)
    for fault in faults:
        attempt = Command(SCRIPT, "run", *words, server=SERVER, ranks=ranks, FAULT=fault)
        attempt.ends(1 if ranks else STATUS[fault[:4]])
    train("run", *words, ranks=ranks)
    assert_same("run", "straight")
    assert result("run") == result("straight")
    verdicts = seams("run")
    assert len(verdicts) == len(faults) and "broken" not in verdicts, seams("run")


def test_data_that_draws_no_random_numbers_trains_as_it_does_without_attach():
    train("plain", "plain", "steady")
    train("run", "steady")
    assert result("run") == result("plain")
    logged = [log["eval_accuracy"] for log in result("plain")["history"] if "eval_accuracy" in log]
    assert column("run", "val/accuracy") == logged and len(logged) == 4
    assert [row["epoch"] for row in rows("run")] == [epoch for epoch in range(4) for _ in range(4)]


@pytest.mark.parametrize("words", [("eval_on_start=true",), ("dataloader_num_workers=2", "bf16=true")], ids=" ".join)
def test_kills_and_stops_in_an_epoch_at_its_end_and_in_its_evaluation_change_nothing(words):
    survives(["kill:step:2", "term:step:4", "term:step:6", "kill:eval:8", "term:eval:12", "kill:step:14"], *words)
    after_stops = [seams("run")[index] for index in (1, 2, 4)]
    assert after_stops == ["exact"] * 3


def test_plateau_early_stopping_and_the_best_model_survive_even_without_the_output_folder():
    words = ("patience", *BEST, *PLATEAU, 'metric_for_best_model="loss"', "num_train_epochs=30", "learning_rate=0.2")
    train("straight", *words)
    steps = result("straight")["steps"]
    assert steps < 120 and len(set(column("straight", "train/lr"))) > 2
    assert result("straight")["best"][:2] == [f"checkpoint-{steps - 12}", True]

    mirrored = (*words, f'run.mirror="file://{Path("mirror").absolute()}"')
    train("run", *mirrored, FAULT=f"kill:eval:{steps - 8}", status=STATUS["kill"])
    train("run", *mirrored, FAULT=f"term:step:{steps - 2}", status=STATUS["term"])
    shutil.rmtree("run")
    shutil.rmtree("run-output")
    train("run", *mirrored)
    assert_same("run", "straight")
    assert result("run") == result("straight")

    assert "nothing is left to train" in train("run", *words).text
    assert result("run") == result("straight")
    assert "has no sound checkpoint" not in train("kept_none", *words, "run.keep_best=0", "run.keep_last=1").text
    assert steps - 12 not in kept("kept_none")
    assert result("kept_none") == result("straight")  # so the trainer's own file holds the same best model


def test_evaluation_by_steps_survives():
    words = ('eval_strategy="steps"', "eval_steps=3", 'save_strategy="steps"', "save_steps=3", "max_steps=10")
    survives(["kill:eval:6", "term:eval:9"], *words, "load_best_model_at_end=true", 'metric_for_best_model="accuracy"')


@pytest.mark.parametrize("words", [("stream", "dataloader_num_workers=2"), ("datasets",)], ids=" ".join)
def test_a_stream_survives(words):
    survives(["term:step:4", "kill:step:8", "term:step:10"], *words, "max_steps=11")


def test_two_ranks_survive():
    survives(["kill:step:5", "term:eval:6"], *BEST, 'ddp_backend="gloo"', ranks=2)
    assert seams("run")[1] == "exact"


def test_two_ranks_share_out_a_shuffled_stream():
    survives(["term:step:3"], "stream", "max_steps=5", 'ddp_backend="gloo"', ranks=2)
    epochs = [Path(f"straight-seen-{rank}").read_text().splitlines()[:4] for rank in (0, 1)]
    whole_batches = " ".join(epochs[0][:3] + epochs[1][:3]).split()
    assert len(set(whole_batches)) == 24
    assert len(set(" ".join(epochs[0] + epochs[1]).split())) == 27


def test_trl_fine_tunes_a_peft_model_whose_base_is_stored_once():
    survives(["kill:step:5", "term:step:7"], "sft", *BEST, "num_train_epochs=3")
    assert column("run", "train/mean_token_accuracy")
    assert len(list(Path("run/checkpoints").glob("frozen-*"))) == 1 < len(checkpoints("run"))
    assert all("lora_" in name for name in tensors("run") if name.startswith("model/"))


def test_a_longer_run_goes_on_and_another_rate_is_refused():
    constant = ('lr_scheduler_type="constant"', 'eval_strategy="no"')
    train("straight", *constant, "max_steps=9")
    train("run", *constant, "max_steps=6")
    assert "was 6 steps, and is now 9" in train("run", *constant, "max_steps=9").text
    assert_equal_tensors(tensors("run"), tensors("straight"))
    text = Command(SCRIPT, "run", *constant, "learning_rate=0.01", server=SERVER)
    assert text.wait() != 0 and "args.learning_rate" in text.text


def test_the_commands_work_on_such_a_script():
    warm = {"server": SERVER, "plant": WARM_SCRIPTS}
    harness("run", SCRIPT, "run", 'report_to=["tensorboard"]', FAULT="kill:step:6", **warm)
    assert status("run")["state"] == "finished" and len(seams("run")) == 1
    assert list(Path("run-output").rglob("events.out.tfevents.*"))
    harness("check", "run")
    harness("report", "run")
    harness("export", "run", "-o", "model.pt")
    saved = {name.removeprefix("model/"): value for name, value in tensors("run").items() if name.startswith("model/")}
    assert_equal_tensors(torch.load("model.pt")["model_state_dict"], saved)


def test_the_drill_passes_a_callback_with_a_timer_and_fails_hidden_state():
    warm = {"server": SERVER, "plant": WARM_SCRIPTS}
    assert harness("drill", "--json", SCRIPT, "run", "timer", **warm).json["verdict"] == "resumable"
    failed = harness("drill", "--json", SCRIPT, "run", "hidden", status=1, **warm).json
    assert failed["verdict"] == "not resumable" and "model.calls" in failed["cause"]


def test_what_cannot_be_exact_is_refused_by_name_and_the_private_members_are_as_expected():
    Command(PROJECT / "hf_checks.py", server=SERVER).ends()


def test_the_examples_differ_by_the_import_and_one_line():
    plain, attached = ((ROOT / f"examples/transformers_{form}.py").read_text() for form in ("plain", "attached"))
    changes = [line for line in difflib.ndiff(plain.splitlines(), attached.splitlines()) if line[0] in "+-"]
    changes = [line for line in changes if line[2:]]
    assert len(changes) == 2 and changes[0] == "+ import harness" and changes[1].startswith("+ harness.attach(")
