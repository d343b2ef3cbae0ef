"""This module builds torchvision's classifiers with a new head."""

import difflib
import urllib.error

from torch import nn
from torchvision import models

from harness.runtime.errors import InputError


def classifier(name: str, weights: str | None, outputs: int) -> nn.Module:
    """Return torchvision's model of that name, with its last layer replaced by one with `outputs` outputs.

    `weights` is DEFAULT, another of torchvision's names for the model's weights, or None for random ones.
    """
    known = models.list_models(models)
    if name not in known:
        near = difflib.get_close_matches(name, known, 3, 0.3)
        raise InputError(f"torchvision has no classifier named {name}. The nearest are: {', '.join(near)}.")
    choices = ["DEFAULT", *models.get_model_weights(name).__members__]
    if weights is not None and weights not in choices:
        raise InputError(
            f"model.weights must be null or one of {', '.join(dict.fromkeys(choices))}. For a file, use init_from=PATH."
        )
    try:
        model = models.get_model(name, weights=weights)
    except urllib.error.URLError as problem:
        raise InputError(
            f"Could not download the weights of {name}: {problem.reason}. Put "
            f"{models.get_model_weights(name)[weights].url} into the hub/checkpoints folder of TORCH_HOME."
        ) from None
    for side_head in ("AuxLogits", "aux1", "aux2"):  # Inception's and GoogLeNet's
        if hasattr(model, side_head):
            setattr(model, side_head, None)
            model.aux_logits = False
    layers = [(path, layer) for path, layer in model.named_modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
    path, head = layers[-1]
    if isinstance(head, nn.Linear):
        model.set_submodule(path, nn.Linear(head.in_features, outputs))
    else:  # SqueezeNet ends in a convolution
        model.set_submodule(path, nn.Conv2d(head.in_channels, outputs, 1))
    return model
