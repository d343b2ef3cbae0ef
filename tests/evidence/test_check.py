import shutil
from pathlib import Path

import pytest

from support import column, harness


def test_check_gives_the_loss_on_both_sides_and_flags_a_jump():
    recipe = ("train", "run.dir=run", "resume=auto", "model.hidden=[16]", "optimizer.lr=0.01")
    recipe += ("checkpoint.overlap=0",)  # a repeated step would break the seam, and the jump is to be the only sign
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
