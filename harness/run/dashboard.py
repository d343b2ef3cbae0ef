"""What TensorBoard shows of a run besides its rows: the config, the seams and the hyperparameters."""

import itertools
import time

from harness.config import schema, yaml_files
from harness.config.settings import Settings, class_of, flatten, show
from harness.metrics import rows as metrics
from harness.metrics import tensorboard
from harness.run import history
from harness.run.options import RunOptions


class Dashboard:
    def __init__(self, options: RunOptions, step: int) -> None:
        self._folder = folder = options.folder
        # Earlier attempts may have run without TensorBoard, or its files may have been left behind.
        unseen = itertools.takewhile(lambda one: not one.tensorboard, reversed(folder.history()))
        seen = min([step, *(one.start_step for one in unseen)])
        seen = seen if tensorboard.has_events(folder.tensorboard) else 0
        self.board = tensorboard.Board(folder.tensorboard, seen + 1 if seen else 0)
        if seen < step:
            now, rows = time.time(), metrics.read(folder.metrics)
            self.board.rows((now, row) for row in rows if row and row["step"] > seen)
        self.board.text("config", yaml_files.dump(options.settings).splitlines())
        self.board.hparams(_hyperparameters(options.settings), f"{folder.path.parent.name}/{folder.path.name}")

    def show_seams(self) -> None:
        self.board.text("seams", [history.summary(one) for one in self._folder.history()])


def _hyperparameters(settings: Settings) -> dict[str, bool | int | float | str]:
    chosen = {key: value for key, value in flatten(settings).items() if class_of(key) != schema.OPERATIONS}
    chosen.update(settings.get("run", {}).get("sweep") or {})
    return {
        key.removesuffix("._kind_"): value if isinstance(value, bool | int | float | str) else show(value)
        for key, value in chosen.items()
        if value not in (None, [], {})
    }
