"""This module finds the transformers tokenizer that turned a run's text into tokens."""

import sys
from typing import Any

from harness.runtime.errors import InputError
from harness.training import targets
from harness.training.build import Parts


def of_data(parts: Parts) -> Any:
    """Return the `tokenizer` attribute of the run's collate function or of a dataset, or None if none has one."""
    settings = parts.config.data
    datasets = [getattr(getattr(split, "source", None), "dataset", None) for split in parts.data.named.values()]
    collates = [
        targets.function(f"data.{key}", settings.get(key), settings["root"]) for key in ("val_collate_fn", "collate_fn")
    ]
    transformers = sys.modules.get("transformers")  # without it there is no such tokenizer, and it is slow to import
    for owner in (*collates, *datasets):
        tokenizer = getattr(owner, "tokenizer", None)
        if transformers and tokenizer is not None and isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
            return tokenizer
    return None


def named(name: str) -> Any:
    """Load the tokenizer that `--tokenizer` names: a model on the Hugging Face Hub, or a folder."""
    try:
        import transformers

        return transformers.AutoTokenizer.from_pretrained(name)
    except (ImportError, OSError, ValueError) as problem:
        raise InputError(f"Cannot load the tokenizer {name}: {problem}\nCorrect --tokenizer.") from None
