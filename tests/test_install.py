"""An installed harness trains from any folder."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, kept, only_run, python

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_brings_its_configs_and_finds_the_users_code(source):
    clone, site = Path("../clone").resolve(), Path("../site").resolve()
    for folder in ("harness", "conf"):
        shutil.copytree(ROOT / folder, clone / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, clone)
    if source == "git":
        git = ("git", "-C", clone, "-c", "user.name=test", "-c", "user.email=test@localhost")
        for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Add everything"]):
            subprocess.run([*git, *words], check=True)
        wanted = f"git+{clone.as_uri()}"
    else:
        python("-m", "pip", "wheel", "--no-deps", "--wheel-dir", clone / "dist", clone)
        (wanted,) = clone.glob("dist/resumable_harness-*.whl")
    python("-m", "pip", "install", "--no-deps", "--target", site, wanted)
    shutil.rmtree(clone)
    shutil.copytree(ROOT / "examples/own_project", ".", dirs_exist_ok=True)

    installed = {"PYTHONPATH": str(site), "executable": sys.executable}
    assert str(site) in python("-c", "from harness.config.settings import CONF; print(CONF)", **installed)
    python(site / "bin/harness", "train", "-cd", "conf", "experiment=spirals", "trainer.stop_at=3", **installed)
    python("-m", "harness", "report", "runs", **installed)
    assert kept(only_run()) == [0, 3]
