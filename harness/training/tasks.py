"""What to compute. A task gives losses and metrics, and the trainer does everything else."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from harness.runtime import torch_private
from harness.runtime.errors import InputError

MEAN_OVER = "mean_over"
_TARGETS = ("labels", "label", "target")
_PADDING = -100  # the label that cross_entropy ignores


class Task(Protocol):
    """A task with several objectives also has `objectives`: for each name, the submodule that it trains."""

    def loss(self, model: Any, batch: Any, objective: str | None) -> Mapping[str, Tensor]:
        """Named means over the batch, of which `loss` is minimised.

        If that is no mean over the samples, `mean_over` says how many tokens, or how much weight, it is a mean over.
        """

    def evaluate(self, model: Any, batch: Any) -> Mapping[str, Tensor]:
        """Named values with one entry for each sample."""


class Padded(NamedTuple):
    """Values of which only some count. Picking those out makes the host wait for the device, so it is done last."""

    values: Tensor
    counted: Tensor


class Classify:
    def __init__(self, label_smoothing: float = 0.0) -> None:
        self._smoothing = label_smoothing

    def loss(self, model: nn.Module, batch: Any, objective: str | None) -> dict[str, Tensor]:
        return {"loss": F.cross_entropy(*_logits_and_labels(model, batch), label_smoothing=self._smoothing)}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {key: values[counted] for key, (values, counted) in self._padded(model, batch).items()}

    def _padded(self, model: nn.Module, batch: Any) -> dict[str, Padded]:
        logits, labels = _logits_and_labels(model, batch)
        losses = F.cross_entropy(logits, labels, reduction="none")
        classes = labels.argmax(1) if labels.is_floating_point() else labels
        counted = classes != _PADDING
        return {"loss": Padded(losses, counted), "accuracy": Padded(logits.argmax(1) == classes, counted)}


class Regress:
    def loss(self, model: nn.Module, batch: Any, objective: str | None) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(*_aligned(_outputs(model, batch), target_of(batch)))}

    def evaluate(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        return {"loss": F.mse_loss(*_aligned(_outputs(model, batch), target_of(batch)), reduction="none")}

    def for_metrics(self, output: Any, batch: Any) -> tuple[Tensor, Tensor]:
        outputs, targets = _aligned(logits_of(output), target_of(batch))
        return outputs.squeeze(-1) if outputs.dim() > 1 else outputs, targets.squeeze(
            -1
        ) if outputs.dim() > 1 else targets


class CausalLm:
    """A batch is tokens, a pair of inputs and their next tokens, or transformers' dict with `input_ids`."""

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
        return {"perplexity": math.exp(min(means["loss"], 700))}

    def _call(self, model: nn.Module, batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return model(**{key: value for key, value in batch.items() if key != "labels"})
        return model((batch if isinstance(batch, Tensor) else batch[0]).long())

    def for_metrics(self, output: Any, batch: Any) -> tuple[Tensor, Tensor]:
        """The logits at each position, and the token that follows it."""
        if isinstance(batch, list | tuple) and len(batch) > 1:
            return logits_of(output), batch[1].long()
        if isinstance(batch, Mapping):
            tokens = batch.get("labels", batch["input_ids"])
            if (real := batch.get("attention_mask")) is not None:  # nothing is predicted for padding, or from it
                tokens = tokens.masked_fill((real == 0) | (F.pad(real, (1, -1)) == 0), _PADDING)
        else:
            tokens = batch if isinstance(batch, Tensor) else batch[0]
        return logits_of(output), F.pad(tokens.long(), (-1, 1), value=_PADDING)


def logits_of(output: Any) -> Any:
    """transformers' models wrap theirs."""
    return output if isinstance(output, Tensor) else getattr(output, "logits", output)


def target_of(batch: Any) -> Tensor:
    if not isinstance(batch, Mapping):
        return batch[1]
    if (key := next((key for key in _TARGETS if key in batch), None)) is None:
        raise InputError(f"The batch has {', '.join(map(str, batch))}, and no target. Name that `labels`.")
    return batch[key]


def output_and_target(output: Any, batch: Any) -> tuple[Any, Any]:
    """What a metric object is given, unless the task has a `for_metrics` of its own."""
    return logits_of(output), target_of(batch)


def _outputs(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        return logits_of(model(**{key: value for key, value in batch.items() if key not in _TARGETS}))
    inputs = batch[0]
    if inputs.dtype == torch.float64:  # what NumPy gives unless told otherwise
        inputs = inputs.to(next(model.parameters()).dtype)
    return logits_of(model(inputs))


def _logits_and_labels(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    logits, labels = _outputs(model, batch), target_of(batch)
    probabilities = labels.is_floating_point() and labels.shape == logits.shape
    return logits, labels.float() if probabilities else labels.long()


def _aligned(outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Give both one shape and dtype. Broadcasting (N, 1) against (N,) would train on nonsense."""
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
    """The non-saturating loss."""

    objectives = ("discriminator", "generator")

    def loss(self, model: Any, batch: Any, objective: str | None) -> dict[str, Tensor]:
        real = batch[0] if isinstance(batch, list | tuple) else batch
        fake = model.generator(torch.randn(len(real), model.latent, device=real.device))
        if objective == "generator":
            return {"loss": F.softplus(-model.discriminator(fake)).mean()}
        judged = F.softplus(-model.discriminator(real)) + F.softplus(model.discriminator(fake.detach()))
        return {"loss": judged.mean()}

    def evaluate(self, model: Any, batch: Any) -> dict[str, Tensor]:
        real = batch[0] if isinstance(batch, list | tuple) else batch
        return {"taken_for_real": model.discriminator(real).sigmoid()}


def _objectives(task: Task, model: nn.Module) -> dict[str | None, nn.Module]:
    """For each objective, in order, the part of the model that it trains."""
    if not (named := getattr(task, "objectives", None)):
        return {None: model}
    paths = dict(named) if isinstance(named, Mapping) else {name: name for name in named}
    try:
        return {name: model.get_submodule(path) for name, path in paths.items()}
    except AttributeError as problem:
        raise InputError(f"The task trains {', '.join(paths.values())}, but {problem}. Choose its model.") from None


class TaskModule(nn.Module):
    """A task bound to a model. DDP, FSDP and the compiler wrap this, so they see all that the task does."""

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
        if type(self.task) is Classify:
            return None if (labels := target_of(batch)).is_floating_point() else (labels != _PADDING).sum()
        return None if torch.compiler.is_compiling() else torch_private.cross_entropy_denominator(loss)

    def forward(self, batch: Any, objective: str | None = None, evaluating: bool = False) -> dict[str, Tensor]:
        if evaluating and self._evaluate:
            return dict(self._evaluate(self.model, batch))
        values = self._loss(self.model, batch, objective)
        loss = values.get("loss") if isinstance(values, (dict, Mapping)) else None
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise InputError('A task\'s loss method must return {"loss": one number as a tensor, ...}.')
        if self.counts_labels and MEAN_OVER not in values and (found := self._denominator(batch, loss)) is not None:
            values = {**values, MEAN_OVER: found}
        if len(values) == 1:
            return {"loss": loss}
        return {
            key: value if key == "loss" else torch.as_tensor(value, device=loss.device).detach()
            for key, value in values.items()
        }
