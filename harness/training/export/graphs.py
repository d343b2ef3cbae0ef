"""This module traces a model with `torch.export`, and saves the graph as model.pt2 or as model.onnx."""

import contextlib
import importlib.util
import io
import logging
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from harness.runtime import console
from harness.runtime.errors import HarnessError, InputError, RunError
from harness.training.export import calls
from harness.training.export.calls import Call

Axes = dict[str, dict[int, str]]  # for each input, the names of the axes whose size is free


class _Flat(nn.Module):
    """This wrapper takes and returns plain tensors, so that loading the graph needs none of the model's classes."""

    def __init__(self, model: nn.Module, example: Call) -> None:
        super().__init__()
        self.model = model
        self._dtypes = {name: tensor.dtype for name, tensor in example.tensors().items()}
        self._call = example.with_tensors(dict.fromkeys(self._dtypes))  # type: ignore[arg-type]

    def forward(self, *tensors: Tensor) -> Any:
        named = {name: tensor.to(dtype) for (name, dtype), tensor in zip(self._dtypes.items(), tensors, strict=True)}
        outputs = tuple(self._call.with_tensors(named).run(self.model).values())
        return outputs[0] if len(outputs) == 1 else outputs


def require_onnx() -> None:
    """Refuse early if the libraries that write and run ONNX are not installed."""
    if lacking := [name for name in ("onnx", "onnxscript", "onnxruntime") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"--format onnx needs {', '.join(lacking)}. Install the extra: python install.py --extras onnx. "
            "--format pt2 needs none."
        )


def write_pt2(model: nn.Module, example: Call, wanted: Axes, folder: Path) -> Axes:
    """Write model.pt2, and return those of the wanted axes that the model leaves free."""
    program = _trace(model, example, wanted)
    # The file would otherwise hold samples of the user's data, and the paths of their source files.
    program.example_inputs = tuple(map(torch.ones_like, program.example_inputs[0])), {}
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    with _explained("Saving the graph"), open(folder / "model.pt2", "wb") as file:
        torch.export.save(program, file)
    return _left_free(program, wanted)


def write_onnx(model: nn.Module, example: Call, wanted: Axes, outputs: list[str], folder: Path) -> Axes:
    """Write model.onnx, and return those of the wanted axes that the model leaves free. This may widen the model."""
    if any(calls.widened(weight) is not weight for weight in model.parameters()):
        console.say("ONNX Runtime lacks half precision on the CPU, so the weights are exported as float32.")
        model.float()
        example = example.with_tensors({name: calls.widened(tensor) for name, tensor in example.tensors().items()})
    program = _trace(model, example, wanted)
    free = _left_free(program, wanted)
    with _explained("Converting the graph to ONNX", "Try --format pt2."):
        converted: Any = torch.onnx.export(
            program, (), dynamo=True, verbose=False, input_names=list(free), output_names=outputs
        )
        graph = converted.model.graph
        names: dict[str, str] = {}  # a readable name for each of the symbols that tracing made up
        for value in graph.inputs:
            for axis, name in free.get(value.name, {}).items():
                symbol = str(value.shape[axis])
                names.setdefault(symbol, name if name not in names.values() else f"{value.name}_{name}")
        for value in (*graph.inputs, *(output for node in graph.all_nodes() for output in node.outputs)):
            if value.shape is not None:
                value.shape = type(value.shape)([names.get(str(size), size) for size in value.shape])
        for node in graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of the user's source files
        graph.metadata_props.clear()
        converted.save(folder / "model.onnx")  # weights over ONNX's limit of 2 GB go into model.onnx.data
    return free


def _trace(model: nn.Module, example: Call, wanted: Axes) -> torch.export.ExportedProgram:
    """Trace the model on the example. The batch size must stay free, and the other axes do if the model allows it."""
    tensors = tuple(calls.widened(tensor).clone() for tensor in example.tensors().values())
    sizes = torch.export.Dim
    shapes = tuple(
        {axis: sizes.DYNAMIC if name == "batch" else sizes.AUTO for axis, name in axes.items()}
        for axes in wanted.values()
    )
    remedy = (
        "Its forward must not branch on a tensor's values or fix the batch size. For the weights alone, drop "
        "--format and export to a .safetensors file."
    )
    with _explained("Tracing the model with torch.export", remedy), torch.no_grad():
        return torch.export.export(_Flat(model, example).eval(), tensors, dynamic_shapes=(shapes,), strict=False)


def _left_free(program: torch.export.ExportedProgram, wanted: Mapping[str, dict[int, str]]) -> Axes:
    """Return the wanted axes whose size is still a symbol in the traced graph."""
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    traced: list[Any] = [values[str(name)] for name in program.graph_signature.user_inputs]
    return {
        input_name: {axis: name for axis, name in axes.items() if not str(value.shape[axis]).isdigit()}
        for (input_name, axes), value in zip(wanted.items(), traced, strict=True)
    }


@contextlib.contextmanager
def _explained(action: str, remedy: str = "") -> Iterator[None]:
    """Silence the exporters' chatter, and turn their failures, which run to pages, into a short error."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except (HarnessError, OSError):
        raise
    except Exception as problem:  # the exporters and the user's forward raise errors of any class
        cause: BaseException = problem
        while cause.__cause__:
            cause = cause.__cause__
        lines = [line for line in str(cause).splitlines() if line.strip()][:3]
        reason = "\n".join(f"  {line[:300]}" for line in lines)
        raise RunError(f"{action} failed with {type(cause).__name__}:\n{reason}\n{remedy}".strip()) from None
    finally:
        logging.disable(level)
