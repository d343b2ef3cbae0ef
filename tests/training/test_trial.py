"""The trial that decides whether a config fits in memory does all that the real run would."""

import re
import shlex
from pathlib import Path

from support import harness, kept, tiny


def test_the_command_that_fits_has_room_for_the_evaluation_too():
    limits = {"FITS": "4", "FITS_UNTIL": "0", "EVALUATION_FITS": "2"}
    text = tiny("run", "model._target_=mine.Watched", status=1, **limits).text
    command = re.search(r"python -m harness (train .*)", text)[1]
    assert command.endswith("trainer.micro_batches=4")
    harness(*shlex.split(command), **limits)
    assert kept("run")[-1] == 21


def test_the_trial_has_the_compiler_the_scaler_the_ema_and_virtual_ranks():
    recipe = ("trainer.compile=true", "precision=fp16", "trainer.ema=0.9", "trainer.virtual_ranks=2")
    options = {"FITS": "2", "FITS_UNTIL": "0", "plant": [("mine.mark_compiled",)]}
    text = tiny("run", "model._target_=mine.Watched", *recipe, status=1, **options).text
    assert re.search(r"This fits.*trainer.micro_batches=2\n", text)  # 8 samples, on 2 virtual ranks
    last_trial = Path("watched").read_text().splitlines()
    last_trial = {line.partition(" ")[2] for line in last_trial if line.split()[0] == last_trial[-1].split()[0]}
    assert last_trial == {"compiled", "scaled gradient", "evaluated the model", "evaluated the EMA"}
