"""This module turns counted pairs of true and predicted classes into a matrix, and into each class's scores."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

MOST_IN_MATRIX = 30  # classes

Pairs = Mapping[tuple[int, int], int]  # how often each (true class, predicted class) occurred


@dataclass(frozen=True)
class ClassScores:
    """This record holds how well the model does on one class. A score that has no samples to rest on is None."""

    name: str
    samples: int
    precision: float | None
    recall: float | None
    f1: float | None
    taken_for: str | None  # the class with which it is confused most often
    taken_for_count: int


@dataclass(frozen=True)
class Matrix:
    """This record is a confusion matrix, with a row for each true class and a column for each predicted one."""

    names: list[str]
    counts: list[list[int]]
    totals: list[int]  # each row's samples, including those predicted as a class that is left out
    left_out: int  # how many classes are not shown


def name_of(label: int, names: Sequence[str]) -> str:
    """Return a class's name. A model may have more outputs than the data has names."""
    if not names:
        return str(label)
    return names[label] if label < len(names) else f"output {label}"


def scores(pairs: Pairs, names: Sequence[str]) -> list[ClassScores]:
    """Return each class's precision and recall, in the order of the classes."""
    true_counts, predicted_counts = _totals(pairs)
    commonest_mistake: dict[int, tuple[int, int]] = {}  # by true class: the predicted class, and how often
    for (true, predicted), count in sorted(pairs.items()):
        if true != predicted and count > commonest_mistake.get(true, (0, 0))[1]:
            commonest_mistake[true] = predicted, count
    rows = []
    for label in _labels(pairs, names):
        right = pairs.get((label, label), 0)
        other, count = commonest_mistake.get(label, (0, 0))
        rows.append(
            ClassScores(
                name_of(label, names),
                samples=true_counts[label],
                precision=_ratio(right, predicted_counts[label]),
                recall=_ratio(right, true_counts[label]),
                f1=_ratio(2 * right, true_counts[label] + predicted_counts[label]),
                taken_for=name_of(other, names) if count else None,
                taken_for_count=count,
            )
        )
    return rows


def matrix(pairs: Pairs, names: Sequence[str]) -> Matrix:
    """Return the confusion matrix. If there are too many classes to read, keep those in the most mistakes."""
    labels = _labels(pairs, names)
    true_counts, predicted_counts = _totals(pairs)

    def mistakes(label: int) -> int:
        return true_counts[label] + predicted_counts[label] - 2 * pairs.get((label, label), 0)

    shown = sorted(sorted(labels, key=mistakes, reverse=True)[:MOST_IN_MATRIX])
    return Matrix(
        names=[name_of(label, names) for label in shown],
        counts=[[pairs.get((true, predicted), 0) for predicted in shown] for true in shown],
        totals=[true_counts[label] for label in shown],
        left_out=len(labels) - len(shown),
    )


def _labels(pairs: Pairs, names: Sequence[str]) -> list[int]:
    """Return the numbers of all classes that have a name, or that occurred."""
    return sorted({*range(len(names)), *(label for pair in pairs for label in pair)})


def _totals(pairs: Pairs) -> tuple[Counter[int], Counter[int]]:
    """Return how often each class was the true one, and how often each was predicted."""
    true_counts: Counter[int] = Counter()
    predicted_counts: Counter[int] = Counter()
    for (true, predicted), count in pairs.items():
        true_counts[true] += count
        predicted_counts[predicted] += count
    return true_counts, predicted_counts


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
