"""This module decides which validation metric picks the best checkpoint, and follows that metric's best value."""

import math
from collections.abc import Mapping
from typing import Any

from harness.config.settings import known_mode, wants_highest
from harness.runtime import console
from harness.runtime.errors import InputError


class BestTracker:
    """This tracker remembers the best value of the monitored metric, and how many evaluations ago it came."""

    def __init__(
        self, monitor: str | None, mode: str | None, best: dict[str, Any] | None = None, since_best: int = 0
    ) -> None:
        """Go on from a checkpoint's `best` and `since_best`, unless they are about another metric than `monitor`."""
        self._monitor = None if monitor is None else monitored(monitor)
        self._mode = mode
        self._choice_checked = False
        self.best = best if best and self._monitor in (None, best["monitor"]) else None
        self.since_best = since_best if self.best else 0  # how many evaluations have brought no new best
        self.modes: dict[str, str] = {}  # min or max, for the metric objects that say where they are best

    def _highest(self, key: str) -> bool:
        """Return whether the metric under `key` is better when it is higher."""
        return wants_highest(key, self._mode or self.modes.get(key.partition("/")[2]))

    def _improves(self, evaluation: Mapping[str, float]) -> bool:
        """Return whether an evaluation beats the best so far."""
        cost = self.cost(evaluation)
        key = self._key(evaluation)
        if cost is None or key is None:
            return False
        so_far = self.cost({key: self.best["value"]}) if self.best and self.best["monitor"] == key else None
        return so_far is None or cost < so_far

    def since_best_after(self, evaluation: Mapping[str, float]) -> int:
        """Return what `since_best` would be after an evaluation, without recording it."""
        if self._improves(evaluation):
            return 0
        return self.since_best if self._key(evaluation) is None else self.since_best + 1

    def _key(self, evaluation: Mapping[str, float]) -> str | None:
        """Return the key of the monitored metric in an evaluation. By default it is the accuracy, or else the loss."""
        if self._monitor:
            return self._monitor if self._monitor in evaluation else None
        usual = ("val/accuracy", "val/loss", *(key for key in evaluation if key.startswith("val/")))
        return next((key for key in usual if key in evaluation), None)

    def cost(self, evaluation: Mapping[str, float]) -> float | None:
        """Return the monitored metric, negated if higher is better, or None if it is absent or not finite."""
        key = self._key(evaluation)
        if key is None or not math.isfinite(evaluation[key]):
            return None
        return -evaluation[key] if self._highest(key) else evaluation[key]

    def see(self, step: int, evaluation: Mapping[str, float]) -> None:
        """Record the evaluation of a step."""
        self._warn_if_choice_is_doubtful(evaluation)
        self.since_best = self.since_best_after(evaluation)
        key = self._key(evaluation)
        if key and self._improves(evaluation):
            mode = "max" if self._highest(key) else "min"
            self.best = {"monitor": key, "mode": mode, "value": evaluation[key], "step": step}

    def _warn_if_choice_is_doubtful(self, evaluation: Mapping[str, float]) -> None:
        """Warn once if the monitored metric is missing, or if its name does not tell whether higher is better."""
        if self._choice_checked or not any(key.startswith("val") for key in evaluation):
            return
        self._choice_checked = True
        key = self._key(evaluation)
        if key is None and self._monitor:
            console.warn(
                f"{self._monitor} is monitored, and the metrics are {console.some(evaluation)}. Check its name."
            )
        elif key and not (self._mode or known_mode(key) or key.partition("/")[2] in self.modes):
            console.warn(f"The highest {key} counts as the best. If lower is better, set the mode (eval.mode) to min.")


def monitored(name: str) -> str:
    """Return the row key of a metric that is to pick a checkpoint or a learning rate. Test metrics are refused."""
    if name.startswith(("test/", "test_")):
        raise InputError(
            f"{name} is a test metric, and choosing by it would spoil the test. "
            "Monitor a validation metric; data.val_fraction holds some data out for that."
        )
    return name if "/" in name else f"val/{name.removeprefix('val_')}"
