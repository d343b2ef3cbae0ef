"""These functions fill TensorBoard's pages besides the scalars: the config, the attempts and the hyperparameters."""

import itertools
import time

from harness.config import schema, yaml_files
from harness.config.settings import Settings, class_of, flatten, show
from harness.metrics import rows, tensorboard
from harness.record import history
from harness.record.folder import RunFolder
from harness.runtime import console


def open_board(folder: RunFolder, settings: Settings, step: int) -> tensorboard.Board:
    """Start this attempt's event file, and write into it any rows up to `step` that TensorBoard lacks."""
    shown_up_to = 0
    if tensorboard.has_events(folder.tensorboard):
        without_board = itertools.takewhile(lambda attempt: not attempt.tensorboard, reversed(folder.history()))
        shown_up_to = min([step, *(attempt.start_step for attempt in without_board)])
    board = tensorboard.Board(folder.tensorboard, shown_up_to + 1 if shown_up_to else 0)
    if shown_up_to < step:
        now = time.time()
        board.rows((now, row) for row in rows.read(folder.metrics) if row and row["step"] > shown_up_to)
    board.text("config", yaml_files.dump(settings).splitlines())
    board.hparams(_hyperparameters(settings), console.plain(f"{folder.path.parent.name}/{folder.path.name}"))
    return board


def show_attempts(board: tensorboard.Board | None, folder: RunFolder) -> None:
    """Write a line for each attempt, with its seam, to the Text page."""
    if board:
        board.text("seams", [history.summary(attempt) for attempt in folder.history()])


def _hyperparameters(settings: Settings) -> dict[str, bool | int | float | str]:
    """Return the settings that can change a result, and those that a sweep varied, as the HParams page takes them."""
    chosen = {key: value for key, value in flatten(settings).items() if class_of(key) != schema.OPERATIONS}
    chosen.update(settings.get("run", {}).get("sweep") or {})
    return {
        key.removesuffix("._kind_"): value if isinstance(value, bool | int | float | str) else show(value)
        for key, value in chosen.items()
        if value not in (None, [], {})
    }
