import os
import re
from pathlib import Path

import pytest

from accelerators import REAL, having, needs_sim
from support import harness, refused

BRIEF = [
    ("faults.set_constant", "harness.evidence.doctor.throughput.SECONDS", 0),
    ("faults.set_constant", "harness.evidence.doctor.throughput.SIZE_ELSEWHERE", 32),
    ("faults.set_constant", "harness.evidence.doctor.throughput.BATCH", 2),
]
FP32_MLP = [
    ("faults.set_constant", "harness.runtime.hardware.capabilities.DTYPES", {"fp32": None}),
    ("faults.set_constant", "harness.evidence.doctor.selftest.MODELS", {"MLP": ("experiment=mlp_cifar10",)}),
]


@pytest.mark.device
@pytest.mark.parametrize("device", REAL)
def test_the_promise_holds_on_a_real_device(device):
    assert "Everything holds" in harness("doctor", "--test", "--device", device, **having(device)).text


@pytest.mark.slow
@pytest.mark.device
@needs_sim
def test_the_promise_holds_on_a_simulated_arc_a_and_nothing_is_left_behind():
    plant = [("sim_device.install", "arc_a"), *BRIEF]
    result = harness("doctor", "--test", "--device", "sim", "--json", plant=plant).json
    assert result["passed"] and result["hardware"] == "Simulated Arc A-series"
    assert [one["precision"] for one in result["checks"]] == ["fp32", "fp32", "bf16", "bf16", "fp32", "bf16"]
    assert "sim:0 from step 0 > cpu from step 2 > sim:0 from step 4" in result["checks"][4]["detail"]
    assert not list(Path().iterdir()) and not Path(os.environ["XDG_CACHE_HOME"], "harness").exists()


def test_a_machine_that_does_not_repeat_its_bits_fails():
    text = harness("doctor", "--test", plant=[*BRIEF, *FP32_MLP, ("faults.unseeded_steps",)], status=1).text
    assert re.search(r"MLP killed and resumed +fp32 +failed .* the state differs", text), text


def test_an_absent_device_is_wrong_input():
    assert "device=xpu is not available" in refused("doctor", "--test", "--device", "xpu")
    assert "Add --test" in refused("doctor", "--json")


def test_a_gpu_that_this_torch_cannot_use_is_named_with_the_command():
    (card := Path("pci/0000:03:00.0").absolute()).mkdir(parents=True)
    for name, value in {"class": "0x030000", "vendor": "0x8086", "device": "0x56a0"}.items():
        (card / name).write_text(f"{value}\n")
    plant = [("faults.set_constant", "harness.runtime.hardware.builds.PCI", card.parent)]
    plant += [("faults.set_constant", "torch.__version__", "2.11.0+cpu")]
    text = harness("doctor", plant=plant, PATH="").text
    assert "has an Intel GPU (PCI id 56a0), which torch 2.11.0+cpu cannot use" in text
    assert "pip install --force-reinstall torch torchvision --index-url" in text and "/whl/xpu\n" in text
