"""This module holds what a run learns about its data once, and keeps in each checkpoint as plain JSON."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.data.builtin import cells, cifar10, fashion_mnist


@dataclass(frozen=True)
class Description:
    """This record describes the data well enough to build the model and to prepare new inputs for it.

    Each checkpoint has a copy, so that a trained model can be used without its data.
    """

    shape: list[int] | None = None  # of one input
    outputs: int | None = None
    classes: list[str] | None = None  # their names, in the order of the model's outputs
    encoding: cells.Encoding | None = None  # of a table's columns
    target_scale: list[float] | None = None  # the mean and standard deviation of a table's quantity
    table: dict[str, Any] | None = None  # its target, target_unit, decimal mark, delimiter and words for `missing`
    image: dict[str, Any] | None = None  # the preprocessing, whose keys harness/data/builtin/pixels.py lists

    @staticmethod
    def of(saved: Mapping[str, Any], data_settings: Mapping[str, Any]) -> "Description":
        """Return a checkpoint's description. What an older one lacks is filled in from the run's `data.*` settings."""
        names = [field.name for field in dataclasses.fields(Description)]
        fields = {name: saved.get(name) for name in names}
        kind = data_settings.get("_kind_")
        if kind == "csv" and not fields["table"]:
            fields["table"] = {
                "target": data_settings["target"],
                "target_unit": "",
                "decimal": data_settings.get("decimal"),
                "delimiter": None,
                "missing": list(cells.MISSING),
            }
        if kind in ("image_folder", "cifar10", "fashion_mnist") and not fields["image"]:
            fields["image"] = preprocessing_in(data_settings)
        return Description(**fields)


def preprocessing_in(data_settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the image preprocessing that the `data.*` settings spell out."""
    kind = data_settings["_kind_"]
    stored_side = {"cifar10": cifar10.SIDE, "fashion_mnist": fashion_mnist.SIDE}.get(kind)
    return {
        "mode": "L" if kind == "fashion_mnist" else "RGB",
        "fit": "stretch" if stored_side else "crop",
        "resize": stored_side or data_settings.get("resize") or data_settings["size"],
        "size": data_settings["size"],
        "interpolation": data_settings.get("interpolation", "bilinear"),
        "mean": list(data_settings["mean"]),
        "std": list(data_settings["std"]),
        "ranges": None,
    }
