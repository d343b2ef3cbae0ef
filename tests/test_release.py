"""The working tree beside each release: the same bits, and runs and mirrors that pass from the release to the tree."""

import functools
import io
import json
import os
import shutil
import signal
import subprocess
import tarfile
from pathlib import Path

import numpy as np
import pytest
from forking import Server
from PIL import Image

from harness.config.settings import CONF

from image_files import as_binary, as_idx
from support import (
    ROOT,
    Command,
    assert_same,
    column,
    harness,
    manifest,
    only_run,
    rows,
    seams,
    status,
    wait_until,
    waiting_process,
)

pytestmark = pytest.mark.slow

FIRST, SECOND = "d782168", "883dc57"
# Each experiment is compared with the release that brought it.
NEW_EXPERIMENTS = {
    FIRST: "gan mlp mlp_cifar10 mlp_fashion_mnist mlp_noise resnet20_cifar10 resnet50_cifar10 resnet50_cifar10_224",
    SECOND: "cifar10_fast cifar10_fast_gpu",
}

OWN_MODEL = ("optimizer=adamw", "trainer.ema=0.9", "trainer.clip_norm=1", "trainer.micro_batches=2")
PLATEAU = ("scheduler=plateau", "scheduler.patience=0", "scheduler.threshold=0.9", "precision=fp16")
PATIENCE = ("eval.every_steps=2", "eval.patience=8", "eval.monitor=val/loss", "eval.mode=max", "scheduler=constant")
PATIENCE += ("data.test._target_=mine.Samples", "+data.test.count=11")
STREAM = ("data.train._target_=mine.Flow", "data.val._target_=mine.Flow", "data.shuffle_window=16")
STREAM += ("data.collate_fn=mine.noisily", "trainer.max_steps=21", "eval.every_steps=6")
FROZEN = ("model._target_=wide.Net", "trainer.ema=0.5")
VIRTUAL_RANKS = ("trainer.virtual_ranks=7", "optimizer=adam", "trainer.ema=0.9", "trainer.clip_norm=1")

WIDE_NET = """
import mine, torch

class Net(mine.Net):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(75_000, 4), requires_grad=False)

    def forward(self, x):
        return super().forward(x) + self.table.mean(0)
"""


class Release:
    """A released commit's files, with a fork server of its own. Its tests/project stands for a user's old code."""

    def __init__(self, commit, folder):
        archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
        if archive.returncode:
            pytest.skip(f"this copy has no git history with {commit}")
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        self.folder = folder
        self.project = folder / "tests/project"
        self.tiny = ("--config-dir", self.project / "conf", "experiment=tiny")
        self._server = Server("warm_up_release", [folder, ROOT / "tests"])

    def start(self, *words, **options):
        """Start a command of the released harness."""
        return Command(*words, server=self._server, PYTHONPATH=f"{self.folder}{os.pathsep}{self.project}", **options)

    def old(self, *words, status=0, **options):
        """Run a command of the released harness."""
        return self.start(*words, **options).ends(status)

    def new(self, *words, **options):
        """Run a command of the working tree, with the release's user code."""
        return harness(*words, PYTHONPATH=f"{ROOT}{os.pathsep}{self.project}", **options)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return functools.cache(lambda commit: Release(commit, tmp_path_factory.mktemp(commit)))


@pytest.fixture
def release(released, commit):
    return released(commit)


every_release = pytest.mark.parametrize("commit", [FIRST, SECOND])
since_second = pytest.mark.parametrize("commit", [SECOND])


def train(*overrides):
    return "train", "device=cpu", "resume=auto", *overrides


def kill(command):
    command.end_group()
    command.ends(-signal.SIGKILL)


@every_release
def test_each_side_runs_its_own_harness_with_the_releases_user_code(release):
    Path("where.py").write_text("import harness.cli.train, mine; print(harness.cli.train.__file__, mine.__file__)")
    for run, source in ((release.old, release.folder), (release.new, ROOT)):
        files = [Path(name).resolve() for name in run("where.py").stdout.split()]
        assert files == [(source / "harness/cli/train.py").resolve(), (release.project / "mine.py").resolve()]


@every_release
def test_every_released_experiment_is_still_there_and_compared(release, commit):
    names = {path.stem for path in (release.folder / "conf/experiment").glob("*.yaml")}
    assert names == {*NEW_EXPERIMENTS[FIRST].split(), *NEW_EXPERIMENTS[commit].split()}
    assert all((CONF / f"experiment/{name}.yaml").exists() for name in names)


@pytest.mark.parametrize(
    ("commit", "experiment"), [(commit, name) for commit, names in NEW_EXPERIMENTS.items() for name in names.split()]
)
def test_a_shipped_experiment_has_the_releases_bits(experiment, release):
    (as_idx if "fashion" in experiment else as_binary)(Path("data"))
    if "resnet50" in experiment:
        size = ["data.batch_size=2", "trainer.max_steps=2"]
    elif "fast" in experiment:
        size = ["data.batch_size=4", "trainer.max_steps=4"]
    elif "resnet20" in experiment:
        size = ["data.batch_size=16", "trainer.max_steps=40"]
    else:
        size = ["trainer.max_steps=40"]
    recipe = train(f"experiment={experiment}", *size)
    release.old(*recipe, "run.dir=old")
    release.new(*recipe, "run.dir=new")
    assert_same("new", "old", added=("mae", "rmse"))


