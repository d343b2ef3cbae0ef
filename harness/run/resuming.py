"""This module finds the checkpoint that an attempt goes on from, and gets each rank the files that it reads."""

import functools
import shutil
from pathlib import Path

from harness.checkpoint import in_mirror, manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.record.folder import RunFolder
from harness.remote import uploads
from harness.run import hosts
from harness.runtime.errors import RunError
from harness.runtime.ranks import Ranks


class Resuming:
    """Resuming has the ranks share the verifying of a sharded checkpoint, and fetch what is only in the mirror."""

    def __init__(self, folder: RunFolder, ranks: Ranks) -> None:
        self._folder = folder
        self._ranks = ranks
        self._shards = hosts.shards_folder(folder, ranks)
        self._sound: set[Path] = set()  # the files in that folder that have been verified
        self._resumed_step = -1
        self._is_cleared = False

    def newest_checkpoint(self) -> Manifest | None:
        """Return the newest good checkpoint on every rank, and set aside newer ones that are damaged."""
        folder, ranks = self._folder, self._ranks
        faults: dict[int, str] = {}
        while True:
            newest = ranks.on_rank0(lambda: folder.newest_candidate(faults))
            candidate = newest.checkpoint
            if candidate:
                self.share(candidate.step)
            fault = self._fault_in_shards(candidate) if candidate else None
            if not (candidate and fault):
                ranks.on_rank0(functools.partial(folder.settle_on, newest))
                self._resumed_step = candidate.step if candidate else -1
                return candidate
            faults[candidate.step] = fault
            ranks.on_rank0(functools.partial(self._fetch_fallback, candidate.step))

    def _fetch_fallback(self, damaged_step: int) -> None:
        """Fetch the checkpoint before one that is damaged in the mirror, if rank 0's folder lacks it."""
        if note := in_mirror.read(store.path_of(self._folder.checkpoints, damaged_step)):
            uploads.ask("mend", url=note.url, path=str(self._folder.path.absolute()), damaged_step=damaged_step)

    def share(self, step: int) -> None:
        """Give each guest what rank 0's folder has of a checkpoint. All ranks must call this together."""
        if not self._ranks.shard_mirror:
            return
        checkpoints = self._folder.checkpoints

        def paths() -> list[Path]:
            checkpoint = store.path_of(checkpoints, step)
            frozen = [checkpoints / Path(name).name for name in manifest.read(checkpoint).frozen]
            return [path for folder in (checkpoint, *frozen) for path in folder.glob("*")]

        self._sound.clear()
        if self._ranks.is_guest:
            shutil.rmtree(checkpoints, ignore_errors=True)
        hosts.copy_to_guests(self._folder, self._ranks, paths)

    def _fault_in_shards(self, candidate: Manifest) -> str | None:
        """Have each rank verify its part of the files, and return the first fault that any has found."""
        if candidate.format != manifest.SHARDED_FORMAT:  # rank 0 has verified all of it
            return None
        checkpoint = store.path_of(self._folder.checkpoints, candidate.step)

        def verify_own() -> str | None:
            try:
                for name in _own_files(candidate, self._ranks):
                    if in_mirror.applies(checkpoint):
                        self._verify_in_mirror(candidate, name)
                    else:
                        manifest.verify_files(checkpoint, candidate, [name])
            except Damaged as problem:
                return str(problem)
            return None

        return self._ranks.on_each(verify_own, lambda faults: next(filter(None, faults), None))

    def obtain(self, saved: Manifest, name: str) -> Path:
        """Return the path of a file of a verified checkpoint. One that is only in the mirror is fetched first."""
        checkpoint = store.path_of(self._folder.checkpoints, saved.step)
        if not in_mirror.applies(checkpoint):
            return checkpoint / name
        try:
            return self._fetched(saved, name)
        except Damaged as problem:
            raise RunError(f"Checkpoint {checkpoint.name} is damaged: {problem}. Run the command again.") from None

    def _verify_in_mirror(self, saved: Manifest, name: str) -> None:
        """Fetch a file, or else mend the mirror from this rank's copy of it, which the next save will delete."""
        if not self._has_copy(saved, name):
            self._fetched(saved, name)
            return
        checkpoint = store.path_of(self._folder.checkpoints, saved.step)
        places = {"checkpoint": str(checkpoint.absolute()), "source": str(self._copy_of(saved, name).absolute())}
        uploads.ask("shards", task="resend", name=name, **places)

    def _copy_of(self, saved: Manifest, name: str) -> Path:
        return store.path_of(self._shards, saved.step) / Path(name).name

    def _has_copy(self, saved: Manifest, name: str) -> bool:
        """Return whether this rank has a sound copy of a file, as it may from its last save."""
        path = self._copy_of(saved, name)
        if path not in self._sound and path.is_file() and manifest.checksum(path) == saved.files[name]:
            self._sound.add(path)
        return path in self._sound

    def _fetched(self, saved: Manifest, name: str) -> Path:
        """Return this rank's verified copy of a file, which is fetched if it has none."""
        path = self._copy_of(saved, name)
        if not self._has_copy(saved, name):
            checkpoint = store.path_of(self._folder.checkpoints, saved.step)
            places = {"checkpoint": str(checkpoint.absolute()), "target": str(path.absolute())}
            if not uploads.ask("shards", task="fetch", name=name, **places):
                raise Damaged(f"{name} is damaged or missing in the mirror")
            manifest.verify_files(path.parent, saved, [name])
        self._sound.add(path)
        return path

    def clear_if_replaced(self) -> None:
        """Delete the shards that earlier attempts left, once this one has committed. All ranks call this together."""
        if self._is_cleared:
            return
        newest_step = self._ranks.on_rank0(lambda: max(store.steps(self._folder.checkpoints), default=-1))
        if newest_step > self._resumed_step:
            hosts.clear(self._folder, self._ranks)
            self._is_cleared = True

    def close(self) -> None:
        """Delete a guest's copy of rank 0's checkpoint. Shards stay, since they may be the only copies."""
        if self._ranks.is_guest:
            shutil.rmtree(self._folder.checkpoints, ignore_errors=True)


def _own_files(saved: Manifest, ranks: Ranks) -> list[str]:
    """Return the files that this rank verifies. Each goes to the rank that will hold its first rows."""
    shard_files = sorted(saved.files.keys() - {manifest.UNSHARDED_FILE})
    own = [name for number, name in enumerate(shard_files) if number * ranks.size // len(shard_files) == ranks.rank]
    return [manifest.UNSHARDED_FILE, *own] if ranks.leads else own
