"""This module divides the training samples into the folds of a cross-validation."""

import numpy as np

from harness.data import order
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.training.inputs.splits import Splits


def divide(samples: int, folds: int, fold: int, labels: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices that train, and those of `fold`, which validate. They do not depend on the run's seed.

    The samples are dealt to the folds like cards. With `labels` they are dealt class by class, so that the folds'
    shares of each class differ by at most one sample.
    """
    if samples < folds:
        raise InputError(f"data.folds={folds} is more than the {console.count(samples, 'training sample')}. Lower it.")
    deck = seeding.generator(0, "folds").permutation(samples)
    if labels is not None:
        deck = deck[np.argsort(labels[deck], kind="stable")]
    is_held = np.zeros(samples, bool)
    is_held[deck[fold::folds]] = True
    return np.flatnonzero(~is_held), np.flatnonzero(is_held)


def of_training_split(splits: Splits, folds: int, fold: int) -> tuple[np.ndarray, np.ndarray]:
    """Divide the training split as `divide` does, by class if each of its samples has one."""
    if splits.streams or len(splits.train) > order.HUGE:
        raise InputError("data.folds needs an index of all samples, and this data is a stream or too long. Drop it.")
    try:
        labels = splits.labels() if splits.has_classes() else None
    except InputError:  # the samples are in a form that only the user's own task can read
        console.say("The samples have no class that the harness can read, so the folds are not stratified.")
        labels = None
    return divide(len(splits.train), folds, fold, labels)
