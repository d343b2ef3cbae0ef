import re
from pathlib import Path

from support import TINY, harness


def test_a_drill_passes_a_sound_configuration_and_leaves_nothing():
    assert "Passed" in harness("drill", *TINY, "data.workers=1").text
    assert not list(Path().iterdir())


def test_a_drill_tells_an_unseeded_generator():
    found = harness("drill", *TINY, "data.train._target_=mine.Unseeded", "--json", status=1).json
    assert (found["verdict"], found["step"]) == ("not repeatable", 1) and "default_rng" in found["cause"]


def test_a_drill_tells_and_names_a_counter_outside_the_state_dict():
    text = harness("drill", *TINY, "model._target_=mine.Counting", status=1).text
    assert "Repeatable, but not resumable" in text and "Likely cause: model.seen changes" in text
    assert re.search(r"at step \d+, the state differs in model/body.0.weight", text)
