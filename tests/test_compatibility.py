"""What a release promises to the next: its run folders, commands, flags, keys and API."""

import argparse
import importlib
import inspect
import json
import shutil
from pathlib import Path

import pytest

import harness as package
from harness.cli import COMMANDS
from harness.config import yaml_files
from harness.config.groups import GROUPS
from harness.config.settings import CONF, class_of, flatten

from support import ROOT, assert_same, column, harness, kept, manifest, rows, seams, status

FIXTURES = Path(__file__).parent / "fixtures"


def test_a_format_1_run_opens_whole_and_resumes():
    shutil.copytree(FIXTURES / "format-1", "run")
    before = column("run")
    assert (status("run")["state"], status("run")["step"], kept("run")) == ("crashed", 14, [10])
    harness("check", "run"), harness("report", "run"), harness("export", "run", "-o", "weights.pt")
    harness("train", "resume=run")
    assert [row["step"] for row in rows("run")] == list(range(1, 21)) and column("run")[:10] == before[:10]
    assert status("run")["attempts"][-1]["seam"] in ("exact", "close")
    assert all(abs(new - old) < 1e-4 for new, old in zip(column("run"), before, strict=False))  # on any machine
    harness("check", "run")


def test_a_run_of_the_second_release_and_its_mirror_open_whole_and_resume_to_the_same_bits():
    """883dc57 paused this run at step 11. `straight` has the curve that it gave without a pause."""
    shutil.copytree(FIXTURES / "format-1-mirrored", ".", dirs_exist_ok=True)
    before = rows("run")
    shutil.copytree("mirror", "second-mirror")
    url, second_url = (Path(name).absolute().as_uri() for name in ("mirror", "second-mirror"))
    for copy in ("run", url):
        shown = status(copy)
        assert (shown["state"], shown["step"], shown["checkpoints"]) == ("stopped", 11, [3, 10, 11])
        assert shown["best"] == {"monitor": "val/loss", "mode": "min", "value": before[2]["val/loss"], "step": 3}
        harness("check", copy)

    # The run's record names the place where its mirror once was, so each command names the present one.
    recipe = json.loads(Path("run/attempts.jsonl").read_text().splitlines()[0])["command"][:-3]
    assert "from step 11" in harness("train", "resume=run", f"run.mirror={url}").text
    assert "from step 11" in harness(*recipe, "resume=auto", "run.dir=elsewhere", f"run.mirror={second_url}").text

    assert_same("elsewhere", "run")
    assert rows("run")[:11] == before and seams("run") == ["restored"]
    for key in ("train/loss", "val/loss", "val_ema/loss"):  # another processor may round differently
        assert column("run", key) == pytest.approx(column("straight", key), abs=1e-4)
    notes = manifest("run")["notes"]
    assert (notes["best"]["step"], notes["since_best"]) == (3, 6)
    for copy in ("run", url, second_url):
        assert status(copy)["step"] == 20
        harness("check", copy)


def public_names():
    for name in COMMANDS:
        importlib.import_module(f"harness.cli.{name}").add_arguments(parser := argparse.ArgumentParser(add_help=False))
        yield f"command {name}"
        yield from (f"flag {name} {flag}" for action in parser._actions for flag in action.option_strings)
    top = flatten({k: v for k, v in yaml_files.read(CONF / "config.yaml").items() if k not in ("defaults", "hydra")})
    yield from (f"key {key} {class_of(key)}" for key in top)
    yield from (f"option experiment={path.stem}" for path in (CONF / "experiment").glob("*.yaml"))
    for group, kinds in GROUPS.items():
        for kind in kinds:
            keys = [key for key in flatten(yaml_files.read(CONF / group / f"{kind}.yaml")) if key != "_kind_"]
            yield f"option {group}={kind}"
            yield from (f"key {group}={kind} {group}.{key} {class_of(f'{group}.{key}')}" for key in keys)
    yield from (f"api {name}" for name in package.__all__)
    for name, member in vars(package.Run).items():
        if name == "__init__" or f"`run.{name}" in (ROOT / "docs/own-loop.md").read_text():  # the rest is the trainer's
            yield f"api Run.{name}"
            for one in list(inspect.signature(member).parameters.values())[1:] if callable(member) else ():
                yield f"api Run.{name} {one.replace(annotation=one.empty)}"


def test_the_public_names_are_those_on_record():
    """A line may be added to the record. None may ever leave it."""
    assert sorted(public_names()) == (FIXTURES / "public.txt").read_text().splitlines()
