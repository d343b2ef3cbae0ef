"""This module does successive halving: from the trials' curves it works out which are pruned, and which train next.

The outcome depends on the plan and the curves alone. It does not depend on the order in which the trials were trained,
so neither a kill nor the number of jobs can change it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from harness.record.folder import RunFolder
from harness.record.search import trial_curve
from harness.record.search.plan import SearchFolder, SearchPlan, Trial
from harness.record.search.trial_curve import TrialCurve
from harness.runtime import console
from harness.runtime.errors import InputError

FEWEST_FINALISTS = 2  # so that the winner is chosen at full length
_STATE_ORDER = {"finished": 0, "waiting": 1, "paused": 1, "pruned": 1, "failed": 2, "diverged": 3}


@dataclass(frozen=True)
class Rung:
    """A rung is a stage of the search, in which so many trials are trained to a part of their length."""

    number: int  # counted from 1
    trials: int
    part: Fraction


def rungs(trials: int, keep: Fraction) -> list[Rung]:
    """Return the rungs of a search. For 27 trials and 1/3, these take 27 to a ninth, 9 to a third, and 3 to the end."""
    cuts = 0
    if keep < 1 and trials > 1:
        cuts = 1
        while trials * keep ** (cuts + 1) >= FEWEST_FINALISTS:
            cuts += 1
    return [Rung(cut + 1, max(1, round(trials * keep**cut)), keep ** (cuts - cut)) for cut in range(cuts + 1)]


@dataclass(frozen=True)
class Standing:
    """A standing says where one trial is in the search."""

    trial: Trial
    run: RunFolder
    curve: TrialCurve
    rung: Rung  # the highest that it was admitted to
    # One of finished, pruned, diverged and failed. While its rung is open, a trial is waiting if it has more to
    # train, and paused once it has got there.
    state: str

    @property
    def score(self) -> float | None:
        """Return the trial's best validation value: of its whole run if it has finished, or else up to its rung."""
        return self.curve.score(self._part)

    @property
    def _part(self) -> Fraction:
        return Fraction(1) if self.state == "finished" else self.rung.part

    def sort_key(self) -> tuple[int, int, float, int]:
        """Return a key that puts finished trials first, then the others by the rung they reached, each by its score."""
        height = 0 if self.state == "finished" else self.rung.number
        return _STATE_ORDER[self.state], -height, self.curve.cost(self._part), self.trial.number


@dataclass(frozen=True)
class Standings:
    """The standings are the state of a whole search at one moment."""

    plan: SearchPlan
    rungs: list[Rung]
    open_rung: Rung | None  # the first that has trials left to train; None when the search is over
    trials: list[Standing]  # best first

    @property
    def waiting(self) -> list[Standing]:
        """Return the trials that have yet to reach the open rung."""
        waiting = [standing for standing in self.trials if standing.state == "waiting"]
        return sorted(waiting, key=lambda standing: standing.trial.number)

    @property
    def best(self) -> Standing | None:
        """Return the sound trial with the best score so far. A finished one comes before any other."""
        scored = [standing for standing in self.trials if standing.score is not None]
        sound = [standing for standing in scored if standing.state not in ("failed", "diverged")]
        finished = [standing for standing in sound if standing.state == "finished"]
        return finished[0] if finished else min(sound, key=lambda standing: standing.curve.cost(), default=None)

    @property
    def winner(self) -> Standing | None:
        """Return the best trial, if the search is over and that trial has finished."""
        best = self.best
        return best if best and best.state == "finished" and self.open_rung is None else None

    @property
    def monitor(self) -> str | None:
        """Return the metric that ranks the trials, or None if none has been evaluated yet."""
        return next((standing.curve.monitor for standing in self.trials if standing.curve.monitor), None)

    def steps(self) -> tuple[int, int]:
        """Return how many steps the started trials have trained, and how many they would if none were pruned."""
        trained = 0
        unpruned = 0
        for standing in self.trials:
            curve = standing.curve
            has_ended = standing.state in ("finished", "diverged")
            trained += curve.step - curve.first_step
            unpruned += (curve.step if has_ended else curve.total_steps) - curve.first_step
        return trained, unpruned


def read(folder: SearchFolder) -> Standings:
    """Return the standings of the search in a folder."""
    plan = folder.read()
    return standings(folder, plan, [trial_curve.read(folder.run_of(trial)) for trial in plan.trials])


def standings(folder: SearchFolder, plan: SearchPlan, curves: Sequence[TrialCurve]) -> Standings:
    """Return the standings for the trials' curves, which are in the order of the plan's trials.

    Each rung admits the best of the rung before. If one of those diverges or fails, the next best takes its place.
    """
    _require_one_metric(folder, curves)
    all_rungs = rungs(len(plan.trials), Fraction(plan.keep))
    places: dict[int, tuple[Rung, str]] = {}
    candidates = list(plan.trials)
    open_rung = None
    for rung in all_rungs:
        admitted: list[Trial] = []
        for trial in candidates:
            if len(admitted) == rung.trials:
                places[trial.number] = places[trial.number][0], "pruned"
                continue
            state = _state_at(rung, curves[trial.number], trial.name in plan.failures)
            places[trial.number] = rung, state
            if state in ("waiting", "paused"):
                admitted.append(trial)
        if any(places[trial.number][1] == "waiting" for trial in admitted):
            open_rung = rung
            break
        costs = {trial.number: curves[trial.number].cost(rung.part) for trial in admitted}
        candidates = sorted(admitted, key=lambda trial: (costs[trial.number], trial.number))

    trials = []
    for trial, curve in zip(plan.trials, curves, strict=True):
        rung, state = places[trial.number]
        # A trial that was finished before the search was extended, or by hand, competes with the finalists.
        if curve.finished:
            state = "finished" if curve.cost() < math.inf else "diverged"
        trials.append(Standing(trial, folder.run_of(trial), curve, rung, state))
    return Standings(plan, all_rungs, open_rung, sorted(trials, key=Standing.sort_key))


def _state_at(rung: Rung, curve: TrialCurve, has_failed: bool) -> str:
    """Return the state of a trial that is admitted to a rung. One with no finite score there counts as diverged."""
    if curve.has_reached(rung.part):
        return "paused" if curve.cost(rung.part) < math.inf else "diverged"
    if curve.diverged_at is not None:
        return "diverged"
    return "failed" if has_failed else "waiting"


def _require_one_metric(folder: SearchFolder, curves: Sequence[TrialCurve]) -> None:
    metrics = sorted({f"{curve.monitor} ({curve.mode})" for curve in curves if curve.monitor})
    if len(metrics) > 1:
        raise InputError(
            f"The trials of {folder} cannot be ranked, since they monitor different metrics: {console.some(metrics)}. "
            "Search under another name, with an eval.monitor that they all have."
        )
