"""This module keeps a run's counterpart in MLflow."""

import itertools
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from harness.metrics.media_index import Entry
from harness.record.folder import RunFolder
from harness.runtime import console

_STATUS = {"finished": "FINISHED", "stopped": "KILLED"}  # any other end is FAILED
_ID_TAG = "harness.run"
_SENT_TAG = "harness.sent"  # the last step that was sent whole, and the timestamp for the points that follow it

# MLflow's client splits a batch of more than 1,000 entries, and would put the tag into the first part.
_METRICS_PER_REQUEST = 900
_PARAMS_PER_REQUEST = 100
_EXPERIMENTS_PER_SEARCH = 500
_LONGEST_NAME = 250
_LONGEST_PARAM = 6000


class MlflowRun:
    """This is a connection to the MLflow run that is tagged with the harness run's id.

    A tag on the server holds `step`, the last step that it has, so any machine can go on from there. MLflow drops a
    repeated point only if its timestamp is the same too. So the tag also fixes the timestamp of the next batch, and
    sending that batch again after a kill adds nothing.
    """

    def __init__(self, uri: str, run_id: str, experiment: str, folder: Path, config: Mapping[str, Any]) -> None:
        """Find the MLflow run, or create it, and send the config as its parameters."""
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow

        self._client = mlflow.MlflowClient(uri)
        self._entities = mlflow.entities
        self._metric_names = Names()
        self._pictures = RunFolder(folder).media
        self._takes_artifacts = True
        run = self._find(run_id)
        if run is None:
            experiment_id = self._experiment_id(os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment)
            tags = {_ID_TAG: run_id, _SENT_TAG: f"0 {_now()}"}
            run = self._client.create_run(experiment_id, tags=tags, run_name=folder.name)
        self._id = run.info.run_id
        self._status = run.info.status
        self.step, self._timestamp = map(int, run.data.tags[_SENT_TAG].split())
        params = {name: str(value)[:_LONGEST_PARAM] for name, value in Names().applied_to(config).items()}
        self._send_params(params, run.data.params)

    def _find(self, run_id: str) -> Any:
        """Return the oldest MLflow run with this id, or None. It may have been moved to any experiment."""
        experiment_ids = list(self._experiment_ids())
        query = f"tags.`{_ID_TAG}` = '{run_id}'"
        runs: list[Any] = []
        for start in range(0, len(experiment_ids), _EXPERIMENTS_PER_SEARCH):
            runs += self._client.search_runs(experiment_ids[start : start + _EXPERIMENTS_PER_SEARCH], query)
        return min(runs, key=lambda run: run.info.start_time, default=None)

    def _experiment_ids(self) -> Iterator[str]:
        """Yield the id of every experiment that is not deleted. MLflow lists them a page at a time."""
        token = None
        while True:
            page = self._client.search_experiments(order_by=["creation_time ASC"], page_token=token)
            yield from (experiment.experiment_id for experiment in page)
            token = page.token
            if not token:
                return

    def _experiment_id(self, wanted: str) -> str:
        """Return the id of the experiment for a new run, which is created if need be.

        A deleted experiment keeps its name and takes no runs. Restoring it would bring back runs that the user has
        deleted, so the run goes to NAME-2, NAME-3 and so on.
        """
        for number in itertools.count(1):
            name = wanted if number == 1 else f"{wanted}-{number}"
            experiment = self._client.get_experiment_by_name(name)
            if experiment is None or experiment.lifecycle_stage != "deleted":
                break
        if name != wanted:
            console.warn(f"MLflow's experiment {wanted} is deleted but keeps its name, so this run goes to {name}.")
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _send_params(self, params: Mapping[str, str], on_server: Mapping[str, str]) -> None:
        """Send the parameters that are new. MLflow cannot change one, so a changed value becomes the tag now.NAME."""
        new = [self._entities.Param(name, value) for name, value in params.items() if name not in on_server]
        for start in range(0, len(new), _PARAMS_PER_REQUEST):
            self._client.log_batch(self._id, params=new[start : start + _PARAMS_PER_REQUEST], synchronous=True)
        for name, value in params.items():
            if on_server.get(name, value) != value:
                self._client.set_tag(self._id, f"now.{name}"[:_LONGEST_NAME], value, synchronous=True)

    def skip(self, values: Mapping[str, float]) -> None:
        """Note a row that was sent earlier, so that its metrics keep the names that they were sent under."""
        self._metric_names.assign(values)

    def send(self, rows: Sequence[tuple[int, Mapping[str, float]]], media: Mapping[int, Sequence[Entry]]) -> None:
        points: list[Any] = []
        for step, values in rows:
            if step in media and self._takes_artifacts:
                self._send_media(media[step])
            for name, value in self._metric_names.applied_to(values).items():
                points.append(self._entities.Metric(name, value, self._timestamp, step))
            if len(points) >= _METRICS_PER_REQUEST or step == rows[-1][0]:
                self._send_points(points, step)
                points = []
        if self._status != "RUNNING":
            self._client.update_run(self._id, "RUNNING")
            self._status = "RUNNING"

    def _send_media(self, entries: Sequence[Entry]) -> None:
        """Store one step's media as artifacts. Their paths follow from name and step, so a repeat adds nothing."""
        with tempfile.TemporaryDirectory() as staging:
            for entry in entries:
                self._write_artifact(entry, Path(staging, _artifact_folder(entry.name), f"step-{entry.step:08}"))
            for is_last_try in (False, True):
                try:
                    self._client.log_artifacts(self._id, staging, "media")
                    return
                except Exception as problem:
                    self._client.get_run(self._id)  # this raises in an outage, after which the step is sent again
                    if is_last_try:  # the artifact store may need keys that this machine lacks
                        self._takes_artifacts = False
                        console.warn(
                            f"MLflow gets the curve but no media from step {entries[0].step} on, since its artifact "
                            f"store refuses them: {problem}"
                        )

    def _write_artifact(self, entry: Entry, path: Path) -> None:
        """Write an entry as a file at `path`, with the suffix by which MLflow's page knows how to show it."""
        path.parent.mkdir(parents=True, exist_ok=True)
        if entry.kind == "image":
            shutil.copyfile(self._pictures / entry.content["file"], path.with_suffix(".png"))
        elif entry.kind == "text":
            path.with_suffix(".txt").write_bytes(entry.content["text"].encode(errors="backslashreplace"))
        else:
            path.with_suffix(".json").write_text(json.dumps(entry.content))

    def _send_points(self, points: list[Any], step: int) -> None:
        """Send the points up to `step`. Only the last request marks that step as sent."""
        while len(points) > _METRICS_PER_REQUEST:
            self._client.log_batch(self._id, points[:_METRICS_PER_REQUEST], synchronous=True)
            points = points[_METRICS_PER_REQUEST:]
        timestamp = _now()
        sent = self._entities.RunTag(_SENT_TAG, f"{step} {timestamp}")
        self._client.log_batch(self._id, points, tags=[sent], synchronous=True)
        self.step = step
        self._timestamp = timestamp

    def finish(self, state: str) -> None:
        status = _STATUS.get(state, "FAILED")
        if status != self._status:
            self._client.set_terminated(self._id, status)
            self._status = status


