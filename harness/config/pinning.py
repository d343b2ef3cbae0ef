"""This module notes which image settings a command has typed, so that they win over a model's or a parent's."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig, ListConfig, open_dict

from harness.config.groups import IMAGE_SETTINGS
from harness.config.settings import with_defaults


def pin_typed_defaults(composed: DictConfig, typed: Mapping[str, Any]) -> None:
    """Add to `data.pinned` the image settings that were typed with their default values, which would not show."""
    keys = [key for key in IMAGE_SETTINGS if f"data.{key}" in typed]
    data = composed.get("data") if keys else None
    if not isinstance(data, DictConfig) or data.get("_kind_") != "image_folder":
        return
    defaults = with_defaults({"data": {"_kind_": "image_folder"}})["data"]
    at_default = [key for key in keys if typed[f"data.{key}"] == defaults[key]]
    pinned = data.get("pinned", [])
    if at_default and isinstance(pinned, list | ListConfig):  # validation names any other value
        with open_dict(data):
            data.pinned = [*pinned, *(key for key in at_default if key not in pinned)]
