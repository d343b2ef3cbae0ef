"""A run's counterpart in MLflow."""

import os
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", None: "RUNNING"}
_ID, _SENT = "harness.run", "harness.sent"
_MOST_METRICS, _MOST_PARAMS = 900, 100  # in one request


class MlflowRun:
    """The server keeps the step that it has got to, so any machine can go on from there.

    It drops a repeated point only if the time is the same too. So each request also fixes the time of the next, and
    sending that one again after a kill adds nothing.
    """

    def __init__(self, uri: str, run: str, experiment: str, folder: Path, config: Mapping[str, Any]) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(uri), mlflow.entities
        found = self._find(run) or self._create(run, os.environ.get("MLFLOW_EXPERIMENT_NAME") or experiment, folder)
        self._id = found.info.run_id
        self.step, self._time = map(int, found.data.tags[_SENT].split())
        self._status = found.info.status
        self._describe({_name(key): str(value)[:6000] for key, value in config.items()}, found.data.params)

    def _find(self, run: str) -> Any:
        everywhere = [one.experiment_id for one in self._client.search_experiments()]
        oldest = ["attributes.start_time ASC"]
        return next(iter(self._client.search_runs(everywhere, f"tags.`{_ID}` = '{run}'", order_by=oldest)), None)

    def _create(self, run: str, experiment: str, folder: Path) -> Any:
        known = self._client.get_experiment_by_name(experiment)
        home = known.experiment_id if known else self._client.create_experiment(experiment)
        return self._client.create_run(home, tags={_ID: run, _SENT: f"0 {_now()}"}, run_name=folder.name)

    def _describe(self, config: Mapping[str, str], there: Mapping[str, str]) -> None:
        """A parameter cannot be changed, so a longer length or another device becomes a tag."""
        new = [self._entities.Param(key, value) for key, value in config.items() if key not in there]
        for start in range(0, len(new), _MOST_PARAMS):
            self._client.log_batch(self._id, params=new[start : start + _MOST_PARAMS], synchronous=True)
        for key in (key for key in config if there.get(key, config[key]) != config[key]):
            self._client.set_tag(self._id, f"now.{key}", config[key], synchronous=True)

    def send(self, rows: Sequence[tuple[int, Mapping[str, float]]]) -> None:
        points: list[Any] = []
        for index, (step, values) in enumerate(rows, 1):
            points += [self._entities.Metric(_name(key), value, self._time, step) for key, value in values.items()]
            if len(points) >= _MOST_METRICS or index == len(rows):
                tags = [self._entities.RunTag(_SENT, f"{step} {(now := _now())}")]
                self._client.log_batch(self._id, points, tags=tags, synchronous=True)  # it splits what is too long
                self.step, self._time, points = step, now, []
        self.set_state(None)

    def set_state(self, state: str | None) -> None:
        if (status := _STATUS.get(state, "FAILED")) != self._status:
            (self._client.set_terminated if state else self._client.update_run)(self._id, status)
            self._status = status


def _now() -> int:
    return int(1000 * time.time())


def _name(key: str) -> str:
    return re.sub(r"[^\w./ -]|^[./]|/(?=/|$)|(?<=/)\.", "_", key)[:250]