class Names:
    """This class gives each key a name that MLflow allows and that no other key has.

    A sign that MLflow refuses becomes "_". If that makes two keys alike, the one that came first keeps the plain name,
    and the other gets a checksum added. So the names follow from the rows' order, and are the same on any machine.
    """

    def __init__(self) -> None:
        self._name_of: dict[str, str] = {}
        self._key_of: dict[str, str] = {}

    def applied_to(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the values under their MLflow names."""
        self.assign(values)
        return {self._name_of[key]: value for key, value in values.items()}

    def assign(self, keys: Collection[str]) -> None:
        """Choose a name for each key that is new. Among those, keys that need no change choose first."""
        new_keys = [key for key in keys if key not in self._name_of]
        for key in sorted(new_keys, key=lambda key: _allowed(key) != key):
            name = _allowed(key)
            if name in self._key_of:
                other = self._key_of[name]
                suffix = f"_{xxhash.xxh32_hexdigest(key.encode(errors='backslashreplace'))}"
                name = name[: _LONGEST_NAME - len(suffix)] + suffix
                console.warn(f"MLflow would give {key} the same name as {other}, so it is called {name} there.")
            self._name_of[key] = name
            self._key_of[name] = key


def _allowed(key: str) -> str:
    """Return the key with "_" for each sign that MLflow refuses, and for each that would make it an odd path."""
    return re.sub(r"[^\w./ -]|^[./]|/(?=/|$)|(?<=/)\.", "_", key)[:_LONGEST_NAME]


def _artifact_folder(name: str) -> str:
    """Return a relative path for a name's media. A name that has to be changed gets a checksum, to stay distinct."""
    if len(name) <= 100 and re.fullmatch(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", name, re.ASCII):
        return name
    plain_name = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)[:100]
    return f"{plain_name}_{xxhash.xxh32_hexdigest(name.encode(errors='backslashreplace'))}"


def _now() -> int:
    return int(1000 * time.time())
