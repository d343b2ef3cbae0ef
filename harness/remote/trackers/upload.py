"""Sending a run's curve to a tracker. It runs in an uploader's process."""

import importlib
from collections.abc import Iterator
from typing import Any

from harness.checkpoint import store
from harness.config import schema
from harness.config.settings import class_of, flatten, is_own_loop
from harness.metrics import rows
from harness.record import mirror_progress, recipe
from harness.record.folder import RunFolder
from harness.runtime import files

ROWS_AT_ONCE = 2000
_CLASSES = {"mlflow": "MlflowRun", "wandb": "WandbRun"}


class TrackerUpload:
    """A tracker cannot take a row back, so it gets only those that no resume will roll back."""

    def __init__(self, kind: str, place: str, folder: RunFolder, is_mirrored: bool) -> None:
        self._kind, self._place, self._folder, self._is_mirrored = kind, place, folder, is_mirrored
        self._tracker: Any = None
        self._covered: int | None = None  # the checkpoint whose rows are all sent
        self._offset = 0  # in metrics.jsonl, of the first row that may be unsent

    def note(self, problem: str) -> None:
        """After a failure, the server is asked again how far it has got."""
        if self._kind == "mlflow":
            self._tracker, self._offset = None, 0

    def send(self, final: bool) -> bool:
        """One round. Gives whether there is more to send."""
        steps, sent = store.steps(self._folder.checkpoints), mirror_progress.read(self._folder)
        saved = (sent or {}).get("step") if self._is_mirrored else max(steps, default=None)
        if saved is None or (saved == self._covered and not final):
            return False
        last, settings = self._folder.history()[-1], recipe.settings_of(self._folder)
        self._tracker = self._tracker or self._connect(settings)
        # A script may yet add to the row of a checkpoint's own step.
        whole = final and (last.state == "finished" or not is_own_loop(settings))
        if unsent := list(self._unsent(saved if whole else saved - 1)):
            self._tracker.send([(step, values) for step, values, _ in unsent])
            self._offset = unsent[-1][2]
        elif final:
            self._tracker.set_state(last.state or "crashed")
        self._covered = None if unsent else saved
        return bool(unsent)

    def _connect(self, settings: dict[str, Any]) -> Any:
        run, folder = self._folder.identity(), self._folder.path.absolute()
        config = {key: value for key, value in flatten(settings).items() if class_of(key) != schema.OPERATIONS}
        config = {key.removesuffix("._kind_").removeprefix("recipe."): value for key, value in config.items()}
        kind = getattr(importlib.import_module(f"harness.remote.trackers.{self._kind}_run"), _CLASSES[self._kind])
        return kind(self._place, run, str(settings.get("name") or folder.name), folder, config)

    def _unsent(self, last: int) -> Iterator[tuple[int, dict[str, float], int]]:
        """Each row's step, its values, and the offset after it."""
        count = 0
        with open(self._folder.metrics, "rb") as file:
            offset = file.seek(self._offset)
            for line in file:
                offset, row = offset + len(line), files.parse_record(line)
                if not (row and rows.is_row(row)) or row["step"] <= self._tracker.step:
                    continue
                if row["step"] > last or (count := count + 1) > ROWS_AT_ONCE:
                    return
                values = {key: value for key, value in row.items() if "/" in key or key == "epoch"}
                yield row["step"], {key: value for key, value in values.items() if value is not None}, offset
