""".mirror.json in a run's folder: how far its mirror has got."""

import contextlib
import json
from typing import Any

from harness.record.folder import RunFolder
from harness.runtime import files


def read(folder: RunFolder) -> dict[str, Any] | None:
    """The mirror's `url`, the `step` of its newest checkpoint, the `time` of sending, and any `problem`."""
    with contextlib.suppress(OSError):
        found = files.parse_record(folder.mirror_progress.read_bytes())
        return found if found and found.keys() >= {"url", "step", "time", "problem"} else None
    return None


def write(folder: RunFolder, url: str, step: int | None, time: float, problem: str | None = None) -> None:
    with contextlib.suppress(OSError):  # the checkpoint writer reports a failing disk
        content = {"url": url, "step": step, "time": time, "problem": problem}
        files.write_whole(folder.mirror_progress, json.dumps(content).encode())
