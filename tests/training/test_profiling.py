import json
from pathlib import Path

from support import assert_same, column, tiny


def test_a_profile_has_five_steps_changes_no_bit_and_is_not_remembered(straight):
    text = tiny("run", "trainer.profile=true", "trainer.stop_at=10").text
    (trace,) = Path("run/profiles").iterdir()
    names = [event.get("name") for event in json.loads(trace.read_text())["traceEvents"]]
    assert names.count("Optimizer.step#SGD.step") == 5
    assert "Wrote a trace of 5 steps" in text and str(trace) in text
    tiny("run")
    assert list(Path("run/profiles").iterdir()) == [trace]
    assert_same("run", straight())


def test_a_short_run_writes_what_it_has_or_says_why_there_is_nothing():
    assert "Wrote a trace of 2 steps" in tiny("five", "trainer.profile=true", "trainer.max_steps=5").text
    assert "wrote no trace" in tiny("three", "trainer.profile=true", "trainer.max_steps=3").text


def test_the_share_of_time_spent_waiting_for_data_reaches_the_curve():
    tiny("run", "trainer.max_steps=5")
    assert 0 < column("run", "work/data_wait_share")[-1] <= 1
