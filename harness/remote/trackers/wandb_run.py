"""A run's counterpart in Weights & Biases."""

import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any


class WandbRun:
    """Online, the server says which step it has got to.

    Offline nothing can, and a kill loses rows that were buffered. So each command writes the whole curve anew.
    """

    def __init__(self, project: str, run: str, experiment: str, folder: Path, config: Mapping[str, Any]) -> None:
        import wandb

        # What it would observe is this process, and not the training. Its monitor also asks a cloud's metadata address.
        quiet = {"x_disable_stats": True, "x_disable_meta": True, "x_disable_machine_info": True, "disable_git": True}
        settings = wandb.Settings(console="off", silent=True, save_code=False, init_timeout=30, **quiet)  # type: ignore[arg-type]
        home = Path(os.environ.get("WANDB_DIR") or folder)
        offline = wandb.setup(settings).settings.mode in ("offline", "dryrun")
        for earlier in (home / "wandb").glob(f"offline-run-*-{run}") if offline else ():
            shutil.rmtree(earlier)
        entity, _, project = project.rpartition("/")
        place = {"entity": entity or None, "project": project, "group": experiment, "name": folder.name, "dir": home}
        self._run = wandb.init(id=run, resume=None if offline else "allow", settings=settings, **place)  # type: ignore[arg-type]
        self._run.config.update(dict(config), allow_val_change=True)
        self.step = max(0, self._run.step - 1)

    def send(self, rows: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        for step, values in rows:
            self._run.log(dict(values), step=step, commit=True)
            self.step = step

    def set_state(self, state: str | None) -> None:
        if state:
            self._run.finish(exit_code=int(state not in ("finished", "stopped")))
