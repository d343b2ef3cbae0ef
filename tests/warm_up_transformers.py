"""What the fork server for the Trainer of transformers imports once, so that no script has to."""

import gc
import os

# The libraries read these as they are imported. TRL would otherwise report each trainer that is made.
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")

import torch.distributed.run  # noqa: F401
from transformers import LlamaForCausalLM, Trainer  # noqa: F401
from trl import SFTTrainer  # noqa: F401

import harness.integrations.dispatch
import harness.integrations.transformers_trainer  # noqa: F401
from harness.runtime import torch_private

import support  # noqa: F401

torch_private.import_lazy_parts()
gc.freeze()
