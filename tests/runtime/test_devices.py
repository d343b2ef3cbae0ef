import pytest
import torch
from torch.utils import backend_registration

from harness.runtime import faults, devices

from support import (
    TINY,
    installed,
    python,
)

PRESENT = {
    "sim": hasattr(backend_registration, "_setup_privateuseone_for_python_backend"),
    "cuda": torch.cuda.is_available(),
    "xpu": torch.xpu.is_available(),
    "mps": torch.mps.is_available(),
}
needs_sim = pytest.mark.skipif(not PRESENT["sim"], reason="this torch cannot define a device in Python")


@needs_sim
def test_an_out_of_tree_backend_is_found_by_its_entry_point():
    path = installed("sim_backend", "1", "[torch.backends]\nsim = sim_device:install\n")
    assert "on sim:0, from step 0" in python("-m", "harness", "train", *TINY, "device=sim", PYTHONPATH=path)


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (torch.OutOfMemoryError("x"), "out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "out of memory"),
        (RuntimeError("Native API failed. Native API returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"), "out of memory"),
        (RuntimeError("UR_RESULT_ERROR_DEVICE_LOST"), "device lost"),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), "device lost"),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), None),
        (RuntimeError("shapes cannot be multiplied"), None),
    ],
)
def test_a_devices_faults_are_told_from_the_programs(error, fault):
    assert faults.fault_of(error) == fault
