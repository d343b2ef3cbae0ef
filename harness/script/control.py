"""This module lets a supervising command (`harness run`, or a rerun) talk to the `Run`s in the script it started."""

import dataclasses
import functools
import itertools
import json
import mmap
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.runtime import files
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat
from harness.script.wanted_run import WantedRun, copy_finished_run

VARIABLE = "HARNESS_CONTROL"  # holds the shared folder's path and the number of the script's start

_run_numbers = itertools.count()


@dataclass(frozen=True)
class ScratchRun:
    """A ScratchRun tells a script to train one of its `Run`s in a scratch folder, only so that it can be compared."""

    folder: str
    stop_at: int | None = None
    every_steps: int | None = None
    watch: dict[str, Any] | None = None  # the arguments of the drill's state recorder
    wanted: dict[str, Any] = field(default_factory=dict)  # the fields of a WantedRun; if empty, the first Run

    @property
    def other_runs(self) -> Path:
        """Return the folder that has a scratch folder for each `Run` of the script that is not the wanted one."""
        return Path(f"{self.folder}-others")


@dataclass(frozen=True)
class Directions:
    """Directions say where one `Run` of a script is written, and how it reports to whatever started the script."""

    folder: RunFolder
    place: dict[str, Any]  # the Run's path and number, for the attempt's record, by which a rerun finds it again
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    on_end: Callable[[Ending], object] = lambda ending: None
    is_scratch: bool = False  # if so, the Run has no mirror, trackers or progress bar, and keeps one checkpoint
    # The remaining fields are set only for the Run that a rerun is about.
    ends_script: bool = False  # the code after the loop must not take a scratch model for the trained one
    stop_at: int | None = None
    every_steps: int | None = None
    watch: dict[str, Any] | None = None


def directions_for(folder: RunFolder, settings: Mapping[str, Any], ranks: int) -> Directions:
    """Return the directions for a `Run` that a script is entering. Call it once for each, before the folder is used."""
    number = next(_run_numbers)
    directions = Directions(folder, place={"path": str(folder.path), "number": number})
    shared = Control.of_environment()
    scratch = shared.scratch_run() if shared else None
    if scratch:
        if ranks > 1:
            raise InputError("Only a script that trains in one process can be run again to be compared.")
        directions = _redirected(directions, scratch, settings)
    control = Control.of_this_process() if ranks == 1 else None
    if control is None:
        return directions
    control.report(directions.folder.path)
    on_end = functools.partial(control.report, directions.folder.path)
    return dataclasses.replace(directions, heartbeat=control.heartbeat(), on_end=on_end)


def _redirected(directions: Directions, scratch: ScratchRun, settings: Mapping[str, Any]) -> Directions:
    """Point a `Run` away from its real folder: the wanted one at the rerun's folder, and any other at one beside it."""
    from harness.script.isolation import sandbox  # which a script that trains for real does without

    real = directions.folder
    is_wanted = WantedRun(**scratch.wanted).matches(real, directions.place["number"], settings)
    if sandbox.is_active():  # a script may count on its Run to make this folder, and write files of its own there
        real.path.mkdir(parents=True, exist_ok=True)
    if is_wanted:
        return dataclasses.replace(
            directions,
            folder=RunFolder(Path(scratch.folder)),
            is_scratch=True,
            ends_script=True,
            stop_at=scratch.stop_at,
            every_steps=scratch.every_steps,
            watch=scratch.watch,
        )
    stand_in = RunFolder(scratch.other_runs / xxhash.xxh3_64_hexdigest(os.fsencode(real.path.absolute())))
    if not stand_in.path.exists():
        copy_finished_run(real, stand_in, settings)
    return dataclasses.replace(directions, folder=stand_in, is_scratch=True)


@dataclass(frozen=True)
class Control:
    """A Control is a folder through which a supervisor and its script share a heartbeat, orders and reports."""

    path: Path

    @staticmethod
    def of_environment() -> "Control | None":
        """Return the folder of the supervisor above this process, however many processes lie between them."""
        path = os.environ.get(VARIABLE, "").rpartition(os.pathsep)[0]
        return Control(Path(path)) if path and Path(path).is_dir() else None

    @staticmethod
    def of_this_process() -> "Control | None":
        """Return the supervisor's folder to the first process that asks, so that no two write one heartbeat."""
        control = Control.of_environment()
        if control is None:
            return None
        start_number = os.environ[VARIABLE].rpartition(os.pathsep)[2]
        claim = control.path / f"claim-{start_number}"
        if not claim.exists():
            claim.write_text(str(os.getpid()))
        return control if claim.read_text() == str(os.getpid()) else None

    def heartbeat(self) -> Heartbeat:
        """Return the heartbeat, which lives in a file that both processes map into memory."""
        with open(self.path / "heartbeat", "a+b") as file:
            if not file.tell():
                file.truncate(mmap.PAGESIZE)
            return Heartbeat.from_buffer(mmap.mmap(file.fileno(), mmap.PAGESIZE))

    def send_scratch_run(self, scratch: ScratchRun) -> None:
        """Tell the script, before it starts, that it is being rerun."""
        files.write_whole(self.path / "orders.json", json.dumps(vars(scratch)).encode())

    def scratch_run(self) -> ScratchRun | None:
        """Return what `send_scratch_run` wrote, or None if the script is training for real."""
        path = self.path / "orders.json"
        return ScratchRun(**json.loads(path.read_bytes())) if path.exists() else None

    def report(self, folder: Path | None, ending: Ending | None = None) -> None:
        """Tell the supervisor which run the script has entered, and later how that run ended."""
        content = {"folder": folder and str(folder.absolute()), "ending": ending and dataclasses.asdict(ending)}
        files.write_whole(self.path / "report.json", json.dumps(content).encode())

    def reported(self) -> tuple[Path | None, Ending | None]:
        """Return the folder of the script's latest run, and how that run ended if it has."""
        content = json.loads((self.path / "report.json").read_bytes())
        folder = Path(content["folder"]) if content["folder"] else None
        ending = Ending(**content["ending"]) if content["ending"] else None
        return folder, ending
