"""Which validation metric counts, and the best that a run has had."""

import math
from collections.abc import Mapping
from typing import Any

from harness.config.settings import known_mode, wants_highest
from harness.runtime import console
from harness.runtime.errors import InputError


class BestTracker:
    def __init__(
        self, monitor: str | None, mode: str | None, best: dict[str, Any] | None = None, since_best: int = 0
    ) -> None:
        self._monitor = None if monitor is None else monitored(monitor)
        self._mode, self._spoken = mode, False
        self.best = best if best and self._monitor in (None, best["monitor"]) else None
        self.since_best = since_best if self.best else 0  # evaluations
        self.modes: dict[str, str] = {}  # of metrics that know where they are best

    def _highest(self, key: str) -> bool:
        return wants_highest(key, self._mode or self.modes.get(key.partition("/")[2]))

    def _improves(self, evaluation: Mapping[str, float]) -> bool:
        if (cost := self.cost(evaluation)) is None or (key := self._key(evaluation)) is None:
            return False
        so_far = self.cost({key: self.best["value"]}) if self.best and self.best["monitor"] == key else None
        return so_far is None or cost < so_far

    def since_best_after(self, evaluation: Mapping[str, float]) -> int:
        return 0 if self._improves(evaluation) else self.since_best + (self._key(evaluation) is not None)

    def _key(self, evaluation: Mapping[str, float]) -> str | None:
        if self._monitor:
            return self._monitor if self._monitor in evaluation else None
        usual = ("val/accuracy", "val/loss", *(key for key in evaluation if key.startswith("val/")))
        return next((key for key in usual if key in evaluation), None)

    def cost(self, evaluation: Mapping[str, float]) -> float | None:
        """The monitored metric, turned so that lower is better."""
        if (key := self._key(evaluation)) is None or not math.isfinite(evaluation[key]):
            return None
        return -evaluation[key] if self._highest(key) else evaluation[key]

    def see(self, step: int, evaluation: Mapping[str, float]) -> None:
        self._speak_of(evaluation)
        self.since_best = self.since_best_after(evaluation)
        if self._improves(evaluation) and (key := self._key(evaluation)):
            mode = "max" if self._highest(key) else "min"
            self.best = {"monitor": key, "mode": mode, "value": evaluation[key], "step": step}

    def _speak_of(self, evaluation: Mapping[str, float]) -> None:
        """Say once if the choice of the best checkpoint may not be the one that was meant."""
        if self._spoken or not any(key.startswith("val") for key in evaluation):
            return
        self._spoken, key = True, self._key(evaluation)
        if key is None and self._monitor:
            console.warn(
                f"{self._monitor} is monitored, and the metrics are {console.some(evaluation)}. Check its name."
            )
        elif key and not (self._mode or known_mode(key) or key.partition("/")[2] in self.modes):
            console.warn(f"The highest {key} counts as the best. If lower is better, set the mode (eval.mode) to min.")


def monitored(name: str) -> str:
    """The row's key for a metric that may pick a checkpoint or a learning rate."""
    if name.startswith(("test/", "test_")):
        raise InputError(
            f"{name} is a test metric, and choosing by it would spoil the test. "
            "Monitor a validation metric; data.val_fraction holds some data out for that."
        )
    return name if "/" in name else f"val/{name.removeprefix('val_')}"
