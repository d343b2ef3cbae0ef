"""An attached Lightning trainer ends with the same bits, wherever and however it is interrupted."""

import csv
import json
import signal
from pathlib import Path

import pytest
import safetensors.torch
from forking import Server

from harness.checkpoint.manifest import read

from support import PROJECT, WARM_SCRIPTS, Command, checkpoints, column, rows, seams, status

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
    print(verdicts)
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
