import json
import os
import shutil
from pathlib import Path

from support import ROOT, assert_same, harness, installed, refused, rows, tiny


def alter(run, step, key="train/loss"):
    altered = [{**row, key: row[key] + 1e-7} if row["step"] == step else row for row in rows(run)]
    Path(run, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in altered))


def test_a_run_is_reproduced_after_its_project_was_deleted_and_an_altered_loss_is_named():
    shutil.copytree(ROOT / "examples/own_project", "project")
    os.chdir("project")
    harness("train", "--config-dir", "conf", "experiment=spirals", "run.dir=../run", "trainer.stop_at=120")
    os.chdir("..")
    shutil.rmtree("project")
    assert "Reproduced: identical in 120 shared steps, and the whole state" in harness("reproduce", "run").text
    alter("run", 37)
    assert harness("reproduce", "run", "--steps", 36, "--json").json["reproduced"]
    found = harness("reproduce", "run", "--json", status=1).json
    assert (found["step"], found["environment"]) == (37, []) and "torch==" in Path(found["requirements"]).read_text()
    assert sorted(os.listdir()) == ["run"]


def test_what_differs_in_the_environment_is_named():
    tiny("run", plant=[("faults.add_to_path", installed("gone", "1.2").split(os.pathsep)[0])])
    alter("run", 14, "val/loss")
    text = harness("reproduce", "run", status=1).text
    assert "at step 14, val/loss is" in text and "gone 1.2 -> (not set)" in text and "pip install -r" in text


def test_a_missing_row_is_no_success(straight):
    shutil.copytree(straight(), "run")
    lines = Path("run/metrics.jsonl").read_text().splitlines(keepends=True)
    Path("run/metrics.jsonl").write_text("".join(lines[:4] + lines[5:]))
    assert harness("reproduce", "run", "--json", status=1).json["step"] == 5
    assert "has only 21 steps" in refused("reproduce", "run", "--steps", 22)
    assert "takes seed from the record" in refused("reproduce", "run", "seed=1")


def test_numerics_that_changed_in_mid_run_and_a_fork_whose_parent_went_on_are_reproduced():
    tiny("parent", "trainer.stop_at=4")
    harness("train", "fork=parent", "run.dir=run", "optimizer.lr=0.01", "trainer.stop_at=9")
    harness("train", "resume=parent"), harness("train", "resume=run", "trainer.micro_batches=2", "precision=bf16")
    assert "identical in 17 shared steps, and the whole state at step 21" in harness("reproduce", "run").text


def test_a_runs_config_is_a_config_for_train(straight):
    harness("train", "--config-dir", straight(), "run.dir=one")
    harness("train", "--config-name", straight() / "config.yaml", "run.dir=two", "checkpoint.keep_last=1")
    assert_same("one", straight()), assert_same("two", straight())
