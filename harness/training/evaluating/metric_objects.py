"""This module implements `eval.metrics`: objects with `update`, `compute` and `reset`, which see a whole split."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from harness.data import transfer
from harness.runtime import torch_private
from harness.runtime.errors import InputError
from harness.runtime.ranks import Ranks
from harness.training import targets, tasks


class MetricObjects:
    """This class feeds the user's metric objects during an evaluation.

    Those on rank 0 are given every rank's outputs, in the data's order, so they need to know nothing of ranks.
    """

    def __init__(self, settings: Mapping[str, Any], root: str, device: torch.device, ranks: Ranks) -> None:
        self._device = device
        self._ranks = ranks
        self._objects = {name: _build(name, node, root, device) for name, node in settings.items() if node}
        self._binary = {name for name, metric in self._objects.items() if _is_binary(metric)}
        self._output: Any = None  # of the model's latest forward pass
        self._pairs: list[Any] = []  # (output, target) for each micro-batch of the current batch

    def __bool__(self) -> bool:
        return bool(self._objects)

    def modes(self) -> dict[str, str]:
        """Return "max" or "min" for each metric that says whether higher is better."""
        declared = {name: getattr(metric, "higher_is_better", None) for name, metric in self._objects.items()}
        return {name: "max" if higher else "min" for name, higher in declared.items() if higher is not None}

    @contextlib.contextmanager
    def watching(self, model: nn.Module) -> Iterator[None]:
        """Reset the metrics, and capture the model's output for the duration of the block."""
        for metric in self._objects.values():
            metric.reset()
        with model.register_forward_hook(lambda _, __, output: setattr(self, "_output", output)):
            yield

    def take(self, task: Any, batch: Any) -> None:
        """Keep the captured output with its target. Call this after the task has evaluated a micro-batch."""
        output = self._output
        self._output = None
        if output is None:
            raise InputError("eval.metrics needs the model's output. In the task's evaluate, call model(...) itself.")
        pair = getattr(task, "for_metrics", tasks.output_and_target)(output, batch)
        self._pairs.append(torch_private.tree_map_only(Tensor, _widened, tuple(pair)))

    def update(self) -> None:
        """Pass the kept pairs of all ranks to rank 0's metrics. Every rank must call this after each batch."""
        pairs = self._pairs
        self._pairs = []
        if self._ranks.size > 1:
            gathered = self._ranks.gather(torch_private.tree_map_only(Tensor, Tensor.cpu, pairs))
            pairs = [pair for of_rank in gathered for pair in of_rank] if self._ranks.leads else []
            pairs = torch_private.tree_map_only(Tensor, lambda tensor: transfer.tensor_to(tensor, self._device), pairs)
        for output, target in pairs:
            for name, metric in self._objects.items():
                metric.update(_for_binary(name, output, target) if name in self._binary else output, target)

    def compute(self) -> dict[str, float]:
        """Compute the metrics on rank 0, and return their numbers on every rank."""

        def results() -> dict[str, float]:
            numbers: dict[str, float] = {}
            for name, metric in self._objects.items():
                numbers.update(_numbers(name, metric.compute()))
            return numbers

        return self._ranks.on_rank0(results)


def _build(name: str, node: Any, root: str, device: torch.device) -> Any:
    """Build one metric object on the device, and check that it has the three methods."""
    key = f"eval.metrics.{name}"
    if not isinstance(node, dict) or "_target_" not in node:
        raise InputError(f"{key} names no class. Add {key}._target_=module.Name.")
    try:
        built = targets.build(key, node, root)
    except ValueError as problem:
        raise InputError(f"{key} refuses its settings: {problem}. Correct them.") from None
    if lacking := [method for method in ("update", "compute", "reset") if not callable(getattr(built, method, None))]:
        raise InputError(
            f"{key} has no {' or '.join(lacking)} method. Give it update(output, target), compute and reset."
        )
    if isinstance(built, nn.Module):
        for part in built.to(device).modules():
            if hasattr(part, "distributed_available_fn"):  # torchmetrics would wait for the other ranks
                part.distributed_available_fn = bool  # type: ignore[assignment]
    return built


def _is_binary(metric: Any) -> bool:
    """Return whether a metric is one of torchmetrics' binary ones, or a collection or a wrapper of only such."""
    if any(
        kind.__module__.startswith("torchmetrics") and kind.__name__.startswith("Binary")
        for kind in type(metric).__mro__
    ):
        return True
    parts = list(metric.children()) if isinstance(metric, nn.Module) else []
    return bool(parts) and type(metric).__module__.startswith("torchmetrics") and all(map(_is_binary, parts))


def _for_binary(name: str, output: Any, target: Any) -> Any:
    """Return a model's output as a binary metric takes it. Two logits become the probability of the second class."""
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)) or output.dim() != target.dim() + 1:
        return output
    if output.shape[1] > 2:
        raise InputError(
            f"eval.metrics.{name} is for two classes, and the model has {output.shape[1]} outputs. "
            f"Use torchmetrics' Multiclass metric of that name, with num_classes={output.shape[1]}."
        )
    return output.softmax(1)[:, 1] if output.shape[1] == 2 else output.squeeze(1)


def _widened(tensor: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32, which metrics expect."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


def _numbers(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Yield `(key, number)` for a metric's result. A dict or a vector gives one pair for each entry."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}_{key}", item)
    else:
        yield name, float(value)
