"""Running commands as real processes, and reading what they leave without the harness's help."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import safetensors.torch
import torch
from forking import Server, become, with_gpus  # noqa: F401

from harness import Run

ROOT = Path(__file__).parents[1]
PROJECT = ROOT / "tests" / "project"
TINY = ("--config-dir", str(PROJECT / "conf"), "experiment=tiny")
DICTS = (
    *("task=custom", "task._target_=mine.OfDicts"),
    *("data.train._target_=mine.Indexed", "data.val._target_=mine.Indexed"),
)

THIS_TREE = Server("warm_up")
# The `plant` with which `run`, `drill`, `reproduce` and `check --replay` fork the scripts that they start.
WARM_SCRIPTS = (("warm_scripts.install",),)


class Command:
    """`python -m harness WORDS`, or a script, forked from a warm server.

    `plant` lists (module.function, *arguments) to call first. With `ranks`, torchrun starts that many on loopback, and
    `agent` lists more of its options; the exit status and `pid` are then the agent's. Names in capitals go to the
    environment.
    """

    def __init__(self, *words, plant=(), ranks=None, agent=(), server=THIS_TREE, **environment):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        outputs = [file.name for file in self._files]
        path = environment["PYTHONPATH"].split(os.pathsep) if "PYTHONPATH" in environment else []
        torchrun = [f"--nproc-per-node={ranks}", "--monitor-interval=0.02", *meeting(), *agent] if ranks else None
        argv = [str(word) for word in words]
        environment = {**os.environ, **environment}
        self._process = server.start(become, argv, os.getcwd(), environment, plant, outputs, path, torchrun)
        self.pid = self._process.pid
        started.append(self)

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text()

    @property
    def text(self):
        return self.stdout + Path(self._files[1].name).read_text()

    @property
    def json(self):
        return json.loads(self.stdout)

    def wait(self):
        self._process.join(240)
        return self._process.exitcode

    def ends(self, status=0):
        assert self.wait() == status, self.text
        return self

    def end_group(self):
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


started = []


def harness(*words, status=0, **options):
    return Command(*words, **options).ends(status)


def tiny(folder, *overrides, **options):
    return harness("train", *TINY, f"run.dir={folder}", "resume=auto", *overrides, **options)


def refused(*words, **options):
    text = harness(*words, status=2, **options).text
    assert "Traceback" not in text
    return text


def python(*words, status=0, executable=sys.executable, cwd=None, **environment):
    """Run a new interpreter, and return what it printed."""
    done = subprocess.run(
        [executable, *map(str, words)],
        env={**os.environ, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        cwd=cwd,
        timeout=400,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


def meeting():
    """torchrun's options for a free port on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return "--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={probe.getsockname()[1]}"


