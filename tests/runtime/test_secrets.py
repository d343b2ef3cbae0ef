import os

import pytest

from harness.config.settings import compare_flat
from harness.runtime import command_secrets, console, secrets
from harness.runtime.errors import InputError

ORDINARY = [
    *("--pad-token", "<pad>", "--sos-token", "1", "--image-token", "<image>", "--max-tokens=5", "--tokenizer", "gpt2"),
    *("model.cls_token=true", "--token=7", "--rule", "***", "https://host/x?split=train", "ssh://git@host/x"),
    "model.token=${oc.env:HF_TOKEN}",
]


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", set())


def test_a_command_is_recorded_without_its_secrets_and_with_all_else(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    given = ["--api-key", "a=", "--hf_token=b", "db.password=c", "https://me:d@host/x?sig=e", "x=from-the-environment"]
    hidden = ["--api-key", "***", "--hf_token=***", "db.password=***", "https://***@host/x?***", "x=***"]
    given += ['{"api_key": "f g", "n": 1}', "+model.hub={token:hij,n:1}"]
    hidden += ['{"api_key": "***", "n": 1}', "+model.hub={token:***,n:1}"]
    assert command_secrets.starred([*ORDINARY, *given]) == [*ORDINARY, *hidden]


def test_a_rerun_takes_a_secret_from_the_environment_or_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "from-the-environment")
    script = command_secrets.recorded(["train.py", *ORDINARY, "--api-key", "old", "--auth", "from-the-environment"])
    with pytest.raises(InputError, match=r"--api-key .* HARNESS_SECRET_API_KEY"):
        command_secrets.to_run_again(script)
    monkeypatch.setenv("HARNESS_SECRET_API_KEY", "new")
    monkeypatch.setenv("HUB_TOKEN", "rotated")
    assert command_secrets.to_run_again(script) == ["train.py", *ORDINARY, "--api-key", "new", "--auth", "rotated"]


def test_the_stars_of_a_released_run_never_reach_the_script(monkeypatch):
    script = {"words": ["train.py", "--sos-token", "***"]}
    with pytest.raises(InputError, match=r"--sos-token .* HARNESS_SECRET_SOS_TOKEN"):
        command_secrets.to_run_again(script)
    monkeypatch.setenv("HARNESS_SECRET_SOS_TOKEN", "1")
    assert command_secrets.to_run_again(script) == ["train.py", "--sos-token", "1"]


def test_a_recipe_is_masked_at_any_depth_and_the_environment_is_left_alone():
    before = dict(os.environ)
    plain = {
        "lr": 0.1,
        "pad_token": "pad",
        "pool_token": "cls",
        "token": True,
        "special_tokens": ["ab"],
        "api_key": None,
    }
    nested = {"hub": [{"token": "hush1"}], "credentials": {"id": "hush2"}, "db": "pg://me:hush3@host/a"}
    recipe = secrets.masked({**plain, **nested, "argv": ["--password", "hush4"]})
    assert "hush" not in str(recipe) and recipe["db"].endswith("@host/a") and recipe.items() >= plain.items()
    assert dict(os.environ) == before


@pytest.mark.parametrize(
    ("key", "old", "new", "same"),
    [
        ("api_key", "hush1", "hush2", True),
        ("header", "Bearer hush1", "Bearer ${oc.env:HF_TOKEN,null}", True),
        ("header", "Basic x", "Bearer ${oc.env:HF_TOKEN,null}", False),
        ("auth", None, "${oc.env:HF_TOKEN,null}", True),
        ("api_key", "hush1", None, False),
        ("url", "https://me:hush1@host/a", "https://me:hush2@host/a", True),
        ("url", "https://me:hush1@host/a", "https://me:hush1@host/b", False),
        ("url", "https://host/a?split=a", "https://host/a?split=b", False),
        ("pad_token", "left", "right", False),
        ("token", 1, 2, False),
    ],
)
def test_only_a_rotated_secret_is_no_change(key, old, new, same):
    changed = compare_flat({key: old}, {key: new})
    assert (not changed) == same and "hush" not in str(changed)


def test_messages_and_printed_commands_quote_no_secret(capsys):
    assert "${oc.env:HARNESS_SECRET_MODEL_TOKEN}" in console.command("train", "+model.token=hush-hush")
    console.error("401 for hush-hush")
    assert capsys.readouterr().err == "Error: 401 for ***\n"
