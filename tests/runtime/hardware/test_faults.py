import pytest
import torch

from harness.runtime.hardware import faults


@pytest.mark.parametrize(
    ("error", "fault"),
    [
        (torch.OutOfMemoryError("x"), "out of memory"),
        (RuntimeError("CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), "out of memory"),
        (
            RuntimeError("Native API failed. It returns: 40 (UR_RESULT_ERROR_OUT_OF_RESOURCES)"),
            "out of resources",
        ),
        (RuntimeError("UR_RESULT_ERROR_DEVICE_LOST"), "device lost"),
        (torch.AcceleratorError("CUDA error: uncorrectable ECC error encountered"), "device lost"),
        (torch.AcceleratorError("CUDA error: device-side assert triggered"), None),
        (RuntimeError("Native API returns: 38 (UR_RESULT_ERROR_OUT_OF_HOST_MEMORY)"), "out of memory"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 9 bytes."), "out of memory"),
        (RuntimeError("UR backend returns:2147483646 (UR_RESULT_ERROR_UNKNOWN)"), "device lost"),
        (RuntimeError("could not execute a primitive"), "device lost"),
        (RuntimeError("cuDNN error: CUDNN_STATUS_EXECUTION_FAILED"), "device lost"),
        (RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`"), "device lost"),
        (torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device"), "no kernel"),
        (RuntimeError("shapes cannot be multiplied"), None),
    ],
)
def test_a_devices_faults_are_told_from_the_programs(error, fault):
    assert faults.fault_of(error) == fault
