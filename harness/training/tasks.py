"""This module defines the built-in tasks. A task computes losses and metrics, and the trainer does everything else."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.data import transfer
from harness.runtime import torch_private
from harness.runtime.errors import InputError

MEAN_OVER = "mean_over"
_TARGETS = ("labels", "label", "target")
_PADDING = -100  # the label that cross_entropy ignores


class Task(Protocol):
    """A task says what to compute from a model and a batch.

    One with several objectives also has `objectives`, which gives for each name the submodule that it trains.
    One with `samples(model, batch)` returns a dict of `harness.Image`, `Text` and `Histogram` at each evaluation.
    """

    def loss(self, model: Any, batch: Any, objective: str | None) -> Mapping[str, Tensor]:
        """Return named means over the batch, of which `loss` is minimised.

        If that is no mean over the samples, `mean_over` says how many tokens, or how much weight, it is a mean over.
        """

    def evaluate(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Return named values with one entry for each sample."""


class Padded(NamedTuple):
    """This record holds values together with a mask of those that count.

    Applying the mask makes the host wait for the device, so it is left until the end of an evaluation.
    """

    values: Tensor
    counted: Tensor


class Classify:
    """This task minimises cross-entropy and reports accuracy. A label is a class number or class probabilities."""

    def __init__(self, label_smoothing: float = 0.0) -> None:
        self._smoothing = label_smoothing

    def loss(self, model: nn.Module, batch: Any, objective: str | None) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(*_logits_and_labels(model, batch), label_smoothing=self._smoothing)}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {key: values[counted] for key, (values, counted) in self._padded(model, batch).items()}

    def _padded(self, model: nn.Module, batch: Any) -> dict[str, Padded]:
        """Return what `evaluate` does, but with the padding masked and not yet removed."""
        logits, labels = _logits_and_labels(model, batch)
        losses = F.cross_entropy(logits, labels, reduction="none")
        classes = labels.argmax(1) if labels.is_floating_point() else labels
        counted = classes != _PADDING
        return {"loss": Padded(losses, counted), "accuracy": Padded(logits.argmax(1) == classes, counted)}


