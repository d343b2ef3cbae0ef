"""`Notes` are what a checkpoint remembers of its run, besides the tracked objects.

Each record here has one job. A manifest holds the fields of all of them side by side, under `notes`.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Binding:
    """A Binding ties a checkpoint to its run's other files. The checkpoints of the first release have none."""

    run: str | None = None  # an id, which attempts.jsonl has too
    recipe: dict[str, Any] = field(default_factory=dict)
    # A `digest` of the rows after the step `since` and before this one's. `with_own_row` includes this one's.
    curve: dict[str, int] | None = None
    media: int = 0  # how many entries media.jsonl had


@dataclass
class Results:
    """Results say how well the run had done by this step."""

    scores: dict[str, float] = field(default_factory=dict)  # the evaluation of this step, if it had one
    best: dict[str, Any] | None = None  # the monitor, mode, value and step of the best so far
    since_best: int = 0  # the number of evaluations since then
    loss: float | None = None
    epoch: dict[str, Any] | None = None  # this epoch's totals so far, for epochs.csv


@dataclass
class DataNotes:
    """DataNotes let a resume recognise its data, and read it as before."""

    data: dict[str, Any] = field(default_factory=dict)  # the data's fingerprint
    samples: dict[str, Any] = field(default_factory=dict)  # signatures of some of its samples
    next_batches: list[Any] = field(default_factory=list)  # for each rank: a signature, and a stream's state
    # 2: one validation split for all seeds, a computed order if huge, own generators seeded.
    # 3: amounts, dates and totals in tables, and transparent or deep images, are read for what they are.
    data_version: int = 1
    description: dict[str, Any] | None = None  # enough of the data to build the model and to prepare new inputs


@dataclass
class ForkNotes:
    """ForkNotes hold the trainer's settings that a fork compares its own with, and what a run took from its parent."""

    seed: int | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    parent: dict[str, Any] | None = None


@dataclass
class ScriptNotes:
    """ScriptNotes say which shape a script's loop has, and where in it the checkpoint was taken."""

    left_early: int | None = None  # it left its loop when it had asked for this many epochs
    own_batches: bool = False  # it does not loop over run.epochs, and calls end_step itself
    epoch_begun: bool = False  # the code above this epoch's batches has run, although no batch has
    changed_after_loop: bool = False  # the code after its loop wrote to the model before this step was saved
    loaders: dict[str, Any] = field(default_factory=dict)  # the position of each named loader
    constructed: dict[str, Any] = field(default_factory=dict)  # the settings with which it made its optimizers


@dataclass
class Notes(ScriptNotes, ForkNotes, DataNotes, Results, Binding):
    """Notes join all the records above."""

    buffers: dict[str, list[str]] = field(default_factory=dict)  # each module's buffers that appeared in training

    @staticmethod
    def of(stored: Mapping[str, Any]) -> "Notes":
        """Return the notes in a manifest. Keys that a later release may have added are passed over."""
        known = {entry.name for entry in dataclasses.fields(Notes)}
        return Notes(**{key: value for key, value in stored.items() if key in known})
