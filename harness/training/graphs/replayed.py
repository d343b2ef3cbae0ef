"""This module replays a function's kernels as a CUDA graph, once it has seen that the replay gives the same bits."""

import contextlib
import traceback
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.runtime import console, torch_private, user_code
from harness.runtime.errors import InputError
from harness.runtime.hardware import faults

MOST_GRAPHS = 32  # for one function; each holds its own results on the device
REMEDY = "Or train without the graph: trainer.cuda_graph=false"
PLAIN = (type(None), bool, int, float, str)
_WHAT_WAITS = "A graph cannot wait for the device, as .item() and an `if` on a tensor do, or copy from the host."


class Replayed:
    """This callable stands in for a function of tensors on a CUDA device, and has a graph for each signature.

    A *signature* is the arguments' shapes, dtypes and plain values. The first call with one runs the function, which
    lets it set itself up, and the second captures the graph. The next call overwrites the tensors that a call returns.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, state: Callable[[], Sequence[Tensor]] = lambda: ()
    ) -> None:
        """`name` is for messages, and `state` returns the other tensors that the function may change in place."""
        self._function = function
        self._name = name
        self._state = state
        self._has_warned = False
        self.forget()

    def forget(self) -> None:
        """Drop the graphs, because the function would now launch other kernels."""
        self._pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their memory
        self._graphs: dict[Hashable, _Graph | None] = {}

    def __call__(self, *arguments: Any) -> Any:
        signature = _signature(arguments)
        if signature not in self._graphs:
            self._note_first_call(signature)
            return self._function(*_cloned(arguments))  # laid out as a graph's, since that can decide on a kernel
        graph = self._graphs[signature]
        if graph:
            return graph.replay(arguments)
        self._graphs[signature], result = self._capture_and_compare(arguments)
        return result

    def _note_first_call(self, signature: Hashable) -> None:
        if len(self._graphs) < MOST_GRAPHS:
            self._graphs[signature] = None
        elif not self._has_warned:
            self._has_warned = True
            console.warn(
                f"trainer.cuda_graph has met inputs of {MOST_GRAPHS} shapes for {self._name}. Further ones run without "
                "a graph, with the same bits. Pad the batches to a few shapes, and leave any text out of them."
            )

    def _capture_and_compare(self, arguments: Any) -> tuple["_Graph", Any]:
        """Return a new graph and its first result. Under determinism, that must equal the function's own."""
        untouched = _cloned(arguments)  # the function may change its arguments in place
        expected = self._dry_run(arguments)
        try:
            graph = _Graph(self._function, untouched, self._pool)
        except RuntimeError as problem:
            _recover_from_failed_capture()
            raise _why_not_captured(problem, self._name) from None
        result = graph.replay(untouched)
        if torch.are_deterministic_algorithms_enabled() and not _are_equal(self._bytes_of(result), expected):
            raise InputError(
                f"As a CUDA graph, {self._name} gave other bits than without one. So it depends on something that a "
                f"graph cannot see, such as a variable in a closure. Keep that in a buffer on the device. {REMEDY}"
            )
        return graph, result

    def _dry_run(self, arguments: Any) -> list[Tensor]:
        """Return the bytes that a plain call leaves, and put back the state and the generator as they were."""
        state = self._state()
        before = [tensor.detach().clone() for tensor in state]
        generator_state = torch.cuda.get_rng_state()
        with _refusing_waits(self._name):
            result = self._function(*arguments)
        expected = [content.clone() for content in self._bytes_of(result)]
        torch.cuda.set_rng_state(generator_state)
        for tensor, earlier in zip(state, before, strict=True):
            if not torch.equal(tensor, earlier):  # an expanded tensor could not be written to
                tensor.detach().copy_(earlier)
        return expected

    def _bytes_of(self, result: Any) -> list[Tensor]:
        """Return the bytes of each tensor in a result, in the state, and of the device's generator."""
        tensors = tensors_in((result, self._state(), torch.cuda.get_rng_state()))
        return [tensor.detach().to_dense().flatten().unsqueeze(1).view(torch.uint8) for tensor in tensors]


class _Graph:
    """A _Graph is one captured call. Its kernels always read and write the same memory."""

    def __init__(self, function: Callable[..., Any], arguments: Any, pool: Any) -> None:
        own_arguments = _cloned(arguments)
        self._inputs = tensors_in(own_arguments)
        self._graph = torch.cuda.CUDAGraph()
        # The checkpoint's writer and the loader's pinning use CUDA from other threads meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._result = function(*own_arguments)

    def replay(self, arguments: Any) -> Any:
        for own, given in zip(self._inputs, tensors_in(arguments), strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._result


def tensors_in(nested: Any) -> list[Tensor]:
    """Return the tensors in nested lists, tuples and dicts."""
    return [leaf for leaf in torch_private.tree_leaves(nested) if isinstance(leaf, Tensor)]


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _cloned(arguments: Any) -> Any:
    return torch_private.tree_map_only(Tensor, torch.clone, arguments)


def _signature(arguments: Any) -> Hashable:
    """Return all that a graph takes for granted about its arguments."""
    signature: list[Hashable] = [str(torch_private.tree_structure(arguments))]
    for leaf in torch_private.tree_leaves(arguments):
        if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
            signature.append((leaf.shape, leaf.stride(), leaf.dtype))
        elif isinstance(leaf, PLAIN):
            signature.append(repr(leaf))
        else:
            raise InputError(
                f"A CUDA graph cannot take the {type(leaf).__name__} in the batch. "
                f"Make the batch of dense tensors in plain lists and dicts, as dict(batch) may do. {REMEDY}"
            )
    return tuple(signature)


@contextlib.contextmanager
def _refusing_waits(name: str) -> Iterator[None]:
    """Raise after a block in which code outside PyTorch has waited for the device.

    The capture would not always fail there. transformers, for one, looks at the padding only while nothing is being
    captured, and so its graph would differ from the eager step on some batches alone.
    """
    earlier_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(earlier_mode)
    for warning in caught:
        is_in_torch = Path(warning.filename).is_relative_to(Path(torch.__file__).parent)
        if "synchronizing CUDA operation" in str(warning.message) and not is_in_torch:
            place = f"{warning.filename}:{warning.lineno}"
            raise InputError(f"A CUDA graph of {name} cannot be captured at {place}.\n{_WHAT_WAITS} {REMEDY}")


def _recover_from_failed_capture() -> None:
    """Let the process use CUDA again. Its stream and its generator stay set for capturing until a capture succeeds."""
    with contextlib.suppress(RuntimeError):  # the device may be lost
        torch.cuda.set_stream(torch.cuda.default_stream())
        with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            torch.zeros(1, device="cuda")


def _why_not_captured(problem: RuntimeError, name: str) -> Exception:
    """Return the error to raise for a capture that failed. Ending it raises again, so the cause is the first error."""
    cause = problem
    while isinstance(cause.__context__, RuntimeError):
        cause = cause.__context__
    reason = str(cause).partition("\n")[0].removesuffix(".")
    if faults.fault_of(cause) and "captur" not in reason:  # the device is full or lost
        return cause
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if user_code.is_users(frame.filename)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return InputError(f"A CUDA graph of {name} cannot be captured{place}: {reason}.\n{_WHAT_WAITS} {REMEDY}")
