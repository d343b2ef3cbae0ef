import os
from pathlib import Path

# Before torch is imported, and for every process that the tests start.
os.environ["OMP_NUM_THREADS"] = "1"
# A test has no GPU unless it asks for one, so that device=auto means the same on every machine.
os.environ.setdefault("SHOWN_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "unset"))
os.environ.setdefault("SHOWN_ONEAPI_DEVICE_SELECTOR", os.environ.get("ONEAPI_DEVICE_SELECTOR", "unset"))
os.environ.update(CUDA_VISIBLE_DEVICES="", ONEAPI_DEVICE_SELECTOR="!*:gpu")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))  # outlives each test's own cache folder
os.environ.setdefault("MPLCONFIGDIR", str(Path.home() / ".cache/matplotlib"))  # or each report would list the fonts
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the harness anew
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
# No client may look beyond this machine: for credentials, for a cloud's metadata, or to report its use.
os.environ.update(AWS_ACCESS_KEY_ID="tester", AWS_SECRET_ACCESS_KEY="not-so-secret", AWS_REGION="us-east-1")
os.environ.update(AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_EC2_METADATA_DISABLED="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="true", WANDB_ERROR_REPORTING="false")
os.environ.update(WANDB_MODE="offline", WANDB_BASE_URL="http://127.0.0.1:9")
os.environ["WANDB_X_STATS_COREWEAVE_METADATA_BASE_URL"] = "http://127.0.0.1:9"
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent / name) for name in ("..", ".", "project"))

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
import servers  # noqa: E402
import support  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the slow tests first, so that the quick ones fill the gaps at the end and the workers finish together."""
    items.sort(key=lambda item: item.get_closest_marker("slow") is None)


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    yield
    while support.started:
        support.started.pop().end_group()


@pytest.fixture(scope="session")
def straight(tmp_path_factory):
    """The uninterrupted run of the tiny experiment with some overrides. It must be left as it is."""
    made = {}

    def run(*overrides):
        if overrides not in made:
            support.tiny(folder := tmp_path_factory.mktemp("straight") / "run", *overrides)
            made[overrides] = folder
        return made[overrides]

    return run


@pytest.fixture(scope="session")
def minio_server(tmp_path_factory):
    if not servers.MINIO:
        pytest.skip("needs MinIO: make .venv-minio")
    yield (server := servers.Minio(tmp_path_factory.mktemp("minio")))
    server.stop()


@pytest.fixture
def minio(minio_server, monkeypatch, tmp_path):
    """The server, with a `place` in its bucket for this test alone."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", minio_server.url)
    minio_server.place = f"s3://runs/{tmp_path.name}"
    return minio_server.start()


@pytest.fixture(scope="session")
def mlflow_server(tmp_path_factory):
    yield (server := servers.Mlflow(tmp_path_factory.mktemp("mlflow")))
    server.stop()
