from pathlib import Path

from support import harness, tiny


def test_load_says_that_the_models_code_was_edited():
    Path("edited.py").write_text("import mine\n\nclass Net(mine.Net):\n    scale = 1\n")
    Path("use.py").write_text("import harness\n\nharness.load('run')\n")
    tiny("run", "model._target_=edited.Net", "trainer.max_steps=2")
    assert "edited.py" not in harness("use.py").text
    Path("edited.py").write_text("import mine\n\nclass Net(mine.Net):\n    scale = 10\n")
    assert "edited.py" in harness("use.py").text
