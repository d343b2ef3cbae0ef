"""This module holds what a run learns about its data once, and keeps in each checkpoint as plain JSON."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from harness.checkpoint.notes import Notes
from harness.config.schema import Config
from harness.config.settings import kind_of, with_defaults
from harness.data.builtin import cells, cifar10, fashion_mnist
from harness.runtime import console
from harness.runtime.errors import InputError

CAREFUL_READING = 3  # the run.data_version from which amounts, dates, totals and deep or transparent images are read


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


@dataclass(frozen=True)
class Inherited:
    """This record holds what a trained model learnt about its data, by which other data is to be read for it."""

    description: Description
    settings: dict[str, Any]  # the `data.*` settings of its run
    is_binding: bool = True  # False for `init_from`, which may learn anew what does not suit its data
    skips_layers: bool = False  # whether `init_skip` leaves room for other columns or classes

    @staticmethod
    def of(notes: Notes, config: Config, is_binding: bool = True) -> "Inherited | None":
        """Return what a checkpoint has learnt, or None if it has noted nothing or had another kind of data."""
        settings = notes.recipe.get("data")
        if not notes.description or not isinstance(settings, dict) or kind_of(settings) != kind_of(config.data):
            return None
        settings = with_defaults({"data": settings})["data"]
        skips_layers = not is_binding and bool(config.init_skip)
        return Inherited(Description.of(notes.description, settings), settings, is_binding, skips_layers)

    def classes_for(self, names: list[str], path: object) -> list[str]:
        """Return the class of each model output, for the data at `path`, which has the classes `names`.

        They are the run's classes in the run's order, unless `init_from` is about to learn others.
        """
        known = self.description.classes
        if not known:
            return names
        lookup = cells.Categories(known, ".")
        indices = {name: lookup.index(name) for name in names}
        unknown = [name for name, index in indices.items() if index is None]
        if not unknown and (not self.skips_layers or len(set(indices.values())) == len(known)):
            return known
        fault = f"{path} has classes that the run lacks: {console.some(unknown)}. It has {console.some(known)}."
        if self.is_binding:
            raise InputError(f"{fault} Remove them, or train a new last layer with init_from= and init_skip=.")
        if not self.skips_layers:
            console.warn(f"{fault} Its last layer no longer suits them: name that in init_skip=.")
        return names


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
