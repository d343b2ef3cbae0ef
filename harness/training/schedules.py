"""The length of a run, and its learning rates."""

import bisect
import functools
import math
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer, lr_scheduler

from harness.config.schema import Config
from harness.config.settings import kind_of, options_of, wants_highest
from harness.data.order import Batching, Position
from harness.metrics.best import monitored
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

    @staticmethod
    def of(epochs: int, max_steps: int | None, batching: Batching, origin: Position) -> "Plan":
        return Plan(batching, origin, max_steps or batching.steps_by(epochs, origin))

    def epoch_at(self, step: int) -> int:
        """How many epochs are over after `step` updates."""
        return self.batching.position(step, self.origin).epoch

    def is_tick(self, step: int, every_steps: int | None) -> bool:
        """Whether something that happens so often, or else after each epoch, happens after this step."""
        if every_steps:
            return step % every_steps == 0
        first, period = self._epoch_ends
        return (step - first) % period == 0

    @functools.cached_property
    def _epoch_ends(self) -> tuple[int, int]:
        return self.batching.steps_by(self.origin.epoch + 1, self.origin), self.batching.count()


def build(config: Config, optimizer: Optimizer, plan: Plan) -> Any:
    """The scheduler, or None if the rate never changes."""
    kind, options = kind_of(config.scheduler), options_of(config.scheduler)
    if kind == "constant" and not options["warmup_steps"]:
        return None
    try:
        if kind == "onecycle":
            peaks = [group["lr"] for group in optimizer.param_groups]
            return _one_cycle(optimizer, peaks, plan.total, options)
        if kind == "plateau":
            mode = "max" if wants_highest(plateau_monitor(config), options["mode"]) else "min"
            rest = {key: options[key] for key in ("factor", "patience", "threshold", "cooldown", "min_lr")}
            return lr_scheduler.ReduceLROnPlateau(optimizer, mode, **rest)  # type: ignore[arg-type]
        if kind != "custom":
            return lr_scheduler.LambdaLR(optimizer, _factor(kind, options, plan))
        del options["interval"]
        built = targets.build("scheduler", options, config.data["root"], optimizer)
    except ValueError as problem:
        raise InputError(f"The scheduler refuses its settings: {problem}. Correct scheduler.*.") from None
    if isinstance(built, lr_scheduler.ReduceLROnPlateau):
        raise InputError("ReduceLROnPlateau needs a score to watch. Use scheduler=plateau.")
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
        if kind == "cosine" and done > warmup:
            height = (1 + math.cos(math.pi * (done - warmup) / (plan.total - warmup))) / 2
            return options["min_factor"] + (1 - options["min_factor"]) * height
        return rising

    return factor


def plateau_monitor(config: Config) -> str:
    return monitored(config.scheduler["monitor"])


def tick(config: Config, schedulers: Iterable[Any], plan: Plan, step: int) -> None:
    """Move on to the rate that follows `step`. A plateau goes by scores instead."""
    kind = kind_of(config.scheduler)
    by_epoch = kind == "custom" and config.scheduler["interval"] == "epoch"
    if kind != "plateau" and (not by_epoch or plan.is_tick(step, None)):
        for scheduler in schedulers:
            scheduler.step()


def depends_on_length(config: Config, step: int) -> bool:
    """Whether the rates up to `step` would have been different in a run of another length."""
    kind = kind_of(config.scheduler)
    return kind == "onecycle" or (kind == "cosine" and step > config.scheduler["warmup_steps"])
