import json
import os
from pathlib import Path

import pytest
import safetensors.torch

from support import assert_equal_tensors, column, contents, harness, kept, manifest, refused, tensors, tiny


@pytest.mark.parametrize("step", [3, 15, 17])  # from the start, kept, and from a checkpoint
def test_any_step_can_be_exported_and_forked(step, straight):
    before = contents(straight())
    tiny("paused", f"trainer.stop_at={step}")
    text = harness("export", straight(), "--step", step, "-o", "model.safetensors").text
    assert ("Recomputing" in text) == (step not in kept(straight()))
    weights = {key.removeprefix("model/"): one for key, one in tensors("paused").items() if key.startswith("model/")}
    assert_equal_tensors(safetensors.torch.load_file("model.safetensors"), weights)
    harness("train", f"fork={straight()}", f"fork_step={step}", "run.dir=fork")
    assert column("fork") == column(straight())[step:] and manifest("fork")["digest"] == manifest(straight())["digest"]
    assert contents(straight()) == before and ".parent" not in os.listdir("fork")


def test_eval_at_a_step_gives_what_was_logged_there(straight):
    found = harness("eval", straight(), "--step", 7, "--json").json
    assert (found["step"], found["val/loss"]) == (7, column(straight(), "val/loss")[0])


def test_a_step_that_the_run_never_had_is_refused(straight):
    assert "has steps 0 to 21, and no step 22" in refused("train", f"fork={straight()}", "fork_step=22")
    assert "Add that, or drop it" in refused("train", "fork_step=2") and not os.listdir()


def test_a_recomputation_that_leaves_the_curve_is_not_passed_off_as_the_runs_state():
    tiny("run", "trainer.stop_at=9")
    lines = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    lines[7]["train/loss"] += 1
    Path("run/metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert "At step 8, train/loss is now" in harness("export", "run", "--step", 8, "-o", "a.pt", status=1).text
