from hypothesis import given
from hypothesis import strategies as st

from harness.checkpoint import policy
from harness.config.schema import CheckpointConfig


@given(
    st.dictionaries(st.integers(0, 60), st.none() | st.integers(0, 9), min_size=1),
    st.integers(1, 4),
    st.none() | st.integers(1, 9),
    st.integers(0, 3),
)
def test_pruning_after_each_save_keeps_the_last_every_nth_and_the_best(saves, last, every, best):
    rules, on_disk = CheckpointConfig(None, None, last, every, best), set()
    costs = {step: cost for step, cost in saves.items() if cost is not None}
    for step in sorted(saves):
        on_disk = policy.kept(rules, {*on_disk, step}, costs)
        assert step in on_disk
    winners = [step for _, step in sorted((cost, step) for step, cost in costs.items())[:best]]
    assert on_disk == {*sorted(saves)[-last:], *(step for step in saves if every and not step % every), *winners}


def test_a_save_is_due_at_the_multiples_of_its_interval_and_at_no_other_step():
    rules = CheckpointConfig(5, None, 1, 7, 0)
    assert [step for step in range(1, 16) if policy.is_due(rules, step, 1e9)] == [5, 7, 10, 14, 15]


def test_the_interval_follows_the_crashes_and_the_cost_and_every_seconds_stays_the_longest():
    rules = CheckpointConfig(None, 15, 1, None, 0)
    assert policy.best_interval(rules, policy.Crashes(4, 400), cost=0.5, duration=1) == 10
    assert policy.best_interval(rules, policy.Crashes(1, 400), cost=0.5, duration=1) == 20
    assert policy.best_interval(rules, policy.Crashes(4, 400), cost=0.5, duration=30) == 60
    calm = policy.best_interval(rules, policy.Crashes(0, 400), 0.5, 1)
    assert [policy.is_due(rules, 1, 12, 10), policy.is_due(rules, 1, 12, calm)] == [True, False]
    assert policy.is_due(rules, 1, 15, 20) and not policy.is_due(CheckpointConfig(None, None, 1, None, 0), 1, 99, 10)


def test_before_any_crash_the_gap_starts_short_and_grows_if_saves_are_cheap():
    rules = CheckpointConfig(None, 120, 1, None, 0)
    ages = [policy.Crashes(0, seconds) for seconds in (0, 10, 100, 1000)]
    assert [policy.best_interval(rules, age, cost=0.005, duration=0.1) for age in ages] == [1, 1, 10, 100]
    assert [policy.best_interval(rules, age, cost=2, duration=3) for age in ages] == [200] * 4
    by_steps = CheckpointConfig(50, 120, 1, None, 0)
    assert not policy.is_due(by_steps, 1, 119, policy.best_interval(by_steps, ages[0], cost=0.005, duration=0.1))
