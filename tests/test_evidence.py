"""Seams, `check`, `drill`, `report` and `status` tell a run that continued from one that did not."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from harness.metrics import rows as metrics
from harness.run.verdict import SeamCheck

from support import TINY, column, contents, harness, refused, rows, seams, status, tiny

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


def test_hidden_state_across_a_clean_stop_takes_a_replay_to_show():
    tiny("run", "model._target_=mine.Counting", "trainer.stop_at=9", "checkpoint.keep_last=1")
    tiny("run", "model._target_=mine.Counting", "checkpoint.keep_last=1")
    assert seams("run") == ["restored"]
    found = harness("check", "run", "--replay", "--json", status=1).json["replay"]
    assert (found["verdict"], found["step"], found["key"]) == ("broken", 10, "train/loss")


def test_a_replay_proves_a_clean_stop_and_leaves_the_run_untouched():
    tiny("run", "trainer.stop_at=17", "checkpoint.keep_last=9")
    tiny("run", "checkpoint.keep_last=9")
    before = contents("run"), Path("run/train.log").read_text()
    found = harness("check", "run", "--replay", "--json").json["replay"]
    assert (found["verdict"], found["start"], found["end"], found["steps"], found["states"]) == (
        "exact",
        15,
        20,
        5,
        [20],
    )
    assert (contents("run"), Path("run/train.log").read_text()) == before


def test_changed_numerics_make_a_close_seam_and_an_inconclusive_replay():
    tiny("run", FAULTS="bug@20", status=1)
    assert "precision fp32 -> bf16" in tiny("run", "precision=bf16").text
    assert seams("run") == ["close"]
    assert "proves nothing" in harness("check", "run", "--replay").text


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
    check = SeamCheck([], {1: {"step": 1, "train/loss": 0.1}}, exact=True, differing=[])
    check.compare({"step": 1, "train/loss": 0.1 + 2e-17})
    assert check.seam().verdict == "broken"


def test_check_gives_the_loss_on_both_sides_and_flags_a_jump():
    recipe = ("train", "run.dir=run", "resume=auto", "model.hidden=[16]", "optimizer.lr=0.01")
    harness(*recipe, "trainer.stop_at=100")
    harness(*recipe, "trainer.stop_at=200")
    harness(*recipe, "trainer.stop_at=230", plant=[("faults.tamper", "weights")])
    healthy, spoiled = harness("check", "run", "--json").json["seams"]
    assert [healthy["loss_before"], healthy["loss_after"]] == column("run")[99:101]
    assert (healthy["jump"], spoiled["jump"]) == (False, True)


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda lines: lines[:4] + lines[7:], "Steps not logged: 5 to 7"),
        (lambda lines: lines[:-1], "Steps not logged: 21"),
        (lambda lines: lines[:5] + lines[4:], "Steps logged more than once: 5"),
        (lambda lines: [*lines[:5], "garbage\n", *lines[5:]], "damaged lines: 6"),
    ],
)
def test_check_finds_steps_that_are_not_logged_once(edit, problem, straight):
    path = Path(shutil.copytree(straight(), "run"), "metrics.jsonl")
    path.write_text("".join(edit(path.read_text().splitlines(keepends=True))))
    assert problem in harness("check", "run", status=1).text


def test_against_gives_the_first_step_where_two_runs_part_and_the_settings(straight):
    first, second = (straight("scheduler=multistep", f"scheduler.milestones=[{epoch}]") for epoch in (1, 2))
    found = harness("check", first, "--against", second, "--json", status=1).json["against"]
    assert (found["row_step"], found["key"], found["settings"]) == (8, "train/lr", {"scheduler.milestones": [[1], [2]]})
    assert (
        "identical in 21 shared steps, and the whole state at step 21"
        in harness("check", first, "--against", first).text
    )


def test_a_drill_passes_a_sound_configuration_and_leaves_nothing():
    assert "Passed" in harness("drill", *TINY, "data.workers=1").text
    assert not list(Path().iterdir())


def test_a_drill_tells_an_unseeded_generator():
    found = harness("drill", *TINY, "data.train._target_=mine.Unseeded", "--json", status=1).json
    assert (found["verdict"], found["step"]) == ("not repeatable", 1) and "default_rng" in found["cause"]


def test_a_drill_tells_and_names_a_counter_outside_the_state_dict():
    text = harness("drill", *TINY, "model._target_=mine.Counting", status=1).text
    assert "Repeatable, but not resumable" in text and "Likely cause: model.seen changes" in text
    assert re.search(r"at step \d+, the state differs in model/body.0.weight", text)


def test_status_lists_the_runs_under_a_folder():
    tiny("runs/a", FAULTS="kill@13")
    tiny("runs/deeper/b", "trainer.stop_at=7")
    lines = harness("status").stdout.splitlines()
    assert re.match(r"runs/a +finished +21/21 \(100%\) +[\d.]+ +val/accuracy [\d.]+ at step \d+ +1 exact", lines[1])
    assert re.match(r"runs/deeper/b +stopped +7/21", lines[2])
    assert [one["step"] for one in status("runs")] == [21, 7]
    assert "There is no folder" in refused("status", "typo")


def test_a_report_is_one_file_in_which_the_users_text_stays_text():
    name = "<img src=x onerror=alert(1)> $x^$ [red] \x1b[2J"
    tiny("runs/a", FAULTS="kill@13")
    tiny("runs/b", "optimizer.lr=0.01")
    os.rename("runs/a", f"runs/{name}")
    harness("report", "runs"), harness("report", "runs", "-o", "pictures/runs.png")
    page = Path("report.html").read_text()
    assert "<img" not in page and "\x1b" not in page and page.count("&lt;img src=x onerror=alert(1)&gt; $x^$") >= 3
    assert not re.search(r"<script|<link|(src|href)=\"http", page)
    assert all(part in page for part in ("seam: exact", "SIGKILL", "optimizer.lr", "Learning rate", "val/accuracy"))
    assert Image.open("pictures/runs.png").width > 1000
    assert "$x^$ [red] \\x1b[2J" in harness("status").stdout


def test_a_report_of_a_run_without_a_step():
    tiny("run", "trainer.stop_at=0")
    harness("report", "run")
    assert "Never resumed" in Path("report.html").read_text()


def test_the_bar_picks_up_at_the_resumed_step():
    tiny("run", "trainer.stop_at=9")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "harness", "train", "resume=run"]
    process = subprocess.Popen(
        command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm", "COLUMNS": "120"}
    )
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError):  # Linux reports the end of a terminal's output as an error
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    text = re.sub(r"\x1b\[[\d;?]*\w", "", shown.decode())
    assert re.findall(r"(\d+)/21", text)[0] == "9"
    assert re.search(r"21/21 epoch 2  loss [\d.]+  lr [\d.e-]+  [\d,.]+ samples/s", text)


def test_rolling_back_reads_only_the_end_of_a_long_curve():
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    Path("metrics.jsonl").write_bytes(
        b"".join(metrics.encode({"step": n, "train/loss": 1 / n}) for n in range(1, 100_001))
    )
    before = bytes_read()
    metrics.roll_back(Path("metrics.jsonl"), 99_900, Path("aside"), 2)
    assert bytes_read() - before < 100_000
    assert rows(".")[-1]["step"] == 99_900 and list(metrics.rolled_back(Path("aside"), 99_900)) == list(
        range(99_901, 100_001)
    )


def test_a_loss_under_any_name_is_compared_and_a_timing_is_not():
    check = SeamCheck([], {n: {"step": n, "train/seconds": 0.1, "train/mse": 0.5} for n in (1, 2)}, True, [])
    check.compare({"step": 1, "train/seconds": 0.2, "train/mse": 0.5})
    assert check.seam().verdict == "exact"
    check.compare({"step": 2, "train/seconds": 0.1, "train/mse": 0.6})
    assert check.seam().verdict == "broken"
