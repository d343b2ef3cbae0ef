import json
import os
from pathlib import Path

import pytest
import yaml

from harness.checkpoint import manifest
from harness.config import secret_settings
from harness.config.compose import Composer
from harness.config.settings import settings_of
from harness.runtime import secrets
from harness.runtime.errors import InputError
from harness.training import targets

from support import PROJECT, TINY, WARM_SCRIPTS, assert_same, harness, refused, seams, tiny

SECRET = "hush-0123456789"
OWN = ("model=custom", "model._target_=builtins.dict")
MODEL = """
import os, hydra.utils

def make(token, fail=False, **arguments):
    assert token == os.environ["EXPECTED"]
    if fail:
        raise ValueError(f"401 for {token}")
    return hydra.utils.get_object(os.environ["INNER"])(**arguments)
"""


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    before = dict(os.environ)
    monkeypatch.setattr(secrets, "_seen", set())
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def guarded():
    """The overrides for the tiny model behind a function that checks its token."""
    Path("guarded.py").write_text(MODEL)
    os.environ["INNER"] = Composer(config_dir=str(PROJECT / "conf")).config(["experiment=tiny"]).model["_target_"]
    os.environ["EXPECTED"] = SECRET
    return "model._target_=guarded.make"


def holders(folder):
    paths = Path(folder).rglob("*")
    return [path for path in paths if "hush" in path.name or (path.is_file() and b"hush" in path.read_bytes())]


@pytest.mark.parametrize(
    ("overrides", "variable", "expected"),
    [
        (["+model.a=${oc.env:HF_TOKEN,null}"], "HF_TOKEN", {"a": SECRET}),
        (["+model.a=${oc.env:HF_TOKEN,null}"], None, {"a": None}),
        (["+model.a=${oc.env:HF_TOKEN,hush}"], None, {"a": "hush"}),
        (["+model.a='Bearer ${oc.env:HF_TOKEN,null}'"], "HF_TOKEN", {"a": f"Bearer {SECRET}"}),
        (["+model.a='${oc.env:UNSET,${oc.env:HF_TOKEN}}'"], "HF_TOKEN", {"a": SECRET}),
        (["+model.a='${oc.env:HF_TOKEN,${oc.env:HUB_TOKEN}}'"], "HUB_TOKEN", {"a": SECRET}),
        (["+model.api_key=${oc.env:PLAIN}", "+model.a=${model.api_key}"], "PLAIN", {"api_key": SECRET, "a": SECRET}),
        (["+model.token=hush", "+model.a=x${.token}"], None, {"token": "hush", "a": "xhush"}),
        ([f"+model.a={SECRET}"], "HF_TOKEN", {"a": SECRET}),
        (["+model.hub={api_key:hush,n:[1,0.5]}"], None, {"hub": {"api_key": "hush", "n": [1, 0.5]}}),
        (["+model.url='https://me:hush@host/x?sig=hush2'"], None, {"url": "https://me:hush@host/x?sig=hush2"}),
        (["+model.password=987654321"], None, {"password": 987654321}),
    ],
)
def test_a_secret_reaches_the_users_code_and_not_the_settings(overrides, variable, expected):
    if variable:
        os.environ[variable] = SECRET
    saved = settings_of(Composer().config([*OWN, *overrides]))
    assert "hush" not in json.dumps(saved) and "987654321" not in json.dumps(saved)
    resumed = Composer(base_for=lambda typed: saved).config([])
    assert resumed.model == saved["model"] and targets.build("model", resumed.model, "") == expected


def test_ordinary_tokens_are_written_down():
    config = Composer().config([*OWN, "+model.cls_token=true", "+model.pad_token=pad", "+model.token=3"])
    assert config.model == {"_target_": "builtins.dict", "cls_token": True, "pad_token": "pad", "token": 3}


def test_of_the_built_in_settings_only_the_download_url_takes_a_secret():
    os.environ["HF_TOKEN"] = SECRET
    with pytest.raises(InputError, match="name would put the secret HF_TOKEN"):
        Composer().config(["name=${oc.env:HF_TOKEN}"])
    config = Composer().config(["data=cifar10", "data.url=http://127.0.0.1/${oc.env:HF_TOKEN}/a"])
    assert config.data["url"] == f"http://127.0.0.1/{SECRET}/a" and "hush" not in str(settings_of(config))


