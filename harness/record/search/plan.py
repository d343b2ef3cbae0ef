"""This module reads and writes search.json, which lists a search's trials and what they all have in common."""

import dataclasses
import json
import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any

from harness.record.folder import RunFolder
from harness.runtime import files, locks, shapes
from harness.runtime.errors import InputError

NAME = "search.json"
FORMAT = 1


@dataclass(frozen=True)
class Trial:
    """A trial is one point of the search space."""

    number: int
    values: dict[str, Any]  # by dotted key
    overrides: list[str]  # the same values, in Hydra's grammar

    @property
    def name(self) -> str:
        """Return the name of the trial's run, in the search's folder and under its mirror."""
        return f"trial-{self.number:03}"


@dataclass(frozen=True)
class SearchPlan:
    """A plan says which trials a search has. Their results are not in it: those are read from the trials' runs."""

    space: dict[str, str]  # each searched key, with its interval or its choices
    settings: dict[str, Any]  # the other settings that decide a score, as they are at the centre of the space
    keep: str  # the part of the trials that goes on at each rung, such as "1/3"
    threads: int  # the CPU threads of each trial
    trials: list[Trial]
    command: str  # the latest command that worked on the search
    failures: dict[str, str] = field(default_factory=dict)  # by trial name: why that command could not train it

    def encode(self) -> bytes:
        """Return the content of search.json."""
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=1).encode()


def _is_keep(value: Any) -> bool:
    return shapes.text(value) and bool(re.fullmatch(r"[1-9]\d*(/[1-9]\d*)?", value)) and Fraction(value) <= 1


_TRIAL = shapes.record({"number": shapes.count, "values": shapes.mapping, "overrides": shapes.list_of(shapes.text)})
_PLAN = shapes.record(
    {
        "space": shapes.dict_of(shapes.text),
        "settings": shapes.mapping,
        "keep": _is_keep,
        "threads": shapes.count,
        "trials": shapes.list_of(_TRIAL),
        "command": shapes.text,
        "failures": shapes.dict_of(shapes.text),
    }
)


def decode(content: bytes, source: object) -> SearchPlan:
    """Return the plan in the content of a search.json, or raise an `InputError` that names its `source`."""
    saved = files.parse_record(content) or {}
    if shapes.count(saved.get("format")) and saved["format"] > FORMAT:
        raise InputError(f"{source} was written by a newer harness. Upgrade this one.")
    numbers = [trial["number"] for trial in saved["trials"]] if _PLAN(saved) else []
    if not numbers or numbers != list(range(len(numbers))):
        raise InputError(f"{source} is damaged. Delete it and run the search's command again, which keeps the trials.")
    known = {entry.name: saved[entry.name] for entry in dataclasses.fields(SearchPlan)}
    known["trials"] = [Trial(trial["number"], trial["values"], trial["overrides"]) for trial in saved["trials"]]
    return SearchPlan(**known)


@dataclass(frozen=True)
class SearchFolder:
    """A search's folder holds search.json, and a run for each trial that has started."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @property
    def lock(self) -> Path:
        return self.path / ".search.lock"

    def is_search(self) -> bool:
        return (self.path / NAME).is_file()

    def in_use(self) -> bool:
        """Return whether a `search` command is working here."""
        return locks.is_held(self.lock)

    def run_of(self, trial: Trial) -> RunFolder:
        return RunFolder(self.path / trial.name)

    def read(self) -> SearchPlan:
        return decode((self.path / NAME).read_bytes(), self.path / NAME)

    def write(self, plan: SearchPlan) -> None:
        files.write_whole(self.path / NAME, plan.encode())
