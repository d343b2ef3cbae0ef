"""This module brings a run's folder up to its mirror before an attempt starts. It changes nothing in the mirror.

Everything is fetched into a hidden folder and verified there. Each file then moves in whole, and what it replaces is
set aside. A kill in between leaves a folder that the next start mends like any other.
"""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

from harness.checkpoint import in_mirror, manifest, store
from harness.checkpoint.manifest import Damaged, Manifest
from harness.record.folder import RunFolder
from harness.remote import fetch, lineage, logs
from harness.remote.lineage import Starts
from harness.remote.logs import Standing, Versions
from harness.remote.mirror import Mirror
from harness.runtime import console, files
from harness.runtime.errors import InputError


def catch_up(mirror: Mirror, folder: RunFolder, leave_shards: bool = False) -> None:
    """Give the folder the newest good checkpoint of either copy, and the best version of each log.

    With `leave_shards`, the ranks will fetch and verify a sharded checkpoint's files. In case they find damage, the
    folder also gets the manifests of the earlier ones.
    """
    incoming = RunFolder(folder.incoming, url=mirror.url)
    shutil.rmtree(incoming.path, ignore_errors=True)
    try:
        fetch.from_one_record(mirror, lambda: _CatchUp(mirror, folder, incoming, leave_shards).run())
    finally:
        if folder.is_run() or folder.is_vacant():  # or else it marks a folder that is half fetched as ours
            shutil.rmtree(incoming.path, ignore_errors=True)


def fetch_fallback(mirror: Mirror, folder: RunFolder, damaged_step: int) -> None:
    """Give the folder the mirror's last good checkpoint before a damaged one, unless it has one that is as new.

    Catching up leaves out earlier checkpoints in format 1, since rank 0 has to fetch those whole.
    """
    incoming = RunFolder(folder.incoming, url=mirror.url)
    damaged = manifest.read(store.path_of(folder.checkpoints, damaged_step))
    local = folder.newest_good(up_to=damaged_step - 1, skip_mirrored=True).step

    def fetch_newest() -> None:
        download = fetch.Download(mirror, incoming, folder, leave_shards=True)
        download.file(folder.attempts.name)
        for step in reversed(mirror.record.steps()):
            earlier = download.manifest(step) if step < damaged_step and (local is None or step > local) else None
            if earlier and lineage.leads_to(earlier, incoming, damaged, folder) and download.checkpoint(step):
                move_in_checkpoint(earlier, incoming, folder)
                return

    try:
        fetch.from_one_record(mirror, fetch_newest)
    finally:
        shutil.rmtree(incoming.path, ignore_errors=True)


