import shutil
from pathlib import Path

import pytest
import torch

from harness import Run
from harness.config.settings import differences, with_defaults

from support import ROOT, Command, harness, refused


def test_against_gives_the_first_step_where_two_runs_part_and_the_settings(straight):
    first, second = (straight("scheduler=multistep", f"scheduler.milestones=[{epoch}]") for epoch in (1, 2))
    found = harness("check", first, "--against", second, "--json", status=1).json["against"]
    assert (found["row_step"], found["key"], found["settings"]) == (8, "train/lr", {"scheduler.milestones": [[1], [2]]})
    assert (
        "identical in 21 shared steps, and the whole state at step 21"
        in harness("check", first, "--against", first).text
    )


def test_equal_first_weights_alone_are_no_pass():
    for folder, steps in (("short", 2), ("long", 3)):
        with Run(folder, progress=False) as run:
            run.track(model=torch.nn.Linear(2, 2))
            run.begin()
            for _ in range(steps):
                run.end_step(**{f"{folder}_loss": 1.0})
    assert "nothing could be compared" in refused("check", "short", "--against", "long")


def test_states_that_cannot_be_compared_without_the_tensors_of_a_mirror_are_named():
    url = Path("store").absolute().as_uri()
    for folder in ("sharded", "whole"):
        shutil.copytree(ROOT / "tests/fixtures/format-2", folder)
    shutil.rmtree("whole/checkpoints/step-00000007")
    harness("train", "resume=whole", "trainer.stop_at=7")  # which saves step 7 in format 1
    harness("train", "resume=sharded", "trainer.stop_at=7", f"run.mirror={url}")
    shutil.copyfile("sharded/metrics.jsonl", "whole/metrics.jsonl")  # one process may round otherwise than two ranks

    command = Command("check", "whole", "--against", url)
    command.wait()
    assert "with 1 state not compared" in command.text and "The state at step 7 was not compared" in command.text
    command = Command("check", url, "--against", "whole", "--json")
    command.wait()
    found = command.json["against"]
    assert not found["skipped_states"] and 7 in (*found["states"], found["state_step"])


@pytest.mark.parametrize("released", ["format-1", "format-1-mirrored/run"])
def test_settings_that_a_release_did_not_have_are_no_difference(released):
    for folder in ("old", "new"):
        shutil.copytree(ROOT / "tests/fixtures" / released, folder)
    harness("train", "resume=new", "run.mirror=null", "trainer.stop_at=12")
    for first, second in (("old", "new"), ("new", "old")):
        command = Command("check", first, "--against", second, "--json")
        command.wait()  # on another machine than the fixture's, the bits may differ
        assert not [key for key in command.json["against"]["settings"] if key.startswith(("trainer.", "model."))]


def test_a_model_setting_that_a_release_did_not_have_is_no_difference():
    old = {"model": {"_kind_": "airbench"}}
    assert with_defaults(old)["model"]["whiten_on"] is None and not differences(old, with_defaults(old))
