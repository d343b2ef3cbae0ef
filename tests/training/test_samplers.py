"""The user's sampler may keep state from one epoch to the next."""

import pytest

from support import assert_same, column, harness, only_run, tiny

RESHUFFLED = "data.sampler._target_=mine.Reshuffled"


def test_a_sampler_that_shuffles_in_place_survives_stops_and_kills_in_an_epoch_and_at_its_edge(straight):
    every_epoch = "checkpoint.every_steps=7"
    tiny("stopped", RESHUFFLED, "trainer.stop_at=9")
    tiny("stopped", RESHUFFLED, "trainer.stop_at=14")
    tiny("stopped", RESHUFFLED)
    tiny("killed", RESHUFFLED, FAULTS="kill@12")
    tiny("edge", RESHUFFLED, every_epoch, FAULTS="kill@16")
    for run in ("stopped", "killed", "edge"):
        assert_same(run, straight(RESHUFFLED))


@pytest.mark.parametrize("step", [9, 14])
def test_a_fork_goes_on_in_its_parents_order(step, straight):
    tiny("parent", RESHUFFLED, f"trainer.stop_at={step}")
    harness("train", "fork=parent")
    assert column(only_run()) == column(straight(RESHUFFLED))[step:]


def test_a_fork_on_fewer_samples_starts_the_sampler_afresh():
    tiny("parent", RESHUFFLED, "trainer.stop_at=7")
    harness("train", "fork=parent", "data.train.count=24", "trainer.epochs=2")
    assert len(column(only_run())) == 3
