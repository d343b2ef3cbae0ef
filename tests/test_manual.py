"""The manual is held against the product: its reference, its links, and the commands of its tutorial."""

import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

from harness import InputError, RunError

import reference
from accelerators import write_cifar10
from support import ROOT, Command, harness, rows, seams, status, wait_until, waiting_process

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_reference_has_the_commands_settings_and_api_of_the_code():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "Run `make reference`."


def test_the_reference_has_the_exit_status_of_each_error():
    listed = re.findall(r"^\| (\d) \|.*?`harness\.(\w+)`", reference.PAGE.read_text("utf-8"), re.MULTILINE)
    assert listed == [(str(error.status), error.__name__) for error in (RunError, InputError)]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], target
    assert page.name == "README.md" or f"docs/{page.name}" in prose(PAGES[0])


def tutorial_commands():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text("utf-8"), re.DOTALL)
    return "".join(blocks).replace("\\\n", " ").splitlines()


def runs_in_tensorboard(arguments):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listing():
        try:
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/data/runs").read().decode().strip("[]")
        except OSError:
            return None

    address = ["--host=127.0.0.1", f"--port={port}", "--load_fast=false"]
    with subprocess.Popen([sys.executable, "-m", "tensorboard.main", *arguments, *address]) as server:
        try:
            return wait_until(listing)
        finally:
            server.kill()


@pytest.mark.long
def test_the_tutorial_runs_as_it_is_written():
    write_cifar10(each=256)  # ten steps an epoch
    said = ""
    for line in tutorial_commands():
        argv = shlex.split(line, comments=True)
        if argv[0] == "tensorboard":
            assert "first" in runs_in_tensorboard(argv[1:])
            continue
        assert argv[:3] == ["python", "-m", "harness"]
        if "# kill" in line:
            # So few steps could all pass between two looks at the curve, and a kill just after a save repeats none.
            command = Command(*argv[3:], "checkpoint.every_steps=4", plant=[("faults.wait_at", 7)])
            waiting_process()
            os.killpg(command.pid, signal.SIGKILL)
            command.ends(-signal.SIGKILL)
        else:
            said += harness(*argv[3:]).text
    assert seams("runs/first") == ["exact"] and len(rows("runs/first")) == 10
    assert "repeated steps identical" in said and "exact" in Path("report.html").read_text()
    assert sorted(run["step"] for run in status("runs/tune")) == [50, 50, 50, 150]
    assert {"model.pt2", "predict.py", "README.md"} <= {path.name for path in Path("classifier").iterdir()}
