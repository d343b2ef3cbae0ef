"""This module reads a run that is named by its mirror's URL, through a temporary copy on the local disk."""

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

_HOME_VARIABLE = "HARNESS_FETCHED"  # names the folder in which a command's processes share what they fetch


@dataclass(frozen=True)
class Wanted:
    """`Wanted` says which files of a mirrored run to fetch. The default is enough to say where the run stands."""

    logs: bool = False  # every file that is not in a checkpoint
    code: bool = False
    checkpoints: str | None = None  # newest, best, newest and best, or all
    up_to: int | None = None  # take the newest at or before this step


OUTLINE = Wanted()
FETCHED: dict[str, RunFolder] = {}  # the latest copy of each run, by its URL


def runs_at(url: str, wanted: Wanted = OUTLINE, inside: bool = True) -> list[RunFolder]:
    """Fetch and return a temporary copy of the run at a URL. With `inside`, do so for each run under the URL."""
    url = urls.of_store("The run's URL", url)
    home = _temporary_home()
    run_urls = uploads.ask("fetch", url=url, home=home, wanted=vars(wanted), inside=inside)
    for run_url in run_urls:
        FETCHED[run_url] = RunFolder(place_for(home, run_url, wanted), url=run_url)
    return [FETCHED[run_url] for run_url in run_urls]


def run_at(url: str, wanted: Wanted = OUTLINE) -> RunFolder:
    """Fetch and return a temporary copy of the run at a URL. Raise `InputError` if there is none."""
    if copies := runs_at(url, wanted, inside=False):
        return copies[0]
    if inside := runs_at(url):
        raise InputError(f"{url} is a folder of runs. Name one: {console.some(map(str, inside), 3)}")
    raise InputError(f"There is no run at {url}. Correct the URL.")


def place_for(home: str, url: str, wanted: Wanted) -> Path:
    """Return the path of a run's temporary copy. Each choice of files has its own."""
    return Path(home, xxhash.xxh3_64_hexdigest(f"{url} {wanted}".encode()), "run")


def split(url: str) -> tuple[str, int | None]:
    """Split the URL of a checkpoint into its run's URL and its step. The step of any other URL is None."""
    match = re.fullmatch(r"(.*)/checkpoints/step-(\d+)/?", url)
    return (match[1], int(match[2])) if match else (url, None)


def _temporary_home() -> str:
    """Return the folder for this command's copies, which is removed when the process that made it exits."""
    if not os.path.isdir(os.environ.get(_HOME_VARIABLE, "")):
        os.environ[_HOME_VARIABLE] = tempfile.mkdtemp(prefix="harness-fetched-")
        atexit.register(_remove, os.environ[_HOME_VARIABLE], os.getpid())
    return os.environ[_HOME_VARIABLE]


def _remove(home: str, owner: int) -> None:
    if owner == os.getpid():  # a forked child inherits the exit handler
        shutil.rmtree(home, ignore_errors=True)
