"""This module runs a real MinIO and a real MLflow server on loopback."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[1]
MINIO = shutil.which("minio", path=f"{ROOT / '.venv-minio/bin'}{os.pathsep}{os.environ['PATH']}")
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "not-so-secret", "AWS_REGION": "us-east-1"}


class Server:
    """A server runs on a free port, which it keeps when it is stopped and started again."""

    health = "/health"

    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.folder = Path(folder)
        self._process = None
        self.url = f"http://127.0.0.1:{self.port}"

    def start(self):
        """Start the server unless it is running, and return it once it answers."""
        if self._process:
            return self
        argv, environment = self.command()
        with open(self.folder / "server.log", "a") as log:
            options = {"stdout": log, "stderr": log, "cwd": self.folder, "start_new_session": True}
            self._process = subprocess.Popen(argv, env={**os.environ, **environment}, **options)
        while self._process.poll() is None:
            with contextlib.suppress(OSError):
                urllib.request.urlopen(self.url + self.health, timeout=5).close()
                return self
            time.sleep(0.05)
        raise RuntimeError((self.folder / "server.log").read_text())

    @contextlib.contextmanager
    def frozen(self):
        """Stop the server's process meanwhile, so that it takes connections and answers nothing."""
        os.killpg(self._process.pid, signal.SIGSTOP)
        try:
            yield
        finally:
            os.killpg(self._process.pid, signal.SIGCONT)

    def stop(self):
        if self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._process = None


class Minio(Server):
    """This MinIO has one bucket, named runs."""

    health = "/minio/health/cluster"

    def command(self):
        (self.folder / "data/runs").mkdir(parents=True, exist_ok=True)
        argv = [MINIO, "server", "--quiet", "--certs-dir", "certs", "--address", f"127.0.0.1:{self.port}", "data"]
        keys = {"MINIO_ROOT_USER": KEYS["AWS_ACCESS_KEY_ID"], "MINIO_ROOT_PASSWORD": KEYS["AWS_SECRET_ACCESS_KEY"]}
        return argv, {**keys, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}

    @property
    def environment(self):
        return {**KEYS, "AWS_ENDPOINT_URL": self.url, "AWS_EC2_METADATA_DISABLED": "true"}

    def objects(self, url):
        """Return each object's checksum, time and size. Another process asks, since obstore cannot fork."""
        program = (
            "import json, sys, obstore; from obstore.store import from_url\n"
            "found = obstore.list(from_url(sys.argv[1], client_options={'allow_http': True})).collect()\n"
            "print(json.dumps({one['path']: [one['e_tag'], str(one['last_modified']), one['size']] for one in found}))"
        )
        environment = {**os.environ, **self.environment}
        return json.loads(subprocess.check_output([sys.executable, "-c", program, url], env=environment))


class Mlflow(Server):
    def command(self):
        argv = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(self.port)]
        quiet = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        quiet["PYTHONPATH"] = str(ROOT / ".venv-mlflow")  # the server needs SQLAlchemy 2, and Optuna's sweeper 1
        return [*argv, "--workers", "1", "--backend-store-uri", "sqlite:///mlflow.db"], quiet

    def _ask(self, path, **body):
        content, headers = json.dumps(body).encode() if body else None, {"Content-Type": "application/json"}
        with urllib.request.urlopen(urllib.request.Request(f"{self.url}/api/2.0/mlflow/{path}", content, headers)) as r:
            return json.load(r)

    def runs(self, experiment):
        found = self._ask("experiments/search", max_results=1000)["experiments"]
        ids = [one["experiment_id"] for one in found if one["name"] == experiment]
        return self._ask("runs/search", experiment_ids=ids).get("runs", []) if ids else []

    def curve(self, run, key="train/loss"):
        found = self._ask(f"metrics/get-history?run_id={run['info']['run_id']}&metric_key={key}&max_results=25000")
        return sorted((one["step"], one["value"]) for one in found.get("metrics", []))
