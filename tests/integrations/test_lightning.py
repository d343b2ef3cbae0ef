"""An attached Lightning trainer ends with the same bits, wherever and however it is interrupted."""

import csv
import difflib
import json
import shutil
import signal
from pathlib import Path

import pytest
import safetensors.torch
from forking import Server

from harness.checkpoint.manifest import read

from support import PROJECT, ROOT, TINY, WARM_SCRIPTS, Command, checkpoints, column, python, rows, seams, status

pytest.importorskip("lightning")
pytestmark = pytest.mark.slow

SCRIPT = PROJECT / "lightning_script.py"
SERVER = Server("warm_up_lightning")
KILLED = -signal.SIGKILL
STOPPED = 128 + signal.SIGTERM

# An epoch has 7 batches, and every fourth step is saved. "automatic" validates after an epoch's batches 3 and 6.
FAULTS = {
    "automatic": [
        *("stop batch 2", "kill validation 6", "stop epoch_end 7", "stop validation 10", "kill epoch_start 14"),
        *("kill batch 19", "kill epoch_end 21", "kill train_end 28"),
    ],
    "plateau": [
        *("stop batch 3", "kill validation 7", "stop epoch_end 7", "stop batch 9", "kill epoch_end 14"),
        *("kill batch 19", "stop validation 21", "kill train_end 28"),
    ],
    "manual": [
        *("kill batch 3", "stop batch 6", "stop validation 7", "kill validation 14", "stop epoch_end 14"),
        *("kill epoch_end 21", "kill epoch_end 26"),
    ],
    "ddp": [
        "stop batch 3",
        "kill validation 7",
        "stop epoch_end 7",
        "kill epoch_end 14",
        "kill batch 19",
        "stop validation 21",
    ],
    "ddp_manual": ["stop batch 3", "kill validation 14", "stop epoch_end 21"],
}


def script(folder, setup, *overrides, **options):
    return Command(SCRIPT, folder, setup, *overrides, server=SERVER, **options)


def command(*words, **options):
    return Command(*words, server=SERVER, plant=WARM_SCRIPTS, **options)


def curve(run):
    return [{key: value for key, value in row.items() if not key.startswith(("work/", "attempt"))} for row in rows(run)]


def assert_same(run, other):
    """Assert equal rows, checkpoints, final weights, metrics, best models and names of Lightning's own files."""
    assert curve(run) == curve(other)
    assert read(checkpoints(run)[-1]).leaves() == read(checkpoints(other)[-1]).leaves()
    assert json.loads(Path(f"{run}.json").read_text()) == json.loads(Path(f"{other}.json").read_text())


@pytest.mark.parametrize("setup", [*list(FAULTS)[:-1], pytest.param("ddp_manual", marks=pytest.mark.long)])
def test_kills_and_stops_at_every_kind_of_moment_change_no_bit(setup):
    ranks = 2 if setup.startswith("ddp") else None
    script("straight", setup, ranks=ranks).ends()
    for fault in FAULTS[setup]:
        expected = KILLED if fault.startswith("kill") else STOPPED
        script("run", setup, ranks=ranks, FAULT=fault).ends(1 if ranks else expected)
    script("run", setup, ranks=ranks).ends()

    assert_same("run", "straight")
    verdicts = dict(zip(FAULTS[setup], seams("run"), strict=True))
    for fault, verdict in verdicts.items():
        # A kill can come before any row after the checkpoint is on disk, and then there is no step to repeat.
        assert verdict in (("exact",) if fault.startswith("stop") else ("exact", "restored")), verdicts
    assert status("run")["state"] == "finished"
    last = rows("run")[-1]
    assert last["step"] == (26 if setup == "manual" else 28)
    assert {"train/loss", "train/lr", "epoch/train_loss_epoch", "epoch/train_accuracy"} <= last.keys()
    assert len(column("run", "val/auroc")) == {"automatic": 8, "manual": 3}.get(setup, 4)
    if setup == "plateau":  # it has stopped early, and its scheduler has acted after every epoch but the first
        assert column("run", "train/lr")[::7] == [0.02, 0.02, 0.01, 0.005]


def test_a_run_that_ended_inside_an_epoch_goes_on_as_if_it_had_been_longer():
    script("straight", "manual", "max_steps=24").ends()
    script("run", "manual", "max_steps=8").ends()
    script("run", "manual", "max_steps=24").ends()
    assert read(checkpoints("run")[-1]).leaves() == read(checkpoints("straight")[-1]).leaves()
    assert column("run") == column("straight")


def test_the_step_past_a_stop_reaches_neither_the_logger_nor_the_checkpoint_files():
    # The step after the fifth has an update, a validation and a first best model.
    script("run", "automatic", "accumulate_grad_batches=1", "val_check_interval=6", FAULT="stop batch 5").ends(STOPPED)
    (log,) = Path("run-files").rglob("metrics.csv")
    with open(log) as file:
        assert [row["step"] for row in csv.DictReader(file) if row["train_loss_step"]] == ["0", "1", "2", "3", "4"]
    assert not list(Path("run-files").rglob("*.ckpt"))


def test_the_commands_and_the_mirror_work_on_an_attached_run():
    mirror = Path("mirror").absolute().as_uri()
    script("run", "manual", FAULT="stop batch 9", MIRROR=mirror).ends(STOPPED)
    shutil.rmtree("run")
    assert "from step 9" in command("run", SCRIPT, "run", "manual", MIRROR=mirror).ends().text
    assert [seam["verdict"] for seam in command("check", "run", "--json").ends().json["seams"]] == ["exact"]
    command("report", "run", "-o", "report.html").ends()
    assert "val/auroc" in Path("report.html").read_text()
    command("export", "run", "-o", "model.safetensors").ends()
    exported = safetensors.torch.load_file("model.safetensors")
    assert {key: value.tolist() for key, value in exported.items()} == json.loads(Path("run.json").read_text())[
        "weights"
    ]


def test_the_drill_passes_the_example():
    shutil.copy(ROOT / "examples/lightning_attached.py", ".")
    assert command("drill", "--json", "lightning_attached.py").ends().json["verdict"] == "resumable"


def test_the_drill_fails_a_module_with_hidden_state():
    shutil.copy(SCRIPT, "train.py")
    result = command("drill", "--json", "train.py", "run", "manual", "hidden_state=True").ends(1).json
    assert result["verdict"] == "not resumable"
    assert "model.calls" in result["cause"]


def test_the_examples_differ_by_the_import_and_one_line():
    plain, attached = (
        (ROOT / f"examples/lightning_{name}.py").read_text().splitlines() for name in ("plain", "attached")
    )
    changes = [line for line in difflib.ndiff(plain, attached) if line[0] in "+-" and line[1:].strip()]
    assert changes == ["+ import harness", '+ harness.attach(trainer, "runs/lightning", every_steps=10)']


def test_what_is_not_supported_is_refused_by_name_before_any_step():
    Command(PROJECT / "lightning_refusals.py", server=SERVER).ends()


def test_a_lightning_module_is_refused_as_a_configs_model():
    Path("lit.py").write_text("import lightning\nclass Lit(lightning.LightningModule): pass\n")
    words = ("train", *TINY, "model=custom", "model._target_=lit.Lit")
    text = Command(*words, server=SERVER).ends(2).text
    assert "LightningModule" in text
    assert "harness.attach" in text


def test_attach_imports_neither_library_by_itself():
    python("-c", "import sys, harness; harness.attach; assert not {'lightning', 'transformers'} & set(sys.modules)")
