import json
import os
import shutil
import threading
from pathlib import Path

import pytest

from support import TINY, Command, assert_same, harness, refused, seams, tiny, waiting_process

MODEL = """
import mine
from pathlib import Path

class Net(mine.Net):
    def __init__(self, token=None):
        super().__init__()
        self.gain = float((Path(__file__).parent / "gain.txt").read_text())

    def forward(self, x):
        from project.late import SCALE
        return super().forward(x) * SCALE * self.gain * 1.0
"""
OWN = "model._target_=project.model.Net"


@pytest.fixture(autouse=True)
def project(in_empty_folder):
    Path("project").mkdir()
    for name, text in {"model.py": MODEL, "late.py": "SCALE = 0.5", "gain.txt": "2", "unused.py": "UNUSED = 1"}.items():
        Path("project", name).write_text(text)


def edit():
    Path("project/model.py").write_text(MODEL.replace("* 1.0", "* 3.00"))
    Path("project/late.py").write_text("SCALE = 0.25")


def everything(run):
    return b"".join(path.read_bytes() for path in Path(run).rglob("*") if path.is_file())


def test_a_run_keeps_its_source_and_config_once_and_nothing_else():
    options = {"MY_API_KEY": "an-api-key", "UNRELATED": "an-unrelated-value"}
    tiny("run", OWN, "+model.token=${oc.env:MY_API_KEY}", "trainer.stop_at=3", **options)
    assert "needs the environment variable MY_API_KEY" in refused("train", "resume=run")
    harness("train", "resume=run", **options)
    kept = everything("run")
    assert kept.count(MODEL.encode()) == kept.count(b"SCALE = 0.5") == kept.count(b"Seven steps an epoch") == 1
    assert b"\ntorch==" in kept and not any(text in kept for text in (b"UNUSED", b"an-api-key", b"an-unrelated"))
    start = json.loads(Path("run/attempts.jsonl").read_text().splitlines()[0])
    assert OWN in start["command"] and "git" in start


def test_a_restart_runs_the_code_that_the_command_started_with():
    tiny("straight", OWN)
    command = Command("train", *TINY, OWN, "run.dir=run", FAULTS="wait@7,kill@8")
    waiting_process(), edit(), Path("go").touch()
    assert "Numerics changed" not in command.ends().text and seams("run") == ["exact"]
    assert_same("run", "straight")


def test_a_resume_by_hand_runs_the_recorded_code_only_if_asked():
    tiny("straight", OWN), tiny("run", OWN, "trainer.stop_at=6"), edit()
    shutil.copytree("run", "edited")
    harness("train", "resume=run", "code=recorded")
    assert_same("run", "straight")
    assert "source of project" in harness("train", "resume=edited").text
    found = harness("check", "edited", "--against", "straight", "--json", status=1).json["against"]
    assert found["step"] == 7 and "-SCALE = 0.25\n+SCALE = 0.5" in found["code"]["project/late.py"]
    assert set(found["code"]) == {"project/late.py", "project/model.py"} and found["packages"] == {}
    Path("project/model.py").write_text(MODEL.replace("* 1.0", "* 9"))
    harness("reproduce", "edited")  # each stretch with the code that it had


def test_check_names_a_damaged_record_and_it_stops_no_resume():
    tiny("run", OWN, "trainer.stop_at=6")
    (recorded,) = Path("run/code").glob("*-model.py")
    recorded.write_text("pass")
    assert recorded.name in harness("check", "run", status=1).text
    assert recorded.name in refused("train", "resume=run", "code=recorded")
    harness("train", "resume=run"), harness("check", "run")


SCRIPT = """
import torch, harness, project.model
with harness.Run("run", every_steps=3) as run:
    model = project.model.Net()
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.01)))
    while run.step < 9:
        optimizer.zero_grad()
        (loss := model(torch.randn(4, 3, 8, 8) + 0.0).square().mean()).backward()
        optimizer.step()
        run.end_step(loss=loss)
"""


@pytest.mark.slow
def test_a_script_is_restarted_and_reproduced_from_its_record():
    Path("train.py").write_text(SCRIPT)
    command = Command("run", "train.py", "--api-key", "hunter2", FAULTS="wait@5,kill@6")
    waiting_process(), edit(), Path("train.py").write_text(SCRIPT.replace("0.0)", "7.0)")), Path("go").touch()
    command.ends()
    assert seams("run") == ["exact"] and b"hunter2" not in everything("run")
    os.remove("train.py")
    assert "HARNESS_SECRET_API_KEY" in harness("reproduce", "run", status=2).text
    reproduced = harness("reproduce", "run", HARNESS_SECRET_API_KEY="hunter2")
    assert "identical in 9 shared steps, and the whole state" in reproduced.text


@pytest.mark.slow
def test_torchrun_restarts_with_the_code_and_config_that_it_started_with():
    shutil.copytree(TINY[1], "conf")
    words = ("--config-dir", "conf", "experiment=tiny", OWN, "strategy=ddp", "resume=auto")

    def edit_all():
        waiting_process(), edit()
        (path := Path("conf/experiment/tiny.yaml")).write_text(path.read_text().replace("lr: 0.05", "lr: 0.07"))
        Path("go").touch()

    threading.Thread(target=edit_all, daemon=True).start()
    harness("train", *words, ranks=2, agent=["--max-restarts=1"], FAULTS="wait@8,kill@9", FAULTY_RANK="1")
    (run,) = Path("runs/tiny").iterdir()
    assert seams(run) == ["exact"]
    assert "and the whole state at step 21" in harness("reproduce", run).text


def test_the_packages_of_another_environment_on_the_path_are_not_the_users_code():
    (packages := Path("cluster/lib/site-packages").absolute()).mkdir(parents=True)
    (packages / "library.py").write_text("from project.model import Net  # of the library")
    tiny("run", "model._target_=library.Net", PYTHONPATH=f"{packages}{os.pathsep}{os.environ['PYTHONPATH']}")
    assert b"self.gain" in everything("run/code") and b"of the library" not in everything("run/code")
