"""What the fork server does once, so that no command has to: imports, and filling Hydra's and pydantic's caches."""

import gc

import pydantic.type_adapter  # noqa: F401
import torch.distributed.run  # noqa: F401

import harness.cli.train
import harness.launch.sweep  # noqa: F401
from harness.config.compose import Composer
from harness.runtime import torch_private
from harness.runtime.hardware import devices, ipex

from support import TINY

torch_private.import_lazy_parts()
if ipex.why_unusable(devices.CPU) is None:  # only in the environment of `make test-ipex`
    import intel_extension_for_pytorch  # noqa: F401
Composer(config_dir=TINY[1]).config([TINY[2], "optimizer=adam", "+model.a=[1,b]"])
Composer().config([])
gc.freeze()  # or else each command's first full collection would walk, and so copy, all of the server's memory
