"""These records find the boundaries in a drill's straight run, choose where to interrupt, and say what that covered."""

from dataclasses import dataclass

from harness.metrics import keys, rows
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.script.state_recorder import Recording

FEWEST_STEPS = 3


@dataclass(frozen=True)
class Boundaries:
    """Boundaries list the steps of a straight run after which something besides the next step happened."""

    first: int
    last: int
    epoch_ends: list[int]  # those that another step follows
    evaluations: list[int]
    mid_updates: list[int]  # gradients were half accumulated, so a real stop would have waited
    has_epochs: bool
    finished: bool

    @staticmethod
    def of(straight: RunFolder) -> "Boundaries":
        """Read them from the run's rows and recordings. A run that is too short to drill is refused."""
        attempts = straight.history()
        if not attempts:
            raise InputError(
                "The script took no step in a harness.Run, or in the one that --run names, "
                "so there is nothing to drill."
            )
        first = attempts[0].start_step
        last = attempts[-1].end_step or 0
        if last - first < FEWEST_STEPS:
            count = console.count(last - first, "step")
            raise InputError(f"A run of {count} is too short to drill. Give it {FEWEST_STEPS} or more.")
        recordings = {step: Recording.read(straight.path, step) for step in range(first + 1, last)}
        curve = {row["step"]: row for row in rows.read(straight.metrics) if row}
        epochs = {step: row.get("epoch") for step, row in curve.items()}
        return Boundaries(
            first,
            last,
            epoch_ends=[step for step in recordings if epochs.get(step) != epochs.get(step + 1)],
            evaluations=[step for step in recordings if any(map(keys.is_evaluation, curve.get(step, ())))],
            mid_updates=[step for step, recording in recordings.items() if _is_mid_update(recording)],
            has_epochs=any(recording.epoch or recording.offset for recording in recordings.values()),
            finished=attempts[-1].state == "finished",
        )

    @property
    def count(self) -> int:
        """Return the number of steps."""
        return self.last - self.first

    def wants_shorter_epochs(self, usual_steps: int) -> bool:
        """Return whether slow steps, or an early `trainer.stop_at`, kept the run from crossing two ends of epochs."""
        is_cut_short = self.count < usual_steps
        return self.has_epochs and len(self.epoch_ends) < 2 and is_cut_short and not self.finished


def _is_mid_update(recording: Recording) -> bool:
    has_gradients = any(path.startswith("_leftovers/gradients/") for path in recording.state)
    return has_gradients and recording.offset > 0 and recording.state.get("_leftovers/stepped") == "[]"


@dataclass(frozen=True)
class Interruptions:
    """Interruptions say which steps to save, after which to kill the process, and at which to pause."""

    saves: list[int]
    kills: list[int]
    pauses: list[int]

    @staticmethod
    def among(boundaries: Boundaries) -> "Interruptions":
        """Choose to resume from two ends of epochs, from an evaluation, and from two steps between those."""
        special = {*boundaries.epoch_ends, *boundaries.evaluations}
        inside = range(boundaries.first + 1, boundaries.last)
        plain = [step for step in inside if step not in special and step not in boundaries.mid_updates]
        chosen = {*boundaries.epoch_ends[:2], *plain[len(plain) // 5 :][:1], *plain[3 * len(plain) // 5 :][:1]}
        if not chosen & set(boundaries.evaluations):
            chosen.update(boundaries.evaluations[:1])
        if len(chosen) < 3:
            chosen.update(plain[5 * len(plain) // 6 :][:1] or inside[-1:])
        # Kills and pauses take turns. A kill comes up to two steps after its checkpoint, so that those are repeated.
        steps = sorted(chosen)
        following = [*steps[1:], boundaries.last]
        saves, kills, pauses = [], [], []
        for number, (step, next_step) in enumerate(zip(steps, following, strict=True)):
            if number % 3 == 1 or next_step - step < 2:
                pauses.append(step)
            else:
                saves.append(step)
                kills.append(min(step + 2, next_step - 1))
        return Interruptions(saves, kills, pauses)

    def __str__(self) -> str:
        parts = {"killed after step": self.kills, "paused at step": self.pauses}
        return "; ".join(f"{what} {', '.join(map(str, steps))}" for what, steps in parts.items() if steps)


@dataclass(frozen=True)
class Coverage:
    """A Coverage says at which kinds of boundary a drill has resumed, and at which not. Its fields are JSON keys."""

    steps: int
    epoch_batches: int  # epochs that are longer were cut to this many batches
    epoch_ends: list[int]  # the steps from which it resumed, by their kind
    evaluations: list[int]
    other_steps: list[int]
    not_covered: list[str]

    @staticmethod
    def of(boundaries: Boundaries, killed: RunFolder, epoch_batches: int) -> "Coverage":
        """Sort the steps from which the interrupted run really resumed."""
        resumes = sorted({attempt.start_step for attempt in killed.history()[1:]})
        epoch_ends = [step for step in resumes if step in boundaries.epoch_ends]
        evaluations = [step for step in resumes if step in boundaries.evaluations]
        gaps = []
        if not epoch_ends:
            gaps.append("the end of an epoch, since none was followed by a further step")
        elif len(epoch_ends) == 1:
            gaps.append("the end of a second epoch")
        if not evaluations:
            gaps.append("an evaluation, since none was logged")
        if not boundaries.finished:
            gaps.append(f"whatever happens only after step {boundaries.last}")
        elif boundaries.has_epochs:
            gaps.append(f"whatever happens only after step {boundaries.last}, if real epochs are longer than these")
        others = [step for step in resumes if step not in (*epoch_ends, *evaluations)]
        return Coverage(boundaries.count, epoch_batches, epoch_ends, evaluations, others, gaps)

    def __str__(self) -> str:
        kinds = {"an epoch's end": self.epoch_ends, "an evaluation": self.evaluations, "other steps": self.other_steps}
        resumes = "; ".join(f"{kind} ({', '.join(map(str, steps))})" for kind, steps in kinds.items() if steps)
        cut = f", with epochs of at most {self.epoch_batches} batches" if self.epoch_ends else ""
        text = f"Covered: {self.steps} steps{cut}, and resumes from {resumes}."
        return f"{text}\nNot covered: {'; '.join(self.not_covered)}." if self.not_covered else text
