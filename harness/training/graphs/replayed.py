"""This module replays a function's kernels as a CUDA graph, once it has seen that the replay gives the same bits."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from harness.runtime import console, torch_private, user_code
from harness.runtime.errors import InputError
from harness.runtime.hardware import faults

MOST_GRAPHS = 32  # for one function; each holds its own results on the device
REMEDY = "Or train without the graph, with the same bits: trainer.cuda_graph=false"
PLAIN = (type(None), bool, int, float, str)


class Replayed:
    """This callable stands in for a function of tensors on a CUDA device, and has a graph for each form of arguments.

    The first call with a form runs the function, which lets it set itself up. The second captures the graph. The
    tensors that a call returns are overwritten by the next.
    """

    def __init__(
        self, function: Callable[..., Any], name: str, state: Callable[[], Sequence[Tensor]] = lambda: ()
    ) -> None:
        """`name` is for messages, and `state` returns the other tensors that the function may change in place."""
        self._function = function
        self._name = name
        self._state = state
        self._pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their memory
        self._graphs: dict[Hashable, _Graph | None] = {}
        self._has_warned = False

    def __call__(self, *arguments: Any, context: Hashable = None) -> Any:
        """Return what the function does. `context` holds whatever else decides which kernels it launches."""
        form = (context, *map(_form_of, torch_private.tree_leaves(arguments)))
        if form not in self._graphs:
            self._note_first_call(form)
            return self._function(*_cloned(arguments))  # laid out as a graph's, since that can decide on a kernel
        graph = self._graphs[form]
        if graph:
            return graph.replay(arguments)
        self._graphs[form], result = self._capture_and_compare(arguments)
        return result

    def _note_first_call(self, form: Hashable) -> None:
        if len(self._graphs) < MOST_GRAPHS:
            self._graphs[form] = None
        elif not self._has_warned:
            self._has_warned = True
            console.warn(
                f"trainer.cuda_graph has met {MOST_GRAPHS} forms of input for {self._name}. Further ones run without a "
                "graph, with the same bits. Pad the batches to a few shapes, and leave any text out of them."
            )

    def _capture_and_compare(self, arguments: Any) -> tuple["_Graph", Any]:
        """Return a new graph and its first result. Under determinism, that must equal the function's own."""
        untouched = _cloned(arguments)  # the function may change its arguments in place
        expected = self._dry_run(arguments) if torch.are_deterministic_algorithms_enabled() else None
        try:
            graph = _Graph(self._function, untouched, self._pool)
        except RuntimeError as problem:
            raise _why_not_captured(problem, self._name) from None
        result = graph.replay(untouched)
        if expected is not None and not _are_equal(self._bytes_of(result), expected):
            raise InputError(
                f"As a CUDA graph, {self._name} gave other bits than without one. So it depends on something that a "
                f"graph cannot see, such as a global variable. Keep that in a buffer on the device. {REMEDY}"
            )
        return graph, result

    def _dry_run(self, arguments: Any) -> list[Tensor]:
        """Return the bytes that a plain call leaves, and put back the state and the generator as they were."""
        state = self._state()
        before = [tensor.detach().clone() for tensor in state]
        generator_state = torch.cuda.get_rng_state()
        expected = [content.clone() for content in self._bytes_of(self._function(*arguments))]
        torch.cuda.set_rng_state(generator_state)
        for tensor, earlier in zip(state, before, strict=True):
            if not torch.equal(tensor, earlier):  # an expanded tensor could not be written to
                tensor.detach().copy_(earlier)
        return expected

    def _bytes_of(self, result: Any) -> list[Tensor]:
        """Return the bytes of each tensor in a result, in the state, and of the device's generator."""
        tensors = _tensors_in((result, self._state(), torch.cuda.get_rng_state()))
        return [tensor.detach().to_dense().flatten().unsqueeze(1).view(torch.uint8) for tensor in tensors]


class _Graph:
    """A _Graph is one captured call. Its kernels always read and write the same memory."""

    def __init__(self, function: Callable[..., Any], arguments: Any, pool: Any) -> None:
        own_arguments = _cloned(arguments)
        self._inputs = _tensors_in(own_arguments)
        self._graph = torch.cuda.CUDAGraph()
        # The checkpoint's writer and the loader's pinning use CUDA from other threads meanwhile.
        with torch.cuda.graph(self._graph, pool, capture_error_mode="thread_local"):
            self._result = function(*own_arguments)

    def replay(self, arguments: Any) -> Any:
        for own, given in zip(self._inputs, _tensors_in(arguments), strict=True):
            own.copy_(given)
        self._graph.replay()
        return self._result


def _are_equal(first: list[Tensor], second: list[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def _cloned(arguments: Any) -> Any:
    return torch_private.tree_map_only(Tensor, torch.clone, arguments)


def _tensors_in(arguments: Any) -> list[Tensor]:
    return [leaf for leaf in torch_private.tree_leaves(arguments) if isinstance(leaf, Tensor)]


def _form_of(leaf: Any) -> Hashable:
    """Return what a graph takes for granted about a part of its arguments."""
    if isinstance(leaf, Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
        return leaf.shape, leaf.stride(), leaf.dtype
    if isinstance(leaf, PLAIN):
        return type(leaf), leaf
    raise InputError(
        f"A CUDA graph cannot take the {type(leaf).__name__} in the batch. "
        f"Make the batch of dense tensors, in lists and dicts. {REMEDY}"
    )


def _why_not_captured(problem: RuntimeError, name: str) -> Exception:
    """Return the error to raise for a capture that failed. Ending it raises again, so the cause is the first error."""
    cause = problem
    while isinstance(cause.__context__, RuntimeError):
        cause = cause.__context__
    if faults.fault_of(cause) == "out of memory":
        return cause
    frames = [frame for frame in traceback.extract_tb(cause.__traceback__) if user_code.is_users(frame.filename)]
    place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    reason = str(cause).splitlines()[0].removesuffix(".")
    return InputError(
        f"A CUDA graph of {name} could not be captured{place}: {reason}.\n"
        f"A graph cannot wait for the device, as .item() and an `if` on a tensor do, or copy from the host. {REMEDY}"
    )
