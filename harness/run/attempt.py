"""Rank 0's record of one attempt: taking over from the one before, the seam between them, and the end."""

import contextlib
import math
import platform
import shutil
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from harness.checkpoint import frozen
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.checkpoint.policy import Crashes
from harness.config import yaml_files
from harness.data.order import Position
from harness.metrics import keys, rows
from harness.metrics.epochs import Epochs
from harness.metrics.log import MetricsLog
from harness.metrics.progress import Progress
from harness.metrics.rows import Row
from harness.record import code_record, history, recipe
from harness.record.ending import Ending
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.run import dashboard, provenance, seam
from harness.run.options import RunOptions
from harness.runtime import console
from harness.runtime.errors import RunError
from harness.runtime.hardware import devices
from harness.runtime.version import __version__

RECENT_ATTEMPTS = 10  # from which the rate of crashes is taken


class Attempt:
    def __init__(
        self,
        options: RunOptions,
        device: torch.device,
        at: Position,
        total: int | None,
        resumed: Manifest | None,
        faults: Sequence[str],
    ) -> None:
        """Roll the curve back to `at`. `faults` are what is known to be wrong with the restore."""
        self._folder, self._start, self._device = (folder := options.folder), at.step, device
        before = _close_abandoned(folder)
        self.number = max([one.number for one in before] + [resumed.attempt if resumed else 0]) + 1
        self._unwritten: list[dict[str, Any]] = []  # events that a full disk has refused
        self._code: str | None = None
        notes = resumed.notes if resumed else Notes()
        self.run = notes.run or next((one.run for one in before if one.run), None) or uuid.uuid4().hex
        self._since = notes.curve["since"] if notes.curve else at.step
        if resumed:
            _look_over(folder, resumed, before, self.number)
        self.half_way, self.crashes = _half_way(before, at.step), _crashes(before[-RECENT_ATTEMPTS:])
        numerics = {**provenance.numerics(device), **options.numerics}
        if before and before[-1].code:
            numerics |= code_record.source_hashes(folder, before[-1], numerics)
        if changed := provenance.changes(before[-1].numerics, numerics) if before else []:
            console.say(f"Numerics changed, so the bits may differ from here on: {'; '.join(changed)}")

        rows.roll_back(folder.metrics, at.step, folder.set_aside, self.number)
        self._seam = _seam_check(folder, before, at.step, numerics, faults) if before or faults else None
        self._seam_noted = False
        self.log = MetricsLog(
            folder.metrics,
            device,
            Epochs(folder.epochs, at.epoch, notes.epoch, folder.metrics),
            dashboard.open_board(folder, options.settings, at.step) if options.log.tensorboard else None,
            Progress(at.step, total, options.script) if options.log.progress else None,
            self._on_row,
            options.clock,
            notes.curve["digest"] if notes.curve and at.step > self._since else None,
        )

        details = {"device": str(device), "numerics": numerics, "changed": changed, "total_steps": total}
        details.update(tensorboard=options.log.tensorboard, hardware=devices.hardware(device), harness=__version__)
        details.update(python=platform.python_version(), run=self.run, **provenance.git(), **provenance.command())
        details.update(ranks=options.ranks.size, code=self._record_code())
        self.suspect = before[-1].non_finite if before and (before[-1].non_finite or 0) > at.step else None
        details.update({"script": provenance.script()} if options.script else {})
        # The verdict so far is on record from the start, since this attempt may be killed too.
        self._append(history.event("start", self.number, at.step, **details), *self._seam_events())
        # Only now: with a greater length and no new attempt, a finished run would pass for finished at that.
        try:
            yaml_files.write(folder.config, options.settings)
        except OSError as problem:
            console.warn(f"Could not update {folder.config}: {problem}")
        if self._seam and self._seam.settled:
            self.conclude_seam(record=False)

    def _append(self, *events: dict[str, Any]) -> None:
        self._unwritten += events
        if self._unwritten and self._folder.is_ours() and history.append(self._folder.attempts, *self._unwritten):
            self._unwritten = []

    def _record_code(self) -> str | None:
        self._modules = len(sys.modules)
        try:
            self._code = code_record.write(self._folder)
        except OSError as problem:
            console.warn(f"Could not record the code in {self._folder.code}: {problem}")
        return self._code

    def note(self, kind: str, step: int, **details: Any) -> None:
        self._append(history.event(kind, self.number, step, **details))

    def bind(self, notes: Notes) -> None:
        """Put into a checkpoint's notes what ties it to this run's history."""
        self._append()
        notes.run, notes.curve = self.run, {"since": self._since, "digest": self.log.digest}
        notes.epoch, notes.loss = dict(self.log.epochs.totals), self.log.last.get(keys.LOSS)

    def before_commit(self) -> Callable[[], None]:
        """For the writer's thread: a checkpoint is committed only after its rows, and only into its own folder."""
        make_rows_durable = self.log.durability()

        def check() -> None:
            self._folder.require_ours()
            make_rows_durable()

        return check

    def doubt(self, fault: str) -> None:
        """Break the seam for something that came to light after the start."""
        console.warn(f"The seam at step {self._start} is broken: {fault}.")
        self._seam = None
        self._append(history.event("seam", self.number, self._start, seam="broken", detail=fault, repeated=0))

    def expect(self, total: int) -> None:
        """Give the run's length, if it was not known at the start."""
        self._append(history.event("plan", self.number, self._start, total_steps=total))
        if self.log.progress:
            self.log.progress.total = total

    def _seam_events(self) -> list[dict[str, Any]]:
        if not self._seam:
            return []
        found = self._seam.seam()
        details = {"seam": found.verdict, "detail": found.detail, "repeated": found.repeated}
        return [history.event("seam", self.number, self._start, **details)]

    def _on_row(self, row: Row) -> None:
        if len(sys.modules) != self._modules and self._folder.is_ours() and self._code != self._record_code():
            self.note("code", row["step"], code=self._code)  # something of the user's was imported late
        if not self._seam:
            return
        self._seam.compare(row)
        if self._seam.settled:
            self.conclude_seam()
        elif not self._seam_noted and self._seam.seam().verdict != "broken":
            self._seam_noted = True
            self._append(*self._seam_events())

    def conclude_seam(self, record: bool = True) -> None:
        if not self._seam:
            return
        if record:
            self._append(*self._seam_events())
        found, self._seam = self._seam.seam(), None
        line = f"Resumed at step {self._start} on {self._device}"
        if found.verdict == "broken":
            console.warn(f"{line}, and the seam is broken: {found.detail}.")
        else:
            console.say(f"{line}: {found.detail}")
        dashboard.show_seams(self.log.board, self._folder)

    def end_epoch(self, epoch: int) -> None:
        self._folder.require_ours()
        self.log.end_epoch(epoch)

    def amend(self, step: int, values: dict[str, Any]) -> None:
        self._folder.require_ours()
        self.log.amend(step, values)

    def flush(self) -> None:
        self._folder.require_ours()
        self.log.flush()

    def wind_up(self) -> None:
        """End what is shown of the training."""
        self.conclude_seam()
        if self.log.progress:
            self.log.progress.close()

    def end(self, ending: Ending, step: int, best: dict[str, Any] | None) -> None:
        if not self._folder.is_ours():
            self.log.abandon()
            return
        if not ending.fault:  # a lost device cannot be asked for its last losses
            with contextlib.suppress(RunError, RuntimeError):
                self.log.flush()
        self.conclude_seam()
        details: dict[str, Any] = {"state": ending.state, "cause": ending.cause, "best": best}
        details.update({"non_finite": ending.non_finite} if ending.non_finite else {})
        details["curve"] = {"since": self._since, "digest": self.log.whole_digest()}
        self._append(history.event("end", self.number, step, **details))
        dashboard.show_seams(self.log.board, self._folder)
        self.log.close(ending.state == "finished")


