"""The optimizer settings that a fork takes over from its checkpoint."""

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

MOMENTS = ("momentum_buffer", "exp_avg", "exp_avg_sq", "square_avg")

_SIGNS = {"sgd": {"momentum", "dampening", "nesterov"}, "adam": {"betas", "eps", "amsgrad"}}


def read(given: str, weights_only: bool) -> Foreign | CheckpointReader:
    """The trainer's own checkpoint is left in its files. Anything else is read whole."""
    found = choose.checkpoint_at(given)
    if found is None:
        return layouts.read(Path(given).expanduser())
    return found if found.manifest.notes.optimizer and not weights_only else layouts.of_checkpoint(found, weights_only)


def family(settings: Mapping[str, Any]) -> str:
    """Optimizers of one family can take over each other's state."""
    if (kind := kind_of(settings)) == "custom":
        return str(settings["_target_"])
    return kind.replace("adamw", "adam") + ("+amsgrad" if settings.get("amsgrad") else "")


def _kind(group: Mapping[str, Any]) -> str:
    return next((kind for kind, signs in _SIGNS.items() if signs <= group.keys()), "custom")


def is_of(saved: Mapping[str, Any], wanted: str, live: Optimizer) -> bool:
    """Whether a state dict comes from an optimizer like the live one. Only its settings can tell."""
    group = saved["param_groups"][0]
    if wanted.partition("+")[0] in _SIGNS:
        return family({**group, "_kind_": _kind(group), "_target_": None}) == wanted
    optional = {"maximize", "decoupled_weight_decay", *optimizers.FLAGS}
    return live.defaults.keys() - optional <= group.keys()


def modernised(state: Mapping[str, Any]) -> dict[str, Any]:
    """Older files count steps in ints, and spell a momentum that has not begun as None."""
    kept = {key: value for key, value in state.items() if value is not None}
    return {**kept, "step": torch.tensor(float(kept["step"]))} if "step" in kept else kept


def optimizer_settings(config: Config, typed: Collection[str]) -> dict[str, Any]:
    """`config.optimizer` for a fork: the saved settings win over the defaults, and typed keys over both."""
    assert config.fork
    source = read(config.fork, weights_only=False)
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
    groups = [group for one in source.optimizers.values() for group in one["param_groups"]]
    plain = [_group_settings(config, group) for group in groups]
    kind, current = _kind(groups[0]), kind_of(config.optimizer)
    if kind == "adam" and groups[0].get("decoupled_weight_decay", current == "adamw"):
        kind = "adamw"
    if current == "custom":
        arguments = inspect.signature(targets.locate("optimizer._target_", config.optimizer["_target_"])).parameters
        keys, settings = [key for key in plain[0] if key in arguments], dict(config.optimizer)
    elif kind != "custom":
        keys, settings = (
            list(GROUPS["optimizer"][kind].__annotations__),
            {"_kind_": kind, "groups": config.optimizer.get("groups")},
        )
    elif "optimizer" in typed:
        return config.optimizer
    else:
        raise InputError(
            f"{config.fork} holds an optimizer that is neither SGD nor Adam. Name it with optimizer=custom "
            f"optimizer._target_=torch.optim.NAME, or start a new one with init_from={config.fork}."
        )
    for key in keys:
        values = list(dict.fromkeys(str(group.get(key)) for group in plain))
        if len(values) > 1 and f"optimizer.{key}" not in typed and current != "custom" and not settings["groups"]:
            raise InputError(
                f"The parameter groups in {config.fork} differ in {key} ({', '.join(values)}), and a run has "
                f"one. Choose it with optimizer.{key}=VALUE, or make the groups with optimizer.groups."
            )
    return {**settings, **{key: plain[0][key] for key in keys if key in plain[0]}}


def _group_settings(config: Config, group: Mapping[str, Any]) -> dict[str, Any]:
    # A schedule starts from the first rate. Starting it from the current one would decay that twice.
    scheduled = kind_of(config.scheduler) not in ("constant", "plateau")
    rate = next((key for key in ("max_lr", "initial_lr") if scheduled and key in group), "lr")
    return {key: _plain(group[rate] if key == "lr" else value) for key, value in optimizers.settings_of(group).items()}


def pass_on_groups(config: Config, saved: list[dict[str, Any]], live: Optimizer) -> None:
    """Give each of a custom optimizer's groups its own saved settings, which one config cannot hold."""
    if kind_of(config.optimizer) != "custom" or len(saved) != len(live.param_groups):
        return
    groups = [_group_settings(config, group) for group in saved]
    typed = [key for key, value in config.optimizer.items() if groups[0].get(key) != value]
    for mine, theirs in zip(live.param_groups, groups, strict=True):
        mine.update({key: value for key, value in theirs.items() if key in mine and key not in typed})


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.item() if isinstance(value, torch.Tensor) else value