def test_a_recorded_config_file_keeps_all_but_its_secrets():
    text = "# é\nmodel:\n  api_key: hush  # why\n  password: |\n    hush\n  pad_token: '<pad>'\n"
    kept = secret_settings.out_of_file(text.encode()).decode()
    assert "hush" not in kept and "# why" in kept and yaml.safe_load(kept)["model"]["pad_token"] == "<pad>"


def test_a_typed_secret_survives_a_restart_and_may_be_rotated_but_not_left_out(guarded):
    tiny("straight")
    mirror = f"run.mirror={Path('mirror').absolute().as_uri()}"
    tiny("run", guarded, f"+model.token={SECRET}", mirror, "trainer.stop_at=9", FAULTS="kill@6")
    assert "HARNESS_SECRET_MODEL_TOKEN" in refused("train", "resume=run")
    harness("train", "resume=run", "+model.token=hush-rotated", "trainer.stop_at=11", EXPECTED="hush-rotated")
    harness("train", "resume=run", HARNESS_SECRET_MODEL_TOKEN=SECRET)
    assert len(seams("run")) == 3 and not holders("run") and not holders("mirror")
    assert_same("run", "straight")


def test_a_sweep_and_its_failures_write_no_secret_from_a_config_file_or_the_command(guarded):
    Path("conf/experiment").mkdir(parents=True)
    recipe = yaml.safe_load((PROJECT / "conf/experiment/tiny.yaml").read_text())
    recipe["model"]["token"] = SECRET
    recipe["hydra"] = {"job": {"env_set": {"DB_PASSWORD": "hush-in-a-file"}}}
    Path("conf/experiment/own.yaml").write_text("# @package _global_\n" + yaml.safe_dump(recipe))
    text = harness(
        *("train", "-m", "--config-dir", "conf", "experiment=own", guarded, "+model.fail=false,true"),
        "+hydra.job.env_set.API_KEY=hush-typed",
        status=1,
    ).text
    assert "401 for ***" in text and "hush" not in text
    assert list(Path("runs").rglob("multirun.yaml")) and list(Path("runs").rglob("*-own.yaml")) and not holders("runs")


def test_a_run_with_a_secret_written_down_is_found_and_loses_it(guarded):
    typed = (*TINY, guarded, "+model.token=${oc.env:HF_TOKEN,null}")
    harness("train", *typed, "trainer.stop_at=3", HF_TOKEN=SECRET)
    (run,) = Path("runs").glob("*/*")
    reference = "${oc.env:HF_TOKEN,null}"
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(reference, SECRET))
    for path in run.glob("checkpoints/step-*"):
        written = manifest.read(path)
        written.notes.recipe["model"]["token"] = SECRET
        (path / manifest.NAME).write_bytes(manifest.encode(written))
    harness("train", f"resume={run}", "trainer.stop_at=4")
    text = harness("train", *typed, "resume=true", HF_TOKEN="hush-rotated", EXPECTED="hush-rotated").text
    assert "Warning" not in text and len(seams(run)) == 2 and "hush" not in (run / "config.yaml").read_text()


SCRIPT = """
import argparse, torch
from harness import Run

parser = argparse.ArgumentParser()
parser.add_argument("--api-key")
parser.add_argument("--sos-token", type=int)
arguments = parser.parse_args()
assert arguments.api_key.startswith("hush") and arguments.sos_token == 1
arguments.hub = {"url": f"https://me:{arguments.api_key}@127.0.0.1/x"}
with Run("run", recipe=arguments, progress=False) as run:
    run.track(model=torch.nn.Linear(6, 1))
    while run.step < 3:
        run.end_step(loss=1.0)
"""


def test_a_scripts_secret_is_in_no_file_and_a_rerun_reads_it_from_the_environment():
    Path("train.py").write_text(SCRIPT)
    harness("run", "train.py", "--api-key", "hush-first", "--sos-token", "1", plant=WARM_SCRIPTS)
    harness("run", "train.py", "--api-key", "hush-rotated", "--sos-token", "1", plant=WARM_SCRIPTS)
    assert not [path for path in holders("run") if not path.name.endswith("train.py")]
    assert "HARNESS_SECRET_API_KEY" in refused("reproduce", "run")
    harness("reproduce", "run", plant=WARM_SCRIPTS, HARNESS_SECRET_API_KEY="hush-third")
