"""Commands that run a script again: what they compare, which Run they take, and what they leave alone."""

import os
import shutil
from pathlib import Path

import pytest

from support import WARM_SCRIPTS, contents, harness, refused

pytestmark = pytest.mark.slow  # each rerun is a new interpreter

SCRIPT = """
import io, os, random, sys, time, torch, safetensors.torch
from harness import Run

unseeded = random.Random()
for fold, folder in enumerate(sys.argv[2:]):
    mirror = "file://" + os.path.abspath(folder + "-mirror") if os.environ.get("MIRRORED") else None
    with Run(folder, progress=False, tensorboard=False, mirror=mirror) as run:
        model = torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        run.track(model=model, optimizer=optimizer)
        while run.step < int(sys.argv[1]):
            optimizer.zero_grad()
            (loss := (model(torch.randn(8, 4)) - fold - {noise}).square().mean()).backward()
            optimizer.step()
            {also}
            run.end_step({logged})
"""
SAVES = (
    "torch.save(model, 'new.pt'); os.replace('new.pt', os.path.abspath('best.pt')); "
    "safetensors.torch.save_file(model.state_dict(), folder + '/own.safetensors')"
)


def train(*arguments, **environment):
    """Run the script, forked from the warm process, which took note of another working directory."""
    started_here = ("faults.set_constant", "harness.run.provenance._STARTED_IN", os.getcwd())
    harness("train.py", *arguments, plant=[started_here], **environment)


def failing(*words):
    """Run a command that must exit 1. Its script is forked, which is quick but leaves the sandbox out."""
    return harness(*words, status=1, plant=WARM_SCRIPTS)


def write_script(noise="0", also="pass", logged="nll=loss, step_time=time.time()"):
    Path("train.py").write_text(SCRIPT.format(noise=noise, also=also, logged=logged))


def test_a_rerun_finds_a_scripts_second_run_and_changes_no_file_or_mirror():
    write_script(also=SAVES)
    train(6, "fold0", "fold1", MIRRORED="1")
    shutil.move("fold1", "moved")
    before = contents(".")
    text = harness("reproduce", "moved", "--steps", 4, MIRRORED="1").text
    assert "identical in 4 shared steps" in text and "train/nll" in text and "or memory: train/step_time" in text
    assert contents(".") == before and not Path("fold1").exists()


def test_a_loss_by_another_name_is_compared_by_every_command():
    write_script(noise="unseeded.random()")
    train(6, "short"), train(8, "long")
    assert failing("check", "short", "--against", "long", "--json").json["against"]["key"] == "train/nll"
    assert failing("reproduce", "long", "--steps", 3, "--json").json["comparison"]["key"] == "train/nll"
    assert "train/nll is now" in failing("export", "long", "--step", 3, "-o", "a.pt").text


def test_a_run_that_logs_no_result_passes_only_by_its_state():
    write_script(noise="unseeded.random()", logged="seconds=time.time()")
    train(6, "short"), train(8, "long")
    for run in ("short", "long"):
        shutil.rmtree(min(Path(run, "checkpoints").glob("step-*")))
    assert "nothing could be compared" in refused("check", "short", "--against", "long")
    assert "Nothing is proved" in failing("reproduce", "long", "--steps", 3).text
    assert "the state now differs" in failing("export", "long", "--step", 7, "-o", "a.pt").text


def test_a_script_that_must_change_a_file_needs_the_flag_that_the_refusal_names():
    write_script(also="io.FileIO('last', 'w').write(b'%d' % run.step)")
    train(6, "run")
    assert "--allow-writes" in harness("export", "run", "--step", 3, "-o", "a.pt", status=1).text
    assert Path("last").read_text() == "5"
    harness("export", "run", "--step", 3, "-o", "a.pt", "--allow-writes")
    assert Path("last").read_text() != "5"
