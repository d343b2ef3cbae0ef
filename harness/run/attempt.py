"""`Attempt` is rank 0's record of one process's work on a run: its start, its rows, its seam and its end."""

import contextlib
import platform
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from harness.checkpoint.manifest import Manifest
from harness.checkpoint.notes import Notes
from harness.config import yaml_files
from harness.data.batches import Cursor
from harness.data.order import Position
from harness.metrics import keys, rows
from harness.metrics.epochs import Epochs
from harness.metrics.log import MetricsLog
from harness.metrics.progress import Progress
from harness.metrics.rows import Row
from harness.record import code_record, comparison, history
from harness.record.ending import Ending
from harness.record.history import AttemptRecord
from harness.run import overlap, provenance, takeover, tensorboard_pages
from harness.run.options import RunOptions, rank_layout
from harness.run.overlap import Outcome, Overlap
from harness.runtime import console
from harness.runtime.errors import RunError
from harness.runtime.hardware import devices
from harness.runtime.version import __version__

if TYPE_CHECKING:
    from harness.metrics.media import Media
    from harness.metrics.media_log import MediaLog


class Attempt:
    """An Attempt writes attempts.jsonl and the curve, and judges the seam with the attempt before it."""

    def __init__(
        self,
        options: RunOptions,
        device: torch.device,
        start: Position,
        total: int | None,
        resumed: Manifest | None,
        faults: Sequence[str],
    ) -> None:
        """Roll the curve back to `start`, and record the start. `faults` are what is wrong with the restore."""
        folder = options.folder
        self._folder = folder
        self._start = start.step
        self._device = device
        self._unwritten: list[dict[str, Any]] = []  # events that a full disk has refused
        self._code: str | None = None
        self._recorded_stop = False

        earlier = takeover.close_abandoned(folder)
        notes = resumed.notes if resumed else Notes()
        self.number = max([attempt.number for attempt in earlier] + [resumed.attempt if resumed else 0]) + 1
        self._run_id = notes.run or next((attempt.run for attempt in earlier if attempt.run), uuid.uuid4().hex)
        self._digest_since = notes.curve["since"] if notes.curve else start.step
        # This is a step to save at, half way to the last crash, so that repeated crashes still advance the run.
        self.half_way = takeover.half_way_step(earlier, start.step)
        self.crashes = takeover.recent_crashes(earlier)
        if resumed:
            takeover.name_damaged_files(folder, resumed, earlier, self.number)
        numerics, changed = _numerics(options, device, earlier)

        rows.roll_back(folder.metrics, start.step, folder.set_aside, self.number)
        self._media = self._open_media() if folder.media_index.exists() or folder.media.exists() else None
        self._seam = None
        if earlier or faults:
            self._seam = takeover.seam_check(folder, earlier, start.step, resumed, numerics, faults, total)
        self._seam_noted = False
        self.step_to_compare = self._seam.step_of_outcome if self._seam else None
        self.log = MetricsLog(
            folder.metrics,
            device,
            Epochs(folder.epochs, start.epoch, notes.epoch, folder.metrics),
            tensorboard_pages.open_board(folder, options.settings, start.step) if options.log.tensorboard else None,
            Progress(start.step, total, options.host.is_users) if options.log.progress else None,
            self._on_row,
            digest=notes.curve["digest"] if notes.curve and start.step > self._digest_since else None,
            whole_digest=takeover.digest_if_row_is_damaged(folder, resumed, earlier) if resumed else None,
            data_remedy=options.host.data_remedy,
        )

        details = {"numerics": numerics, "changed": changed, "total_steps": total, **self._origin(options)}
        # The verdict so far is on record from the start, since this attempt may be killed too.
        self._append(history.event("start", self.number, start.step, **details), *self._seam_events())
        # config.yaml comes second: with a greater length and no new attempt, the run would pass for finished at that.
        try:
            yaml_files.write(folder.config, options.settings)
        except OSError as problem:
            console.warn(f"Could not update {folder.config}: {problem}")
        if self._seam and self._seam.settled:
            self._conclude_seam(record=False)

    def _origin(self, options: RunOptions) -> dict[str, Any]:
        """Return the part of the start event that says where, how and with which code this attempt runs."""
        return {
            "device": str(self._device),
            "tensorboard": options.log.tensorboard,
            "hardware": devices.hardware(self._device),
            "harness": __version__,
            "python": platform.python_version(),
            "run": self._run_id,
            **provenance.git(),
            **provenance.command(),
            "ranks": options.ranks.size,
            "code": self._record_code(),
            **({"script": options.host.command} if options.host.is_users else {}),
        }

    def _append(self, *events: dict[str, Any]) -> None:
        self._unwritten += events
        if self._unwritten and self._folder.is_ours() and history.append(self._folder.attempts, *self._unwritten):
            self._unwritten = []

    def _note(self, kind: str, step: int, **details: Any) -> None:
        self._append(history.event(kind, self.number, step, **details))

    def _record_code(self) -> str | None:
        """Copy the user's imported source into the run's folder, and return the name of its index."""
        self._module_count = len(sys.modules)
        try:
            self._code = code_record.write(self._folder)
        except OSError as problem:
            console.warn(f"Could not record the code in {self._folder.code}: {problem}")
        return self._code

    # The curve

    def add_row(
        self, row: Row, cursor: Cursor, evaluation: dict[str, float], last: bool, outcome: Outcome | None
    ) -> None:
        """Log a step. `outcome` is given for the step that repeats the end of an overlap."""
        if outcome and self._seam:
            self._seam.repeated_outcome = outcome
        self.log.add(row, cursor.samples, evaluation, last, cursor.waited)

    def _on_row(self, row: Row) -> None:
        """Compare a row, whose values have now come off the device, with what the step gave the first time."""
        if len(sys.modules) != self._module_count and self._folder.is_ours() and self._code != self._record_code():
            self._note("code", row["step"], code=self._code)  # something of the user's was imported late
        if not self._seam:
            return
        self._seam.compare(row)
        if self._seam.settled:
            self._conclude_seam()
        elif not self._seam_noted and self._seam.seam().verdict != "broken":
            self._seam_noted = True
            self._append(*self._seam_events())

    def expect(self, total: int) -> None:
        """Record the run's length, which was not known at the start."""
        self._note("plan", self._start, total_steps=total)
        if self.log.progress:
            self.log.progress.total = total

    def end_epoch(self, epoch: int) -> None:
        """Write the epoch's line of epochs.csv."""
        self._folder.require_ours()
        self.log.end_epoch(epoch)

    def amend(self, step: int, values: dict[str, Any]) -> None:
        """Add values to the last row."""
        self._folder.require_ours()
        self.log.amend(step, values)

    def flush(self) -> None:
        """Write every row that is still waiting."""
        self._folder.require_ours()
        self.log.flush()
        if self._media:
            self._media.flush()

    def add_media(self, step: int, media: Mapping[str, "Media"]) -> None:
        """Log pictures, texts and histograms for the step that has ended."""
        self._folder.require_ours()
        self._media = self._media or self._open_media()
        has_replaced = self._media.add(step, media, self.log.board)
        if has_replaced and self.log.board:
            self.log.flush()
            tensorboard_pages.show_step_anew(self.log.board, self._folder, step)

    def _open_media(self) -> "MediaLog":
        """Roll the media back to the attempt's start, and return their log."""
        from harness.metrics.media_log import MediaLog  # which a run without media never imports

        folder = self._folder
        return MediaLog(folder.media_index, folder.media, folder.set_aside, self.number, self._start)

    def note_passing_fault(self, step: int) -> None:
        """Record that the NaN which the attempt before met at this step has not come back."""
        self._note("passing fault", step)
        console.warn(
            f"What was not finite at step {step} has not come back, so it is recorded as a passing fault, "
            "and training goes on. If there are more, suspect the hardware."
        )

    # Checkpoints

    def bind(self, notes: Notes) -> None:
        """Put into a checkpoint's notes what ties it to this run's history and curve."""
        self._append()
        notes.run = self._run_id
        notes.curve = {"since": self._digest_since, "digest": self.log.digest, "with_own_row": self.log.whole_digest()}
        notes.media = self._media.count if self._media else 0
        notes.epoch = dict(self.log.epochs.totals)
        notes.loss = self.log.last.get(keys.LOSS)

    def before_commit(self) -> Callable[[], None]:
        """Return the callback that the writer's thread runs just before it commits a checkpoint.

        It checks that the folder is still ours, and makes the rows durable.
        """
        make_rows_durable = self.log.durability()
        make_media_durable = self._media.durability() if self._media else None

        def check() -> None:
            self._folder.require_ours()
            make_rows_durable()
            if make_media_durable:
                make_media_durable()

        return check

    # The seam

    def mark_seam_broken(self, fault: str) -> None:
        """Break the seam for a fault that came to light after the start."""
        console.warn(f"The seam at step {self._start} is broken: {fault}.")
        self._seam = None
        self._note("seam", self._start, seam="broken", detail=fault, repeated=0)

    def _seam_events(self) -> list[dict[str, Any]]:
        if not self._seam:
            return []
        seam = self._seam.seam()
        details = {"seam": seam.verdict, "detail": seam.detail, "repeated": seam.repeated}
        return [history.event("seam", self.number, self._start, **details)]

    def _conclude_seam(self, record: bool = True) -> None:
        """Give the verdict on what has been compared so far, and compare no more."""
        if not self._seam:
            return
        if record:
            self._append(*self._seam_events())
        seam = self._seam.seam()
        self._seam = None
        line = f"Resumed at step {self._start} on {self._device}"
        if seam.verdict == "broken":
            console.warn(f"{line}, and the seam is broken: {seam.detail}.")
        else:
            console.say(f"{line}: {seam.detail}")
        tensorboard_pages.show_attempts(self.log.board, self._folder)

    # The end

    def wind_up(self) -> None:
        """Conclude the seam and take the progress bar down, since no more rows will come."""
        self._conclude_seam()
        if self.log.progress:
            self.log.progress.close()

    def record_end(self, ending: Ending, step: int, best: dict[str, Any] | None) -> None:
        """Record how the attempt ended, with a digest of the whole curve."""
        details: dict[str, Any] = {"state": ending.state, "cause": ending.cause, "best": best}
        if ending.non_finite:
            details["non_finite"] = ending.non_finite
        details["curve"] = {"since": self._digest_since, "digest": self.log.whole_digest()}
        self._note("end", step, **details)
        self._recorded_stop = ending.state == "stopped"

    def record_overlap(self, extra: Overlap, outcome: Outcome) -> None:
        """Record what the steps past a clean stop gave, for the next attempt to compare with."""
        self._note(overlap.EVENT, extra.saved.step, rows=extra.rows, batches=outcome.batches, state=outcome.state)

    def close(self, ending: Ending, step: int, best: dict[str, Any] | None) -> None:
        """Write what is left, record the end unless a stop has done that, and close the files."""
        if not self._folder.is_ours():
            self.log.abandon()
            return
        if not ending.fault:  # a lost device cannot be asked for its last losses
            with contextlib.suppress(RunError, RuntimeError):
                self.log.flush()
        self._conclude_seam()
        if not (self._recorded_stop and ending.state == "stopped"):
            self.record_end(ending, step, best)
        tensorboard_pages.show_attempts(self.log.board, self._folder)
        self.log.close(ending.state == "finished")


def _numerics(
    options: RunOptions, device: torch.device, earlier: Sequence[AttemptRecord]
) -> tuple[dict[str, Any], list[str]]:
    """Return this attempt's numerics, and how they differ from the last attempt's. Any difference is announced."""
    numerics = {**provenance.numerics(device), **options.numerics.recorded}
    if numerics.get("strategy") != "virtual":  # virtual ranks add up their gradients in an order of their own
        numerics |= rank_layout(options.ranks, device)
    if not earlier:
        return numerics, []
    if earlier[-1].code:
        numerics |= code_record.source_hashes(options.folder, earlier[-1], numerics)
    changed = comparison.numerics_changes(earlier[-1].numerics, numerics)
    if changed:
        console.say(f"Numerics changed, so the bits may differ from here on: {'; '.join(changed)}")
    return numerics, changed