class _CatchUp:
    """A `_CatchUp` is one try at catching up, from one record."""

    def __init__(self, mirror: Mirror, folder: RunFolder, incoming: RunFolder, leave_shards: bool) -> None:
        self._mirror = mirror
        self._folder = folder
        self._incoming = incoming
        self._download = fetch.Download(mirror, incoming, folder, leave_shards)
        self._is_sound: dict[str, bool] = {}  # of each log that has been fetched

    def run(self) -> None:
        """Fetch what the folder lacks, decide what it should hold, and only then change it."""
        folder, incoming = self._folder, self._incoming
        self._fetch_log(folder.attempts.name)
        for step in reversed(self._mirror.record.steps()):
            if self._download.manifest(step):  # the newest sound one has the run's id
                break
        is_same_run = lineage.is_same_run(folder, incoming)
        if not is_same_run and store.steps(folder.checkpoints) and lineage.ids_of(folder) and lineage.ids_of(incoming):
            raise InputError(f"{incoming} holds another run than {folder}. Give each run a mirror of its own.")
        # The logs come before the large files, since a live run replaces their last parts so often.
        for path, parts in self._mirror.record.logs().items():
            if path == folder.metrics.name or not self._mirror.equals(folder.path / path, parts):
                self._fetch_log(path)

        local = folder.newest_good(skip_mirrored=True).checkpoint
        if local:  # if the mirror has the very same checkpoint, no log is needed to relate the two copies
            self._download.manifest(local.step)
        mirrored = self._newest_in_mirror(local)
        newest = self._newer(local, mirrored)
        fetched = [newest, *self._best_before(newest)] if newest is mirrored else []
        noted = list(self._noted_before(newest, {checkpoint.step for checkpoint in fetched})) if fetched else []
        standing = self._standing(newest, local, mirrored, is_same_run)
        mended = {path: self._mended(path, standing) for path in self._is_sound}

        # The logs move in first: rows beyond the newest checkpoint are harmless, and a checkpoint without rows is not.
        for path, is_changed in mended.items():
            if is_changed:
                self._move_in_log(path, quietly=standing.later == "mirror")
        if fetched:
            self._set_aside_rivals_of(newest)
        for checkpoint in [*fetched, *noted]:
            move_in_checkpoint(checkpoint, incoming, folder)
        self._renew_notes()

    def _fetch_log(self, path: str) -> None:
        if path in self._mirror.record.files and path not in self._is_sound:
            self._is_sound[path] = self._download.file(path)

    def _newest_in_mirror(self, local: Manifest | None) -> Manifest | None:
        """Return the mirror's newest good checkpoint. It is fetched, unless the folder has passed through it."""
        for step in reversed(self._mirror.record.steps()):
            checkpoint = self._download.manifest(step)
            if not checkpoint:
                continue
            if local and lineage.leads_to(checkpoint, self._incoming, local, self._folder):
                return checkpoint
            console.say(f"Fetching step {step} from {self._mirror.url}.")
            if self._download.checkpoint(step):
                return checkpoint
        return None

    def _newer(self, local: Manifest | None, mirrored: Manifest | None) -> Manifest:
        """Return the checkpoint to go on from. Raise if each copy has gone on without the other."""
        folder, incoming = self._folder, self._incoming
        if not (local and mirrored):
            if only := local or mirrored:
                return only
            raise fetch.no_good_checkpoint(self._mirror)
        if lineage.leads_to(mirrored, incoming, local, folder):
            return local
        if lineage.leads_to(local, folder, mirrored, incoming):
            return mirrored
        mirrored_starts = lineage.starts_of(incoming)
        if mirrored.attempt in mirrored_starts and mirrored_starts.items() <= lineage.starts_of(folder).items():
            # No other machine has gone on. This folder fell back on an older checkpoint, and trained from there.
            return mirrored if mirrored.step > local.step else local
        raise InputError(
            f"{folder} (at step {local.step}) and {incoming} (at step {mirrored.step}) have diverged: each has gone on "
            f"without the other. Neither is changed.\nTo go on from the mirror, move {folder} out of the way, and run "
            "this again.\nTo go on from the folder, give it a new mirror, or none."
        )

    def _best_before(self, newest: Manifest) -> Iterator[Manifest]:
        """Fetch and yield the checkpoint with the best validation metric, if the folder has no good copy of it."""
        step = (newest.notes.best or {}).get("step")
        if step is None or step == newest.step or step not in self._mirror.record.steps():
            return
        if not verified(self._folder, step) and (best := self._download.checkpoint(step)):
            yield best

    def _noted_before(self, newest: Manifest, fetched: set[int]) -> Iterator[Manifest]:
        """Yield the earlier sharded checkpoints that the folder lacks, if their files are to stay in the mirror."""
        for step in sorted(set(self._mirror.record.steps()) - set(store.steps(self._folder.checkpoints)) - fetched):
            earlier = self._download.note(step) if step < newest.step else None
            if earlier and lineage.leads_to(earlier, self._incoming, newest, self._incoming):
                yield earlier

    def _renew_notes(self) -> None:
        """Make the folder's notes agree with the record, since the mirror may have moved, or have been mended."""
        for step, summary in self._mirror.record.checkpoints.items():
            path = store.path_of(self._folder.checkpoints, int(step))
            if in_mirror.applies(path) and summary["seal"] == lineage.seal_of(self._folder, int(step)):
                in_mirror.write(path, fetch.note_of(self._mirror, int(step)))

    def _standing(
        self, newest: Manifest, local: Manifest | None, mirrored: Manifest | None, is_same_run: bool
    ) -> Standing:
        """Work out which copy's latest attempt is the run's."""
        local_starts = lineage.starts_of(self._folder)
        mirrored_starts = lineage.starts_of(self._incoming)

        def rank(starts: Starts, own: Manifest | None) -> tuple[bool, int, bool]:
            has_left_the_run = lineage.is_abandoned(newest.step, newest.attempt, starts)
            last_attempt = max([*starts, own.attempt if own else 0])
            return not has_left_the_run, last_attempt, own is not None and own.step == newest.step

        local_rank = rank(local_starts, local)
        mirrored_rank = rank(mirrored_starts, mirrored)
        last = local_rank[1]
        are_rivals = last in local_starts and last in mirrored_starts and local_starts[last] != mirrored_starts[last]
        later: logs.Side | None = "mirror" if mirrored_rank > local_rank else "folder"
        if not is_same_run and not local:  # the folder's own run never got as far as a checkpoint
            later = "mirror"
        elif local_rank[:2] == mirrored_rank[:2] and not are_rivals:
            later = None
        return Standing(self._folder, newest, self._shared_step(local, mirrored), local_starts, mirrored_starts, later)

    def _shared_step(self, local: Manifest | None, mirrored: Manifest | None) -> int:
        """Return the step of the older of the two checkpoints if it leads to the newer, and otherwise -1."""
        if local and mirrored:
            if lineage.leads_to(mirrored, self._incoming, local, self._folder):
                return mirrored.step
            if lineage.leads_to(local, self._folder, mirrored, self._incoming):
                return local.step
        return -1

    def _mended(self, path: str, standing: Standing) -> bool:
        """Leave the best version of a log in the hidden folder, and return whether the run's folder needs it."""
        own, fetched = self._folder.path / path, self._incoming.path / path
        if self._is_sound[path] and not own.exists():
            return True
        versions = Versions(lineage.read_or_empty(own), fetched.read_bytes(), self._is_sound[path])
        if versions.local == versions.mirrored:
            return False
        only_grew = versions.mirrored_is_sound and versions.local.startswith(versions.mirrored)
        if only_grew and standing.later != "mirror" and own.parent not in (self._folder.code, self._folder.media):
            return False
        best = standing.best(path, versions)
        if best == versions.local:
            return False
        files.write_whole(fetched, best)
        return True

    def _move_in_log(self, path: str, quietly: bool) -> None:
        """Replace a log in the run's folder. The old one is set aside unless the new one has all of it."""
        own, fetched = self._folder.path / path, self._incoming.path / path
        outcome = "is missing or cut short. It is completed"
        if own.exists() and own != self._folder.log and not fetched.read_bytes().startswith(own.read_bytes()):
            kept = _free_name(self._folder, "replaced-{number}-{name}", own.name)
            shutil.copyfile(own, kept)
            outcome = f"is damaged. It is set aside as {kept}, and mended"
        if not quietly and own != self._folder.log:
            console.warn(f"{own} {outcome} from {self._mirror.url}.")
        own.parent.mkdir(exist_ok=True)
        _move(fetched, own)

    def _set_aside_rivals_of(self, newest: Manifest) -> None:
        """Set aside the checkpoints of attempts that came after the one whose checkpoint the run goes on from."""
        for step, checkpoint in store.readable(self._folder.checkpoints).items():
            if checkpoint.attempt > newest.attempt and step < newest.step:
                path = store.path_of(self._folder.checkpoints, step)
                kept = _free_name(self._folder, "{name}-abandoned-{number}", path.name)
                _move(path, kept)
                console.warn(f"Step {newest.step} does not follow from {path}, which is set aside as {kept}.")


