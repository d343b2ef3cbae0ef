"""This module chooses which rows of a run's curve a tracker gets, and when. It runs in an uploader's process."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from harness.checkpoint import store
from harness.config import schema
from harness.config.settings import class_of, flatten, is_own_loop
from harness.metrics import media_index, rows
from harness.metrics.media_index import Entry
from harness.record import mirror_progress, recipe
from harness.record.folder import RunFolder
from harness.remote.trackers.mlflow_run import MlflowRun
from harness.remote.trackers.wandb_run import WandbRun
from harness.runtime import console, files

ROWS_AT_ONCE = 2000


class Tracker(Protocol):
    """A tracker is a connection to a run's counterpart in MLflow or W&B."""

    step: int  # the last one that the tracker has

    def skip(self, values: Mapping[str, float]) -> None:
        """Take note of a row that the tracker has already."""

    def send(self, rows: Sequence[tuple[int, Mapping[str, float]]], media: Mapping[int, Sequence[Entry]]) -> None:
        """Send the rows, each given as its step and its values, together with the media of those steps."""

    def finish(self, state: str) -> None:
        """Mark the run as ended, with the state of its last attempt."""


_TRACKERS: dict[str, Callable[[str, str, str, Path, Mapping[str, Any]], Tracker]] = {
    "mlflow": MlflowRun,
    "wandb": WandbRun,
}


class TrackerUpload:
    """This upload sends only the rows that no resume will roll back, because a tracker cannot take a row back."""

    def __init__(self, kind: str, place: str, folder: RunFolder, is_mirrored: bool) -> None:
        """`kind` is mlflow or wandb, and `place` is the server's URI or the project."""
        self._kind = kind
        self._place = place
        self._folder = folder
        self._is_mirrored = is_mirrored
        self._tracker: Tracker | None = None
        self._covered: int | None = None  # the step of the checkpoint whose rows are all sent
        self._offset = 0  # in metrics.jsonl, of the first row that may be unsent

    def note(self, problem: str) -> None:
        """Drop the connection after a failure, so that the next round asks the tracker anew how far it has got."""
        self._tracker = None
        self._covered = None
        self._offset = 0

    def send(self, final: bool) -> bool:
        """Send the next rows, and return whether there may be more. `final` says that the run is over."""
        saved_step = self._saved_step()
        if saved_step is None or (saved_step == self._covered and not final):
            return False
        state = self._folder.history()[-1].state
        settings = recipe.settings_of(self._folder)
        tracker = self._tracker = self._tracker or self._connect(settings)
        # A script may yet add to the row of a checkpoint's own step.
        last_row_is_whole = final and (state == "finished" or not is_own_loop(settings))
        unsent = list(self._unsent(tracker, saved_step if last_row_is_whole else saved_step - 1))
        if unsent:
            media = self._media(first_step=unsent[0][0], last_step=unsent[-1][0])
            tracker.send([(step, values) for step, values, _ in unsent], media)
            self._offset = unsent[-1][2]
        elif final:
            tracker.finish(state or "crashed")
        self._covered = None if unsent else saved_step
        return bool(unsent)

    def _media(self, first_step: int, last_step: int) -> dict[int, list[Entry]]:
        """Return the media of these steps, by step. A damaged picture is named and left out."""
        by_step = defaultdict(list)
        _, entries = media_index.tail(self._folder.media_index, after=first_step - 1)
        for entry in entries:
            if entry.step > last_step:
                break
            if entry.kind == "image" and not media_index.picture(self._folder.media, entry):
                console.warn(f"{self._folder.media / entry.content['file']} is damaged or missing, so it is not sent.")
            else:
                by_step[entry.step].append(entry)
        return dict(by_step)

    def _saved_step(self) -> int | None:
        """Return the step that any resume would start from at the earliest: the mirror's, if there is a mirror."""
        if self._is_mirrored:
            return (mirror_progress.read(self._folder) or {}).get("step")
        return max(store.steps(self._folder.checkpoints), default=None)

    def _connect(self, settings: dict[str, Any]) -> Tracker:
        folder = self._folder.path.absolute()
        config = {
            key.removesuffix("._kind_").removeprefix("recipe."): value
            for key, value in flatten(settings).items()
            if class_of(key) != schema.OPERATIONS
        }
        experiment = str(settings.get("name") or folder.name)
        return _TRACKERS[self._kind](self._place, str(self._folder.identity()), experiment, folder, config)

    def _unsent(self, tracker: Tracker, last_step: int) -> Iterator[tuple[int, dict[str, float], int]]:
        """Yield the step, the values and the end offset of each row up to `last_step` that the tracker lacks."""
        count = 0
        with open(self._folder.metrics, "rb") as file:
            offset = file.seek(self._offset)
            for line in file:
                offset += len(line)
                row = files.parse_record(line)
                if not (row and rows.is_row(row)):
                    continue
                if row["step"] <= tracker.step:
                    tracker.skip(_metrics_in(row))
                    continue
                count += 1
                if row["step"] > last_step or count > ROWS_AT_ONCE:
                    return
                yield row["step"], _metrics_in(row), offset


def _metrics_in(row: Mapping[str, Any]) -> dict[str, float]:
    return {key: value for key, value in row.items() if ("/" in key or key == "epoch") and value is not None}
