"""This module asks a task for its samples at each evaluation, in such a way that they leave no trace on training."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from harness.checkpoint import generators
from harness.metrics.media import Media
from harness.runtime import console, seeding
from harness.runtime.hardware import capabilities, devices
from harness.training import dry_run, tasks
from harness.training.evaluating import builtin_samples
from harness.training.evaluating.evaluation import Evaluator

Draw = Callable[[Any, Any], Any]  # from a model and a batch to media by name


class Samples:
    """This class draws a task's samples, always from the same batch and seed, so that only the model differs."""

    def __init__(self, evaluator: Evaluator, is_sharded: bool) -> None:
        """Read the batch now, before training: reading a stream's start later would disturb its position."""
        self._evaluator = evaluator
        self._is_sharded = is_sharded
        self._has_warned = False
        splits = evaluator.data.named
        split = next(splits[name] for name in ("val", "test", "train") if name in splits)
        size = evaluator.micro_batching.largest
        self._batch = split.first(min(size, split.length or size))
        self._split = split

    def draw(self, step: int) -> dict[str, Media]:
        """Return the samples of the model and of its EMA, under their keys. All ranks must call this together."""
        evaluator = self._evaluator
        media: dict[str, Media] = {}
        eval_weights = evaluator.eval_weights.in_place() if evaluator.eval_weights else contextlib.nullcontext()
        with evaluator.heartbeat.extend_deadline(), eval_weights:
            for suffix, task_module in evaluator.models.items():
                drawn = self._of_model(task_module, step)
                media |= {f"samples{suffix}/{name}": item for name, item in drawn.items()}
        return media

    def _of_model(self, task_module: tasks.TaskModule, step: int) -> Mapping[str, Media]:
        """Return one model's samples. A failure is not worth the run, so it gets a warning."""
        options = self._evaluator.options
        draw = self._function_of(task_module)

        def draw_or_warn() -> Mapping[str, Media]:
            try:
                return _checked(draw(task_module.model, copy.deepcopy(self._batch)))
            except Exception as problem:
                if not self._has_warned and self._evaluator.micro_batching.ranks.leads:
                    console.warn(
                        f"The task's samples failed at step {step}, and training goes on without them. "
                        f"{type(problem).__name__}: {problem}\nCorrect its samples method, or add eval.samples=false."
                    )
                self._has_warned = True
                return {}

        with _own_generators_kept(task_module), dry_run.traceless(task_module):
            seeding.Seeder(options.seed, "samples", devices=devices.seeders([options.device])).reseed()
            with capabilities.autocast(options.device, options.precision):
                return _as_forward_pass(task_module, draw_or_warn) if self._is_sharded else draw_or_warn()

    def _function_of(self, task_module: tasks.TaskModule) -> Draw:
        """Return the task's own `samples`, or else the function that stands in for it in a built-in task."""
        task: Any = task_module.task
        if callable(getattr(task, "samples", None)):
            return task.samples
        if isinstance(task, tasks.Gan):
            return builtin_samples.of_gan
        return functools.partial(builtin_samples.of_language_model, task, self._split)


def _checked(media: Any) -> Mapping[str, Media]:
    """Return what `samples` returned, or raise if that is not media by name."""
    if not isinstance(media, Mapping):
        raise TypeError(f"it must return a dict, not this {type(media).__name__}.")
    for name, item in media.items():
        if not isinstance(item, Media):
            raise TypeError(f"{name} must be a harness.Image, Text or Histogram, not this {type(item).__name__}.")
    return media


@contextlib.contextmanager
def _own_generators_kept(task_module: tasks.TaskModule) -> Iterator[None]:
    """Put back the random generators that the task or a layer holds. The global ones are reseeded for each step."""
    holders = [task_module.task, *task_module.modules()]
    held = [value for holder in holders for value in getattr(holder, "__dict__", {}).values()]
    states = [(value, generators.state_of(value)) for value in held if generators.family_of(value)]
    try:
        yield
    finally:
        for generator, state in states:
            generators.set_state(generator, state)


def _as_forward_pass(task_module: tasks.TaskModule, work: Callable[[], Mapping[str, Media]]) -> Mapping[str, Media]:
    """Do some work with the weights that FSDP gathers only around a forward pass of the whole module."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    vars(task_module)["draw_samples"] = work
    try:
        register_fsdp_forward_method(task_module, "draw_samples")
        return vars(task_module)["draw_samples"]()
    finally:
        del vars(task_module)["draw_samples"]
