"""This module opens a search's folder: it makes a new plan, or checks the command against the saved one."""

import contextlib
import dataclasses
import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from harness.config.schema import Config
from harness.config.settings import compare_flat, flatten, settings_of, with_defaults
from harness.launch import process
from harness.launch.search import space
from harness.launch.search.request import Request
from harness.record import recipe
from harness.record.search import plan as plans
from harness.record.search.plan import SearchFolder, SearchPlan, Trial
from harness.runtime import console, locks
from harness.runtime.errors import InputError, Unreachable
from harness.runtime.hardware import devices
from harness.training import build

DEFAULT_TRIALS = 27
DEFAULT_KEEP = Fraction(1, 3)
DEFAULT_THREADS = 1  # not a share of the cores, since the bits would then follow the machine and search.jobs
_SCORING = ("every_steps", "monitor", "mode")  # the keys of `eval` that move no bit, and yet decide a ranking


@dataclass(frozen=True)
class OpenSearch:
    """This record holds a search whose folder is locked, with the config of each of its trials."""

    folder: SearchFolder
    plan: SearchPlan
    configs: list[Config]


@contextlib.contextmanager
def opened(request: Request, command: str) -> Iterator[OpenSearch]:
    """Lock the search's folder, and yield the search after its plan is saved. A refusal changes nothing."""
    shared = request.config_of(space.centre(request.space))  # it stands for what all the trials share
    seed = 0 if "seed" in request.space else shared.seed
    folder = SearchFolder(Path(shared.run.root).expanduser() / shared.name)
    with _locked(folder):
        saved = _saved_plan(folder, shared.run.mirror)
        if saved:
            _require_same_search(folder, saved, request, shared)
        count = _trial_count(folder, request, saved)
        trials = saved.trials if saved else []
        if len(trials) < count:
            trials = process.call(functools.partial(space.draw, request.space, seed, count, trials))
        plan = SearchPlan(
            space=_described(request.space),
            settings=_deciding_settings(shared),
            keep=str(request.options.keep or (saved.keep if saved else DEFAULT_KEEP)),
            threads=shared.trainer.threads or (saved.threads if saved else DEFAULT_THREADS),
            trials=trials,
            command=command,
        )
        configs = [_trial_config(request, folder, plan, trial, shared) for trial in trials]
        if not saved:
            _require_own_runs(folder, trials, configs)
            process.call(functools.partial(_require_validation, shared))
        if shared.run.mirror:
            was_mirrored = any(folder.run_of(trial).mirror_progress.exists() for trial in trials)
            _send_plan(shared.run.mirror, plan, was_mirrored)
        folder.write(plan)
        yield OpenSearch(folder, plan, configs)


@contextlib.contextmanager
def _locked(folder: SearchFolder) -> Iterator[None]:
    """Hold the search's lock. If the search is refused before it has a plan, leave no folder behind."""
    new_folders = [path for path in (folder.path, *folder.path.parents) if not path.exists()]
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
        lock = locks.acquire(folder.lock, timeout=2)  # a command that was just killed holds it for a moment
    except TimeoutError:
        watch = console.command("status", folder)
        raise InputError(f"A search is running in {folder}. Stop that one first, or watch it with: {watch}") from None
    except OSError as problem:
        raise InputError(f"Cannot write to {folder}: {problem}. Choose a writable run.root.") from None
    try:
        yield
    finally:
        lock.release()
        if not folder.is_search():
            with contextlib.suppress(OSError):
                folder.lock.unlink(missing_ok=True)
                for path in new_folders:
                    path.rmdir()


def _saved_plan(folder: SearchFolder, mirror: str | None) -> SearchPlan | None:
    """Return the plan in the folder or in the mirror, whichever has more trials.

    A plan binds only once one of its trials has started. Until then a mistake can be corrected under the same name.
    """
    local = folder.read() if folder.is_search() else None
    if local and not any(folder.run_of(trial).is_run() or folder.run_of(trial).in_use() for trial in local.trials):
        local = None
    if not mirror:
        return local
    if importlib.util.find_spec("obstore") is None:
        raise InputError('A mirror needs obstore. Install it with: pip install "resumable-harness[mirror]"')
    try:
        mirrored = process.call(functools.partial(_fetch_plan, mirror))
    except Unreachable as problem:
        if local is None:
            raise Unreachable(f"{problem} Nothing is started, since the search may be there. Try again.") from None
        return local
    if not (local and mirrored):
        return local or mirrored
    if _differences(mirrored, local.space, local.settings):
        raise InputError(f"{mirror} holds another search than {folder}. Change run.mirror.")
    return max(local, mirrored, key=lambda plan: len(plan.trials))


