"""This module finds the checkpoint that an attempt goes on from. The ranks share the verifying of a sharded one."""

import functools

from harness.checkpoint import manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.record.folder import RunFolder
from harness.runtime.ranks import Ranks


def newest_checkpoint(folder: RunFolder, ranks: Ranks) -> Manifest | None:
    """Return the newest good checkpoint on every rank, and set aside newer ones that are damaged."""
    faults: dict[int, str] = {}
    while True:
        newest = ranks.on_rank0(lambda: folder.newest_candidate(faults))
        candidate = newest.checkpoint
        fault = _fault_in_shards(folder, candidate, ranks) if candidate else None
        if not (candidate and fault):
            ranks.on_rank0(functools.partial(folder.settle_on, newest))
            return candidate
        faults[candidate.step] = fault


def _fault_in_shards(folder: RunFolder, candidate: Manifest, ranks: Ranks) -> str | None:
    """Have each rank verify its part of the files, and return the first fault that any has found."""
    if candidate.format != manifest.SHARDED_FORMAT:  # rank 0 has verified all of it
        return None

    def verify_own() -> str | None:
        try:
            manifest.verify_files(store.path_of(folder.checkpoints, candidate.step), candidate, _own(candidate, ranks))
        except Damaged as problem:
            return str(problem)
        return None

    return ranks.on_each(verify_own, lambda faults: next(filter(None, faults), None))


def _own(saved: Manifest, ranks: Ranks) -> list[str]:
    """Return the files that this rank verifies. Each goes to the rank that will hold its first rows."""
    shard_files = sorted(saved.files.keys() - {manifest.UNSHARDED_FILE})
    own = [name for number, name in enumerate(shard_files) if number * ranks.size // len(shard_files) == ranks.rank]
    return [manifest.UNSHARDED_FILE, *own] if ranks.leads else own