def torchrun_words(ranks, *overrides, agent=()):
    """Return the words for `python` that train on ranks in new interpreters. `Command(ranks=...)` is far cheaper."""
    launch = ("-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting(), *agent)
    return (*launch, "-m", "harness", "train", *overrides)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return result


def waiting_process():
    """The id of the process that has reached a `wait` fault."""
    return int(wait_until(lambda: Path("waiting").exists() and Path("waiting").read_text()))


def is_gone(pid):
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def rows(run):
    path = Path(run, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def column(run, key="train/loss"):
    return [row[key] for row in rows(run) if key in row]


def checkpoints(run):
    return sorted(Path(run, "checkpoints").glob("step-*"))


def kept(run):
    return [int(path.name[5:]) for path in checkpoints(run)]


def manifest(run):
    return json.loads((checkpoints(run)[-1] / "manifest.json").read_text())


def tensors(run):
    return safetensors.torch.load((checkpoints(run)[-1] / "state.safetensors").read_bytes())


def whole_tensors(run):
    """Return the newest checkpoint's tensors, with the rows of its shards joined in the order of the ranks."""
    parts = {}
    for path in sorted(checkpoints(run)[-1].glob("*.safetensors")):
        for name, tensor in safetensors.torch.load(path.read_bytes()).items():
            parts.setdefault(name, []).append(tensor)
    return {name: torch.cat(rows) if len(rows) > 1 else rows[0] for name, rows in parts.items()}


def status(run):
    return harness("status", run, "--json").json


def seams(run):
    return [attempt["seam"] for attempt in status(run)["attempts"][1:]]


def only_run():
    (found,) = Path("runs").glob("*/*")
    return found


def contents(folder):
    """Every file that is a record of the run, with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != "train.log")
    return {path: path.read_bytes() for path in files}


def flip_bit(path, position, bit=0):
    content = bytearray(path.read_bytes())
    content[position] ^= 1 << bit
    path.write_bytes(content)


def assert_equal_tensors(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert first[name].dtype == second[name].dtype and torch.equal(first[name].cpu(), second[name].cpu()), name


def _curve(run, *prefixes):
    return [{key: value for key, value in row.items() if key.startswith(prefixes)} for row in rows(run)]


def _finishes(run):
    """Return the events in which the run finished. There are several if it was given more steps afterwards."""
    events = []
    for line in Path(run, "attempts.jsonl").read_bytes().splitlines():
        with contextlib.suppress(ValueError):  # a test may have damaged the line
            events.append(json.loads(line))
    return [event for event in events if isinstance(event, dict) and event.get("state") == "finished"]


def _test_metrics(run):
    """Return the test metrics by step, without those of an earlier finish from which the run was extended."""
    curve = _curve(run, "step", "test")
    earlier_ends = {event["step"] for event in _finishes(run)} - {curve[-1]["step"]}
    return [row for row in curve if len(row) > 1 and row["step"] not in earlier_ends]


def assert_same(run, other, added=()):
    """Assert equal bits in all training, and in every evaluation, the best record and the patience count.

    `added` names the metrics that only `run` has, because a release that lacked them trained `other`.
    """

    def without_added(scores):
        return {key: value for key, value in scores.items() if key.rpartition("/")[2] not in added}

    assert_same_training(run, other)
    assert list(map(without_added, _curve(run, "step", "val"))) == _curve(other, "step", "val")
    assert list(map(without_added, _test_metrics(run))) == _test_metrics(other)
    notes, other_notes = manifest(run)["notes"], manifest(other)["notes"]
    assert without_added(notes["scores"]) == other_notes["scores"]
    assert notes["best"] == other_notes["best"]
    if "since_best" in other_notes:  # the first release had no patience
        assert notes["since_best"] == other_notes["since_best"]
    if _finishes(run) and _finishes(other):
        assert _finishes(run)[-1]["best"] == _finishes(other)[-1]["best"]


def assert_same_training(run, other):
    """Assert equal bits in every training value, tensor and other state. The runs may evaluate at different steps."""
    curves = [_curve(one, "train/", "step", "epoch") for one in (run, other)]
    assert curves[0] and curves[0] == curves[1]
    ends = manifest(run), manifest(other)
    for part in ("step", "epoch", "offset", "state"):
        assert ends[0][part] == ends[1][part], part
    if ends[0]["format"] != ends[1]["format"]:  # their checksums are of different kinds
        assert_equal_tensors(whole_tensors(run), whole_tensors(other))
        return
    assert ends[0]["tensors"] == ends[1]["tensors"]
    files = [[path.read_bytes() for path in sorted(checkpoints(one)[-1].glob("*.safetensors"))] for one in (run, other)]
    assert len(files[0]) > 1 or files[0] == files[1]  # the headers of FSDP's shards come in any order


def own_loop(model, optimizer, epochs, shape=(4,), **more):
    """A script's loop, in this process and in the folder `run`."""
    data = torch.utils.data.TensorDataset(torch.linspace(-1, 1, 8 * math.prod(shape)).sin().view(8, *shape))
    with Run("run", progress=False) as run:
        run.track(model=model, optimizer=optimizer, **more)
        for _ in run.epochs(epochs):
            for (inputs,) in run.batches(data, 4):
                optimizer.zero_grad()
                (loss := model(inputs).square().mean()).backward()
                optimizer.step()
                run.log(loss=loss)


def installed(name, version, entry_points=""):
    """The PYTHONPATH under which a distribution seems to be installed."""
    (folder := Path(f"site/{name}-{version}.dist-info").absolute()).mkdir(parents=True)
    (folder / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text(entry_points)
    return f"{folder.parent}{os.pathsep}{os.environ['PYTHONPATH']}"


def needs(variable, what):
    return pytest.mark.skipif(not os.environ.get(variable), reason=f"set {variable} to {what}")


class Clock:
    """Time that passes only when a test says so."""

    now = 100.0

    def __call__(self):
        return self.now
