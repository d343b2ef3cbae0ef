"""`TrainerState` is all that a Lightning trainer carries between steps, besides its module and its optimizers."""

import copy
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch

from harness.checkpoint import modules
from harness.checkpoint.tree import Uncompared
from harness.integrations.lightning_files import CheckpointFiles
from harness.integrations.lightning_private import Loops

NAME = "_lightning"  # its entry in a checkpoint


class TrainerState:
    """A TrainerState holds the loops, the callbacks, the DataModule, and what `on_save_checkpoint` hooks add."""

    def __init__(self, trainer: Any, lightning: ModuleType, loops: Loops, checkpoint_files: CheckpointFiles) -> None:
        self._trainer = trainer
        self._lightning = lightning
        self._loops = loops
        self._checkpoint_files = checkpoint_files
        self._callbacks = [callback for callback in trainer.callbacks if callback not in checkpoint_files.callbacks]
        self._buffers_of_rank: dict[str, torch.Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        """Return the state. Paths and clocks are in it too, but are never compared."""
        datamodule = self._trainer.datamodule
        return {
            "loops": self._loops.state_dict(),
            "callbacks": self._callback_states(),
            "model_checkpoints": Uncompared(self._checkpoint_files.state_dict()),
            "datamodule": datamodule.state_dict() if datamodule else {},
            "from_hooks": self._added_by_hooks(),
            "tracks_running_stats": {name: norm.track_running_stats for name, norm in self._norm_layers().items()},
            "buffers_of_rank": Uncompared(self._own_buffers()),
            "syncs_buffers_next": Uncompared(getattr(self._trainer.model, "require_forward_param_sync", None)),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restore it all, calling the user's hooks in the order in which Lightning does."""
        trainer = self._trainer
        self._loops.load_state_dict(saved["loops"])
        checkpoint = self._lightning_checkpoint()
        added = saved["from_hooks"]
        checkpoint |= added | {"state_dict": checkpoint["state_dict"] | added.get("state_dict", {})}
        checkpoint["callbacks"] = saved["callbacks"]
        trainer.lightning_module.on_load_checkpoint(checkpoint)
        if trainer.datamodule and saved["datamodule"]:
            trainer.datamodule.load_state_dict(saved["datamodule"])
        for callback in trainer.callbacks:
            callback.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)
        for callback in self._callbacks:
            if callback.state_key in saved["callbacks"]:
                callback.load_state_dict(copy.deepcopy(saved["callbacks"][callback.state_key]))
        self._checkpoint_files.load_state_dict(saved["model_checkpoints"])
        for name, norm in self._norm_layers().items():
            norm.track_running_stats = saved["tracks_running_stats"].get(name, norm.track_running_stats)
        self._buffers_of_rank = saved["buffers_of_rank"]
        if saved["syncs_buffers_next"] is not None and hasattr(trainer.model, "require_forward_param_sync"):
            trainer.model.require_forward_param_sync = saved["syncs_buffers_next"]

    def _norm_layers(self) -> dict[str, Any]:
        """Return the layers with running statistics. BaseFinetuning turns those off and on, and does not save that."""
        layers = self._trainer.lightning_module.named_modules()
        return {modules.plain(name): layer for name, layer in layers if hasattr(layer, "track_running_stats")}

    def _callback_states(self) -> dict[str, Any]:
        states = {}
        for callback in self._callbacks:
            state = callback.state_dict()
            if state:
                is_clock = isinstance(callback, self._lightning.callbacks.Timer)
                states[callback.state_key] = Uncompared(state) if is_clock else state
        return states

    def _lightning_checkpoint(self) -> dict[str, Any]:
        """Return the live state as the dict that `on_save_checkpoint` and `on_load_checkpoint` expect."""
        trainer = self._trainer
        module = trainer.lightning_module
        return {
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": self._lightning.__version__,
            "state_dict": module.state_dict(),
            "loops": {"fit_loop": trainer.fit_loop.state_dict()},
            "callbacks": {callback.state_key: callback.state_dict() for callback in trainer.callbacks},
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        }

    def _added_by_hooks(self) -> dict[str, Any]:
        """Return the entries that the `on_save_checkpoint` hooks add, and the weights that they put in or exchange."""
        trainer = self._trainer
        checkpoint = self._lightning_checkpoint()
        standard_keys = set(checkpoint)
        weights = dict(checkpoint["state_dict"])
        for callback in trainer.callbacks:
            callback.on_save_checkpoint(trainer, trainer.lightning_module, checkpoint)
        trainer.lightning_module.on_save_checkpoint(checkpoint)
        added = {key: value for key, value in checkpoint.items() if key not in standard_keys}
        hooks_weights = checkpoint.get("state_dict", {})
        exchanged = {key: value for key, value in hooks_weights.items() if value is not weights.get(key)}
        if exchanged:  # WeightAveraging puts its average there
            added["state_dict"] = exchanged
        return added

    def _own_buffers(self) -> dict[str, torch.Tensor]:
        """Return the buffers of a rank other than 0. Under manual optimization, DDP lets them drift apart."""
        if self._trainer.is_global_zero:
            return {}
        return dict(self._trainer.lightning_module.named_buffers())

    def restore_own_buffers(self) -> None:
        """Give this rank its buffers back. Call it once the module has been verified against rank 0's."""
        with torch.no_grad():
            for name, buffer in self._own_buffers().items():
                if name in self._buffers_of_rank:
                    buffer.copy_(self._buffers_of_rank[name])
        self._buffers_of_rank = {}
