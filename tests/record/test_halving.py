"""Successive halving over curves that are given by hand, and search.json."""

import dataclasses
from fractions import Fraction
from pathlib import Path

import pytest

from harness import InputError
from harness.record.search import halving, plan
from harness.record.search.trial_curve import TrialCurve

PLAN = plan.SearchPlan({"a": "x"}, {}, "1/3", 1, [plan.Trial(n, {"a": n}, [f"a={n}"]) for n in range(4)], "command")


def curve(*values, **more):
    """A run of 30 steps, which has had one evaluation of its accuracy for each 10 steps so far."""
    step = 10 * len(values)
    evaluations = {10 * number: value for number, value in enumerate(values, 1)}
    whole = TrialCurve(0, step, 30, step, step == 30, None, "val/accuracy", "max", evaluations)
    return dataclasses.replace(whole, **more)


def states(*curves):
    standings = halving.standings(plan.SearchFolder(Path("tune")), PLAN, curves)
    return [(standing.trial.number, standing.state) for standing in standings.trials]


@pytest.mark.parametrize(
    ("trials", "keep", "expected"),
    [
        (27, "1/3", [(27, "1/9"), (9, "1/3"), (3, "1")]),
        (8, "1/2", [(8, "1/4"), (4, "1/2"), (2, "1")]),
        (2, "1/10", [(2, "1/10"), (1, "1")]),
        (27, "1", [(27, "1")]),
        (1, "1/3", [(1, "1")]),
    ],
)
def test_the_rungs(trials, keep, expected):
    assert [(rung.trials, str(rung.part)) for rung in halving.rungs(trials, Fraction(keep))] == expected


def test_a_tie_goes_to_the_earlier_trial_and_values_after_the_rung_do_not_count():
    ranked = states(curve(0.1, 0.9), curve(0.5), curve(0.5), curve(None))
    assert ranked == [(1, "waiting"), (2, "pruned"), (0, "pruned"), (3, "diverged")]


def test_nothing_is_pruned_while_a_score_could_still_be_rolled_back():
    ranked = states(curve(0.1), curve(0.2), curve(0.3), curve(0.4, saved_step=5))
    assert dict(ranked) == {0: "paused", 1: "paused", 2: "paused", 3: "waiting"}


def test_the_next_best_takes_the_place_of_a_trial_that_diverges_later():
    ranked = states(curve(0.1), curve(0.2), curve(0.3), curve(0.4, diverged_at=15))
    assert ranked == [(2, "waiting"), (1, "pruned"), (0, "pruned"), (3, "diverged")]


def test_trials_that_monitor_different_metrics_are_not_ranked():
    with pytest.raises(InputError, match="different metrics"):
        states(curve(0.1), curve(0.2), curve(0.3), curve(0.4, monitor="val/loss"))


def test_a_damaged_plan_is_refused_with_a_remedy():
    content = PLAN.encode()
    assert plan.decode(content, "search.json") == PLAN
    for damaged in (content[:-5], content.replace(b"1/3", b"1/0"), content.replace(b'"number": 3', b'"number": 9')):
        with pytest.raises(InputError, match="Delete it"):
            plan.decode(damaged, "search.json")
