"""Reading a search's overrides, and drawing its trials."""

import math

import pytest

from harness import InputError
from harness.config import compose
from harness.config.compose import Composer
from harness.launch.search import request, space


def read(*overrides):
    return request.read(Composer(), compose.prepare_overrides(overrides))


def drawn(count, *overrides, seed=0):
    return space.draw(space.of(compose.parse(overrides)), seed, count)


def test_a_trial_follows_from_the_seed_and_its_number():
    overrides = ("a=tag(log,interval(1e-4,1))", "b=choice(x,'y z',[1,2])", "c=int(interval(1,4))")
    trials = drawn(16, *overrides)
    assert drawn(7, *reversed(overrides)) == trials[:7] != drawn(7, *overrides, seed=1)
    assert space.draw(space.of(compose.parse(overrides)), 0, 16, trials[:7]) == trials
    assert sorted(math.floor(math.log10(trial.values["a"])) for trial in trials) == sorted([-4, -3, -2, -1] * 4)
    assert sorted(trial.values["c"] for trial in trials) == sorted([1, 2, 3, 4] * 4)
    assert {str(trial.values["b"]) for trial in trials} == {"x", "y z", "[1, 2]"}


def test_no_two_trials_are_the_same():
    assert len({tuple(trial.overrides) for trial in drawn(15, "a=1,2,3", "b=range(5)")}) == 15
    values = {trial.values["a"] for trial in drawn(64, "a=interval(0.9999,0.99999)")}
    assert len(values) == 64 and min(values) >= 0.9999 and max(values) <= 0.99999


def test_a_trials_config_is_the_one_that_train_composes():
    search = read("optimizer=glob(adam*)", "optimizer.lr=interval(0,1)", "model.dropout=${optimizer.lr}")
    trials = space.draw(search.space, 0, 4)
    assert {trial.values["optimizer"] for trial in trials} == {"adam", "adamw"}
    for trial in trials:
        assert search.config_of(trial) == Composer().config([*search.fixed, *trial.overrides])


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("search.trial=3", "search.trials"),
        ("search.trials=0", "whole number from 1"),
        ("search.keep=1/0", "search.keep must be"),
        ("search.keep=2", "search.keep must be"),
        ("seed=1", "needs a setting to vary"),
        ("eval.monitor=a,b", "the same for all trials"),
        ("optimizer.lr=interval(1,0)", "the lower one first"),
        ("optimizer.lr=tag(log,interval(0,1))", "cannot reach 0"),
        ("optimizer.lr=tag(lg,interval(0,1))", "a tag that a search does not know"),
        ("optimizer.lr=shuffle(1,2)", "Drop shuffle"),
    ],
)
def test_a_wrong_request_is_refused(wrong, message):
    with pytest.raises(InputError, match=message):
        read(wrong)
