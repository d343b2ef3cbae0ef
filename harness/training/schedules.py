"""The length of a run, and its learning rates."""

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
    batching: Batching
    origin: Position
    total: int
    cursor: Cursor | None = None  # for a stream of unknown length, of whose epochs' ends only this knows

    @staticmethod
    def of(epochs: int, max_steps: int | None, batching: Batching, origin: Position) -> "Plan":
        return Plan(batching, origin, max_steps or batching.steps_by(epochs, origin))

    def epoch_at(self, step: int) -> int:
        """How many epochs are over after `step` updates."""
        if self.cursor:
            raise InputError("A stream without __len__ cannot be scheduled by epochs. Use scheduler.interval=step.")
        return self.batching.position(step, self.origin).epoch

    def is_tick(self, step: int, every_steps: int | None) -> bool:
        """Whether something that happens so often, or else after each epoch, happens after this step."""
        if every_steps:
            return step % every_steps == 0
        if self.cursor:
            return self.cursor.ends_epoch
        first, period = self._epoch_ends
        return (step - first) % period == 0

    @functools.cached_property
    def _epoch_ends(self) -> tuple[int, int]:
        return self.batching.steps_by(self.origin.epoch + 1, self.origin), self.batching.count()


class Schedules:
    """The schedulers of all the optimizers, made from `scheduler.*`."""

    def __init__(
        self, settings: dict[str, Any], plan: Plan, root: str, device: torch.device, modes: Mapping[str, str]
    ) -> None:
        """`modes` are those of the metrics that know where they are best."""
        if (key := plateau_monitor(settings)) and not settings["mode"]:
            settings = {**settings, "mode": modes.get(key.partition("/")[2])}
        self._settings, self._plan, self._root = settings, plan, root
        self._schedulers: list[Any] = []
        self._by_epoch = kind_of(settings) == "custom" and settings["interval"] == "epoch"
        self._monitor = plateau_monitor(settings)
        self.plateau: dict[str, Any] = {"total": torch.zeros((), device=device), "steps": 0}

    def add(self, optimizer: Optimizer) -> Any:
        """The optimizer's scheduler, or None if its learning rate never changes."""
        if scheduler := _build(self._settings, optimizer, self._plan, self._root):
            self._schedulers.append(scheduler)
        return scheduler

    def step(self, step: int) -> None:
        """Move on to the learning rate that follows `step`."""
        for scheduler in self._schedulers:
            self._step(scheduler, step)

    def _step(self, scheduler: Any, step: int) -> None:
        if self._monitor:
            return
        if hasattr(scheduler, "step_update"):  # timm's, which take from both calls what they were set to go by
            scheduler.step_update(step)
            if self._plan.is_tick(step, None):
                scheduler.step(self._plan.epoch_at(step))
        elif not self._by_epoch or self._plan.is_tick(step, None):
            now = self._plan.epoch_at(step) if self._by_epoch else step
            scheduler.step(*[now] * _needs_the_time(type(scheduler).step))

    def catch_up(self, scheduler: Any, step: int) -> None:
        for done in range(1, step + 1):
            self._step(scheduler, done)

    def watch(self, step: int, metrics: dict[str, Any], validate: Callable[[], dict[str, float]]) -> None:
        """A plateau goes by a metric instead: a validation's, or the mean of a training one."""
        if not (key := self._monitor):
            return
        plateau, of_training = self.plateau, key.startswith("train/")
        if of_training:
            total = plateau["total"] + keys.require("scheduler.monitor", key, metrics)
            plateau.update(total=total, steps=plateau["steps"] + 1)
        if not self._plan.is_tick(step, self._settings["every_steps"]):
            return
        if of_training:
            measured = float(plateau["total"]) / plateau["steps"]
            plateau.update(total=torch.zeros_like(plateau["total"]), steps=0)
        else:
            measured = (metrics if key in metrics else validate())[key]
        for scheduler in self._schedulers:
            scheduler.step(measured)


@functools.cache
def _needs_the_time(method: Any) -> bool:
    arguments = list(inspect.signature(method).parameters.values())[1:2]
    return any(one.default is one.empty and one.kind is one.POSITIONAL_OR_KEYWORD for one in arguments)


def _build(settings: dict[str, Any], optimizer: Optimizer, plan: Plan, root: str) -> Any:
    kind, options = kind_of(settings), options_of(settings)
    if kind == "constant" and not options["warmup_steps"]:
        return None
    try:
        if kind == "onecycle":
            peaks = [group["lr"] for group in optimizer.param_groups]
            return _one_cycle(optimizer, peaks, plan.total, options)
        if kind == "plateau":
            if not (options["mode"] or known_mode(options["monitor"])):
                console.warn(
                    f"The highest {options['monitor']} counts as the best. If lower is better: scheduler.mode=min"
                )
            mode = "max" if wants_highest(monitored(options["monitor"]), options["mode"]) else "min"
            rest = {key: options[key] for key in ("factor", "patience", "threshold", "cooldown", "min_lr")}
            return lr_scheduler.ReduceLROnPlateau(optimizer, mode, **rest)  # type: ignore[arg-type]
        if kind != "custom":
            return lr_scheduler.LambdaLR(optimizer, _factor(kind, options, plan))
        del options["interval"]
        lengths = {"total_steps": plan.total, "steps_per_epoch": plan.batching.count()}
        options = {
            key: lengths.get(value, value) if isinstance(value, str) else value for key, value in options.items()
        }
        built = targets.build("scheduler", options, root, optimizer)
    except ValueError as problem:
        raise InputError(f"The scheduler refuses its settings: {problem}. Correct scheduler.*.") from None
    if isinstance(built, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau needs a metric to watch. Use scheduler=plateau.")
    return built


def _one_cycle(optimizer: Optimizer, peaks: list[float], total: int, options: dict[str, Any]) -> Any:
    if options["pct_start"] * total == 1:
        raise ValueError(f"a rise over {options['pct_start']} of {total} steps has no length")
    return lr_scheduler.OneCycleLR(optimizer, peaks, total_steps=total, **options)


def _factor(kind: str, options: dict[str, Any], plan: Plan) -> Callable[[int], float]:
    warmup, milestones = options["warmup_steps"], sorted(options.get("milestones", ()))

    def factor(done: int) -> float:
        rising = min(1.0, (done + 1) / warmup) if warmup else 1.0
        if kind == "multistep":
            passed = plan.epoch_at(done) if options["interval"] == "epoch" else done
            return rising * options["gamma"] ** bisect.bisect_right(milestones, passed)
        if kind in ("cosine", "linear") and done > warmup:
            passed, span = done - warmup, plan.total - warmup
            height = (1 + math.cos(math.pi * passed / span)) / 2 if kind == "cosine" else 1 - passed / span
            return options["min_factor"] + (1 - options["min_factor"]) * height
        return rising

    return factor


def plateau_monitor(settings: dict[str, Any]) -> str | None:
    return monitored(settings["monitor"]) if kind_of(settings) == "plateau" else None


def depends_on_length(settings: dict[str, Any], step: int) -> bool:
    """Whether the learning rates up to `step` would have been different in a run of another length."""
    kind = kind_of(settings)
    return (
        kind == "onecycle"
        or "total_steps" in settings.values()
        or (kind in ("cosine", "linear") and step > settings["warmup_steps"])
    )
