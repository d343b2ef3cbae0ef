"""A fault to plant: a command that is slow to get from its look at the mirror to its first step."""

import contextlib
import time
from pathlib import Path

from harness.remote import uploads


def wait_after_the_fetch():
    """Make the file `fetched` once the folder has caught up with the mirror, and wait until that file is removed."""
    running = uploads.running

    @contextlib.contextmanager
    def running_late(*arguments):
        with running(*arguments):
            Path("fetched").touch()
            while Path("fetched").exists():
                time.sleep(0.01)
            yield

    uploads.running = running_late
