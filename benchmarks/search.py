"""Set `harness search` on Fashion-MNIST beside the same trials unpruned, and beside Optuna's TPE with Hyperband.

All three train the same small MLP with the same trainer, and choose by validation accuracy. One line of JSON is
printed for each seed and method, and then a table.
"""

import argparse
import json
import logging
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import optuna

from harness.config.compose import Composer
from harness.launch import single
from harness.record.ending import Paused
from harness.record.folder import RunFolder
from harness.record.search import halving, trial_curve
from harness.record.search.plan import SearchFolder
from harness.runtime import console
from harness.runtime.errors import NonFinite
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.training import trainer

TRIALS = 27
EPOCHS = 9
RECIPE = (
    *("experiment=mlp_fashion_mnist", "model.hidden=[64]", "optimizer=sgd", f"trainer.epochs={EPOCHS}"),
    *("data.batch_size=256", "data.val_fraction=0.1", "device=cpu", "trainer.threads=1", "log.tensorboard=false"),
)
SPACE = {  # the lowest value, the highest, and whether the scale is logarithmic
    "optimizer.lr": (1e-3, 1.0, True),
    "optimizer.momentum": (0.0, 0.99, False),
    "optimizer.weight_decay": (1e-6, 1e-2, True),
    "model.dropout": (0.0, 0.5, False),
}


def result(winner, runs):
    """Return the winner's best validation accuracy, its test accuracy at its end, and the steps of all runs."""
    last_row = json.loads(winner.metrics.read_text().splitlines()[-1])
    steps = sum(trial_curve.read(run).step for run in runs)
    return {"val": trial_curve.read(winner).score(), "test": last_row["test/accuracy"], "steps": steps}


def with_harness(fixed, root, keep):
    """Run the search. A second call with `keep` at 1 continues the paused trials, which is exact, to their ends."""
    space = [
        f"{key}=tag(log,interval({low},{high}))" if is_log else f"{key}=interval({low},{high})"
        for key, (low, high, is_log) in SPACE.items()
    ]
    options = [f"run.root={root}", "name=search", f"search.trials={TRIALS}", f"search.keep={keep}"]
    subprocess.run([sys.executable, "-m", "harness", "search", *fixed, *space, *options], check=True, stdout=sys.stderr)
    standings = halving.read(SearchFolder(root / "search"))
    return result(standings.winner.run, [standing.run for standing in standings.trials])


def with_optuna(fixed, root, seed):
    """Run as many trials under Optuna, whose pruner is told the validation accuracy after each epoch."""
    folders = [RunFolder(root / "optuna" / str(number)) for number in range(TRIALS)]

    def objective(trial):
        values = [f"{key}={trial.suggest_float(key, low, high, log=log)}" for key, (low, high, log) in SPACE.items()]
        config = Composer().config([*fixed, *values])
        folder = folders[trial.number]
        accuracies = []

        def report(training):
            if "val/accuracy" in training.run.notes.scores:
                accuracies.append(training.run.notes.scores["val/accuracy"])
                trial.report(accuracies[-1], len(accuracies))
                if len(accuracies) < EPOCHS and trial.should_prune():
                    training.run.pause()

        heartbeat = Heartbeat()
        try:
            with console.showing(logging.ERROR), single.claimed(folder, config, heartbeat):
                trainer.train(config, folder, heartbeat, Ranks(), report)
        except (Paused, NonFinite):
            raise optuna.TrialPruned from None
        return max(accuracies)

    study = optuna.create_study(
        study_name=f"seed-{seed}",  # Hyperband assigns its brackets by this name
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=optuna.pruners.HyperbandPruner(min_resource=1, max_resource=EPOCHS, reduction_factor=3),
    )
    study.optimize(objective, n_trials=TRIALS)
    return result(folders[study.best_trial.number], folders)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the folder with Fashion-MNIST's four files")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    results = {"search": [], "unpruned": [], f"Optuna {optuna.__version__}": []}
    for seed in arguments.seeds:
        fixed = [*RECIPE, f"data.root={arguments.data}", f"seed={seed}"]
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            methods = [(with_harness, "1/3"), (with_harness, "1"), (with_optuna, seed)]
            for (name, outcomes), (method, option) in zip(results.items(), methods, strict=True):
                outcomes.append(method(fixed, root, option))
                print(json.dumps({"seed": seed, "method": name, **outcomes[-1]}), flush=True)
    print("| Method | Validation accuracy | Test accuracy | Steps |\n| --- | --- | --- | --- |")
    for name, outcomes in results.items():
        val, test, steps = (statistics.fmean(outcome[key] for outcome in outcomes) for key in ("val", "test", "steps"))
        print(f"| {name} | {val:.2%} | {test:.2%} | {steps:,.0f} |")


if __name__ == "__main__":
    main()
