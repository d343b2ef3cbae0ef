"""A real MLflow server, and W&B offline."""

import itertools
import json
import os
import re
import shutil
import signal
import struct
from pathlib import Path

import pytest

from harness.record.folder import RunFolder
from harness.remote.trackers.mlflow_run import Names
from harness.remote.trackers.upload import TrackerUpload

import servers
from support import TINY, Command, is_gone, rows, tiny, wait_until, waiting_process

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """The tests share one MLflow server, which takes long to start. Each has an experiment of its own."""
    shared = servers.Mlflow(tmp_path_factory.mktemp("mlflow"))
    yield shared.start()
    shared.stop()


def curve(run, key="train/loss"):
    return [(row["step"], row[key]) for row in rows(run) if key in row]


def test_mlflow_has_one_run_with_each_step_once_across_kills_outages_and_machines(server):
    mirror = f"run.mirror={Path('store').absolute().as_uri()}"
    tiny("first", mirror, "trainer.stop_at=4")
    words = ("train", *TINY, "resume=auto", mirror, f"log.mlflow={server.url}")
    command = Command(*words, "run.dir=first", FAULTS="kill@7,wait@13")
    waiting_process()
    (run,) = wait_until(lambda: server.runs("tiny"))
    wait_until(lambda: len(server.curve(run)) == 9)  # its history too, and nothing that a resume could roll back
    command.end_group(), command.wait()
    shutil.rmtree("first")
    server.stop()
    text = tiny("second", mirror, f"log.mlflow={server.url}").text
    assert "Finished at step 21" in text and "log.mlflow lacks the last steps" in text
    server.start()
    tiny("second")
    (run,) = server.runs("tiny")
    assert server.curve(run) == curve("second") and server.curve(run, "val/loss") == curve("second", "val/loss")
    assert run["info"]["status"] == "FINISHED" and {"key": "optimizer.lr", "value": "0.05"} in run["data"]["params"]


@pytest.fixture
def client(server, monkeypatch):
    import mlflow

    settings = {"HTTP_REQUEST_MAX_RETRIES": "1", "HTTP_REQUEST_TIMEOUT": "60", "LOGGING_LEVEL": "ERROR"}
    for name, value in settings.items():
        monkeypatch.setenv(f"MLFLOW_{name}", value)  # or a connection would set them for good
    return mlflow.MlflowClient(server.url)


def run_with_rows(name, *values):
    """Make a finished run whose first rows also hold `values`, one dict a row."""
    tiny(name, f"name={name}")
    lines = [row | extra for row, extra in itertools.zip_longest(rows(name), values, fillvalue={})]
    Path(name, "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in lines))
    return RunFolder(Path(name))


def upload(server, folder):
    sender = TrackerUpload("mlflow", server.url, folder, is_mirrored=False)
    while sender.send(final=True):
        pass


def test_a_deleted_experiment_does_not_block_its_name(server, client, capsys):
    client.delete_experiment(client.create_experiment("deleted"))
    upload(server, run_with_rows("deleted"))
    (run,) = server.runs("deleted-2")
    assert server.curve(run) == curve("deleted") and "goes to deleted-2" in capsys.readouterr().err


def test_a_run_is_found_again_beyond_the_first_page_of_experiments(server, client, monkeypatch):
    folder = run_with_rows("paged")
    upload(server, folder)
    client.create_experiment("newer")
    search = type(client).search_experiments
    monkeypatch.setattr(type(client), "search_experiments", lambda self, **query: search(self, max_results=1, **query))
    upload(server, folder)
    assert len(server.runs("paged")) == 1


def test_a_row_that_takes_two_requests_is_completed_after_the_second_fails(server, client, monkeypatch):
    from mlflow.store.tracking.rest_store import RestStore

    folder = run_with_rows("wide", {f"val/{index}": 1.0 for index in range(1500)})
    log_batch, parts = RestStore.log_batch, []

    def fail_in_the_second_part(self, run_id, metrics, params, tags):
        if metrics:
            parts.append(metrics)
            if len(parts) == 2:
                raise ConnectionError
        log_batch(self, run_id, metrics, params, tags)

    monkeypatch.setattr(RestStore, "log_batch", fail_in_the_second_part)
    with pytest.raises(ConnectionError):
        upload(server, folder)
    upload(server, folder)
    (run,) = server.runs("wide")
    assert server.curve(run, "val/0") == server.curve(run, "val/1499") == [(1, 1.0)]


def test_similar_names_are_two_curves_and_one_that_a_release_has_sent_keeps_its_curve(server, client, capsys):
    folder = run_with_rows("alike", {"val/a<1": 1.0}, {"val/a>1": 2.0, "val/a<1": 3.0})
    first_row_sent = {"harness.run": folder.identity(), "harness.sent": "1 1000"}
    released = client.create_run(client.create_experiment("alike"), tags=first_row_sent)
    client.log_metric(released.info.run_id, "val/a_1", 1.0, step=1)
    upload(server, folder)
    (run,) = server.runs("alike")
    assert server.curve(run, "val/a_1") == [(1, 1.0), (2, 3.0)]
    other = re.search(r"val/a>1 the same name as val/a<1, so it is called (\S+) there", capsys.readouterr().err)[1]
    assert server.curve(run, other) == [(2, 2.0)]


@pytest.mark.parametrize("keys", [("a<b", "a>b", "a_b"), ("x" * 250 + "1", "x" * 250 + "2"), ("/a", ".a", "a/", "a_")])
def test_keys_that_mlflow_would_confuse_get_distinct_names_that_it_allows(keys):
    from mlflow.utils.validation import _validate_metric

    named = Names().applied_to({key: key for key in keys})
    assert sorted(named.values()) == sorted(keys)
    for name, key in named.items():
        _validate_metric(name, 1.0, 0, 0)
        assert name == key or key not in ("a_b", "a_")


DRAWING = ("task=custom", "task._target_=drawing.Task")


def test_mlflow_gets_each_picture_once_also_if_it_is_sent_twice(server, client):
    tiny("run", "name=drawn", *DRAWING)
    upload(server, RunFolder(Path("run")))
    (run,) = server.runs("drawn")
    run_id = run["info"]["run_id"]
    client.set_tag(run_id, "harness.sent", "10 0")
    upload(server, RunFolder(Path("run")))
    stored = Path(client.download_artifacts(run_id, "media", "."))
    pictures = [path.read_bytes() for path in sorted(stored.glob("samples/inputs/*"))]
    assert pictures == [path.read_bytes() for path in sorted(Path("run/media").iterdir())]
    assert sorted(path.suffix for path in stored.rglob("*.*")) == [".json"] * 3 + [".png"] * 3 + [".txt"] * 3


def test_mlflow_gets_the_curve_although_its_artifact_store_refuses(server, client, straight, monkeypatch, capsys):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "refusing")
    Path("file").touch()
    client.create_experiment("refusing", artifact_location=Path("file/artifacts").absolute().as_uri())
    folder = RunFolder(Path(shutil.copytree(straight(*DRAWING), "run")))
    upload(server, folder)
    (run,) = server.runs("refusing")
    assert server.curve(run) == curve("run")
    assert capsys.readouterr().err.count("no media from step 7 on") == 1