def verified(folder: RunFolder, step: int) -> Manifest | None:
    """Return the manifest of a checkpoint of this run that is whole or has its files in the mirror, or None."""
    try:
        return store.verify(folder.checkpoints, step, folder.check_owner(), skip_mirrored=True)
    except Damaged:
        return None


def move_in_checkpoint(checkpoint: Manifest, incoming: RunFolder, folder: RunFolder) -> None:
    """Move a fetched and verified checkpoint into the run's folder. What it replaces is set aside."""
    folder.checkpoints.mkdir(exist_ok=True)
    if checkpoint.frozen:
        _move_in_frozen(checkpoint, incoming, folder)
    target = store.path_of(folder.checkpoints, checkpoint.step)
    is_same = lineage.seal_of(folder, checkpoint.step) == lineage.seal_of(incoming, checkpoint.step)
    if is_same and verified(folder, checkpoint.step):  # only its frozen tensors were damaged
        return
    staged = target.with_name(f".{target.name}.fetched")  # checkpoints/ may be a link to another disk
    shutil.rmtree(staged, ignore_errors=True)
    _move(store.path_of(incoming.checkpoints, checkpoint.step), staged)
    if target.exists():
        kept = _free_name(folder, "{name}-damaged-{number}", target.name)
        _move(target, kept)
        console.warn(f"Checkpoint {target} is damaged. It is set aside as {kept}, and replaced from {incoming}.")
    store.publish(staged, target)


def _move_in_frozen(checkpoint: Manifest, incoming: RunFolder, folder: RunFolder) -> None:
    """Replace each damaged or missing file of a checkpoint's frozen tensors, from the fetched ones or by parity."""
    from harness.checkpoint import frozen  # NumPy is slow to import

    for name, record in checkpoint.frozen.items():
        (folder.checkpoints / name).mkdir(exist_ok=True)
        for stripe, expected in record["files"].items():
            own, fetched = folder.checkpoints / name / stripe, incoming.checkpoints / name / stripe
            if own.is_file() and manifest.checksum(own) == expected:
                continue
            if own.is_file():
                _move(own, _free_name(folder, "replaced-{number}-{name}", stripe))
            if fetched.is_file() and manifest.checksum(fetched) == expected:
                _move(fetched, own)
    frozen.repair(folder.checkpoints, checkpoint)


def _free_name(folder: RunFolder, pattern: str, name: str) -> Path:
    """Return a path in set-aside/ that is not taken."""
    folder.set_aside.mkdir(exist_ok=True)
    paths = (folder.set_aside / pattern.format(name=name, number=number) for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def _move(source: Path, target: Path) -> None:
    """Rename a file or a folder, or copy it where that is refused, as between two disks."""
    try:
        files.replace(source, target)
    except OSError:
        if source.is_dir():
            files.copy_folder(source, target)
            shutil.rmtree(source)
        else:
            with files.replacing(target) as partial:
                shutil.copyfile(source, partial)
            source.unlink()
