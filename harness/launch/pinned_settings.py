"""This module keeps a resume from changing a run's image preprocessing through `data.pinned`."""

from collections.abc import Mapping
from typing import Any

from harness.config.settings import kind_of, show
from harness.record.folder import RunFolder
from harness.runtime.errors import InputError


def resumed(data: Mapping[str, Any], saved: Mapping[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Return a resume's `data.*` settings with the run's saved pins, and refuse a pin that it has not trained with."""
    if not kind_of(data) == kind_of(saved) == "image_folder":
        return dict(data)
    newest = folder.newest_manifest() if data["pinned"] else None
    image = (newest.notes.description or {}).get("image") if newest else None
    for key in data["pinned"]:
        if image and image[key] != (data[key] or image["size"]):  # only `resize` can be null
            raise InputError(
                f"{folder} has trained with data.{key}={show(image[key])}, not {show(data[key])}. "
                f"Start a new run, or continue it as it is: {folder.resume_command()}"
            )
    return {**data, "pinned": list(dict.fromkeys([*saved["pinned"], *data["pinned"]]))}