def _look_over(folder: RunFolder, resumed: Manifest, before: Sequence[AttemptRecord], number: int) -> None:
    """Name the files that do not go with the checkpoint. None of them stops the resume."""
    for path in frozen.repair(folder.checkpoints, resumed):
        console.warn(f"{path} was damaged or missing, and is made anew from the files beside it.")
    if fault := recipe.fault_in_config(folder, resumed):
        if folder.config.is_file():
            folder.set_aside.mkdir(exist_ok=True)
            shutil.copy(folder.config, folder.set_aside / f"config-attempt-{number}.yaml")
        console.warn(
            f"{fault}. The run goes on with its checkpoint's recipe, and the file is written anew. "
            "To change a recipe, start a new run with fork=."
        )
    if resumed.notes.run and (before or folder.metrics.exists()) and resumed.notes.run not in (a.run for a in before):
        console.warn(
            f"{folder.attempts} lacks the attempt that saved step {resumed.step}. It is missing, or not this run's."
        )


def _close_abandoned(folder: RunFolder) -> list[AttemptRecord]:
    """Record the end of an attempt that was killed along with everything that could have. Gives the history."""
    attempts = folder.history()
    if attempts and attempts[-1].state is None:
        last = attempts[-1] = history.abandoned(attempts[-1], folder.metrics)
        details = {"time": last.end_time, "state": last.state, "cause": last.cause}
        history.append(folder.attempts, history.event("end", last.number, last.end_step or 0, **details))
    return attempts


def _crashes(attempts: Sequence[AttemptRecord]) -> Crashes:
    seconds = sum(history.seconds_between(one.started, one.end_time) for one in attempts if one.end_time)
    return Crashes(sum(one.state == "crashed" for one in attempts), max(0.0, seconds))


def _half_way(attempts: Sequence[AttemptRecord], step: int) -> int | None:
    """A step to save at, if an attempt from this same checkpoint died before it made another."""
    for one in reversed(attempts):
        if one.start_step != step or one.state != "crashed":
            break
        if one.end_step and one.end_step > step:
            return step + max(1, (one.end_step - step) // 2)
    return None


def _seam_check(
    folder: RunFolder,
    attempts: Sequence[AttemptRecord],
    step: int,
    numerics: Mapping[str, Any],
    faults: Sequence[str],
) -> seam.SeamCheck:
    """For an attempt that has rolled the curve back to `step`."""
    before = rows.last_rows(folder.metrics, seam.WINDOW)
    if attempts and step > attempts[0].start_step and (not before or before[-1]["step"] != step):
        console.warn(f"{folder.metrics} lacks the row of step {step}, so the curve will have a gap.")
    earlier = rows.rolled_back(folder.set_aside, step)
    # An attempt in between passes its numerics on through the checkpoints that it wrote.
    oldest = min((row.get("attempt", 0) for row in earlier.values()), default=math.inf)
    involved = [numerics, *(one.numerics for one in attempts if one.number >= oldest)]
    exact = all(one.get("trainer.deterministic") and not provenance.changes(one, numerics) for one in involved)
    splits = {(one.get("ranks"), one.get("trainer.micro_batches")) for one in involved}
    return seam.SeamCheck(before, earlier, exact, faults, regrouped=len(splits) > 1)
