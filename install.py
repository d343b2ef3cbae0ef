"""Install harness, with the build of PyTorch for this machine's GPU. A wrong build is replaced."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

from harness.runtime.hardware import builds

PROJECT = Path(__file__).resolve().parent
# Importing torch takes seconds, and fails where its libraries are missing.
TORCH_VERSION = (
    "import importlib.util, runpy; torch = importlib.util.find_spec('torch');"
    "print(runpy.run_path(torch.submodule_search_locations[0] + '/version.py')['__version__'] if torch else '')"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["auto", "cpu", "cuda", "xpu"], default="auto", help="default: look")
    parser.add_argument("--venv", type=Path, help="default: the active environment, or else .venv")
    parser.add_argument("--extras", help="optional parts, such as sweeps or dev,sweeps")
    parser.add_argument("--torch-index", default=builds.INDEX, help="a mirror, with a folder for each build")
    arguments = parser.parse_args()
    if not (3, 10) <= sys.version_info[:2] <= (3, 13):
        parser.error(f"harness needs Python 3.10 to 3.13, and this is {sys.version.split()[0]}. Run it with another.")
    if sys.platform == "darwin" and arguments.device in ("cuda", "xpu"):
        parser.error(f"macOS has no {arguments.device} build of PyTorch. Leave --device out.")

    python = environment(arguments.venv)
    wanted = wanted_builds(arguments.device)
    present = subprocess.run([python, "-c", TORCH_VERSION], capture_output=True, text=True).stdout.strip()
    if wanted and not (present and builds.build_of(present) in wanted):
        print(f"Installing PyTorch's {wanted[0]} build" + (f" in place of {present}." if present else "."), flush=True)
        run(python, *builds.pip_words(wanted[0], arguments.torch_index))
    extras = f"[{arguments.extras}]" if arguments.extras else ""
    run(python, "-m", "pip", "install", "--editable", f"{PROJECT}{extras}")
    print(f"Installed. Train with {python} -m harness train, or prove the machine with doctor --test.")


def environment(folder: Path | None) -> Path:
    """The interpreter to install for."""
    if folder is None and (sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()):
        return Path(sys.executable)
    folder = folder or PROJECT / ".venv"
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists() or subprocess.run([python, "-m", "pip", "--version"], capture_output=True).returncode:
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")
    return python


def wanted_builds(device: str) -> list[str]:
    """Those that would do, best first. None means that any would."""
    if sys.platform == "darwin":
        return []
    if device == "cpu":
        return ["cpu"]
    for gpu in builds.gpus():
        if device in ("auto", gpu.kind):
            print(f"Found {gpu.name}.")
            return gpu.builds()
    if device == "auto":  # perhaps a cluster's login node, so the default build is the safe one
        print("Found no GPU, so any PyTorch will do. To choose a build, add --device cpu, cuda or xpu.", flush=True)
        return []
    return builds.Gpu(device, "").builds()


def run(*words: str | Path) -> None:
    if subprocess.run(words).returncode:
        sys.exit("Error: pip failed, as it says above. Cure that, and run this again.")


if __name__ == "__main__":
    main()