def _fetch_plan(url: str) -> SearchPlan | None:
    """Return the mirror's plan, if a trial is there too. Call it in a child: obstore hangs in forks of its user."""
    from harness.remote.store import Store

    store = Store(url)
    content = store.get(plans.NAME)
    folders = store.folders()
    if "records" in folders:
        raise InputError(f"{url} is the mirror of a single run. Give run.mirror a place of the search's own.")
    return plans.decode(content, f"{url}/{plans.NAME}") if content and folders else None


def _send_plan(url: str, plan: SearchPlan, was_mirrored: bool) -> None:
    """Copy the plan to the mirror. An outage stops no search, just as it stops no run."""
    try:
        process.call(functools.partial(_put_plan, url, plan, was_mirrored))
    except Unreachable as problem:
        console.warn(f"{problem} The mirror gets {plans.NAME} when this command is run again.")


def _put_plan(url: str, plan: SearchPlan, was_mirrored: bool) -> None:
    from harness.remote.store import Store

    store = Store(url)
    if was_mirrored and store.looks_unmounted():  # a file here would hide that from the trials too
        raise Unreachable(f"{url} is empty or missing, so its drive may not be mounted.")
    store.put(plans.NAME, plan.encode())


def _described(search_space: space.Space) -> dict[str, str]:
    return {key.lstrip("+"): str(dimension) for key, dimension in search_space.items()}


def _deciding_settings(config: Config) -> dict[str, Any]:
    """Return the settings that must stay as they are while a search is continued."""
    deciding = recipe.of(settings_of(config))
    deciding["eval"].update({key: getattr(config.eval, key) for key in _SCORING})
    return deciding


def _differences(saved: SearchPlan, described_space: dict[str, str], settings: dict[str, Any]) -> list[str]:
    """Return how a space differs from the saved one, or if it does not, how the deciding settings differ."""
    old, new = (flatten(with_defaults(side)) for side in (saved.settings, settings))  # a later release has more keys
    changes = compare_flat(saved.space, described_space) or compare_flat(old, new)
    return list(map(str, changes))


def _require_same_search(folder: SearchFolder, saved: SearchPlan, request: Request, shared: Config) -> None:
    """Refuse a command whose trials could not be ranked among those of the saved search."""
    changes = _differences(saved, _described(request.space), _deciding_settings(shared))
    if shared.trainer.threads not in (None, saved.threads):
        changes.append(f"trainer.threads {saved.threads} -> {shared.trainer.threads}")
    if changes:
        raise InputError(
            f"{folder} holds another search: {console.some(changes, 6)}. Give this one a name of its own, with name=.\n"
            f"To continue that one: {saved.command}"
        )


def _trial_count(folder: SearchFolder, request: Request, saved: SearchPlan | None) -> int:
    """Return how many trials the search is to have in all."""
    wanted = request.options.trials
    possible = space.size(request.space)
    if wanted is None:
        return len(saved.trials) if saved else int(min(DEFAULT_TRIALS, possible))
    if wanted > possible:
        raise InputError(f"The space has only {possible} different trials. Lower search.trials, or widen the space.")
    if saved and wanted < len(saved.trials):
        raise InputError(
            f"{folder} has {len(saved.trials)} trials, and search.trials is their total. Give at least that many."
        )
    return wanted


def _trial_config(request: Request, folder: SearchFolder, plan: SearchPlan, trial: Trial, shared: Config) -> Config:
    """Return the config that starts or continues a trial, in its own folder and its own place under the mirror."""
    try:
        config = request.config_of(trial)
    except InputError as problem:
        raise InputError(f"In {trial.name}, with {' '.join(trial.overrides)}: {problem}") from None
    flat = flatten(dataclasses.asdict(config))
    config.name = shared.name  # a searched experiment brings its own
    config.resume = "auto"
    config.trainer.threads = plan.threads
    config.run.dir = str(folder.run_of(trial).path)
    config.run.sweep = {key: flat.get(key, value) for key, value in trial.values.items()}
    config.run.mirror = f"{shared.run.mirror}/{trial.name}" if shared.run.mirror else None
    return config


def _require_own_runs(folder: SearchFolder, trials: list[Trial], configs: list[Config]) -> None:
    """Refuse runs that lie in the trials' places and are not those trials. They may have outlived search.json."""
    for trial, config in zip(trials, configs, strict=True):
        run = folder.run_of(trial)
        if not run.is_run():
            continue
        saved = with_defaults(recipe.settings_of(run))
        if changes := compare_flat(flatten(recipe.of(saved)), flatten(recipe.of(settings_of(config)))):
            raise InputError(
                f"{run} is not a trial of this search: {console.some(map(str, changes), 6)}. "
                "Give the search a name of its own, with name=."
            )


def _require_validation(config: Config) -> None:
    """Refuse data that has no validation split. Loading it here also downloads it once, before any trial starts."""
    if "val" not in build.parts(config, devices.CPU).data.named:
        raise InputError(
            "A search ranks its trials on validation data, and this data has none. The test split never chooses. "
            "Add data.val_fraction=0.1."
        )
