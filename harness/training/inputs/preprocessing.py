"""This module settles how `data=image_folder` prepares images: as the settings, the model or an earlier run say."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from harness.config.groups import IMAGE_SETTINGS
from harness.config.schema import Config
from harness.config.settings import kind_of, options_of, show, with_defaults
from harness.data.builtin import pixels
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.training import targets
from harness.training.inputs.description import CAREFUL_READING, Inherited, preprocessing_in

_MAY_BE_DEEP = (".png", ".tif", ".tiff", ".pgm", ".ppm", ".pnm", ".jp2")  # formats that can hold more than 8 bits
_SAMPLED_FILES = 1000  # how many of those show the range of values


def settled(config: Config, version: int, paths: Sequence[str], inherited: Inherited | None) -> pixels.Preprocessing:
    """Return the preprocessing of a run whose training images are at `paths`."""
    settings = config.data
    defaults = with_defaults({"data": {"_kind_": "image_folder"}})["data"]
    of_run = inherited.description.image if inherited else None
    is_bound = inherited is not None and inherited.is_binding and of_run is not None
    source = None
    if is_bound and inherited and of_run and inherited.settings["preprocessing"] == settings["preprocessing"]:
        chosen = _overridden(of_run, settings, inherited.settings)
    elif settings["preprocessing"] == "model":
        chosen = _overridden(_of_model(config), settings, defaults)
        source = "the model's own preprocessing"
    elif of_run and settings["preprocessing"] == "auto" and version >= CAREFUL_READING:
        chosen = _overridden(of_run, settings, defaults)
        source = "the preprocessing of the run that this one starts from"
    else:
        chosen = preprocessing_in(settings)

    if chosen["resize"] < chosen["size"]:
        raise InputError(f"data.resize={chosen['resize']} leaves no square of {chosen['size']} to cut out. Raise it.")
    for name in ("mean", "std"):
        if len(chosen[name]) not in (1, 3):
            raise InputError(f"data.{name} has {len(chosen[name])} values. Give one, or three.")
    configured = preprocessing_in(settings)
    changes = [f"{key} {show(chosen[key])}" for key in IMAGE_SETTINGS if chosen[key] != configured[key]]
    if source and changes:
        console.say(f"Images get {source}: {', '.join(changes)}. To go by data.* alone: data.preprocessing=settings")
    return {**chosen, "ranges": _ranges(version, paths, of_run["ranges"] if of_run else None, is_bound)}


def _ranges(version: int, paths: Sequence[str], of_run: pixels.Ranges | None, is_bound: bool) -> pixels.Ranges | None:
    """Return which values become black and white in images of more than 8 bits, or None under the older rules."""
    if version < CAREFUL_READING:
        return None
    if is_bound and of_run is not None:
        return of_run
    candidates = [path for path in paths if path.lower().endswith(_MAY_BE_DEEP)]
    ranges = {**pixels.ranges_of(candidates[:: 1 + len(candidates) // _SAMPLED_FILES]), **(of_run or {})}
    for kind, (black, white) in ranges.items():
        console.say(f"In {kind} images of more than 8 bits, {black:g} is black and {white:g} is white.")
    return ranges


def _overridden(base: Mapping[str, Any], settings: Mapping[str, Any], unchanged: Mapping[str, Any]) -> dict[str, Any]:
    """Return a preprocessing in which each setting wins that is pinned, or differs from its value in `unchanged`."""
    winning = [key for key in IMAGE_SETTINGS if key in settings["pinned"] or settings[key] != unchanged[key]]
    changed = {key: settings[key] for key in winning}
    chosen = {**base, **changed}
    if "size" in changed and "resize" not in changed:  # the same part of the image is cut out
        chosen["resize"] = settings["resize"] or chosen["size"] * base["resize"] // base["size"]
    chosen["resize"] = chosen["resize"] or chosen["size"]
    return chosen


def _of_model(config: Config) -> dict[str, Any]:
    """Return the preprocessing with which a torchvision or timm model was trained."""
    options = options_of(config.model)
    if kind_of(config.model) == "torchvision":
        return _of_torchvision(options["name"], options["weights"])
    if kind_of(config.model) == "custom":
        if str(options["_target_"]).startswith("torchvision.models."):
            name = options.get("name") or options["_target_"].rpartition(".")[2]
            return _of_torchvision(name, options.get("weights"))
        with seeding.preserved():
            model = targets.build("model", options, config.data["root"])
        for module in model.modules() if hasattr(model, "modules") else ():
            if getattr(module, "pretrained_cfg", None):
                return _of_timm(module.pretrained_cfg)
    raise InputError(
        "data.preprocessing=model needs model=torchvision, or a model from timm, and this is neither. "
        "Add data.preprocessing=settings, and set data.size, data.mean and data.std."
    )


def _of_torchvision(name: str, weights: str | None) -> dict[str, Any]:
    """Return the preprocessing of a classifier's weights, or of its default weights if it starts from random ones."""
    from torchvision import models

    try:
        own = models.get_model_weights(name)[str(weights or "DEFAULT").rpartition(".")[2]].transforms()
        return _preprocessing("crop", own.resize_size[0], own.crop_size[0], own.interpolation.value, own.mean, own.std)
    except (ValueError, KeyError, AttributeError):
        raise InputError(
            f"torchvision has no classifier {name} with the weights {weights or 'DEFAULT'}. "
            "Correct model.name and model.weights."
        ) from None


def _of_timm(own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the preprocessing in a timm model's `pretrained_cfg`, as timm's evaluation applies it."""
    _, height, width = own["input_size"]
    fit = {"center": "crop", "squash": "squash"}.get(own.get("crop_mode") or "center")
    if height != width or fit is None:
        raise InputError(
            f"This model takes images of {height}x{width} with crop_mode={own.get('crop_mode')}, which "
            "data=image_folder cannot give. Add data.preprocessing=settings, or use data=custom with timm's transform."
        )
    resize = max(height, math.floor(height / (own.get("crop_pct") or 0.875)))
    return _preprocessing(fit, resize, height, own["interpolation"], own["mean"], own["std"])


def _preprocessing(
    fit: str, resize: int, size: int, interpolation: str, mean: Sequence[float], std: Sequence[float]
) -> dict[str, Any]:
    sizes = {"mode": "RGB", "fit": fit, "resize": resize, "size": size}
    return {**sizes, "interpolation": interpolation, "mean": list(mean), "std": list(std)}
