"""What rests on Hydra's private classes."""

import codecs
import os
import subprocess
import sys
from pathlib import Path

import pytest

from harness.config.compose import Composer
from harness.config.settings import settings_of

from support import PROJECT, harness, refused


def test_saved_settings_are_the_base_and_their_text_stays_text():
    saved = settings_of(Composer().config(["seed=7", "optimizer.lr=0.5"])) | {"name": "${oc.env:HOME}"}
    config = Composer(base_for=lambda typed: saved).config(["optimizer.eps=0.1"])
    assert (config.seed, config.name) == (7, "${oc.env:HOME}")
    assert (config.optimizer["lr"], config.optimizer["eps"]) == (0.5, 0.1)


def test_an_experiments_options_leave_with_the_group_that_is_swapped():
    assert "nesterov" not in Composer().config(["experiment=resnet20_cifar10", "optimizer=adam"]).optimizer


def test_a_byte_order_mark_does_not_hide_the_package_line():
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/mine.yaml").write_bytes(codecs.BOM_UTF8 + b"# @package _global_\nseed: 5\n")
    assert Composer(config_dir="conf").config(["experiment=mine"]).seed == 5


def test_hydra_help_lists_its_flags_and_groups():
    text = harness("train", "--hydra-help").text
    assert "--multirun" in text and "hydra/launcher" in text


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("harness dri", ["drill"]),
        ("harness train optimizer=ad", ["optimizer=adam", "optimizer=adamw"]),
        ("harness train optimizer=adam optimizer.be", ["optimizer.betas."]),
        (f"harness train -cd {PROJECT}/conf experiment=ti", ["experiment=tiny"]),
    ],
)
def test_bash_completes_commands_options_and_keys(line, wanted):
    script = """eval "$(harness -sc install=bash)"; COMP_CWORD=$(( $(wc -w <<<"$COMP_LINE") - 1 ))
    hydra_bash_completion; echo "${COMPREPLY[@]}" """
    environment = {**os.environ, "COMP_LINE": line, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == wanted


def test_an_unknown_shell_is_wrong_input():
    assert "bash, zsh or fish" in refused("-sc", "install=csh")
