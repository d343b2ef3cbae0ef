"""Install harness, with the build of PyTorch for this machine's GPU. A build that works is never replaced."""

import argparse
import json
import os
import subprocess
import sys
import venv
from pathlib import Path
from typing import NamedTuple

from harness.runtime.hardware import builds

PROJECT = Path(__file__).resolve().parent
# This reads torch/version.py alone: importing torch takes seconds, and fails where its libraries are missing.
DESCRIBE_TORCH = """
import importlib.util, json, runpy
fields = runpy.run_path(importlib.util.find_spec("torch").submodule_search_locations[0] + "/version.py")
print(json.dumps({key: fields.get(key) for key in ("__version__", "cuda", "hip", "xpu")}))
"""
COMPUTE_ON = "import sys, torch; assert torch.ones(2, device=sys.argv[1]).sum().item() == 2"


class Torch(NamedTuple):
    """The PyTorch that an environment already has."""

    version: str
    kind: str  # what it was built for: cpu, cuda, rocm or xpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--device", choices=["auto", "cpu", "cuda", "xpu"], default="auto", help="default: look")
    choice.add_argument("--build", help="install this build whatever is there, such as cpu, cu130 or rocm6.4")
    parser.add_argument("--venv", type=Path, help="default: the active environment, or else .venv")
    parser.add_argument("--extras", help="optional parts, such as sweeps or dev,sweeps")
    parser.add_argument("--torch-index", default=builds.INDEX, help="a mirror, with a folder for each build")
    arguments = parser.parse_args()
    if not (3, 10) <= sys.version_info[:2] <= (3, 13):
        parser.error(f"harness needs Python 3.10 to 3.13, and this is {sys.version.split()[0]}. Run it with another.")
    if sys.platform == "darwin" and arguments.device in ("cuda", "xpu"):
        parser.error(f"macOS has no {arguments.device} build of PyTorch. Leave --device out.")

    python = environment(arguments.venv)
    present = installed_torch(python)
    build = arguments.build or choose_build(python, present, arguments.device)
    if build:
        say(f"Installing PyTorch's {build} build" + (f" in place of {present.version}." if present else "."))
        run(python, *builds.pip_words(build, arguments.torch_index))
    extras = f"[{arguments.extras}]" if arguments.extras else ""
    run(python, "-m", "pip", "install", "--editable", f"{PROJECT}{extras}")
    say(f"Installed. Train with {python} -m harness train, or prove the machine with doctor --test.")


def environment(folder: Path | None) -> Path:
    """Return the interpreter to install for, and create its virtual environment if need be."""
    if folder is None and (sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()):
        return Path(sys.executable)
    folder = folder or PROJECT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() or not succeeds(python, "-m", "pip", "--version"):
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return python


def installed_torch(python: Path) -> Torch | None:
    """Return the interpreter's PyTorch, if it has one. Conda's and NGC's versions do not say what they are for."""
    described = subprocess.run([python, "-c", DESCRIBE_TORCH], capture_output=True, text=True)
    if described.returncode:
        return None
    fields = json.loads(described.stdout.splitlines()[-1])
    version = fields["__version__"]
    for kind, field, suffix in (("rocm", "hip", "rocm"), ("cuda", "cuda", "cu"), ("xpu", "xpu", "xpu")):
        if fields[field] or builds.build_of(version).startswith(suffix):
            return Torch(version, kind)
    return Torch(version, "cpu")


def choose_build(python: Path, present: Torch | None, device: str) -> str | None:
    """Return the build to install. None keeps the one that is present, or else leaves the choice to pip."""
    if sys.platform == "darwin":
        return None
    if device == "cpu":
        return keep(present) if present else "cpu"  # every build trains on the CPU
    kinds = {"auto": ("cuda", "xpu", "rocm"), "cuda": ("cuda", "rocm"), "xpu": ("xpu",)}[device]  # ROCm's is cuda too
    gpus = [gpu for gpu in builds.gpus() if gpu.kind in kinds]
    if gpus:
        say(f"Found {', and '.join(dict.fromkeys(gpu.name for gpu in gpus))}.")
    elif device == "auto":  # perhaps a cluster's login node, so the default build is the safe one
        say("Found no GPU, so any PyTorch will do. To choose a build, add --device cpu, cuda or xpu.")
        return None
    if present and present.kind in kinds and may_work(python, present, gpus):
        return keep(present)

    gpu = gpus[0] if gpus else builds.Gpu(device, "")
    usable = gpu.builds()
    if not usable:
        say(builds.why_no_build(gpu))
        # This one trains on the CPU now, and on the GPU once its driver is updated.
        return builds.SAFEST_CUDA_BUILD if gpu.kind == "cuda" and not present else None
    if gpu.kind == "cuda" and gpu.capability is None:
        say(
            f"nvidia-smi does not tell the GPU's generation, and {usable[0]} suits the most. "
            f"Blackwell needs --build cu130, and driver {builds.DRIVER_FLOORS[13]} or later."
        )
    return usable[0]


def may_work(python: Path, present: Torch, gpus: list[builds.Gpu]) -> bool:
    """Return whether a build for a GPU may be of use here. Only one that is known not to be is replaced."""
    build = builds.build_of(present.version)
    if not gpus or any(gpu.kind == present.kind and not gpu.rules_out(build) for gpu in gpus):
        return True
    # A trial has the last word: with NVIDIA's compatibility libraries, for one, a new CUDA runs on an old driver.
    return succeeds(python, "-c", COMPUTE_ON, "xpu" if present.kind == "xpu" else "cuda")


def keep(present: Torch) -> None:
    say(f"Keeping torch {present.version}. To replace it, name another build, as in --build cpu or --build cu130.")


def say(message: str) -> None:
    print(message, flush=True)  # before pip's own output


def succeeds(*argv: str | Path) -> bool:
    return subprocess.run(argv, capture_output=True).returncode == 0


def run(*argv: str | Path) -> None:
    if subprocess.run(argv).returncode:
        sys.exit("Error: pip failed, as it says above. Cure that, and run this again.")


if __name__ == "__main__":
    main()
