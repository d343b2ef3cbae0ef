import shutil
import sys
import zipfile
from pathlib import Path

import pytest

from harness.runtime.hardware import builds
from harness.runtime.hardware.builds import Gpu

from support import ROOT, python

ARC = r"PCI\VEN_8086&DEV_56A0&SUBSYS_10208086&REV_08\6&1 Intel(R) Arc(TM) A770 Graphics"
UHD = r"PCI\VEN_8086&DEV_9BC4&SUBSYS_00000000&REV_05\3&1 Intel(R) UHD Graphics"


@pytest.fixture
def programs(monkeypatch):
    """Makes programs that print something, and hides the real ones."""
    (folder := Path("bin").absolute()).mkdir()
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(builds, "PCI", folder / "none")

    def add(name, *lines):
        (folder / name).write_text("#!/bin/sh\n" + "".join(f"printf '%s\\r\\n' '{line}'\n" for line in lines))
        (folder / name).chmod(0o755)
        builds.gpus.cache_clear(), builds.nvidia_gpus.cache_clear()

    yield add
    builds.gpus.cache_clear(), builds.nvidia_gpus.cache_clear()


def test_windows_and_wsl_are_asked_through_powershell_and_old_graphics_do_not_count(programs):
    programs("powershell.exe", UHD, ARC)
    assert builds.gpus() == [Gpu("xpu", "Intel(R) Arc(TM) A770 Graphics")]
    programs("nvidia-smi", "NVIDIA GeForce RTX 3060, 566.03, 8.6")
    assert [gpu.kind for gpu in builds.gpus()] == ["cuda", "xpu"] and builds.gpus()[0].driver == "566.03"


@pytest.mark.parametrize(
    ("driver", "capability", "best"),
    [("580.65", 9.0, "cu130"), ("550.54", 9.0, "cu126"), ("580.65", 6.1, "cu126"), ("570.86", 12.0, "cu128")],
)
def test_the_cuda_build_suits_the_driver_and_the_card(driver, capability, best):
    assert Gpu("cuda", "", driver, capability).builds()[0] == best


def write_wheel(folder, name, version):
    (folder / name).mkdir(parents=True)
    with zipfile.ZipFile(path := folder / name / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}/__init__.py", "")
        wheel.writestr(f"{name}/version.py", f"__version__ = {version!r}")
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
    (folder / name / "index.html").write_text(f'<a href="{path.name}">{path.name}</a>')


@pytest.mark.slow
def test_install_replaces_a_wrong_build_of_the_same_version_and_keeps_a_right_one(programs):
    for build in ("cpu", "xpu"):
        write_wheel(Path("index", build), "torch", f"2.9.0+{build}")
        write_wheel(Path("index", build), "torchvision", f"0.24.0+{build}")
    shutil.copytree(ROOT / "harness", "clone/harness", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "install.py", "clone")
    Path("clone/setup.py").write_text("import setuptools; setuptools.setup(name='stand-in', packages=[])")
    words = ("clone/install.py", "--venv", "env", "--torch-index", Path("index").absolute().as_uri())
    plain = {"executable": sys._base_executable, "PYTHONPATH": "", "PIP_FIND_LINKS": "", "PIP_EXTRA_INDEX_URL": " "}

    assert "Installing PyTorch's cpu build." in python(*words, "--device", "cpu", **plain)
    programs("powershell.exe", ARC)
    assert "xpu build in place of 2.9.0+cpu" in python(*words, **plain)
    assert "Installing PyTorch" not in python(*words, **plain)
    assert "2.9.0+xpu" in python(
        "-c", "import torch.version; print(torch.version.__version__)", executable="env/bin/python"
    )
