"""This module opens a run's folder for writing. The trainer and a user's script both do that here."""

import contextlib
from collections.abc import Callable, Iterator

from harness.config.schema import CheckpointConfig, LogConfig
from harness.config.settings import Settings
from harness.record.folder import RunFolder
from harness.remote import uploads
from harness.runtime.errors import InputError
from harness.runtime.heartbeat import Heartbeat


@contextlib.contextmanager
def open_for_writing(
    folder: RunFolder,
    settings: Settings,
    *,
    mirror: str | None,
    log: LogConfig,
    checkpoint: CheckpointConfig,
    heartbeat: Heartbeat,
    check: Callable[[], object] = lambda: None,
    leave_shards: bool = False,
) -> Iterator[None]:
    """Make this process the run's one writer: lock the folder, start the uploads, and create the run if it is new.

    `settings` become the config.yaml of a new run. `check` is called under the lock, before the mirror is touched,
    and raises to refuse the folder. On leaving, what the mirror and the trackers still lack is sent to them.
    `leave_shards` is for ranks that share no file system, and fetch their own shards.
    """
    with folder.locked():
        check()
        with uploads.running(folder, mirror, log, checkpoint, heartbeat, leave_shards):
            if not folder.is_run():  # asked only now, since the run may just have been fetched from its mirror
                _create(folder, settings)
            yield


def _create(folder: RunFolder, settings: Settings) -> None:
    try:
        folder.create(settings)
    except OSError as problem:
        raise InputError(f"Cannot write to {folder}: {problem}. Choose a folder with room.") from None
