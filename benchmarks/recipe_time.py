"""Time a whole recipe in a warm process, as airbench times itself: recipe_time.py --seeds 5 experiment=... device=cuda

A first run, which is not counted, loads the libraries and compiles. The clock runs from a run's first checkpoint to its
last one, so it covers every step, the capture of any CUDA graph, the saves and the evaluation.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from dataclasses import dataclass
from unittest import mock

from harness import cli
from harness.runtime.hardware import devices
from harness.training.trainer import Trainer

SETTLED_AFTER = 2  # steps, by which the graphs are captured


@dataclass
class Timed:
    seconds: float
    first_steps_seconds: float
    scores: dict[str, float]


def timed_run(overrides: list[str]) -> Timed:
    """Train through the command line's own entry point, in a scratch folder."""
    fit = Trainer.fit
    results = []

    def timed_fit(trainer: Trainer, after_step: object) -> None:
        moments = [time.perf_counter()]

        def note_first_steps(_: Trainer) -> None:
            if trainer.run.step == SETTLED_AFTER:
                devices.synchronize(trainer.device)
                moments.append(time.perf_counter())

        fit(trainer, note_first_steps)
        trainer.run.flush()
        results.append(Timed(time.perf_counter() - moments[0], moments[1] - moments[0], trainer.run.notes.scores))

    with (
        tempfile.TemporaryDirectory() as root,
        mock.patch.object(Trainer, "fit", timed_fit),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        if cli.main(["train", *overrides, f"run.root={root}", "recovery.enabled=false"]):
            raise SystemExit("The run failed.")
    return results[0]


def report(overrides: list[str], seeds: int) -> None:
    """Warm up, and then print each seed's time and scores, and the median time."""
    timed_run(overrides)
    runs = [timed_run([*overrides, f"seed={seed}"]) for seed in range(seeds)]
    for seed, run in enumerate(runs):
        scores = ", ".join(f"{key} {value:.4f}" for key, value in run.scores.items())
        print(f"seed {seed}: {run.seconds:.3f} s, of which the first steps {run.first_steps_seconds:.3f}; {scores}")
    print(f"median: {statistics.median(run.seconds for run in runs):.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("overrides", nargs="+")
    arguments = parser.parse_args()
    report(arguments.overrides, arguments.seeds)
