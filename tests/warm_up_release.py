"""What the fork server of a released source does once. It names only modules that every release has."""

import gc

import forking  # noqa: F401
import torch._dynamo
import torch._inductor.config
import torch.distributed.run  # noqa: F401

import harness.cli.train
import harness.launch.sweep  # noqa: F401

gc.freeze()
