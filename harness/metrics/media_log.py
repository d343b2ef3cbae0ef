"""`MediaLog` writes an attempt's pictures, texts and histograms to media.jsonl, media/ and TensorBoard."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path

from harness.metrics import media_index
from harness.metrics.media import Image, Media, Text
from harness.metrics.media_index import Entry
from harness.metrics.tensorboard import Board
from harness.runtime import console, files


class MediaLog:
    """This log keeps one entry for each step and name. What is logged again under both replaces the earlier one."""

    def __init__(self, path: Path, folder: Path, set_aside: Path, attempt: int, step: int) -> None:
        """Roll the index at `path` and the pictures in `folder` back to `step`, from which the attempt starts."""
        self._path = path
        self._folder = folder
        self._attempt = attempt
        entries = media_index.roll_back(path, folder, step, set_aside / f"media-{step + 1}-attempt-{attempt}.jsonl")
        self.count = len(entries)  # of the entries so far, for a checkpoint to note
        self._step = step
        self._of_step = {entry.name: entry for entry in entries if entry.step == step}  # these may yet be replaced
        self._unwritten: dict[tuple[int, str], tuple[Entry, bytes]] = {}  # each with its PNG, if it has one
        self._unsynced: set[Path] = set()
        self._problem: OSError | None = None  # why the last write failed, if it did

    def add(self, step: int, media: Mapping[str, Media], board: Board | None) -> bool:
        """Log media for the step that has just ended, and return whether any has replaced an earlier entry."""
        has_replaced = False
        if step != self._step:
            self._step = step
            self._of_step = {}
        for name, item in media.items():
            entry, png = self._entry(step, name, item)
            earlier = self._of_step.get(name)
            if earlier and earlier.content == entry.content:  # a resume has run the code between two steps again
                continue
            if earlier:
                has_replaced = True
            else:
                self.count += 1
            self._of_step[name] = entry
            self._unwritten[step, name] = entry, png
            if board and not earlier:
                board.media(entry, png)
        self.flush()
        return has_replaced

    def _entry(self, step: int, name: str, item: Media) -> tuple[Entry, bytes]:
        """Return an item's line of the index, and for a picture the content of its file."""
        if isinstance(item, Image):
            png = item.png()
            height, width, _ = item.pixels.shape
            content = {"file": media_index.picture_name(step, name, png), "width": width, "height": height}
            return Entry(step, self._attempt, name, "image", content), png
        if isinstance(item, Text):
            return Entry(step, self._attempt, name, "text", {"text": item.text}), b""
        content = {"edges": item.edges, "counts": item.counts, "non_finite": item.non_finite}
        return Entry(step, self._attempt, name, "histogram", content), b""

    def flush(self) -> None:
        """Write what is waiting. If the disk refuses, it waits on in memory, as rows do."""
        if not self._unwritten:
            return
        try:
            self._write()
        except OSError as problem:
            if not self._problem:
                console.warn(f"Could not write media to {self._path.parent}: {problem}. They wait in memory.")
            self._problem = problem
        else:
            self._unwritten = {}
            self._problem = None

    def _write(self) -> None:
        """Write the pictures and then their lines, so that a kill leaves no line without its picture."""
        for entry, png in self._unwritten.values():
            if png:
                self._folder.mkdir(exist_ok=True)
                (self._folder / entry.content["file"]).write_bytes(png)
                self._unsynced.add(self._folder / entry.content["file"])
        files.repair_tail(self._path)
        entries = [entry for entry, _ in self._unwritten.values()]
        offset, written = media_index.tail(self._path, after=entries[0].step - 1)
        replaced = [entry for entry in written if (entry.step, entry.name) in self._unwritten]
        lines = b"".join(entry.line() for entry in entries)
        if replaced:
            kept = b"".join(entry.line() for entry in written if entry not in replaced)
            files.write_whole(self._path, self._path.read_bytes()[:offset] + kept + lines)
            for name in set(media_index.picture_names(replaced)) - set(media_index.picture_names(entries)):
                (self._folder / name).unlink(missing_ok=True)
        else:
            with open(self._path, "ab") as file:
                file.write(lines)
        self._unsynced.add(self._path)

    def durability(self) -> Callable[[], None]:
        """Return a function, for any thread, that syncs the media written so far or raises OSError."""
        problem = self._problem
        paths = list(self._unsynced)

        def sync() -> None:
            if problem:
                raise problem
            for path in (*paths, self._folder):
                with contextlib.suppress(FileNotFoundError):  # a picture was replaced, or there are none
                    files.sync(path)
            self._unsynced.difference_update(path for path in paths if path != self._path)

        return sync
