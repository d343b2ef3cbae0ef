import os
import re
from pathlib import Path

from PIL import Image

from support import harness, tiny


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
