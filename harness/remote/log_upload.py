"""This module sends a run's logs to its mirror, in such a way that a damaged log never replaces a good one."""

import contextlib
import io
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from harness.metrics import media_index, rows
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.remote import fetch, lineage, logs
from harness.remote.logs import Standing, Versions
from harness.remote.mirror import LOG_PART_BYTES
from harness.remote.mirror_writer import MirrorWriter
from harness.remote.records import Files
from harness.runtime import files


class LogUpload:
    """A `LogUpload` sends what has been added to each log. `scratch` takes the mirror's versions when they differ."""

    def __init__(self, mirror: MirrorWriter, folder: RunFolder, scratch: RunFolder) -> None:
        self._mirror = mirror
        self._folder = folder
        self._scratch = scratch
        self._last_sent: dict[str, tuple[int, int, list[str]]] = {}  # each log's size, time of change, and parts
        self._shared_step = -1
        self._newest_step = -1

    def is_needed(self) -> bool:
        """Return whether the mirror lacks a sound copy of any log. Lines that were added to train.log do not count."""
        listed = self._mirror.record.files
        for path, name in self._logs():
            if not path.is_file():
                continue
            if name not in listed or not self._mirror.verify(listed[name]):
                return True
            if path != self._folder.log and not self._mirror.equals(path, listed[name]):
                return True
        return False

    def send(self, newest: int, shared_step: int) -> Files:
        """Send the logs as they were at one moment, and return all that the mirror is to list.

        `newest` is the step of the newest checkpoint that goes with them, and `shared_step` that of the newest one
        that the mirror has already.
        """
        self._shared_step = shared_step
        self._newest_step = newest
        listed = self._without_replaced_pictures(self._mirror.record.logs())  # any other that has vanished stays
        for _ in range(3):
            history = lineage.read_or_empty(self._folder.attempts)
            told = _up_to(history, newest)
            listed[self._folder.attempts.name] = self._send(self._folder.attempts.name, io.BytesIO(told), len(told))
            for path, name in self._logs():
                if path != self._folder.attempts and not self._is_picture_after(path, newest):
                    with contextlib.suppress(FileNotFoundError):
                        listed[name] = self._send_file(path, name, newest if told != history else None)
            # A restart rolls the curve back, and shows in the history.
            if lineage.read_or_empty(self._folder.attempts) == history:
                return listed
        with contextlib.suppress(FileNotFoundError):
            listed[self._folder.metrics.name] = self._send_file(self._folder.metrics, self._folder.metrics.name, newest)
        return listed

    def _is_picture_after(self, path: Path, step: int) -> bool:
        """Return whether a file is a picture of a later step. It waits, since a resume may roll it back."""
        return path.parent == self._folder.media and (media_index.step_of_picture(path.name) or 0) > step

    def _without_replaced_pictures(self, listed: Files) -> Files:
        """Return the listing without the pictures for whose step and name the run has logged another since."""
        prefix = f"{self._folder.media.name}/"
        pictures = [path.removeprefix(prefix) for path in listed if path.startswith(prefix)]
        vanished = [name for name in pictures if not (self._folder.media / name).exists()]
        if not vanished:
            return listed
        entries = filter(None, media_index.read(self._folder.media_index))
        replaced = {prefix + name for name in media_index.stale_pictures(vanished, entries)}
        return {path: parts for path, parts in listed.items() if path not in replaced}

    def spare_copy(self, path: Path, listed: Files) -> str:
        """Return the text of a small log as it is listed, to go into the record. A larger one has no second copy."""
        parts = listed.get(path.name, [])
        copy = self._scratch.path / path.name
        if len(parts) != 1 or not self._mirror.download(parts, copy, local=path):
            return ""
        return copy.read_bytes().decode(errors="replace")

    def _logs(self) -> Iterator[tuple[Path, str]]:
        for path in logs.in_folder(self._folder):
            yield path, path.relative_to(self._folder.path).as_posix()

    def _send_file(self, path: Path, name: str, last_step: int | None) -> list[str]:
        """Send a log unless it is unchanged. The curve is sent up to `last_step`, or up to its last whole row."""
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            size = rows.end_of(file, last_step) if path == self._folder.metrics else stat.st_size
            if path == self._folder.media_index:  # as far as the pictures are sent
                size, _ = media_index.tail(path, after=self._newest_step)
            parts = self._mirror.record.files.get(name, [])
            if self._last_sent.get(name) != (size, stat.st_mtime_ns, parts) or not self._mirror.verdict(parts):
                parts = self._send(name, file, size)
                self._last_sent[name] = (size, stat.st_mtime_ns, parts)
        return parts

    def _send(self, name: str, file: BinaryIO, size: int) -> list[str]:
        """Send a log as it is if it has only grown, and otherwise the best that can be made of both versions."""
        parts = self._mirror.record.files.get(name, [])
        if self._mirror.begins_with(file, size, parts) and (file.tell() == size or self._may_grow(name, parts)):
            return self._mirror.upload(file, size, LOG_PART_BYTES)
        download = fetch.Download(self._mirror, self._scratch, local=self._folder)
        is_sound = download.file(name)
        file.seek(0)
        versions = Versions(file.read(size), lineage.read_or_empty(self._scratch.path / name), is_sound)
        download.file(self._folder.attempts.name)
        best = self._standing().best(name, versions)
        return self._mirror.upload(io.BytesIO(best), len(best), LOG_PART_BYTES)

    def _may_grow(self, name: str, parts: list[str]) -> bool:
        """Return whether added bytes are news. In a file that is written whole, they are damage."""
        if name == self._folder.config.name and parts:
            return not recipe.fault_in_config(self._folder, self._folder.newest_manifest())
        return not (parts and name.startswith(("code/", "media/", "set-aside/")))

    def _standing(self) -> Standing:
        """Return how the copies are related during training, when the folder's latest attempt is the run's."""
        local_starts = lineage.starts_of(self._folder)
        mirrored_starts = lineage.starts_of(self._scratch)
        has_restarted = max(local_starts.items(), default=None) != max(mirrored_starts.items(), default=None)
        record = self._mirror.record
        return Standing(
            self._folder,
            self._folder.newest_manifest(),
            self._shared_step,
            local_starts,
            mirrored_starts,
            later="folder" if has_restarted else None,
            is_training=True,
            has_sent=record.number > record.claim,
        )


def _up_to(history: bytes, step: int) -> bytes:
    """Return the history's whole lines, up to the last place where it speaks of no checkpoint after `step`."""
    lines = history.split(b"\n")[:-1]
    end = len(lines)
    for index in reversed(range(len(lines))):
        event = files.parse_record(lines[index]) or {}
        is_at_checkpoint = event.get("event") == "start" or event.get("state") in ("finished", "stopped")
        if is_at_checkpoint and isinstance(event.get("step"), int):
            if event["step"] <= step:  # what came before is past, also if the run has fallen back since
                break
            end = index
    return b"".join(line + b"\n" for line in lines[:end])
