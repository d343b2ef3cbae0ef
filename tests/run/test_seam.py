import json
from pathlib import Path

import pytest

from harness.run.seam import SeamCheck

from support import harness, seams, tiny

PLANTED = {
    "weights never loaded": (("faults.skip_loading", "module"), "the restored state differs at model/"),
    "optimizer never loaded": (("faults.skip_loading", "optimizer"), "the restored state differs at optimizer/"),
    "scheduler never loaded": (("faults.skip_loading", "scheduler"), "the restored state differs at"),
    "weights reset": (("faults.tamper", "weights"), "at step 17, train/loss is"),
    "momentum dropped": (("faults.tamper", "momentum"), "at step 17, train/loss is"),
    "rate reset": (("faults.tamper", "rate"), "at step 17, train/loss is"),
    "data order shifted": (("faults.shift_data_order",), "at step 16, train/loss is"),
}


@pytest.mark.parametrize(("fault", "evidence"), PLANTED.values(), ids=PLANTED)
def test_a_planted_fault_breaks_the_seam(fault, evidence):
    tiny("run", FAULTS="bug@20", status=1)
    assert f"the seam is broken: {evidence}" in tiny("run", plant=[fault]).text
    assert seams("run") == ["broken"]
    assert "The seam at step 15 is broken" in harness("check", "run", status=1).text


def test_hidden_state_breaks_the_seam_after_a_crash():
    tiny("run", "model._target_=mine.Counting", FAULTS="kill@19")
    assert seams("run") == ["broken"]


def test_changed_numerics_still_catch_reset_weights():
    tiny("run", FAULTS="bug@20", status=1)
    tiny("run", "precision=bf16", plant=[("faults.tamper", "weights")])
    assert seams("run") == ["broken"]


def test_edited_source_is_a_change_of_numerics():
    Path("edited.py").write_text("from mine import Net\n")
    tiny("run", "model._target_=edited.Net", FAULTS="bug@20", status=1)
    Path("edited.py").write_text("from mine import Net  # now with a comment\n")
    assert "source of edited" in tiny("run", "model._target_=edited.Net").text
    assert seams("run") == ["close"]


def test_repeated_steps_are_compared_with_the_latest_attempt_that_ran_them():
    tiny("run", "checkpoint.every_steps=null", "checkpoint.keep_best=0", FAULTS="bug@13", status=1)
    tiny("run", "checkpoint.every_steps=null", "checkpoint.keep_best=0", FAULTS="bug@4", status=1)
    assert "12 repeated steps identical" in tiny("run").text
    aside = [json.loads(line) for path in Path("run/set-aside").iterdir() for line in path.read_text().splitlines()]
    assert len(aside) == 12 + 3


def test_one_ulp_is_not_exact():
    check = SeamCheck([], {1: {"step": 1, "train/loss": 0.1}}, exact=True, faults=[])
    check.compare({"step": 1, "train/loss": 0.1 + 2e-17})
    assert check.seam().verdict == "broken"


def test_a_loss_under_any_name_is_compared_and_a_timing_is_not():
    check = SeamCheck([], {n: {"step": n, "train/seconds": 0.1, "train/mse": 0.5} for n in (1, 2)}, True, [])
    check.compare({"step": 1, "train/seconds": 0.2, "train/mse": 0.5})
    assert check.seam().verdict == "exact"
    check.compare({"step": 2, "train/seconds": 0.1, "train/mse": 0.6})
    assert check.seam().verdict == "broken"
