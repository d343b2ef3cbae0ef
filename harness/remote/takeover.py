"""This module takes a command from its first look at a mirror to its claim on it.

`prepare` only reads the mirror. The claim waits until an attempt has restored its state and is ready to train, so a
command that is refused before that leaves a live run on another machine alone.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from harness.checkpoint import store
from harness.record import mirror_progress
from harness.record.folder import RunFolder
from harness.remote import catch_up, fetch, lineage
from harness.remote.mirror_writer import MirrorWriter
from harness.remote.records import DamagedMirror
from harness.runtime import console
from harness.runtime.errors import Superseded, Unreachable


@dataclass
class Stage:
    """A `Stage` is what a worker must know to go on where an earlier worker of the same command was killed."""

    last_attempt: int = 0  # the folder's, when it had been prepared
    last_step: int = -1  # of its newest checkpoint then
    record: int | None = None  # the number of the record that it was prepared from, or None after an outage
    claim: int | None = None  # the number of this command's claim


class Takeover:
    """A `Takeover` prepares the folder and later claims the mirror. It calls `report` whenever its stage changes."""

    def __init__(
        self,
        mirror: MirrorWriter,
        folder: RunFolder,
        stage: Stage,
        report: Callable[[Stage], object],
        leave_shards: bool = False,
    ) -> None:
        self.leave_shards = leave_shards  # of a sharded checkpoint, since the ranks fetch their own
        self.is_claimed = False
        self.scratch = RunFolder(folder.path / ".sending", url=mirror.url)  # for what is fetched during training
        self._mirror = mirror
        self._folder = folder
        self._stage = stage
        self._report = report

    def prepare(self) -> None:
        """Update the folder from the mirror, and report the run's last attempt and step.

        Another run's mirror is refused, and so is a store that cannot create an object only if it is absent. An
        unreachable mirror is an error, unless the folder holds the run and has sent it there before.
        """
        try:
            if self._read_run():
                catch_up.catch_up(self._mirror, self._folder, self.leave_shards)
            self._mirror.require_create_if_absent()
        except Unreachable as problem:
            if not (self._was_sent_here() and self._folder.is_run()):
                raise Unreachable(f"{problem} Nothing is started, since the run may be there. Try again.") from None
        else:
            self._stage.record = self._mirror.record.number
            if self._mirror.damage:
                console.warn(self._mirror.damage)
            # If the record is lost, the note of what had been sent is all that ties this folder to the mirror.
            self.note(self._mirror.damage if self._mirror.has_lost_record else None)
        self._stage.last_attempt = self._last_attempt()
        self._stage.last_step = self._last_step()
        self._report(self._stage)

    def _read_run(self) -> bool:
        """Read the mirror, and return whether it lists a run. A drive that seems to be absent is an outage."""
        mirror = self._mirror
        number = mirror.read().number
        progress = mirror_progress.read(self._folder)
        had_run = progress is not None and self._was_sent_here() and progress["step"] is not None
        if not number and had_run and mirror.store.looks_unmounted():
            remedy = f"If it was removed on purpose, delete {self._folder.mirror_progress} too."
            raise Unreachable(f"{mirror.outage()} {remedy}")
        try:
            return mirror.holds_run()
        except DamagedMirror:
            if had_run and self._folder.newest_good(skip_mirrored=True).checkpoint:  # this folder can mend it
                return False
            raise

    def _was_sent_here(self) -> bool:
        progress = mirror_progress.read(self._folder)
        return progress is not None and progress["url"] == self._mirror.url

    def _last_attempt(self) -> int:
        return max((attempt.number for attempt in self._folder.history()), default=0)

    def _last_step(self) -> int:
        return max(store.steps(self._folder.checkpoints), default=-1)

    def attempt_has_started(self) -> bool:
        """Return whether this command has an attempt on record, which it has only once the restore is verified."""
        stage = self._stage
        # A full disk may have cost the line in attempts.jsonl. Then the first checkpoint tells.
        return bool(stage.claim) or self._last_attempt() > stage.last_attempt or self._last_step() > stage.last_step

    def is_finished_and_unattended(self) -> bool:
        """Return whether the folder's run is finished, and no other machine has been seen writing to the mirror."""
        if [attempt.state for attempt in self._folder.history()[-1:]] != ["finished"]:
            return False
        self._read_run()
        if self._stage.record not in (None, self._mirror.record.number):
            return False
        self._require_known_run()
        return True

    def claim(self) -> None:
        """Become the mirror's writer. Raise `Superseded` if another machine has gone on with the run meanwhile."""
        mirror, stage = self._mirror, self._stage
        while not self.is_claimed:
            self._read_run()
            if mirror.record.number < (stage.claim or stage.record or 0):
                raise mirror.outage()
            if stage.claim and not mirror.is_ours():
                raise Superseded
            if stage.record is None and not mirror.is_ours():
                mirror.require_create_if_absent()
            self._require_known_run()
            self.is_claimed = mirror.is_ours() or mirror.claim()
        stage.claim = mirror.record.claim
        self._report(stage)

    def _require_known_run(self) -> None:
        """Raise `Superseded` if the mirror has gained a checkpoint from an attempt that the folder does not know.

        An attempt that it does know is the live run that this one takes over from. Its newer checkpoints stay.
        """
        mirror = self._mirror
        is_news = mirror.record.number != self._stage.record and not mirror.is_ours()
        summaries = mirror.record.checkpoints
        if not summaries or (not is_news and all("attempt" in summary for summary in summaries.values())):
            return
        fetch.Download(mirror, self.scratch, local=self._folder).file(self._folder.attempts.name)
        starts = lineage.starts_of(self.scratch)
        # An earlier release did not note who saved each checkpoint. It was the last attempt to start before its step.
        summaries = {
            step: {"attempt": _saver_of(int(step), starts, self._stage.last_attempt), **summary}
            for step, summary in summaries.items()
        }
        mirror.record = dataclasses.replace(mirror.record, checkpoints=summaries)
        newest = mirror.record.steps()[-1]
        if not is_news or summaries[str(newest)]["seal"] == lineage.seal_of(self._folder, newest):
            return
        saver = summaries[str(newest)]["attempt"]
        if saver not in starts or starts[saver] != lineage.starts_of(self._folder).get(saver):
            raise Superseded

    def note(self, problem: str | None = None) -> None:
        """Write .mirror.json. A checkpoint that is damaged, or that the folder has not reached, does not count."""
        mirror, record = self._mirror, self._mirror.record
        earlier = mirror_progress.read(self._folder)
        if problem and earlier and earlier["url"] == mirror.url:
            mirror_progress.write(self._folder, mirror.url, earlier["step"], earlier["time"], problem)
            return
        last_step = self._last_step()
        steps = (step for step in reversed(record.steps()) if step <= last_step and not mirror.is_damaged(step))
        step = next(steps, None)
        mirror_progress.write(self._folder, mirror.url, step, record.time, problem or fetch.known_damage(mirror))


def _saver_of(step: int, starts: lineage.Starts, otherwise: int) -> int:
    """Return the number of the last attempt that started before a step, which is the one that saved it."""
    return max((number for number, start in starts.items() if start.step < step), default=otherwise)
