from pathlib import Path

import pytest

from harness.config import yaml_files

from support import (
    TINY,
    assert_same,
    harness,
    refused,
    tiny,
)


def test_a_config_saved_on_windows_just_works(straight):
    Path("my conf/experiment").mkdir(parents=True)
    text = Path(TINY[1], "experiment/tiny.yaml").read_text().replace("0.05", "5e-2").replace("\n", "\r\n")
    Path("my conf/experiment/windows.yaml").write_bytes(f"---\r\n{text}".encode("utf-8-sig"))
    harness("train", "--config-dir", "my conf", "experiment=windows", "run.dir=run", "trainer.stop_at=9")
    for path in (Path("run/config.yaml"), Path("run/checkpoints/step-00000009/manifest.json")):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert "damaged" not in harness("train", "resume=run").text
    assert_same("run", straight())


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40))
HUGE = {"large": "a: " + "x" * (2 << 20), "deep": "a: " + "[" * 5000 + "]" * 5000, "aliases": BOMB}


@pytest.mark.parametrize("content", HUGE.values(), ids=HUGE)
def test_a_config_beyond_any_real_size_is_refused(content):
    tiny("run", "trainer.stop_at=0")
    Path("conf/experiment").mkdir(parents=True)
    for path in ("run/config.yaml", "conf/experiment/huge.yaml"):
        Path(path).write_text(content)
    assert "limit of" in refused("train", "resume=run")
    assert "limit of" in refused("train", "--config-dir", "conf", "experiment=huge")


@pytest.mark.parametrize(
    "text", ["a: 1\nb:\n  c: [1, 2]\n", "a: &x [1]\nb: *x\n", "a: 'one\nb: two'\n", "# c\na: |\n  x\nb: 2"]
)
def test_reading_one_of_many_gives_the_same(text):
    Path("config.yaml").write_text(text)
    assert yaml_files.read_one_of_many(Path("config.yaml")) == yaml_files.read(Path("config.yaml"))