def wandb_records(path):
    """A .wandb file is a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), 7, b""
    while (at := at + (-at % 32768 if -at % 32768 < 7 else 0)) + 7 <= len(content):
        _, size, kind = struct.unpack_from("<IHB", content, at)
        pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def wandb_curve(records):
    logged = [
        {"/".join(item.nested_key) or item.key: json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    return [(row["_step"], row["train/loss"]) for row in logged]


def descendants(pid):
    children = [
        int(child) for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
    ]
    return [*children, *(below for child in children for below in descendants(child))]


def test_wandb_gets_every_row_although_its_service_dies_of_a_sigterm_to_the_whole_job():
    command = Command("train", *TINY, "run.dir=run", "log.wandb=tests", FAULTS="wait@13")
    waiting_process(), wait_until(lambda: list(Path().glob("run/wandb/offline-run-*/*.wandb")))
    processes = descendants(command.pid)
    (service,) = [pid for pid in processes if Path(f"/proc/{pid}/comm").read_text() == "wandb-core\n"]
    for pid in (command.pid, *processes):
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: is_gone(service))
    Path("go").touch()
    text = command.ends(143).text
    assert "Traceback" not in text and "lacks the last steps" not in text
    (path,) = Path().glob("run/wandb/offline-run-*/*.wandb")
    assert wandb_curve(wandb_records(path)) == curve("run") and len(curve("run")) == 13


def test_wandb_offline_has_one_run_with_each_step_once():
    command = Command("train", *TINY, *DRAWING, "run.dir=run", "log.wandb=tests", FAULTS="wait@15")
    waiting_process(), wait_until(lambda: list(Path().glob("run/wandb/offline-run-*/*.wandb")))
    command.end_group(), command.wait()
    tiny("run", *DRAWING, "log.wandb=tests")
    (path,) = Path().glob("run/wandb/offline-run-*/*.wandb")
    records = list(wandb_records(path))
    assert wandb_curve(records) == curve("run")
    kinds = [item.value_json for one in records for item in one.history.item if item.nested_key[-1:] == ["_type"]]
    assert sorted(kinds) == ['"histogram"'] * 3 + ['"html-file"'] * 3 + ['"image-file"'] * 3
    pages = [page.read_text() for page in path.parent.rglob("*.html")]
    assert len(pages) == 3 and all("&lt;script&gt;" in page for page in pages)
    assert json.loads(Path("run/attempts.jsonl").read_text().splitlines()[0])["run"] in path.name
    assert "optimizer.lr" in {item.key for one in records for item in one.config.update}
