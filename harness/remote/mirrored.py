"""Reading a run that is named by its mirror's URL, and how far a local run's mirror has got."""

import atexit
import os
import re
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

import xxhash

from harness.record.folder import RunFolder
from harness.remote import uploads
from harness.runtime import console, urls
from harness.runtime.errors import InputError

_VARIABLE = "HARNESS_FETCHED"  # a command's processes share what they fetch


@dataclass(frozen=True)
class Wanted:
    """By default, enough to say where the run stands."""

    logs: bool = False
    code: bool = False
    checkpoints: str | None = None  # newest, best, newest and best, or all
    up_to: int | None = None  # the newest at or before this step


OUTLINE = Wanted()
FETCHED: dict[str, RunFolder] = {}  # the latest copy of each run, by its URL


def runs_at(url: str, wanted: Wanted = OUTLINE, inside: bool = True) -> list[RunFolder]:
    """Temporary copies of the run at a URL, or of those under it."""
    if not os.path.isdir(os.environ.get(_VARIABLE, "")):
        os.environ[_VARIABLE] = tempfile.mkdtemp(prefix="harness-fetched-")
        atexit.register(_remove, os.environ[_VARIABLE], os.getpid())
    url, home = urls.of_store("The run's URL", url), os.environ[_VARIABLE]
    found = uploads.ask("fetch", url=url, home=home, wanted=vars(wanted), inside=inside)
    FETCHED.update({one: RunFolder(place_for(home, one, wanted), url=one) for one in found})
    return [FETCHED[one] for one in found]


def _remove(home: str, owner: int) -> None:
    if owner == os.getpid():
        shutil.rmtree(home, ignore_errors=True)


def place_for(home: str, url: str, wanted: Wanted) -> Path:
    return Path(home, xxhash.xxh3_64_hexdigest(f"{url} {wanted}".encode()), "run")


def run_at(url: str, wanted: Wanted = OUTLINE) -> RunFolder:
    if found := runs_at(url, wanted, inside=False):
        return found[0]
    if inside := runs_at(url):
        raise InputError(f"{url} is a folder of runs. Name one: {console.some(map(str, inside), 3)}")
    raise InputError(f"There is no run at {url}. Correct the URL.")


def split(url: str) -> tuple[str, int | None]:
    """A run's URL, and the step if one of its checkpoints is named."""
    match = re.fullmatch(r"(.*)/checkpoints/step-(\d+)/?", url)
    return (match[1], int(match[2])) if match else (url, None)
