"""This module picks the best run of a search or a sweep, for `--best`."""

from collections.abc import Sequence

from harness.record import status
from harness.record.folder import RunFolder
from harness.record.search import halving
from harness.record.search.plan import SearchFolder
from harness.runtime import console
from harness.runtime.errors import InputError


def of_search(folder: SearchFolder) -> RunFolder:
    """Return the run of a search's winner. If there is none, warn, and return the best trial so far."""
    standings = halving.read(folder)
    best = standings.best
    if best is None:
        raise InputError(f"No trial of {folder} has a score yet. To continue the search: {standings.plan.command}")
    if standings.winner is None:
        console.warn(f"The search in {folder} has no winner yet. {best.trial.name} is the best so far.")
    return best.run


def among(runs: Sequence[RunFolder], place: object) -> RunFolder:
    """Return the run with the best validation metric. As in a sweep's table, runs that failed come last.

    `place` names the folder or the URL that holds the runs.
    """
    statuses = [(run, status.of(run)) for run in runs]
    validated = [(run, run_status) for run, run_status in statuses if run_status["best"]]
    if not validated:
        raise InputError(f"No run in {place} has a validation metric, so none is the best. Name one, without --best.")
    metrics = sorted({"{monitor} ({mode})".format(**run_status["best"]) for _, run_status in validated})
    if len(metrics) > 1:
        raise InputError(
            f"The runs in {place} cannot be ranked, since they monitor different metrics: {console.some(metrics)}. "
            "Name one run, or the folder of one sweep."
        )
    if len(validated) < len(runs):
        console.warn(f"Passing over {console.count(len(runs) - len(validated), 'run')} without a validation metric.")
    run, run_status = min(validated, key=lambda pair: (pair[1]["state"] == "failed", status.rank(pair[1])))
    if run_status["state"] != "finished":
        console.warn(f"The best run, {run}, is not finished. Its state is: {run_status['state']}.")
    return run
