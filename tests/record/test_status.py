import re

from support import harness, refused, status, tiny


def test_status_lists_the_runs_under_a_folder():
    tiny("runs/a", FAULTS="kill@13")
    tiny("runs/deeper/b", "trainer.stop_at=7")
    lines = harness("status").stdout.splitlines()
    assert re.match(r"runs/a +finished +21/21 \(100%\) +[\d.]+ +val/accuracy [\d.]+ at step \d+ +1 exact", lines[1])
    assert re.match(r"runs/deeper/b +stopped +7/21", lines[2])
    assert [one["step"] for one in status("runs")] == [21, 7]
    assert "There is no folder" in refused("status", "typo")
