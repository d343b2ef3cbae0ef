from pathlib import Path

from support import contents, harness, seams, tiny


def test_hidden_state_across_a_clean_stop_takes_a_replay_to_show():
    tiny("run", "model._target_=mine.Counting", "trainer.stop_at=9", "checkpoint.keep_last=1", "checkpoint.overlap=0")
    tiny("run", "model._target_=mine.Counting", "checkpoint.keep_last=1")
    assert seams("run") == ["restored"]
    found = harness("check", "run", "--replay", "--json", status=1).json["replay"]
    assert (found["verdict"], found["step"], found["key"]) == ("broken", 10, "train/loss")


def test_a_replay_proves_a_clean_stop_and_leaves_the_run_untouched():
    tiny("run", "trainer.stop_at=17", "checkpoint.keep_last=9")
    tiny("run", "checkpoint.keep_last=9")
    before = contents("run"), Path("run/train.log").read_text()
    found = harness("check", "run", "--replay", "--json").json["replay"]
    assert (found["verdict"], found["start"], found["end"], found["steps"], found["states"]) == (
        "exact",
        15,
        20,
        5,
        [20],
    )
    assert (contents("run"), Path("run/train.log").read_text()) == before


def test_changed_numerics_make_a_close_seam_and_an_inconclusive_replay():
    tiny("run", FAULTS="bug@20", status=1)
    assert "precision fp32 -> bf16" in tiny("run", "precision=bf16").text
    assert seams("run") == ["close"]
    text = harness("check", "run", "--replay").text
    assert "proves nothing" in text and "Inconclusive" in text and "OK" not in text


def test_a_replay_runs_the_recorded_code_and_eval_names_an_edit():
    source = "import mine\n\nclass Net(mine.Net):\n    def forward(self, x):\n        return 1 * super().forward(x)\n"
    Path("own.py").write_text(source)
    tiny("run", "model._target_=own.Net", "trainer.stop_at=17"), tiny("run", "model._target_=own.Net")
    unedited = harness("eval", "run", "--json")
    assert "has changed" not in unedited.text
    Path("own.py").write_text(source.replace("1 *", "7.0 *"))
    assert harness("check", "run", "--replay", "--json").json["replay"]["verdict"] == "exact"
    assert "own.py has changed" in harness("eval", "run").text
    assert harness("eval", "run", "code=recorded", "--json").text == unedited.text
