import os
import pty
import re
import subprocess
import sys

import pytest

from support import tiny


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
