"""flops.py DEVICE PRECISION: what ResNet-50 needs for one image, and what a large matrix product does in a second."""

import sys

import torch
from torch.utils.flop_counter import FlopCounterMode

from harness.models.resnet import resnet50
from harness.runtime.hardware import capabilities, devices

from timing import seconds

with torch.device("meta"), FlopCounterMode(display=False) as counter:
    resnet50(3, 1000, "imagenet")(torch.empty(2, 3, 224, 224)).sum().backward()
device = torch.device(sys.argv[1])
side = 2048 if device == devices.CPU else 8192
matrix = torch.randn(side, side, device=device, dtype=capabilities.DTYPES[sys.argv[2]])
best = min(seconds(lambda: (matrix @ matrix, devices.synchronize(device))) for _ in range(10))
print(counter.get_total_flops() / 2, 2 * side**3 / best)
