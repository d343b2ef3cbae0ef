"""This module keeps a mirror up to date with a run's folder, and mends either from the other. The worker runs it."""

import contextlib
import dataclasses
import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint import in_mirror, manifest, policy, store
from harness.checkpoint.manifest import Manifest
from harness.config.schema import CheckpointConfig
from harness.metrics.best import BestTracker
from harness.record.folder import RunFolder
from harness.remote import catch_up, fetch, lineage, records
from harness.remote.log_upload import LogUpload
from harness.remote.mirror_writer import MirrorWriter
from harness.remote.records import Files, Summary
from harness.remote.takeover import Takeover
from harness.runtime import console
from harness.runtime.errors import RunError

LOG_SECONDS = 30.0  # between sendings of the logs alone
PARTS_PER_CHECK = 32  # few enough that a new checkpoint does not wait long

Summaries = dict[int, Summary]  # by step


class MirrorUpload:
    """A `MirrorUpload` does one round of sending at each call of `send`, once `takeover` has claimed the mirror."""

    def __init__(
        self,
        mirror: MirrorWriter,
        folder: RunFolder,
        takeover: Takeover,
        rules: dict[str, Any],
        is_hurried: Callable[[], bool],
        has_failed: Callable[[], bool],
    ) -> None:
        """`is_hurried` tells whether a stop signal has come, and `has_failed` whether the command ended in an error."""
        self._is_hurried = is_hurried
        self._has_failed = has_failed
        self._mirror = mirror
        self._folder = folder
        self._takeover = takeover
        self._rules = CheckpointConfig(**rules)
        self._scratch = takeover.scratch
        self._logs = LogUpload(mirror, folder, self._scratch)
        self._unsendable: set[tuple[int, int]] = set()  # the step and the inode of each damaged local checkpoint
        self._incomplete: set[int] = set()  # the steps whose ranks' parts were not all there in this round
        self._checked_locally: set[int] = set()
        self._settled: object = None  # the folder's steps and the size of its history, when all had been sent
        self._sent_at = -LOG_SECONDS
        self._told: set[str] = set()

    def note(self, problem: str | None = None) -> None:
        """Write down in the folder how far the mirror has got."""
        self._takeover.note(problem)

    def send(self, final: bool) -> bool:
        """Do one round, and return whether there is more to do. `final` says that the command is over."""
        try:
            if not self._takeover.is_claimed:
                if not (self._takeover.attempt_has_started() or (final and self._finished_run_needs_sending())):
                    return False
                self._takeover.claim()
            return self._round(final)
        except fetch.Pruned:
            return True
        finally:
            shutil.rmtree(self._scratch.path, ignore_errors=True)

    def _finished_run_needs_sending(self) -> bool:
        """Return whether a command that had nothing to train has an upload to complete, or a mirror to mend."""
        if self._has_failed() or not self._takeover.is_finished_and_unattended():
            return False
        while self._check_some():
            pass
        if self._unsent() or not self._mirror.is_doubled or self._logs.is_needed():
            return True
        self._report_damage()
        return False

    def _round(self, final: bool) -> bool:
        """Send what is due, or else check some older files. Return whether there is more to do."""
        attempts = self._folder.attempts
        seen = store.steps(self._folder.checkpoints), attempts.is_file() and attempts.stat().st_size
        if seen == self._settled and not final and time.monotonic() - self._sent_at < LOG_SECONDS:
            return False
        self._settled = None
        self._mirror.look_over()
        is_done = self._must_wait() or self._send_due()
        self._sent_at = time.monotonic()
        self.note()
        if not is_done or self._check_some():
            return True
        self._report_damage()
        lacks_newest = any(self._is_unsendable(step) and not self._is_in_mirror(step) for step in seen[0][-1:])
        self._incomplete.clear()  # their parts may yet show, so the next round looks again
        if final and lacks_newest:
            raise RunError("The newest checkpoint is damaged.")
        self._settled = seen
        return False

    def _send_due(self) -> bool:
        """Send the logs and the most urgent checkpoints. Return whether the mirror lacks nothing more."""
        unsent = self._unsent()
        if not unsent:
            return self._commit(None) and not self._unsent()
        # The newest comes first. A slow link must still get round to those that are kept for good.
        self._commit(unsent[-1])
        costs = _costs(self._summaries() | self._local_summaries(unsent))
        lasting = policy.kept(dataclasses.replace(self._rules, keep_last=1), unsent, costs) - {unsent[-1]}
        if lasting:
            self._commit(min(lasting))
        return False

    # What each copy holds

    def _summaries(self) -> Summaries:
        return {int(step): summary for step, summary in self._mirror.record.checkpoints.items()}

    def _local_summaries(self, steps: list[int]) -> Summaries:
        """Return what a record would say about each of these local checkpoints whose manifest can be read."""
        summaries = {}
        for step in steps:
            with contextlib.suppress(manifest.Damaged):
                checkpoint = manifest.read(store.path_of(self._folder.checkpoints, step))
                summaries[step] = {
                    "seal": lineage.seal_of(self._folder, step),
                    "attempt": checkpoint.attempt,
                    "frozen": list(checkpoint.frozen),
                    "scores": checkpoint.notes.scores,
                    "best": checkpoint.notes.best,
                }
        return summaries

    def _parts_of(self, step: int) -> list[str]:
        return records.parts_of(self._mirror.record.files_of(step))

    def _is_in_mirror(self, step: int) -> bool:
        """Return whether the mirror lists a checkpoint of this step, in which no damage has been seen."""
        return str(step) in self._mirror.record.checkpoints and not self._mirror.is_damaged(step)

    def _is_same_in_both(self, step: int) -> bool:
        summary = self._mirror.record.checkpoints.get(str(step))
        return summary is not None and summary["seal"] == lineage.seal_of(self._folder, step)

    def _identity(self, step: int) -> tuple[int, int]:
        """Return what tells a local checkpoint from one that is later written or fetched in its place."""
        with contextlib.suppress(FileNotFoundError):
            return step, store.path_of(self._folder.checkpoints, step).stat().st_ino
        return step, 0

    def _is_unsendable(self, step: int) -> bool:
        return step in self._incomplete or self._identity(step) in self._unsendable

    def _unsent(self) -> list[int]:
        """Return the steps of the local checkpoints of which the mirror has no sound copy."""
        steps = [step for step in store.steps(self._folder.checkpoints) if not self._is_unsendable(step)]
        return [step for step in steps if not (self._is_same_in_both(step) and self._is_in_mirror(step))]

    def _abandoned(self) -> list[int]:
        """Return the steps of the mirror's checkpoints that a later attempt has gone back behind."""
        starts = lineage.starts_of(self._folder)
        return [
            step
            for step, summary in sorted(self._summaries().items())
            if lineage.is_abandoned(step, summary["attempt"], starts) and not self._is_same_in_both(step)
        ]

    def _must_wait(self) -> bool:
        """Return whether the mirror has a good checkpoint that is newer than any of this attempt's.

        Sending now would replace the rows that lead to it.
        """
        local = [step for step in store.steps(self._folder.checkpoints) if not self._is_unsendable(step)]
        for step in reversed(self._abandoned()):
            if step > max(local, default=-1) and self._mirror.verify(self._parts_of(step)):
                self._warn_once(f"{self._mirror.url} has step {step}. Nothing is sent until this attempt is that far.")
                return True
        return False

    # Sending

    def _commit(self, step: int | None) -> bool:
        """Send the logs, and a checkpoint if one is named. Return False if it has to be tried again."""
        record = self._mirror.record
        abandoned = set(self._abandoned())
        summaries = {old: summary for old, summary in self._summaries().items() if old not in abandoned}
        shared_step = max(summaries, default=-1)
        files_by_step = {old: record.files_of(old) for old in summaries}
        if step is not None:
            summaries |= self._local_summaries([step])
            files_by_step[step] = self._send_checkpoint(step)
            if not files_by_step[step] or step not in summaries:
                return False
        if not summaries:
            return True
        kept = self._kept(summaries, files_by_step)
        listed: Files = {}
        for kept_step in sorted(kept, key=lambda other: other == step):  # the new one's frozen files come last, and win
            listed |= files_by_step[kept_step]
        listed |= self._logs.send(max(kept), shared_step)
        if listed == record.files and self._mirror.is_doubled:
            if (
                step is not None and step in self._unsent()
            ):  # the damage is in a file that the folder's checkpoint does not have
                self._unsendable.add(self._identity(step))
            return True
        set_aside = dict(record.set_aside)
        for old in abandoned - {step}:
            set_aside |= {f"{path}@{record.number}": parts for path, parts in record.files_of(old).items()}
        checkpoints = {str(kept_step): summaries[kept_step] for kept_step in sorted(kept)}
        config = self._logs.spare_copy(self._folder.config, listed) or record.config
        history = self._logs.spare_copy(self._folder.attempts, listed)
        return self._mirror.commit(listed, checkpoints=checkpoints, config=config, history=history, set_aside=set_aside)

    def _kept(self, summaries: Summaries, files_by_step: dict[int, Files]) -> set[int]:
        """Return the steps to keep. Only a checkpoint that is known to be sound can take another's place."""
        costs = _costs(summaries)
        sound = {step for step in summaries if self._mirror.verdict(records.parts_of(files_by_step[step]))}
        kept = policy.kept(self._rules, sound, costs)
        kept |= {step for step in summaries.keys() - sound if step in policy.kept(self._rules, sound | {step}, costs)}
        return kept | (summaries.keys() & set(store.steps(self._folder.checkpoints)))

    def _send_checkpoint(self, step: int) -> Files:
        """Verify a local checkpoint and send it. Return its files, or nothing if it is damaged or has been pruned."""
        checkpoints = self._folder.checkpoints
        path = store.path_of(checkpoints, step)
        identity = self._identity(step)
        with contextlib.ExitStack() as stack:
            try:
                checkpoint = manifest.read(path)
                self._repair_frozen(checkpoint)
                sent = _sent_by_ranks(path, checkpoint) if in_mirror.applies(path) else {}
                if sent and not self._mirror.adopt(records.parts_of(sent)):
                    self._warn_once(f"{self._mirror.url} lacks sound shards of {path} so far. It is tried again.")
                    self._incomplete.add(step)
                    return {}
                paths = [path / name for name in (manifest.NAME, *(() if sent else checkpoint.files))]
                for name, frozen_record in checkpoint.frozen.items():
                    paths += [checkpoints / name / stripe for stripe in frozen_record["files"]]
                # They are opened first, since the run may prune them while they are on their way.
                opened = {file: stack.enter_context(open(file, "rb")) for file in paths}
                store.verify(checkpoints, step, self._folder.check_owner(), skip_mirrored=True)
            except (manifest.Damaged, FileNotFoundError) as problem:
                if path.exists():
                    self._warn_once(f"{path} is damaged, so it is not mirrored: {problem}.")
                    self._unsendable.add(identity)
                    self._checked_locally.discard(step)
                return {}
            for file_path, file in opened.items():
                name = file_path.relative_to(self._folder.path).as_posix()
                parts = self._mirror.record.files.get(name)
                if not (file_path.parent != path and parts and self._mirror.verdict(parts)):  # frozen, and there
                    parts = self._mirror.upload(file, os.fstat(file.fileno()).st_size)
                sent[name] = parts
        self._checked_locally.add(step)
        return sent

    def _repair_frozen(self, checkpoint: Manifest) -> None:
        if checkpoint.frozen:
            from harness.checkpoint import frozen  # NumPy is slow to import

            for path in frozen.repair(self._folder.checkpoints, checkpoint):
                console.warn(f"{path} was damaged or missing, and is made anew from the files beside it.")

    # Mending

    def _check_some(self) -> bool:
        """Check some files of either copy that this command has not checked yet. Return False if none are left."""
        if self._is_hurried():
            return False
        in_both = set(store.steps(self._folder.checkpoints)) & set(self._mirror.record.steps())
        for step in sorted(in_both - set(self._abandoned()) - self._checked_locally, reverse=True):
            was_mended = self._mend_local(step)
            self._checked_locally.add(step)
            if was_mended or self._unsent():  # a new checkpoint comes first
                return True
        parts = records.parts_of(self._mirror.record.files)
        unchecked = [name for name in parts if self._mirror.verdict([name]) is None]
        self._mirror.verify(unchecked[:PARTS_PER_CHECK])
        return bool(unchecked)

    def _mend_local(self, step: int) -> bool:
        """Replace a local checkpoint if it is damaged and the mirror's is not. Return whether it was replaced."""
        if checkpoint := catch_up.verified(self._folder, step):
            self._repair_frozen(checkpoint)
            return False
        path = store.path_of(self._folder.checkpoints, step)
        if not path.exists():  # the run has pruned it
            return False
        checkpoint = fetch.Download(self._mirror, self._scratch, self._folder, self._takeover.leave_shards).checkpoint(
            step
        )
        if not (checkpoint and path.exists()):
            return False
        catch_up.move_in_checkpoint(checkpoint, self._scratch, self._folder)
        return True

    def _report_damage(self) -> None:
        """Name the damage in the mirror that this folder has nothing to mend with."""
        self.note()
        if damage := fetch.known_damage(self._mirror):
            self._warn_once(f"{self._mirror.url} cannot be mended from {self._folder}. {damage}")

    def _warn_once(self, text: str) -> None:
        if text not in self._told:
            self._told.add(text)
            console.warn(text)


def _sent_by_ranks(path: Path, checkpoint: Manifest) -> Files:
    """Return the files of a checkpoint that the ranks have put into the mirror themselves."""
    return {f"checkpoints/{path.name}/{name}": parts for name, parts in manifest.noted(path, checkpoint).files.items()}


def _costs(summaries: Summaries) -> dict[int, float]:
    """Return the monitored metric of each checkpoint that has it, turned so that lower is better."""
    bests = [summaries[step]["best"] for step in sorted(summaries) if summaries[step]["best"]]
    if not bests:
        return {}
    scores = {step: summary["scores"] for step, summary in summaries.items()}
    scores |= {best["step"]: {best["monitor"]: best["value"]} for best in bests}  # it may have come after the save
    tracker = BestTracker(bests[-1]["monitor"], bests[-1]["mode"])
    costs = {step: tracker.cost(evaluation) for step, evaluation in scores.items()}
    return {step: cost for step, cost in costs.items() if cost is not None}
