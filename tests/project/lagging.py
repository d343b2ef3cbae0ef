"""Plants for a file system on which one host sees another's files late, or never."""

import os
import time
from pathlib import Path

from harness.run import hosts


def wait_briefly():
    """Spare hosts that really are separate the wait for a file that will never show."""
    hosts.LAG_SECONDS = 0.1


def hide_marks(seconds):
    """Hide rank 0's mark from the other ranks, until they list its folder after looking for so long."""
    exists, listdir = Path.exists, os.listdir
    looks, listings = [], [0.0]

    def exists_late(path, **options):
        if os.environ["RANK"] != "0" and path.name.startswith(".harness-"):
            looks.append(time.monotonic())
            return listings[-1] > looks[0] + seconds and exists(path, **options)
        return exists(path, **options)

    def list_anew(*path):
        listings.append(time.monotonic())
        return listdir(*path)

    Path.exists, os.listdir = exists_late, list_anew
