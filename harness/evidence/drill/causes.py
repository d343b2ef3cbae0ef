"""These functions work out why a drill has failed, and give the advice that fits what was found."""

from dataclasses import dataclass

from harness.evidence.compare import Comparison
from harness.metrics import keys
from harness.record.folder import RunFolder
from harness.runtime import console
from harness.script.state_recorder import Recording
from harness.script.untracked import NOT_TRACKED, WAS_REPLACED

_TRACK_IT = "Make it once, above the loop, and give it to run.track."


def why_not_repeatable(folder: RunFolder) -> str:
    """Return the likely reason why two uninterrupted runs differ, with its remedy."""
    if not folder.numerics()["trainer.deterministic"]:
        return "trainer.deterministic is false, which allows kernels whose results vary. Set it to true."
    return (
        "Something draws from a generator that the harness does not seed, such as np.random.default_rng() or "
        "random.Random(), or depends on the clock or on a set's order. Draw from the global generators of "
        "torch, NumPy or random instead. In a script, seed what is drawn before its Run is entered."
    )


def untracked_objects(folder: RunFolder) -> list[str]:
    """Return what a run's seams say of objects that change in training and are not tracked."""
    return [part for fault in _faults(folder) for part in fault.split("; ") if NOT_TRACKED in part]


def _faults(folder: RunFolder) -> list[str]:
    seams = [attempt.seam for attempt in folder.history() if attempt.seam]
    return [seam.detail for seam in seams if seam.verdict == "broken"]


@dataclass(frozen=True)
class Diagnosis:
    """A Diagnosis holds the recordings of an interrupted run against those of two identical straight runs."""

    straight: RunFolder
    again: RunFolder
    killed: RunFolder
    comparison: Comparison  # of the straight run and the interrupted one
    is_script: bool

    def cause(self) -> str | None:
        """Return why the run is not resumable, with the remedy, or None if nothing is wrong."""
        faults = _faults(self.killed)
        untracked = untracked_objects(self.killed)
        if untracked:
            return f"{untracked[0]}. {_TRACK_IT}"
        if self.comparison.identical:
            return f"A seam is broken: {faults[0]}." if faults else None
        return " ".join(self._advice()) or self._general_advice()

    def note(self) -> str | None:
        """Return a warning about variables that start anew and that the loop's decisions go by, if there are any."""
        names = [name for name in self._forgotten() if _root(name) in self._at(self.straight, None).deciding]
        if not names:
            return None
        return (
            f"{console.some(names)} starts anew at a resume, and a condition in the loop goes by it. "
            "That changed nothing in these steps. Keep it in a dict, and track that."
        )

    def _advice(self) -> list[str]:
        """Return a sentence for each kind of untracked value that differed when the runs first did."""
        step = self.comparison.step or 0
        differing = self._differing(step, self._at(self.killed, step))
        # An epoch's last step ends outside the loop over the batches, so the step before it is asked too.
        enumerated = {*self._at(self.straight, step).counters, *self._at(self.straight, step - 1).counters}
        counters = [name for name in differing if name in enumerated]
        attributes = [name for name in differing if self._is_attribute(name)]
        variables = [name for name in self._forgotten() if name not in (*attributes, *counters)]
        advice = [f"{name} {WAS_REPLACED}. {_TRACK_IT}" for name in self._lost_optimizers(step)]
        if attributes:
            advice.append(
                f"{console.some(attributes, 3)} changes during training, and is in no state_dict. Make it a buffer, or "
                "return it from get_extra_state. A dataset must not keep state at all."
            )
        if counters:
            advice.append(
                f"{console.some(counters)} comes from enumerate, which starts again at 0 after a resume in mid-epoch. "
                "Count by run.step instead."
            )
        if variables:
            advice.append(
                f"{console.some(variables)} starts anew at a resume. Give it to run.track: a number inside a dict, "
                "and an object that has no state_dict inside harness.Opaque."
            )
        return advice

    def _lost_optimizers(self, step: int) -> list[str]:
        """Return the loop's own optimizers that the straight run had at `step`, and the interrupted one had not."""
        has_still = self._at(self.killed, step).replaced
        return [name for name in self._at(self.straight, step).replaced if name not in has_still]

    def _general_advice(self) -> str:
        if self.comparison.key and keys.is_lr(self.comparison.key):
            return "The scheduler keeps something outside its state_dict. Add it there."
        if self.is_script:
            return (
                "Something that is not tracked goes on from step to step, such as an iterator, a cache or a second "
                "loader. Give state to run.track, and a further loader to run.batches(other, name='other')."
            )
        return (
            "Something changes during training, and is in no state_dict: a global counter, a cache, or a generator "
            "of your own. Keep it in the state_dict of the model, the task or the optimizer."
        )

    def _is_attribute(self, name: str) -> bool:
        tracked = {path.partition("/")[0] for path in self._at(self.straight, None).state}
        return not self.is_script or ("." in name and _root(name) in tracked)

    def _at(self, folder: RunFolder, step: int | None) -> Recording:
        """Return a run's recording of a step, or with None, of its first step."""
        return Recording.read(folder.path, folder.history()[0].start_step + 1 if step is None else step)

    def _differing(self, step: int, recording: Recording) -> list[str]:
        """Return the loose values that are not as both straight runs had them. A time, say, differs in those too."""
        expected = self._at(self.straight, step).loose
        repeated = self._at(self.again, step).loose
        return [
            name
            for name, text in recording.loose.items()
            if name in expected and expected[name] == repeated.get(name) and text != expected[name]
        ]

    def _forgotten(self) -> list[str]:
        """Return the variables that a script held on resuming, but not with the value that they had at that step."""
        names: dict[str, None] = {}
        for attempt in self.killed.history()[1:]:
            on_resuming = Recording.read(self.killed.path, attempt.start_step, resumed=True)
            names.update(dict.fromkeys(self._differing(attempt.start_step, on_resuming)))
        # An item of a list is not named beside the list.
        return [name for name in names if _root(name) == name or _root(name) not in names]


def _root(name: str) -> str:
    """Return the variable in a name such as `env.state` or `history[3]`."""
    return name.replace("[", ".").partition(".")[0]