def untidy_table():
    """Write a table that a new run reads in another way than the release did, and return its settings."""
    lines = [f"{row % 7}.5,{row % 3}{'.0' * (row % 2)},2024-01-0{1 + row % 4},0{row % 2}" for row in range(40)]
    Path("t.csv").write_text("\n".join(["size,branch,day,kind", *lines, "135,Total,,1"]))
    return "data=csv", "data.path=t.csv", "data.target=kind", "data.categorical=[branch]"


def untidy_images():
    """Write transparent and 16-bit images and a .jfif, which a new run reads in another way than the release did."""
    noise = np.random.RandomState(0)
    for name in ("cat", "dog"):
        (folder := Path("data/train", name)).mkdir(parents=True)
        for number in range(5):
            Image.fromarray(noise.randint(256, size=(9, 12, 4), dtype=np.uint8)).save(folder / f"clear{number}.png")
            Image.fromarray(noise.randint(4096, size=(9, 12), dtype=np.uint16)).save(folder / f"deep{number}.png")
        Image.new("RGB", (9, 9)).save(folder / "more.jfif")
    return "data=image_folder", "data.size=8"


@since_second
@pytest.mark.parametrize("write_data", [untidy_table, untidy_images])
def test_a_released_run_on_the_users_files_resumes_and_evaluates_by_its_own_rules(write_data, release):
    command = train(*write_data(), "data.batch_size=4", "model.hidden=[4]", "trainer.max_steps=8")
    release.old(*command, "run.dir=old")
    release.old(*command, "run.dir=paused", "trainer.stop_at=3")
    release.new(*command, "run.dir=paused")
    assert_same("paused", "old")
    assert release.new("eval", "old", "--json").json["val/loss"] == column("old", "val/loss")[-1]
    inputs = "t.csv" if write_data is untidy_table else "data/train/cat/clear0.png"
    before, now = (run("predict", "old", inputs).stdout.splitlines() for run in (release.old, release.new))
    assert len(now) > 1 and now[:41] == before[:41]


@pytest.mark.parametrize(
    ("commit", "recipe"),
    [
        pytest.param(FIRST, OWN_MODEL, id=f"{FIRST}-own model with ema"),
        pytest.param(FIRST, PLATEAU, id=f"{FIRST}-plateau in fp16"),
        pytest.param(SECOND, OWN_MODEL, id=f"{SECOND}-own model with ema"),
        pytest.param(SECOND, PLATEAU, id=f"{SECOND}-plateau in fp16"),
        pytest.param(SECOND, PATIENCE, id=f"{SECOND}-patience and a test set"),
        pytest.param(SECOND, STREAM, id=f"{SECOND}-stream"),
        pytest.param(SECOND, FROZEN, id=f"{SECOND}-frozen tensors"),
        pytest.param(SECOND, VIRTUAL_RANKS, id=f"{SECOND}-virtual ranks"),
    ],
)
def test_a_run_that_the_release_paused_or_was_killed_in_resumes_to_the_same_end(recipe, release):
    Path("wide.py").write_text(WIDE_NET)
    command = train(*release.tiny, *recipe)
    release.old(*command, "run.dir=old")
    release.old(*command, "run.dir=paused", "trainer.stop_at=9")
    release.old(*command, "run.dir=killed", "recovery.enabled=false", FAULTS="kill@19", status=-signal.SIGKILL)
    if recipe is FROZEN:
        assert manifest("paused")["frozen"]
    if recipe is PATIENCE:
        assert manifest("paused")["notes"]["since_best"] > 0 and column("old", "test/loss")
    for name in ("new", "paused", "killed"):
        release.new(*command, f"run.dir={name}")
        assert_same(name, "old")
        release.new("check", name)
    assert seams("paused") == ["restored"]  # a release took no step past its pause
    assert seams("killed") in (["close"], ["restored"])  # the source has changed
    for reader in ("check", "report", "eval"):
        release.new(reader, "old")


@pytest.mark.parametrize(
    ("commit", "strategy"),
    [(FIRST, "ddp"), pytest.param(FIRST, "fsdp", marks=pytest.mark.long), (SECOND, "ddp"), (SECOND, "fsdp")],
)
def test_two_ranks_have_the_releases_bits(strategy, release):
    command = train(*release.tiny, *OWN_MODEL, f"strategy={strategy}")
    release.old(*command, "run.dir=old", ranks=2)
    release.old(*command, "run.dir=paused", "trainer.stop_at=9", ranks=2)
    for name in ("new", "paused"):
        release.new(*command, f"run.dir={name}", ranks=2)
        assert_same(name, "old")


