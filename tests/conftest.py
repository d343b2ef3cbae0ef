import os
from pathlib import Path

# Before torch is imported, and for every process that the tests start.
os.environ["OMP_NUM_THREADS"] = "1"
# A test has no GPU unless it asks for one, so that device=auto means the same on every machine.
os.environ.setdefault("SHOWN_CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "unset"))
os.environ.setdefault("SHOWN_ONEAPI_DEVICE_SELECTOR", os.environ.get("ONEAPI_DEVICE_SELECTOR", "unset"))
os.environ.update(CUDA_VISIBLE_DEVICES="", ONEAPI_DEVICE_SELECTOR="!*:gpu")
os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))  # outlives each test's own cache folder
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["PYTHONPATH"] = os.pathsep.join(str(Path(__file__).parent / name) for name in ("..", ".", "project"))

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")
import support  # noqa: E402

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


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