class Regress:
    """This task minimises the mean squared error, and reports its root and the mean absolute error."""

    def loss(self, model: nn.Module, batch: Any, objective: str | None) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(*_aligned(_outputs(model, batch), target_of(batch)))}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        outputs, targets = _aligned(_outputs(model, batch), target_of(batch))
        return {"loss": F.mse_loss(outputs, targets, reduction="none"), "mae": (outputs - targets).abs()}

    def summarise(self, means: Mapping[str, float]) -> dict[str, float]:
        """Derive the RMSE from a split's mean loss, unless a subclass evaluates a loss of its own."""
        return {"rmse": math.sqrt(means["loss"])} if type(self).evaluate is Regress.evaluate else {}

    def for_metrics(self, output: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Return `(outputs, targets)` in one shape, as vectors if there is one value for each sample."""
        outputs, targets = _aligned(logits_of(output), target_of(batch))
        if outputs.dim() > 1:
            return outputs.squeeze(-1), targets.squeeze(-1)
        return outputs, targets


class CausalLm:
    """This task predicts each next token, and reports perplexity.

    A batch is tokens, a pair of inputs and their next tokens, or transformers' dict with `input_ids`.
    """

    def loss(self, model: nn.Module, batch: Any, objective: str | None) -> dict[str, Tensor]:
        logits, labels = self.for_metrics(self._call(model, batch), batch)
        count = (labels != _PADDING).sum()
        total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
        return {"loss": total / count.clamp(min=1), MEAN_OVER: count}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Any]:
        logits, labels = self.for_metrics(self._call(model, batch), batch)
        losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
        return {"loss": Padded(losses, labels.flatten() != _PADDING)}

    def summarise(self, means: Mapping[str, float]) -> dict[str, float]:
        """Derive the perplexity from a split's mean loss, capped so that it cannot overflow."""
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def _call(self, model: nn.Module, batch: Any) -> Any:
        """Run the model on the batch without its labels, so that it computes no loss of its own."""
        if isinstance(batch, Mapping):
            return model(**{key: value for key, value in batch.items() if key != "labels"})
        return model((batch if isinstance(batch, Tensor) else batch[0]).long())

    def for_metrics(self, output: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """Return the logits at each position, and the token that follows each position."""
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return logits_of(output), batch[1].long()
        if isinstance(batch, Mapping):
            tokens = batch.get("labels", batch["input_ids"])
            mask = batch.get("attention_mask")
            if mask is not None:  # nothing is predicted for padding, or from it
                follows_padding = F.pad(mask, (1, -1)) == 0
                tokens = tokens.masked_fill((mask == 0) | follows_padding, _PADDING)
        else:
            tokens = batch if isinstance(batch, Tensor) else batch[0]
        return logits_of(output), F.pad(tokens.long(), (-1, 1), value=_PADDING)


def logits_of(output: Any) -> Any:
    """Return a model's logits, taking them out of the object in which transformers' models wrap them."""
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def target_of(batch: Any) -> Tensor:
    """Return a batch's target: its second item, or in a dict its `labels`, `label` or `target`."""
    if not isinstance(batch, Mapping):
        return batch[1]
    for key in _TARGETS:
        if key in batch:
            return batch[key]
    raise InputError(f"The batch has {', '.join(map(str, batch))}, and no target. Name that `labels`.")


def output_and_target(output: Any, batch: Any) -> tuple[Any, Any]:
    """Return the pair that a metric object is given, if the task has no `for_metrics` of its own."""
    return logits_of(output), target_of(batch)


def _outputs(model: nn.Module, batch: Any) -> Tensor:
    """Run the model on a batch's inputs, and return its logits."""
    if isinstance(batch, Mapping):
        return logits_of(model(**{key: value for key, value in batch.items() if key not in _TARGETS}))
    inputs = batch[0]
    if inputs.dtype == torch.float64:  # what NumPy gives unless told otherwise
        inputs = inputs.to(next(model.parameters()).dtype)
    return logits_of(model(inputs))


def _logits_and_labels(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    """Return the model's logits, and the labels in the dtype that `cross_entropy` needs for their kind."""
    logits, labels = _outputs(model, batch), target_of(batch)
    probabilities = labels.is_floating_point() and labels.shape == logits.shape
    return logits, labels.float() if probabilities else labels.long()


def _aligned(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return outputs and targets in one shape and dtype. Broadcasting (N, 1) against (N,) would train on nonsense."""
    if outputs.shape == targets.shape and outputs.dtype == targets.dtype == torch.float32:
        return outputs, targets
    if outputs.numel() != targets.numel():
        raise InputError(
            f"The model gives {list(outputs.shape)} for targets of {list(targets.shape)}. "
            "Make them agree, or use task=classify."
        )
    dtype = torch.promote_types(outputs.dtype, torch.float32)
    return outputs.to(dtype), targets.to(dtype).reshape(outputs.shape)


class Gan:
    """This task trains a discriminator and then a generator in each step, with the non-saturating loss."""

    objectives = ("discriminator", "generator")

    def loss(self, model: Any, batch: Any, objective: str | None) -> dict[str, Tensor]:
        real = batch[0] if isinstance(batch, list | tuple) else batch
        fake = model.generator(torch.randn(len(real), model.latent, device=real.device))
        if objective == "generator":
            return {"loss": F.softplus(-model.discriminator(fake)).mean()}
        losses = F.softplus(-model.discriminator(real)) + F.softplus(model.discriminator(fake.detach()))
        return {"loss": losses.mean()}

    def evaluate(self, model: Any, batch: Any) -> dict[str, Tensor]:
        real = batch[0] if isinstance(batch, list | tuple) else batch
        return {"taken_for_real": model.discriminator(real).sigmoid()}


def _objectives(task: Task, model: nn.Module) -> dict[str | None, nn.Module]:
    """Return the part of the model that each objective trains, in order. A task without any trains it all."""
    named = getattr(task, "objectives", None)
    if not named:
        return {None: model}
    paths = dict(named) if isinstance(named, Mapping) else {name: name for name in named}
    try:
        return {name: model.get_submodule(path) for name, path in paths.items()}
    except AttributeError as problem:
        raise InputError(f"The task trains {', '.join(paths.values())}, but {problem}. Choose its model.") from None


class TaskModule(nn.Module):
    """This module binds a task to a model. DDP, FSDP and the compiler wrap it, so they see all that the task does."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self.objectives = _objectives(task, model)
        self._loss = task.loss
        self.counts_labels = False  # whether to find out what the loss is a mean over, if the task does not say
        self.task: Task
        vars(self)["task"] = task  # not as a submodule, for DDP and FSDP to leave alone
        self._evaluate: Any = task._padded if type(task) is Classify else getattr(task, "evaluate", None)

    def _denominator(self, batch: Any, loss: Tensor) -> Tensor | None:
        """Return how many labels, or how much class weight, the loss is a mean over, or None if that is unknown."""
        if type(self.task) is Classify:
            labels = target_of(batch)
            return None if labels.is_floating_point() else (labels != _PADDING).sum()
        return None if torch.compiler.is_compiling() else torch_private.cross_entropy_denominator(loss)

    def forward(self, batch: Any, objective: str | None = None, evaluating: bool = False) -> dict[str, Tensor]:
        """Return the task's loss and other values as tensors, or with `evaluating` its per-sample values."""
        if evaluating and self._evaluate:
            return dict(self._evaluate(self.model, batch))
        values = self._loss(self.model, batch, objective)
        loss = values.get("loss") if isinstance(values, (dict, Mapping)) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError('A task\'s loss method must return {"loss": one number as a tensor, ...}.')
        if self.counts_labels and MEAN_OVER not in values:
            denominator = self._denominator(batch, loss)
            if denominator is not None:
                values = {**values, MEAN_OVER: denominator}
        if len(values) == 1:
            return {"loss": loss}
        return {key: value if key == "loss" else _detached_on(loss.device, value) for key, value in values.items()}


def _detached_on(device: torch.device, value: Any) -> Tensor:
    """Return a value that a task logs as a tensor on the device, without its gradient."""
    if type(value) in (int, float):
        return torch.full((), value, device=device)  # which copies nothing from the host, and so suits a CUDA graph
    if isinstance(value, Tensor) and value.device == device:
        return value.detach()
    return transfer.tensor_to(torch.as_tensor(value), device).detach()  # NumPy's numbers are float64
