"""What a checkpoint remembers of its run, besides the tracked objects."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Notes:
    # These bind it to its run. Checkpoints from before they existed have none.
    run: str | None = None  # an id, which attempts.jsonl has too
    recipe: dict[str, Any] = field(default_factory=dict)
    curve: dict[str, int] | None = None  # a digest of the rows after the step `since`, and before this one's
    media: int = 0  # how many entries media.jsonl had

    scores: dict[str, float] = field(default_factory=dict)  # the evaluation of this step, if it had one
    best: dict[str, Any] | None = None  # the monitor, mode, value and step of the best so far
    since_best: int = 0  # evaluations
    loss: float | None = None
    epoch: dict[str, Any] | None = None  # this epoch's totals so far, for epochs.csv
    data: dict[str, Any] = field(default_factory=dict)  # the data's fingerprint
    samples: dict[str, Any] = field(default_factory=dict)  # signatures of some of its samples
    next_batches: list[Any] = field(default_factory=list)  # for each rank: a signature, and a stream's state
    # 2: one validation split for all seeds, a computed order if huge, own generators seeded.
    # 3: amounts, dates and totals in tables, and transparent or deep images, are read for what they are.
    data_version: int = 1
    buffers: dict[str, list[str]] = field(default_factory=dict)  # of each module, those that appeared in training

    # The trainer's: the settings that a fork compares its own with, and what this run took from its parent.
    seed: int | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    scheduler: dict[str, Any] = field(default_factory=dict)
    description: dict[str, Any] | None = None  # of the data: enough to build the model and prepare new inputs
    parent: dict[str, Any] | None = None

    # A script's.
    left_early: int | None = None  # it left its loop when it had asked for this many epochs
    own_batches: bool = False  # it does not loop over run.epochs, and calls end_step itself
    epoch_begun: bool = False  # the code above this epoch's batches has run, although no batch has
    changed_after_loop: bool = False  # the code after its loop wrote to the model before this step was saved
    loaders: dict[str, Any] = field(default_factory=dict)  # the position of each named loader
    constructed: dict[str, Any] = field(default_factory=dict)  # the settings with which it made its optimizers

    @staticmethod
    def of(fields: Mapping[str, Any]) -> "Notes":
        return Notes(**{one.name: fields[one.name] for one in dataclasses.fields(Notes) if one.name in fields})
