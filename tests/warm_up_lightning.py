"""What the fork server for the tests of Lightning imports once."""

import gc

import lightning.pytorch  # noqa: F401
import pytorch_lightning  # noqa: F401
import warm_up  # noqa: F401

import harness.integrations.dispatch
import harness.integrations.lightning_trainer  # noqa: F401

gc.freeze()
