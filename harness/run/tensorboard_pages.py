"""These functions fill TensorBoard's pages besides the scalars: the config, the attempts and the hyperparameters."""

import itertools
import time

from harness.config import schema, yaml_files
from harness.config.settings import Settings, class_of, flatten, is_own_loop, show
from harness.metrics import rows, tensorboard
from harness.record import history
from harness.record.folder import RunFolder
from harness.runtime import console


def open_board(folder: RunFolder, settings: Settings, step: int) -> tensorboard.Board:
    """Start this attempt's event file, and write into it any rows and media up to `step` that TensorBoard lacks."""
    shown_up_to = 0
    if tensorboard.has_events(folder.tensorboard):
        without_board = itertools.takewhile(lambda attempt: not attempt.tensorboard, reversed(folder.history()))
        shown_up_to = min([step, *(attempt.start_step for attempt in without_board)])
    board = tensorboard.Board(folder.tensorboard, shown_up_to + 1 if shown_up_to else 0)
    if shown_up_to < step:
        now = time.time()
        board.rows((now, row) for row in rows.read(folder.metrics) if row and row["step"] > shown_up_to)
    if folder.media_index.exists():
        if shown_up_to < step:
            _show_media(board, folder, after=shown_up_to)
        elif step and is_own_loop(settings) and any(attempt.state == "crashed" for attempt in folder.history()[-1:]):
            show_step_anew(board, folder, step)  # a script can log for a step after its checkpoint, up to the kill
    board.text("config", yaml_files.dump(settings).splitlines())
    board.hparams(_hyperparameters(settings), console.plain(f"{folder.path.parent.name}/{folder.path.name}"))
    return board


def show_step_anew(board: tensorboard.Board, folder: RunFolder, step: int) -> None:
    """Replace what TensorBoard has for the run's last step by that step's row and media."""
    board.drop_from(step)
    board.rows((time.time(), row) for row in rows.last_rows(folder.metrics, 1) if row["step"] == step)
    _show_media(board, folder, after=step - 1)


def _show_media(board: tensorboard.Board, folder: RunFolder, after: int) -> None:
    """Write the media of the steps after `after` into the event file. A damaged picture is left out."""
    from harness.metrics import media_index

    _, entries = media_index.tail(folder.media_index, after)
    for entry in entries:
        png = media_index.picture(folder.media, entry) if entry.kind == "image" else b""
        if png is not None:
            board.media(entry, png)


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
