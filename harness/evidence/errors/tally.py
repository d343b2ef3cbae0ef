"""This module watches an evaluation, counts which class is taken for which, and keeps the worst samples."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.runtime.errors import InputError
from harness.training import tasks

WORST_KEPT = 24
_PADDING = -100  # the label that cross_entropy ignores

# What a sample's target is: one class, a class at each position, the next token at each position, or numbers.
Kind = Literal["classes", "positions", "tokens", "quantities"]


@dataclass(frozen=True)
class Sample:
    """This record holds one evaluated sample, and how the model did on it."""

    position: int  # in the order of evaluation, from 0
    loss: float  # the cross-entropy, or for quantities the squared error
    inputs: Tensor | None
    true: Any = None  # a class number, or a list of quantities
    predicted: Any = None
    confidence: float | None = None  # the probability that the model gave to the predicted class
    share_wrong: float = 0.0  # of the sample's labels

    @property
    def badness(self) -> tuple[bool, float]:
        """Return a sort key that is greatest for the worst sample. Any mistake is worse than any right answer."""
        return self.share_wrong > 0, np.inf if np.isnan(self.loss) else self.loss


class Tally:
    """This class takes the place of an evaluator's metric objects, and so sees the very outputs that were scored."""

    def __init__(self) -> None:
        self.kind: Kind | None = None
        self.count = 0  # samples seen
        self.confusion: Counter[tuple[int, int]] = Counter()  # by (true class, predicted class)
        self.worst: list[Sample] = []  # the worst comes first
        self._true: list[np.ndarray] = []
        self._predicted: list[np.ndarray] = []
        self._worst_quantities: list[Sample] = []
        # One output for each sample may stand for two classes. These are the readings that still fit all samples.
        self._binary: dict[str, Tally] | None = None
        self._output: Any = None  # of the model's latest forward pass

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Capture the model's output for the duration of the block."""
        with model.register_forward_hook(lambda _, __, output: setattr(self, "_output", output)):
            yield

    def take(self, task: Any, batch: Any) -> None:
        """Count the micro-batch that the task has just evaluated."""
        output, target = self._output_and_target(task, batch)
        self.kind = _kind_of(task, output, target)
        inputs = _main_inputs(batch, len(target))
        if self.kind == "quantities":
            self._worst_quantities = _worst_of(self._worst_quantities, self._take_quantities(output, target, inputs))
            binary = None if isinstance(task, tasks.Regress) else self._take_binary(output, target, inputs)
            self.kind = "classes" if binary else "quantities"
            self.confusion = binary.confusion if binary else Counter()
            self.worst = binary.worst if binary else self._worst_quantities
        else:
            samples = self._take_classes(_with_classes_second(task, output, target), target, inputs)
            self.worst = _worst_of(self.worst, samples)
        self.count += len(target)

    def update(self) -> None:
        """Do nothing at a batch's end: with one process there are no other ranks' outputs to gather."""

    def compute(self) -> dict[str, float]:
        """Return no metrics, since the page shows what was counted."""
        return {}

    def quantities(self) -> tuple[np.ndarray, np.ndarray]:
        """Return all true values and all predicted ones, each as one flat array."""
        return np.concatenate(self._true), np.concatenate(self._predicted)

    def _output_and_target(self, task: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the captured output and the batch's target, as a metric object would get them."""
        output = self._output
        self._output = None
        if output is None:
            raise InputError(
                "--errors needs the model's output and a target, and this task's evaluate does not call model(...) "
                "itself. Drop --errors."
            )
        try:
            pair = tuple(getattr(task, "for_metrics", tasks.output_and_target)(output, batch))
        except (IndexError, KeyError, TypeError):
            pair = ()
        if len(pair) != 2 or not all(isinstance(part, Tensor) and part.dim() for part in pair):
            raise InputError(
                "--errors cannot find this task's output and target. Give the task a method "
                "for_metrics(output, batch) that returns them as two tensors."
            )
        return pair[0], pair[1]

    def _take_quantities(self, output: Tensor, target: Tensor, inputs: Tensor | None) -> list[Sample]:
        """Keep a micro-batch's values for the chart, and return its worst samples."""
        true = target.cpu().double().reshape(len(target), -1)
        predicted = output.cpu().double().reshape(true.shape)
        self._true.append(true.flatten().numpy())
        self._predicted.append(predicted.flatten().numpy())
        losses = (predicted - true).square().mean(1)
        return [
            Sample(
                self.count + row, float(losses[row]), _row_of(inputs, row), true[row].tolist(), predicted[row].tolist()
            )
            for row in losses.argsort(descending=True, stable=True)[:WORST_KEPT].tolist()
        ]

    def _take_binary(self, output: Tensor, target: Tensor, inputs: Tensor | None) -> "Tally | None":
        """Count a micro-batch as two classes and return their tally, or None once a target is not a single 0 or 1.

        The outputs are probabilities as long as all of them lie between 0 and 1, and otherwise logits.
        """
        if self._binary is None:
            self._binary = {"probability": Tally(), "logit": Tally()}
        if target.numel() != len(target) or not ((target == 0) | (target == 1)).all():
            self._binary.clear()
        scores = output.float().flatten()
        if ((scores < 0) | (scores > 1)).any():
            self._binary.pop("probability", None)
        for reading, tally in self._binary.items():
            logit = scores.logit(1e-7) if reading == "probability" else scores
            tally.kind = "classes"
            tally.count = self.count
            samples = tally._take_classes(torch.stack([torch.zeros_like(logit), logit], 1), target.flatten(), inputs)
            tally.worst = _worst_of(tally.worst, samples)
        return next(iter(self._binary.values()), None)

    def _take_classes(self, logits: Tensor, target: Tensor, inputs: Tensor | None) -> list[Sample]:
        """Count a micro-batch's pairs of true and predicted classes, and return its samples that have a label."""
        size = len(target)
        logits = logits.float()
        labels = target.argmax(1) if target.shape == logits.shape else target.long()
        losses = F.cross_entropy(logits, labels, reduction="none").cpu().reshape(size, -1)
        confidence = logits.softmax(1).amax(1).cpu() if self.kind == "classes" else None
        predicted = logits.argmax(1).cpu().reshape(size, -1)
        labels = labels.cpu().reshape(size, -1)
        counted = labels != _PADDING
        if self.kind != "tokens":  # a matrix over a vocabulary would show nothing
            self._count_pairs(labels[counted], predicted[counted], logits.shape[1])
        label_counts = counted.sum(1)
        mean_losses = (losses.sum(1) / label_counts).tolist()
        shares_wrong = (((labels != predicted) & counted).sum(1) / label_counts).tolist()
        samples = []
        for row in label_counts.nonzero().flatten().tolist():
            answer: dict[str, Any] = {"share_wrong": shares_wrong[row]}
            if confidence is not None:
                answer.update(true=int(labels[row]), predicted=int(predicted[row]), confidence=float(confidence[row]))
            samples.append(Sample(self.count + row, mean_losses[row], _row_of(inputs, row), **answer))
        return samples

    def _count_pairs(self, true: Tensor, predicted: Tensor, class_count: int) -> None:
        codes, counts = (true * class_count + predicted).unique(return_counts=True)
        for code, count in zip(codes.tolist(), counts.tolist(), strict=True):
            self.confusion[divmod(code, class_count)] += count


def _worst_of(kept: list[Sample], new: list[Sample]) -> list[Sample]:
    return sorted([*kept, *new], key=lambda sample: sample.badness, reverse=True)[:WORST_KEPT]


def _kind_of(task: Any, output: Tensor, target: Tensor) -> Kind:
    """Return what the targets are. For a task of the user's own, their shape and dtype decide."""
    if isinstance(task, tasks.CausalLm):
        return "tokens"
    has_class_axis = output.dim() == target.dim() + 1 and not target.is_floating_point()
    if isinstance(task, tasks.Classify) or (has_class_axis and output.numel() > target.numel()):
        return "classes" if output.dim() == 2 else "positions"
    if output.numel() == target.numel():
        return "quantities"
    raise InputError(
        f"--errors cannot match outputs of {list(output.shape)} with targets of {list(target.shape)}. Give the task "
        "a method for_metrics(output, batch) that returns logits and class numbers, or values of one shape."
    )


def _with_classes_second(task: Any, logits: Tensor, target: Tensor) -> Tensor:
    """Return logits with the classes on axis 1, where `cross_entropy` wants them. Sequence models have them last."""
    if isinstance(task, tasks.Classify) or logits.dim() == 2:
        return logits
    if isinstance(task, tasks.CausalLm) or logits.shape[2:] != target.shape[1:]:
        return logits.movedim(-1, 1)
    return logits


def _main_inputs(batch: Any, size: int) -> Tensor | None:
    """Return the tensor of a batch that is most worth showing, or None if none has one row for each sample."""
    if isinstance(batch, Mapping):
        named = [batch[key] for key in ("pixel_values", "input_ids") if key in batch]
        candidates = [*named, *batch.values()]
    else:
        candidates = list(batch) if isinstance(batch, list | tuple) else [batch]
    return next((part for part in candidates if isinstance(part, Tensor) and part.shape[:1] == (size,)), None)


def _row_of(inputs: Tensor | None, row: int) -> Tensor | None:
    """Return a copy of one sample's inputs, so that keeping it does not keep its whole batch."""
    return None if inputs is None else inputs[row].to(torch.device("cpu"), copy=True)
