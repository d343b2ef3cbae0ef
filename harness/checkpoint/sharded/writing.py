"""Write one rank's files of a sharded checkpoint, and make a manifest of what all the ranks report."""

import dataclasses
import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from harness.checkpoint import manifest, state_file, store
from harness.checkpoint.host_copy import HostCopy
from harness.checkpoint.manifest import Manifest
from harness.checkpoint.sharded import blocks
from harness.checkpoint.sharded.blocks import Summary
from harness.runtime import console, files
from harness.runtime.errors import RunError


class Place(NamedTuple):
    """A Place says where the rows that a rank has copied lie in the whole tensor."""

    start: int
    shape: tuple[int, ...]


class Report(NamedTuple):
    """A Report tells rank 0 what one rank has made durable."""

    files: dict[str, dict[str, Any]]  # the size and checksum of each
    shards: dict[str, Summary]
    unsharded: dict[str, dict[str, Any]]  # the entries of the tensors that all ranks have, which rank 0 writes
    parts: dict[str, list[str]] | None = None  # of each file, if the files have gone to the mirror


class Outbox(NamedTuple):
    """An Outbox takes a rank's files to the run's mirror, where the ranks share no file system."""

    folder: Path  # this rank's own. It keeps the files of the latest save, which spares a restart their download
    url: str
    send: Callable[[Path, Mapping[str, Any], str], dict[str, list[str]]]  # takes a folder, its files and the save's id

    def emptied_for(self, step: int) -> Path:
        """Delete the files of earlier saves, and return a new folder for those of this step."""
        shutil.rmtree(self.folder, ignore_errors=True)
        path = store.path_of(self.folder, step)
        path.mkdir(parents=True, exist_ok=True)
        return path


def write(folder: Path, rank: int, copies: Mapping[str, HostCopy], places: Mapping[str, Place]) -> Report:
    """Hash, write and sync this rank's copies. Those that have a place are shards. Nothing is read back."""
    summaries = {name: blocks.summarize(copies[name].tensor, *place) for name, place in places.items()}
    own = {name: copies[name] for name, summary in summaries.items() if summary.start < summary.stop}
    # With this, torch.distributed.checkpoint's HuggingFaceStorageReader can load the files too.
    offsets = {name: {"saved_offsets": [places[name].start] + [0] * (len(places[name].shape) - 1)} for name in own}
    path = folder / manifest.shard_file(rank)
    written = {path.name: state_file.write(path, own, {"format": "pt", "DCP_SHARDING_INFO": json.dumps(offsets)})}
    unsharded = {name: copy for name, copy in copies.items() if name not in places}
    if rank == 0:
        written[manifest.UNSHARDED_FILE] = state_file.write(folder / manifest.UNSHARDED_FILE, unsharded)
    for name in written:
        files.sync(folder / name)
    return Report(written, summaries, {name: blocks.describe(copy.tensor) for name, copy in unsharded.items()})


def entered(content: Manifest, names: Sequence[str], reports: Sequence[Report]) -> Manifest:
    """Return the manifest with the ranks' files and tensors entered. Raise RunError unless those make up `names`."""
    unsharded = reports[0].unsharded
    sharded = {name for report in reports for name in report.shards}
    if strays := sharded ^ (set(names) - unsharded.keys()):
        raise RunError(f"Only some ranks shard {console.some(sorted(strays))}. Track the same objects on every rank.")
    tensors = {}
    alike = defaultdict(list)  # tensors that are cut at the same rows share one entry of `shards`
    for name in names:
        if name in unsharded:
            tensors[name] = unsharded[name]
            continue
        by_rank = {rank: report.shards[name] for rank, report in enumerate(reports) if name in report.shards}
        tensors[name] = blocks.combine(name, by_rank.values())
        spans = [(rank, part.start, part.stop) for rank, part in by_rank.items() if part.start < part.stop]
        alike[tuple(spans)].append(name)
    return dataclasses.replace(
        content,
        tensors=tensors,
        files={name: entry for report in reports for name, entry in report.files.items()},
        shards=[{"rows": list(map(list, spans)), "tensors": members} for spans, members in alike.items()],
    )


def require_files(staged: Path, content: Manifest) -> None:
    """Raise RunError unless each file that a rank has reported is in rank 0's folder, with its size."""
    for name, entry in content.files.items():
        if not (staged / name).is_file() or (staged / name).stat().st_size != entry["bytes"]:
            raise RunError(f"Rank 0 cannot see all of {name}. Put the run on a shared file system.")
