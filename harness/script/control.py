"""How `harness run`, `drill` and `check --replay` reach the `Run` inside a script that they have started."""

import dataclasses
import json
import mmap
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.record.ending import Ending
from harness.runtime import files
from harness.runtime.heartbeat import Heartbeat

VARIABLE = "HARNESS_CONTROL"


@dataclass(frozen=True)
class Orders:
    """For a run that is made only to be compared."""

    folder: str
    stop_at: int | None = None
    every_steps: int | None = None
    watch: dict[str, Any] | None = None  # the arguments of a witness


@dataclass(frozen=True)
class Control:
    """A folder that the two processes share."""

    path: Path

    @staticmethod
    def of_this_process() -> "Control | None":
        """Not for the script's own children, which would beat the same heart."""
        path, _, starter = os.environ.get(VARIABLE, "").rpartition(os.pathsep)
        if not path or not Path(path).is_dir():
            return None
        claim = Path(path, f"claim-{starter}")
        if not claim.exists():
            claim.write_text(str(os.getpid()))
        return Control(Path(path)) if claim.read_text() == str(os.getpid()) else None

    def heartbeat(self) -> Heartbeat:
        with open(self.path / "heartbeat", "a+b") as file:
            file.truncate(mmap.PAGESIZE) if not file.tell() else None
            return Heartbeat.from_buffer(mmap.mmap(file.fileno(), mmap.PAGESIZE))

    def give(self, orders: Orders) -> None:
        files.write_whole(self.path / "orders.json", json.dumps(vars(orders)).encode())

    def orders(self) -> Orders | None:
        path = self.path / "orders.json"
        return Orders(**json.loads(path.read_bytes())) if path.exists() else None

    def report(self, folder: Path | None, ending: Ending | None = None) -> None:
        content = {"folder": folder and str(folder.absolute()), "ending": ending and dataclasses.asdict(ending)}
        files.write_whole(self.path / "report.json", json.dumps(content).encode())

    def reported(self) -> tuple[Path | None, Ending | None]:
        """The script's latest run, and how that ended if it has."""
        content = json.loads((self.path / "report.json").read_bytes())
        return content["folder"] and Path(content["folder"]), content["ending"] and Ending(**content["ending"])
