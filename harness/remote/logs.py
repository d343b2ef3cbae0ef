"""This module decides what a log should hold when the folder's version and the mirror's differ.

The same rules apply in both directions. The mirror's version has the checksums of its parts, so it is known to be as
it was sent. The folder's version has none, so it may only add to the mirror's, unless a restart explains the change.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import xxhash

from harness.checkpoint.manifest import Manifest
from harness.metrics import media_index, rows
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.remote import lineage
from harness.remote.lineage import Starts
from harness.runtime import files

_PATTERNS = ("tensorboard/events.*", "set-aside/rows-*", "set-aside/config-*", "code/[!.]*")

Side = Literal["folder", "mirror"]
Rows = dict[int, bytes]  # the lines of a curve, by step


def in_folder(folder: RunFolder) -> Iterator[Path]:
    """Yield the files, other than checkpoints, that are mirrored. The first few may not exist."""
    yield from (folder.attempts, folder.config, folder.metrics, folder.epochs, folder.log, folder.media_index)
    for pattern in _PATTERNS:
        yield from folder.path.glob(pattern)
    yield from (path for path in folder.media.glob("*.png") if media_index.step_of_picture(path.name) is not None)


@dataclass(frozen=True)
class Versions:
    """`Versions` holds one log as the folder has it and as the mirror has it. A missing file counts as empty."""

    local: bytes
    mirrored: bytes
    mirrored_is_sound: bool


@dataclass(frozen=True)
class Standing:
    """A `Standing` says how the two copies of a run are related, and so can choose between versions of a log."""

    folder: RunFolder
    checkpoint: Manifest | None  # the newest good one in either copy
    shared_step: int  # both copies have passed through the same checkpoint at this step
    local_starts: Starts
    mirrored_starts: Starts
    later: Side | None  # the copy whose latest attempt is the run's, or None if both have the same
    is_training: bool = False  # whether this command's attempt is writing to the folder
    has_sent: bool = False  # whether the mirror's logs were sent by this command

    def best(self, path: str, versions: Versions) -> bytes:
        """Return what both copies should hold in the log at this path of the run."""
        target = self.folder.path / path
        if target == self.folder.metrics:
            return self._curve(versions)
        if target == self.folder.attempts:
            return self._history(versions)
        if target == self.folder.media_index:
            return self._media(versions)
        if target == self.folder.log:
            return _with_new_lines(versions.mirrored, versions.local)
        if not versions.mirrored_is_sound:
            return versions.local
        if not versions.local:
            return versions.mirrored
        if target == self.folder.config:
            return self._config(versions)
        if target == self.folder.epochs:
            return self._epochs(versions)
        if target.parent == self.folder.code:  # each is named by its checksum
            is_sound = target.name.startswith(xxhash.xxh3_64_hexdigest(versions.local))
            return versions.local if is_sound else versions.mirrored
        if target.parent == self.folder.media:  # so is each of these
            return versions.local if media_index.is_sound(target.name, versions.local) else versions.mirrored
        if target.parent == self.folder.tensorboard:  # these only grow
            return versions.mirrored + versions.local[len(versions.mirrored) :]
        return versions.mirrored  # the others are written once

    def _config(self, versions: Versions) -> bytes:
        """Choose config.yaml, which each attempt writes anew when it starts."""
        is_cut_short = versions.mirrored.startswith(versions.local)
        if self.later == "mirror" or is_cut_short or recipe.fault_in_config(self.folder, self.checkpoint):
            return versions.mirrored
        return versions.local if self.later == "folder" or self.is_training else versions.mirrored

    def _epochs(self, versions: Versions) -> bytes:
        """Choose epochs.csv, which a restart rolls back, and which grows otherwise, in width too."""
        if self.later:
            return versions.local if self.later == "folder" else versions.mirrored
        return max(versions.mirrored, versions.local, key=len)

    def _history(self, versions: Versions) -> bytes:
        """Choose attempts.jsonl. One copy's attempts give way only if the run went on from the other's instead."""
        local, mirrored = versions.local, versions.mirrored
        if not versions.mirrored_is_sound:
            return local if local and self.later != "mirror" else self._salvaged_history(versions)
        if self.later == "mirror":
            return mirrored
        damaged = set(lineage.damaged_lines(self.folder))
        saved_by = self.checkpoint.attempt if self.checkpoint else 0
        knows_the_past = all(number in self.local_starts for number in self.mirrored_starts if number <= saved_by)
        if self.later == "folder" and knows_the_past and not damaged and not self.has_sent:
            return local
        known = set(mirrored.splitlines())
        lines = local.splitlines(keepends=True)
        ends = itertools.accumulate(map(len, lines))
        newer = [
            line
            for number, (line, end) in enumerate(zip(lines, ends, strict=True), 1)
            if line.endswith(b"\n") and line.strip() not in known and not (number in damaged and end <= len(mirrored))
        ]
        return mirrored + b"".join(newer)

    def _salvaged_history(self, versions: Versions) -> bytes:
        """Return the folder's history, followed by the readable lines of later attempts from the mirror's history."""
        last = max(self.local_starts, default=0)
        lines = versions.local.split(b"\n")[:-1]
        for line in versions.mirrored.split(b"\n")[:-1]:
            attempt = (files.parse_record(line) or {}).get("attempt")
            if isinstance(attempt, int) and attempt > last and line not in lines:
                lines.append(line)
        return b"".join(line + b"\n" for line in lines)

    def _curve(self, versions: Versions) -> bytes:
        """Merge metrics.jsonl row by row. Where both have a step, the checkpoint's digest of the rows decides."""
        local = _rows_in(versions.local)
        mirrored = _rows_in(versions.mirrored)
        if self.later == "folder":
            mirrored = self._not_rolled_back(mirrored, self.local_starts)
        elif self.later == "mirror":
            local = self._not_rolled_back(local, self.mirrored_starts)
        amended = {step: line for step, line in local.items() if _adds_to(line, mirrored.get(step, line))}
        candidates = [local | mirrored | amended, mirrored | local]
        if not versions.mirrored_is_sound:
            candidates.reverse()
        proved = (
            candidate
            for candidate in candidates
            if self.checkpoint and lineage.is_curve_of(self.checkpoint, sorted(candidate.items()))
        )
        chosen = next(proved, candidates[0])
        return b"".join(chosen[step] for step in sorted(chosen))

    def _media(self, versions: Versions) -> bytes:
        """Merge media.jsonl entry by entry. Each line has a checksum, so either copy's intact ones can be trusted."""
        older = media_index.entries_in(versions.mirrored)
        newer = media_index.entries_in(versions.local)
        # Within a step the mirror's order is kept, so that a mended line goes back to its place.
        places = {(entry.step, entry.name): place for place, entry in enumerate(older)}
        starts = self.local_starts
        if self.later == "mirror":
            older, newer = newer, older
            starts = self.mirrored_starts
        if self.later:
            older = [entry for entry in older if self._not_rolled_back({entry.step: entry.line()}, starts)]
        merged = {(entry.step, entry.name): entry for entry in (*older, *newer)}
        in_order = sorted(merged, key=lambda key: (key[0], places.get(key, len(places))))
        return b"".join(merged[key].line() for key in in_order)

    def _not_rolled_back(self, older: Rows, starts: Starts) -> Rows:
        """Return those rows of the older copy that are still on the run's curve, given the later copy's attempts."""
        common = {number for number, _ in self.local_starts.items() & self.mirrored_starts.items()}

        def is_on_curve(step: int, line: bytes) -> bool:
            attempt = (files.parse_record(line) or {}).get("attempt", 0)
            return attempt in common and not lineage.is_abandoned(step, attempt, starts)

        return {step: line for step, line in older.items() if step <= self.shared_step or is_on_curve(step, line)}


def _with_new_lines(first: bytes, second: bytes) -> bytes:
    """Return the lines of one text, followed by those of another that it lacks."""
    lines = first.splitlines(keepends=True)
    if lines and not lines[-1].endswith(b"\n"):
        lines.pop()
    known = set(lines)
    return b"".join([*lines, *(line for line in second.splitlines(keepends=True) if line not in known)])


def _rows_in(curve: bytes) -> Rows:
    """Return the lines that are rows, leaving out any whose step is out of order and so has been altered."""
    parsed = ((files.parse_record(line), line + b"\n") for line in curve.split(b"\n")[:-1])
    numbered = [(row["step"], line) for row, line in parsed if row and rows.is_row(row)]
    kept: Rows = {}
    previous = -1
    for index, (step, line) in enumerate(numbered):
        following = numbered[index + 1][0] if index + 1 < len(numbered) else step + 1
        if previous < step and not previous + 1 < following <= step:
            kept[step] = line
            previous = step
    return kept


def _adds_to(line: bytes, earlier: bytes) -> bool:
    """Return whether a row has all the values of its earlier version and more, as after a script's late `log`."""
    return line != earlier and (files.parse_record(line) or {}).items() > (files.parse_record(earlier) or {}).items()
