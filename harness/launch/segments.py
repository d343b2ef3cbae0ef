"""This module splits a run into segments that were each trained in one way, and sets that way up again."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.checkpoint import store
from harness.config.schema import Config
from harness.launch import process
from harness.metrics import rows
from harness.record import code_record
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices

_TRAINER_NUMERICS = (
    "threads",
    "micro_batches",
    "channels_last",
    "compile",
    "deterministic",
    "activation_checkpointing",
)
_TORCHRUN_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


@dataclass(frozen=True)
class Segment:
    """A Segment is a span of a run's steps that were trained with the same code, numerics and script arguments."""

    attempt: AttemptRecord  # the one that began it
    end: int


def segments_of(folder: RunFolder) -> list[Segment]:
    """Split the curve as it stands into segments, oldest first. Steps that a later attempt repeated count as its."""
    logged = [row["step"] for row in rows.last_rows(folder.metrics, 1)]
    end = max([0, *store.steps(folder.checkpoints), *logged])
    segments: list[Segment] = []
    for attempt in reversed(folder.history()):
        if attempt.start_step >= end:
            continue
        if segments and _way_of(segments[0].attempt) == _way_of(attempt):
            segments[0] = Segment(attempt, segments[0].end)
        else:
            segments.insert(0, Segment(attempt, end))
        end = attempt.start_step
    return segments


def _way_of(attempt: AttemptRecord) -> tuple[Any, ...]:
    return attempt.code, attempt.numerics, script_arguments(attempt)


def script_arguments(attempt: AttemptRecord) -> list[str] | None:
    """Return the recorded command line of an attempt's script, or None for the trainer."""
    return attempt.script["words"] if attempt.script else None


@contextlib.contextmanager
def environment(variables: Mapping[str, str | None]) -> Iterator[None]:
    """Set environment variables for the processes that are started in the block. None removes one."""
    before = dict(os.environ)
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextlib.contextmanager
def surroundings_of(attempt: AttemptRecord, code_index: Path | None) -> Iterator[None]:
    """Have new processes run this recorded code, in the attempt's working directory if that still exists."""
    current_directory = os.getcwd()
    recorded_directory = (attempt.script or attempt.origin).get("cwd")
    variables: dict[str, str | None] = dict.fromkeys(_TORCHRUN_VARIABLES)
    variables[code_record.VARIABLE] = str(code_index) if code_index else None
    with environment(variables):
        if recorded_directory and os.path.isdir(recorded_directory):
            os.chdir(recorded_directory)
        try:
            yield
        finally:
            os.chdir(current_directory)


def with_numerics(config: Config, numerics: Mapping[str, Any]) -> Config:
    """Return the config with the device, precision, threads and so on that an attempt recorded."""
    trainer = {key: numerics[f"trainer.{key}"] for key in _TRAINER_NUMERICS if f"trainer.{key}" in numerics}
    trainer["cuda_graph"] = False  # it changes no bit, and the attempt may have had a device without graphs
    top_level = {key: numerics[key] for key in ("device", "precision", "ipex", "strategy") if key in numerics}
    if top_level.get("strategy") == "virtual":
        top_level["strategy"] = "single"
    device = top_level.get("device", "cpu")
    if device != "cpu" and process.call(functools.partial(_is_absent, device)):
        console.warn(f"These steps ran on {device}, which this machine lacks. Its own device takes them.")
        top_level["device"] = "auto"
    return dataclasses.replace(config, **top_level, trainer=dataclasses.replace(config.trainer, **trainer))


def _is_absent(device: str) -> bool:
    try:
        return not devices.resolve(device)
    except InputError:
        return True
