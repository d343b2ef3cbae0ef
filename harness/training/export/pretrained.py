"""This module saves a transformers model, or a PEFT adapter alone, with `save_pretrained`."""

import sys
from pathlib import Path
from typing import Any

from torch import nn

from harness.runtime import console
from harness.runtime.errors import InputError


def require_fit(model: nn.Module) -> None:
    """Refuse a model that `from_pretrained` could not load again without the user's code."""
    inner = _without_adapter(model)
    if _library_class(inner) is None:
        raise InputError(
            f"--format pretrained is for models of transformers, with or without a PEFT adapter, and this is a "
            f"{type(inner).__name__}. Use --format onnx or --format pt2."
        )
    if inner is not model and not inner.name_or_path:
        raise InputError(
            "This adapter's base model was not loaded with from_pretrained, so nobody else could load it. "
            "Use --format onnx or --format pt2, which hold the whole model."
        )


def write(model: Any, classes: list[str] | None, folder: Path) -> dict[str, Any]:
    """Save the model with its class names, and return what is needed to load it: its class, dtype and base model."""
    inner = _without_adapter(model)
    if classes and len(classes) == inner.config.num_labels:
        inner.config.id2label = dict(enumerate(classes))
        inner.config.label2id = {name: number for number, name in enumerate(classes)}
    base = None
    if inner is not model:
        base = inner.name_or_path
        if Path(base).is_dir():
            base = str(Path(base).resolve())
            console.warn(f"The base model is the folder {base}. Whoever uses this export needs it at that path.")
        for adapter in model.peft_config.values():
            adapter.base_model_name_or_path = base
        # A config.json beside the adapter would make transformers look for a whole model there.
        inner.config.save_pretrained(folder / "base_config")
    model.save_pretrained(str(folder))
    return {"class": _library_class(inner), "dtype": str(inner.dtype).removeprefix("torch."), "base": base}


def _without_adapter(model: nn.Module) -> Any:
    peft = sys.modules.get("peft")  # if it is not imported, no model is one of its
    return model.get_base_model() if peft and isinstance(model, peft.PeftModel) else model


def _library_class(model: nn.Module) -> str | None:
    """Return the name of the transformers class that the model is or derives from, or None if there is none."""
    for ancestor in type(model).__mro__:
        if ancestor.__module__.startswith("transformers.models.") and "PreTrainedModel" not in ancestor.__name__:
            return ancestor.__name__
    return None
