"""This module works out the length of a run, and builds and steps its learning rate schedulers."""

import bisect
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from harness.config.settings import kind_of, known_mode, options_of, wants_highest
from harness.data.batches import Cursor
from harness.data.order import Batching, Position
from harness.metrics import keys
from harness.metrics.best import monitored
from harness.runtime import console
from harness.runtime.errors import InputError
from harness.training import targets

# A step that the loss scaler skipped still counts for the schedule.
warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler.step\(\)` before")
warnings.filterwarnings("ignore", r"Seems like `optimizer.step\(\)` has been overridden")


@dataclass(frozen=True)
class Plan:
    """This record says how many steps a run has in total, and after which of them an epoch ends."""

    batching: Batching
    origin: Position  # where the run started, which for a fork is not step 0
    total: int
    cursor: Cursor | None = None  # only for a stream of unknown length, whose epochs' ends cannot be computed

    @staticmethod
    def of(epochs: int, max_steps: int | None, batching: Batching, origin: Position) -> "Plan":
        return Plan(batching, origin, max_steps or batching.steps_by(epochs, origin))

    def epoch_at(self, step: int) -> int:
        """Return how many epochs are over after `step` updates."""
        if self.cursor:
            raise InputError("A stream without __len__ cannot be scheduled by epochs. Use scheduler.interval=step.")
        return self.batching.position(step, self.origin).epoch

    def is_tick(self, step: int, every_steps: int | None) -> bool:
        """Return whether something that recurs `every_steps`, or if that is None each epoch, follows this step."""
        if every_steps:
            return step % every_steps == 0
        if self.cursor:
            return self.cursor.ends_epoch
        first, period = self._epoch_ends
        return (step - first) % period == 0

    @functools.cached_property
    def _epoch_ends(self) -> tuple[int, int]:
        """Return the step that ends the run's first epoch, and the number of steps in each later epoch."""
        return self.batching.steps_by(self.origin.epoch + 1, self.origin), self.batching.count()


class Schedules:
    """This class builds a scheduler for each optimizer from `scheduler.*`, and steps them together."""

    def __init__(
        self, settings: dict[str, Any], plan: Plan, root: str, device: torch.device, modes: Mapping[str, str]
    ) -> None:
        """`modes` has "min" or "max" for the metrics that say where they are best."""
        self._monitor = plateau_monitor(settings)
        if self._monitor and not settings["mode"]:
            settings = {**settings, "mode": modes.get(self._monitor.partition("/")[2])}
        self._settings = settings
        self._plan = plan
        self._root = root
        self._schedulers: list[Any] = []
        self._by_epoch = kind_of(settings) == "custom" and settings["interval"] == "epoch"
        # The running sum of a training metric that a plateau scheduler watches. Checkpoints hold it.
        self.plateau: dict[str, Any] = {"total": torch.zeros((), device=device), "steps": 0}

    def add(self, optimizer: Optimizer) -> Any:
        """Build and return the optimizer's scheduler, or return None if its learning rate never changes."""
        if scheduler := _build(self._settings, optimizer, self._plan, self._root):
            self._schedulers.append(scheduler)
        return scheduler

    def step(self, step: int) -> None:
        """Move on to the learning rate that follows `step`."""
        for scheduler in self._schedulers:
            self._step(scheduler, step)

    def _step(self, scheduler: Any, step: int) -> None:
        """Advance one scheduler past `step`, in the way that its class expects. `watch` steps a plateau scheduler."""
        if self._monitor:
            return
        if hasattr(scheduler, "step_update"):  # timm's get both calls, and heed the one that they were set up for
            scheduler.step_update(step)
            if self._plan.is_tick(step, None):
                scheduler.step(self._plan.epoch_at(step))
        elif not self._by_epoch or self._plan.is_tick(step, None):
            now = self._plan.epoch_at(step) if self._by_epoch else step
            if _needs_argument(type(scheduler).step):
                scheduler.step(now)
            else:
                scheduler.step()

    def catch_up(self, scheduler: Any, step: int) -> None:
        """Advance a new scheduler through the first `step` steps, for a fork that starts after them."""
        for done in range(1, step + 1):
            self._step(scheduler, done)

    def watch(self, step: int, metrics: dict[str, Any], validate: Callable[[], dict[str, float]]) -> None:
        """Step plateau schedulers when they are due, with a validation metric or the mean of a training metric.

        `validate` is called if this step's `metrics` lack the validation metric.
        """
        key = self._monitor
        if not key:
            return
        plateau = self.plateau
        is_training_metric = key.startswith("train/")
        if is_training_metric:
            total = plateau["total"] + keys.require("scheduler.monitor", key, metrics)
            plateau.update(total=total, steps=plateau["steps"] + 1)
        if not self._plan.is_tick(step, self._settings["every_steps"]):
            return
        if is_training_metric:
            measured = float(plateau["total"]) / plateau["steps"]
            plateau.update(total=torch.zeros_like(plateau["total"]), steps=0)
        else:
            measured = metrics[key] if key in metrics else validate()[key]
        for scheduler in self._schedulers:
            scheduler.step(measured)


@functools.cache
def _needs_argument(step_method: Any) -> bool:
    """Return whether a scheduler's `step` method has a required argument, which is taken to be the epoch or step."""
    arguments = list(inspect.signature(step_method).parameters.values())
    if len(arguments) < 2:
        return False
    first = arguments[1]  # after self
    return first.default is first.empty and first.kind is first.POSITIONAL_OR_KEYWORD


def _build(settings: dict[str, Any], optimizer: Optimizer, plan: Plan, root: str) -> Any:
    """Build the scheduler that the settings describe, or return None for a constant rate without warm-up."""
    kind = kind_of(settings)
    options = options_of(settings)
    if kind == "constant" and not options["warmup_steps"]:
        return None
    try:
        if kind == "onecycle":
            return _one_cycle(optimizer, plan.total, options)
        if kind == "plateau":
            return _plateau(optimizer, options)
        if kind == "custom":
            return _custom(optimizer, plan, options, root)
        return lr_scheduler.LambdaLR(optimizer, _factor(kind, options, plan))
    except ValueError as problem:
        raise InputError(f"The scheduler refuses its settings: {problem}. Correct scheduler.*.") from None


def _plateau(optimizer: Optimizer, options: dict[str, Any]) -> Any:
    """Build ReduceLROnPlateau, and warn if it has to guess whether its metric should rise or fall."""
    if not (options["mode"] or known_mode(options["monitor"])):
        console.warn(f"The highest {options['monitor']} counts as the best. If lower is better: scheduler.mode=min")
    mode = "max" if wants_highest(monitored(options["monitor"]), options["mode"]) else "min"
    rest = {key: options[key] for key in ("factor", "patience", "threshold", "cooldown", "min_lr")}
    return lr_scheduler.ReduceLROnPlateau(optimizer, mode, **rest)  # type: ignore[arg-type]


def _custom(optimizer: Optimizer, plan: Plan, options: dict[str, Any], root: str) -> Any:
    """Build the user's scheduler. An argument whose value is `total_steps` or `steps_per_epoch` gets that number."""
    lengths = {"total_steps": plan.total, "steps_per_epoch": plan.batching.count()}
    node = {key: lengths.get(value, value) if isinstance(value, str) else value for key, value in options.items()}
    del node["interval"]
    built = targets.build("scheduler", node, root, optimizer)
    if isinstance(built, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau needs a metric to watch. Use scheduler=plateau.")
    return built


def _one_cycle(optimizer: Optimizer, total: int, options: dict[str, Any]) -> Any:
    """Build OneCycleLR with each group's configured rate as its peak."""
    if options["pct_start"] * total == 1:  # OneCycleLR would divide by zero
        raise ValueError(f"a rise over {options['pct_start']} of {total} steps has no length")
    peaks = [group["lr"] for group in optimizer.param_groups]
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=total, **options)


def _factor(kind: str, options: dict[str, Any], plan: Plan) -> Callable[[int], float]:
    """Return the function that gives the rate's multiplier after so many steps: a warm-up, and then the decay."""
    warmup = options["warmup_steps"]
    milestones = sorted(options.get("milestones", ()))

    def factor(done: int) -> float:
        rising = min(1.0, (done + 1) / warmup) if warmup else 1.0
        if kind == "multistep":
            passed = plan.epoch_at(done) if options["interval"] == "epoch" else done
            return rising * options["gamma"] ** bisect.bisect_right(milestones, passed)
        if kind in ("cosine", "linear") and done > warmup:
            passed = done - warmup
            span = plan.total - warmup
            height = (1 + math.cos(math.pi * passed / span)) / 2 if kind == "cosine" else 1 - passed / span
            return options["min_factor"] + (1 - options["min_factor"]) * height
        return rising

    return factor


def plateau_monitor(settings: dict[str, Any]) -> str | None:
    """Return the key of the metric that a plateau scheduler watches, or None for any other scheduler."""
    return monitored(settings["monitor"]) if kind_of(settings) == "plateau" else None


def depends_on_length(settings: dict[str, Any], step: int) -> bool:
    """Return whether the learning rates up to `step` would have been different in a run of another length."""
    kind = kind_of(settings)
    return (
        kind == "onecycle"
        or "total_steps" in settings.values()
        or (kind in ("cosine", "linear") and step > settings["warmup_steps"])
    )
