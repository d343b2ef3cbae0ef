import runpy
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
    [
        ("580.65", 9.0, "cu130"),
        ("550.54", 9.0, "cu126"),
        ("525.60", 8.6, "cu126"),
        ("580.65", 6.1, "cu126"),
        ("570.86", 12.0, "cu128"),
        ("580.65", None, "cu126"),
        (None, None, "cu126"),
    ],
)
def test_the_cuda_build_suits_the_driver_and_the_card(driver, capability, best):
    assert Gpu("cuda", "", driver, capability).builds()[0] == best


def test_a_driver_without_compute_cap_is_still_asked_for_its_version(programs):
    programs("nvidia-smi")
    Path("bin/nvidia-smi").write_text(
        '#!/bin/sh\ncase "$1" in\n'
        "*compute_cap) echo 'Field \"compute_cap\" is not a valid field to query.'; exit 2;;\n"
        "*) echo 'Tesla T4, 470.82.01';;\nesac\n"
    )
    assert builds.gpus() == [Gpu("cuda", "Tesla T4", "470.82.01")] and builds.gpus()[0].builds() == []
    programs("nvidia-smi", "GRID A100, 535.54.03, [N/A]")
    assert builds.gpus() == [Gpu("cuda", "GRID A100", "535.54.03")]


def test_amds_accelerators_are_gpus_and_intels_npu_is_not(programs, monkeypatch):
    for slot, values in enumerate([("0x120000", "0x1002", "0x74a1"), ("0x120000", "0x8086", "0x7d1d")]):
        Path(f"pci/{slot}").mkdir(parents=True)
        for name, value in zip(("class", "vendor", "device"), values, strict=True):
            Path(f"pci/{slot}/{name}").write_text(f"{value}\n")
    programs("nvidia-smi")
    monkeypatch.setattr(builds, "PCI", Path("pci"))
    assert builds.gpus() == [Gpu("rocm", "an AMD GPU (PCI id 74a1)")]


H100, H100_550 = Gpu("cuda", "H100", "580.65", 9.0), Gpu("cuda", "H100", "550.54", 9.0)
T4_470, SILENT = Gpu("cuda", "T4", "470.82"), Gpu("cuda", "an NVIDIA GPU")
RADEON, INTEL = Gpu("rocm", "Radeon"), Gpu("xpu", "Arc")
CPU, CU130 = {"__version__": "2.9.0+cpu"}, {"__version__": "2.9.0+cu130", "cuda": "13.0"}
ROCM = {"__version__": "2.9.0+rocm6.4", "hip": "6.4"}


@pytest.mark.parametrize(
    ("gpus", "present", "device", "build", "said"),
    [
        ([H100], {"__version__": "2.9.0+cu129", "cuda": "12.9"}, "auto", None, "Keeping"),
        ([H100], {"__version__": "2.12.0+cu132", "cuda": "13.2"}, "cuda", None, "Keeping"),
        ([H100_550], {"__version__": "2.9.0a0+145a3a7.nv25.10", "cuda": "13.0"}, "auto", None, "Keeping"),
        ([H100], {"__version__": "2.8.0", "cuda": "12.9"}, "auto", None, "Keeping"),
        ([H100], {"__version__": "2.8.0"}, "auto", "cu130", "H100"),
        ([H100], ROCM, "auto", "cu130", "H100"),
        ([H100], CU130, "cpu", None, "Keeping"),
        ([H100_550], CU130, "auto", "cu126", "H100"),
        ([H100_550], {**CU130, "computes": True}, "auto", None, "Keeping"),
        ([H100, INTEL], {"__version__": "2.9.0+xpu"}, "auto", None, "Keeping"),
        ([INTEL, RADEON], ROCM, "auto", None, "Keeping"),
        ([RADEON], ROCM, "cuda", None, "Keeping"),
        ([RADEON], CPU, "auto", None, "--build rocm"),
        ([SILENT], CU130, "auto", None, "Keeping"),
        ([SILENT], None, "auto", "cu126", "Blackwell needs"),
        ([], CU130, "cuda", None, "Keeping"),
        ([], CPU, "cuda", "cu126", "Blackwell needs"),
        ([T4_470], {"__version__": "2.7.1+cu118", "cuda": "11.8"}, "auto", None, "Keeping"),
        ([T4_470], CPU, "auto", None, "470.82 is too old"),
        ([T4_470], None, "auto", "cu126", "525 or later"),
    ],
)
def test_install_replaces_only_a_build_that_cannot_work(gpus, present, device, build, said, monkeypatch, capsys):
    install = runpy.run_path(str(ROOT / "install.py"))
    monkeypatch.setattr(builds, "gpus", lambda: gpus)
    Path("torch").mkdir()  # in the current folder, where it hides the real one
    works = "import numpy\ndef ones(size, device): return numpy.ones(size)"
    Path("torch/__init__.py").write_text(works if present and present.get("computes") else "")
    if present:
        Path("torch/version.py").write_text("".join(f"{key} = {value!r}\n" for key, value in present.items()))
    assert install["choose_build"](sys.executable, install["installed_torch"](sys.executable), device) == build
    assert said in capsys.readouterr().out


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


@pytest.mark.long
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
    assert "cpu build in place of 2.9.0+xpu" in python(*words, "--build", "cpu", **plain)
