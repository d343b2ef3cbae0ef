"""This module works out the optimizer settings that a fork inherits from its checkpoint."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from harness.checkpoint import optimizers
from harness.checkpoint.foreign import layouts
from harness.checkpoint.foreign.layouts import Foreign
from harness.checkpoint.reader import CheckpointReader
from harness.config.groups import GROUPS
from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.runtime.errors import InputError
from harness.training import targets
from harness.training.saved import choose

# A state dict does not name its optimizer's class. These settings in a parameter group give it away.
_TELLTALE_SETTINGS = {"sgd": {"momentum", "dampening", "nesterov"}, "adam": {"betas", "eps", "amsgrad"}}


def read(path: str, weights_only: bool, in_part: bool = False) -> Foreign | CheckpointReader:
    """Open what `fork` or `init_from` names: as a reader to fork the trainer's checkpoint, or else as `Foreign`."""
    checkpoint = choose.checkpoint_at(path, in_part=in_part)
    if checkpoint is None:
        return layouts.read(Path(path).expanduser())
    from_trainer = bool(checkpoint.manifest.notes.optimizer)
    if from_trainer and not weights_only:
        return checkpoint
    return layouts.of_checkpoint(checkpoint, weights_only)


def family(settings: Mapping[str, Any]) -> str:
    """Return a name that is the same for optimizers that can take over each other's state, such as Adam and AdamW."""
    kind = kind_of(settings)
    if kind == "custom":
        return str(settings["_target_"])
    return kind.replace("adamw", "adam") + ("+amsgrad" if settings.get("amsgrad") else "")


def _kind(group: Mapping[str, Any]) -> str:
    """Return "sgd", "adam" or "custom", judging by the settings in a saved parameter group."""
    return next((kind for kind, telltales in _TELLTALE_SETTINGS.items() if telltales <= group.keys()), "custom")


def is_of(saved: Mapping[str, Any], wanted: str, live: Optimizer) -> bool:
    """Return whether a saved state dict is from the `wanted` family, which is that of the live optimizer."""
    group = saved["param_groups"][0]
    if wanted.partition("+")[0] in _TELLTALE_SETTINGS:
        return family({**group, "_kind_": _kind(group), "_target_": None}) == wanted
    optional = {"maximize", "decoupled_weight_decay", *optimizers.FLAGS}
    return live.defaults.keys() - optional <= group.keys()


def optimizer_settings(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """Return `config.optimizer` for a fork. Saved settings win over defaults, and the `typed` keys over both."""
    assert config.fork
    source = read(config.fork, weights_only=False, in_part=config.strategy != "single")
    if not isinstance(source, Foreign):
        saved = source.manifest.notes.optimizer
    elif source.optimizers:
        saved = _settings_in(source, config, typed)
    else:
        return config.optimizer
    chosen = {key: value for key, value in config.optimizer.items() if f"optimizer.{key}" in typed}
    if {"optimizer", "optimizer._target_"} & set(typed):
        if family({**saved, "amsgrad": False}) != family({**config.optimizer, "amsgrad": False}):
            return config.optimizer
        chosen.update({key: config.optimizer[key] for key in ("_kind_",) if key in config.optimizer})
    return {**saved, **chosen}


def _settings_in(source: Foreign, config: Config, typed: Collection[str]) -> dict[str, Any]:
    """Translate the parameter groups in another program's checkpoint into one set of `optimizer.*` settings."""
    groups = [group for optimizer in source.optimizers.values() for group in optimizer["param_groups"]]
    group_settings = [_group_settings(config, group) for group in groups]
    configured_kind = kind_of(config.optimizer)
    saved_kind = _kind(groups[0])
    # Older PyTorch does not record whether the decay is decoupled, so there the config decides.
    if saved_kind == "adam" and groups[0].get("decoupled_weight_decay", configured_kind == "adamw"):
        saved_kind = "adamw"

    if configured_kind == "custom":
        arguments = inspect.signature(targets.locate("optimizer._target_", config.optimizer["_target_"])).parameters
        keys = [key for key in group_settings[0] if key in arguments]
        settings = dict(config.optimizer)
    elif saved_kind != "custom":
        keys = list(GROUPS["optimizer"][saved_kind].__annotations__)
        settings = {"_kind_": saved_kind, "groups": config.optimizer.get("groups")}
        if not settings["groups"]:
            _require_groups_agree(config, group_settings, [key for key in keys if f"optimizer.{key}" not in typed])
    elif "optimizer" in typed:
        return config.optimizer
    else:
        raise InputError(
            f"{config.fork} holds an optimizer that is neither SGD nor Adam. Name it with optimizer=custom "
            f"optimizer._target_=torch.optim.NAME, or start a new one with init_from={config.fork}."
        )
    return settings | {key: group_settings[0][key] for key in keys if key in group_settings[0]}


def _require_groups_agree(config: Config, group_settings: list[dict[str, Any]], keys: list[str]) -> None:
    """Refuse saved groups that differ in one of these settings, since a run with one group has only one value."""
    for key in keys:
        values = list(dict.fromkeys(str(group.get(key)) for group in group_settings))
        if len(values) > 1:
            raise InputError(
                f"The parameter groups in {config.fork} differ in {key} ({', '.join(values)}), and a run has "
                f"one. Choose it with optimizer.{key}=VALUE, or make the groups with optimizer.groups."
            )


def _group_settings(config: Config, group: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved parameter group's settings as plain values, with the rate that the fork should start from."""
    # A schedule starts from the first rate. Starting it from the current one would decay that twice.
    scheduled = kind_of(config.scheduler) not in ("constant", "plateau")
    rate = next((key for key in ("max_lr", "initial_lr") if scheduled and key in group), "lr")
    return {key: _plain(group[rate] if key == "lr" else value) for key, value in optimizers.settings_of(group).items()}


def pass_on_groups(config: Config, saved: list[dict[str, Any]], live: Optimizer) -> None:
    """Give each of a custom optimizer's groups its own saved settings, which one config cannot hold."""
    if kind_of(config.optimizer) != "custom" or len(saved) != len(live.param_groups):
        return
    groups = [_group_settings(config, group) for group in saved]
    overridden = [key for key, value in config.optimizer.items() if groups[0].get(key) != value]
    for group, settings in zip(live.param_groups, groups, strict=True):
        group.update({key: value for key, value in settings.items() if key in group and key not in overridden})


def _plain(value: Any) -> Any:
    """Convert tensors to numbers and tuples to lists, which a config can hold."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) else value
