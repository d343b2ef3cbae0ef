"""What TensorBoard shows of a run besides its rows: the config, the seams and the hyperparameters."""

import itertools
import time

from harness.config import schema, yaml_files
from harness.config.settings import Settings, class_of, flatten, show
from harness.metrics import rows, tensorboard
from harness.record import history
from harness.record.folder import RunFolder
from harness.runtime import console


def open_board(folder: RunFolder, settings: Settings, step: int) -> tensorboard.Board:
    # Earlier attempts may have run without TensorBoard, or its files may have been left behind.
    unseen = itertools.takewhile(lambda one: not one.tensorboard, reversed(folder.history()))
    seen = min([step, *(one.start_step for one in unseen)])
    seen = seen if tensorboard.has_events(folder.tensorboard) else 0
    board = tensorboard.Board(folder.tensorboard, seen + 1 if seen else 0)
    if seen < step:
        now = time.time()
        board.rows((now, row) for row in rows.read(folder.metrics) if row and row["step"] > seen)
    board.text("config", yaml_files.dump(settings).splitlines())
    board.hparams(_hyperparameters(settings), console.plain(f"{folder.path.parent.name}/{folder.path.name}"))
    return board


def show_seams(board: tensorboard.Board | None, folder: RunFolder) -> None:
    if board:
        board.text("seams", [history.summary(one) for one in folder.history()])


def _hyperparameters(settings: Settings) -> dict[str, bool | int | float | str]:
    chosen = {key: value for key, value in flatten(settings).items() if class_of(key) != schema.OPERATIONS}
    chosen.update(settings.get("run", {}).get("sweep") or {})
    return {
        key.removesuffix("._kind_"): value if isinstance(value, bool | int | float | str) else show(value)
        for key, value in chosen.items()
        if value not in (None, [], {})
    }
