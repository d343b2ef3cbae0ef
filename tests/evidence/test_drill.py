import re
from pathlib import Path

import pytest

from support import ROOT, TINY, WARM_SCRIPTS, harness


def test_a_drill_passes_a_sound_configuration_and_leaves_nothing():
    assert "Passed" in harness("drill", *TINY, "data.workers=1").text
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_a_drill_tells_an_unseeded_generator():
    found = harness("drill", *TINY, "data.train._target_=mine.Unseeded", "--json", status=1).json
    assert (found["verdict"], found["step"]) == ("not repeatable", 1) and "default_rng" in found["cause"]


@pytest.mark.slow
def test_a_drill_tells_and_names_a_counter_outside_the_state_dict():
    text = harness("drill", *TINY, "model._target_=mine.Counting", status=1).text
    assert "Repeatable, but not resumable" in text and "Likely cause: model.seen changes" in text
    assert re.search(r"at step \d+, the state differs in model/body.0.weight", text)


@pytest.mark.slow
def test_a_drill_crosses_two_ends_of_long_epochs_and_an_evaluation_and_says_so():
    long_epochs = ("data.train.count=4000", "eval.every_steps=1000")
    coverage = harness("drill", *TINY, *long_epochs, "--json").json["coverage"]
    assert coverage["epoch_ends"] == coverage["evaluations"] == [16, 32] and len(coverage["other_steps"]) == 2
    assert coverage["not_covered"] == ["whatever happens only after step 40"]


@pytest.mark.slow
def test_a_drill_of_few_steps_has_shorter_epochs():
    text = harness("drill", *TINY, "data.train.count=4000", "trainer.stop_at=9").text
    assert "with epochs of at most 3 batches, and resumes from an epoch's end (3, 6)" in text


@pytest.mark.slow
def test_a_drill_fails_the_example_without_its_scheduler():
    source = (ROOT / "examples/own_loop.py").read_text()
    Path("forgetful.py").write_text(source.replace(", scheduler=scheduler", ""))
    text = harness("drill", "forgetful.py", status=1, plant=WARM_SCRIPTS).text
    assert "scheduler changes in training, and is not tracked" in text


@pytest.mark.slow
def test_a_drill_warns_only_of_a_forgotten_variable_that_decides_something():
    source = (ROOT / "examples/own_loop.py").read_text().replace("with Run(", "best, total = 0, 0\nwith Run(")
    keeps_the_best = "total += 1\n        if accuracy > best:\n            best = float(accuracy)\n        print("
    Path("careful.py").write_text(source.replace("print(", keeps_the_best))
    assert harness("drill", "--json", "careful.py", plant=WARM_SCRIPTS).json["note"].startswith("best starts anew")
