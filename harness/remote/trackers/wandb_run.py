"""This module keeps a run's counterpart in Weights & Biases."""

import contextlib
import html
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.metrics.media_index import Entry
from harness.record.folder import RunFolder
from harness.runtime import console


class WandbRun:
    """This is a connection to the W&B run that has the harness run's id. `step` is the last step that W&B has.

    Online, the server says which step that is. Offline nothing can, and a kill loses the rows that were buffered.
    So offline, each connection writes the whole curve anew.
    """

    def __init__(self, project: str, run_id: str, experiment: str, folder: Path, config: Mapping[str, Any]) -> None:
        """Open the W&B run, or create it. `project` may be given as "entity/project"."""
        import wandb

        _end_service()  # an earlier connection's may have died
        settings = wandb.Settings(
            console="off",
            silent=True,
            save_code=False,
            init_timeout=30,
            # W&B would observe this process, and not the training. Its monitor also asks a cloud's metadata address.
            x_disable_stats=True,
            x_disable_meta=True,
            x_disable_machine_info=True,
            disable_git=True,
        )
        home = Path(os.environ.get("WANDB_DIR") or folder)
        offline = wandb.setup(settings).settings.mode in ("offline", "dryrun")
        if offline:
            for earlier in (home / "wandb").glob(f"offline-run-*-{run_id}"):
                shutil.rmtree(earlier)
        entity, _, project = project.rpartition("/")
        self._run = wandb.init(
            id=run_id,
            resume=None if offline else "allow",
            settings=settings,
            entity=entity or None,
            project=project,
            group=experiment,
            name=folder.name,
            dir=home,
        )
        self._run.config.update(dict(config), allow_val_change=True)
        self._pictures = RunFolder(folder).media
        self.step = max(0, self._run.step - 1)

    def skip(self, values: Mapping[str, float]) -> None:
        """Do nothing: W&B takes every name as it is, so rows that were sent earlier do not matter."""

    def send(self, rows: Sequence[tuple[int, Mapping[str, float]]], media: Mapping[int, Sequence[Entry]]) -> None:
        for step, values in rows:
            row: dict[str, Any] = dict(values)
            for entry in media.get(step, ()):
                # W&B makes a file's path from the name. An underscore also keeps it apart from a number of that name.
                name = re.sub(r'[<>:"\\|?*\x00-\x1f]|^/|\.(?=\.)', "_", entry.name)
                while name in row:
                    name += "_"
                row[name] = self._as_wandb_type(entry)
            self._run.log(row, step=step, commit=True)
            self.step = step

    def _as_wandb_type(self, entry: Entry) -> Any:
        """Return an entry as W&B's Image, Histogram or Html. It has no type for plain text, so text is escaped."""
        import wandb

        content = entry.content
        if entry.kind == "image":
            return wandb.Image(str(self._pictures / content["file"]))
        if entry.kind == "histogram":
            return wandb.Histogram(np_histogram=(content["counts"], content["edges"]))
        text = html.escape(console.plain(content["text"]))
        return wandb.Html(f'<meta charset="utf-8"><pre style="white-space: pre-wrap">{text}</pre>', inject=False)

    def finish(self, state: str) -> None:
        self._run.finish(exit_code=0 if state in ("finished", "stopped") else 1)
        _end_service()


def _end_service() -> None:
    """Let go of wandb-core, W&B's own process, so that the next connection starts a new one.

    Slurm and systemd send SIGTERM to every process of a job, and wandb-core dies of it although it was told to ignore
    it. W&B then raises at each call, and once more when Python exits, unless it has been torn down.
    """
    import wandb

    with contextlib.suppress(Exception, SystemExit):  # it exits with the status of a service that failed
        wandb.teardown()