@since_second
def test_virtual_ranks_that_the_release_paused_on_two_ranks_go_on_with_three(release):
    command = train(*release.tiny, *VIRTUAL_RANKS)
    release.old(*command, "run.dir=old")
    release.old(*command, "run.dir=run", "trainer.stop_at=9", ranks=2)
    release.new(*command, "run.dir=run", ranks=3)
    assert_same("run", "old")


def step_in_mirror(store):
    """Return the newest step that the newest record of a mirror lists, or 0."""
    try:
        record = json.loads(max(Path(store, "records").glob("*.json")).read_text())
    except (ValueError, FileNotFoundError):  # there is none yet, or it was pruned just now
        return 0
    return max(map(int, record["checkpoints"]), default=0)


@since_second
@pytest.mark.parametrize("recipe", [PATIENCE, FROZEN], ids=["patience", "frozen tensors"])
def test_an_empty_machine_goes_on_from_the_mirror_of_a_release_that_vanished(recipe, release):
    Path("wide.py").write_text(WIDE_NET)
    url = Path("store").absolute().as_uri()
    release.old(*train(*release.tiny, *recipe), "run.dir=old")
    command = train(*release.tiny, *recipe, f"run.mirror={url}")
    machine = release.start(*command, FAULTS="wait@13")
    waiting_process()
    wait_until(lambda: step_in_mirror("store") >= 10)
    kill(machine)
    shutil.rmtree("runs")
    release.new("check", url)
    release.new(*command)
    assert status(only_run())["attempts"][1]["start_step"] >= 10
    assert_same(only_run(), "old")
    assert "broken" not in seams(only_run())
    release.new("check", url)
    assert status(url)["state"] == "finished"


@since_second
def test_a_mirrored_run_that_the_release_paused_goes_on_in_its_folder_and_then_elsewhere(release):
    url = Path("store").absolute().as_uri()
    release.old(*train(*release.tiny), "run.dir=old")
    command = train(*release.tiny, f"run.mirror={url}")
    release.old(*command, "run.dir=here", "trainer.stop_at=9")
    assert "from step 9" in release.new(*command, "run.dir=here", "trainer.stop_at=16").text
    assert "from step 16" in release.new(*command, "run.dir=elsewhere").text
    assert_same("elsewhere", "old")


@every_release
def test_the_releases_own_loop_example_has_the_same_bits_and_resumes_after_a_kill(release):
    script, run = release.folder / "examples/own_loop.py", "runs/own_loop"
    release.old(script)
    shutil.move(run, "old")
    release.new(script)
    shutil.move(run, "new")
    command = release.start(script)
    wait_until(lambda: len(rows(run)) > 300)
    kill(command)
    release.new(script)
    assert_same("new", "old")
    assert_same(run, "old")


@every_release
def test_the_releases_own_project_example_resumes_to_the_same_end(release):
    shutil.copytree(release.folder / "examples/own_project", ".", dirs_exist_ok=True)
    command = train("--config-dir", "conf", "experiment=spirals", "trainer.max_steps=60")
    release.old(*command, "run.dir=old")
    release.old(*command, "run.dir=paused", "trainer.stop_at=25")
    release.new(*command, "run.dir=paused")
    assert_same("paused", "old")


@every_release
def test_a_script_that_the_release_stopped_in_mid_epoch_resumes_to_the_same_end(release):
    script = release.project / "script.py"
    release.old(script, "old")
    release.old(script, "killed", FAULTS="kill@12", status=-signal.SIGKILL)
    release.new(script, "killed")
    assert_same("killed", "old")
    assert status("killed")["state"] == "finished" and Path("killed.done").read_text() == Path("old.done").read_text()
    release.new("check", "killed")


@since_second
def test_a_script_goes_on_from_the_mirror_that_the_release_wrote(release):
    script, url = release.project / "script.py", Path("store").absolute().as_uri()
    release.old(script, "old")
    machine = release.start(script, "run", MIRROR=url, FAULTS="wait@13")
    waiting_process()
    wait_until(lambda: step_in_mirror("store") >= 10)
    kill(machine)
    shutil.rmtree("run")
    release.new(script, "run", MIRROR=url)
    assert status("run")["attempts"][1]["start_step"] >= 10
    assert_same("run", "old")


@since_second
@pytest.mark.parametrize("batches", ["weighted", "buckets", "stream", "stateful"])
def test_a_script_with_a_loader_or_a_stream_resumes_from_where_the_release_was_killed(batches, release):
    script = release.project / "loops.py"
    release.old(script, batches, "old")
    release.old(script, batches, "killed", FAULTS="kill@12", status=-signal.SIGKILL)
    for name in ("new", "killed"):
        release.new(script, batches, name)
        assert_same(name, "old")
    assert status("killed")["attempts"][1]["start_step"] > 0


@since_second
def test_a_script_on_two_ranks_resumes_from_where_the_release_was_killed(release):
    script = release.project / "ranks_loop.py"
    release.old(script, "ddp", "old", ranks=2)
    release.old(script, "ddp", "killed", ranks=2, FAULTS="kill@6", FAULTY_RANK="1", status=1)
    release.new(script, "ddp", "killed", ranks=2)
    assert_same("killed", "old")
    assert status("killed")["attempts"][1]["start_step"] > 0
