"""This module sorts a `search` command's overrides into the search's own options, its space, and fixed settings."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from harness.config import compose, schema
from harness.config.compose import Composer
from harness.config.schema import Config
from harness.config.settings import class_of
from harness.config.validate import resolve, unknown_key, validate
from harness.launch import saved_runs
from harness.launch.search import space
from harness.launch.search.space import Space
from harness.record.search.plan import Trial
from harness.runtime.errors import InputError

MOST_TRIALS = 10_000
HIGHEST_KEEP = Fraction(9, 10)  # short of 1. Above this there would be hundreds of rungs
_OPTIONS = ("search.trials", "search.keep", "search.jobs")
_COMMON_TO_ALL_TRIALS = ("device", "trainer.threads", "code")


@dataclass(frozen=True)
class Options:
    """These are the `search.*` settings. None stands for one that the command leaves out."""

    trials: int | None
    keep: Fraction | None
    jobs: int | None


@dataclass(frozen=True)
class Request:
    """A request is a `search` command after it has been read."""

    composer: Composer
    options: Options
    space: Space
    fixed: list[str]  # the overrides that all trials get, without Hydra's own
    composed: DictConfig  # with the fixed overrides and Hydra's own
    _compositions: dict[tuple[str, ...], DictConfig] = field(default_factory=dict)

    @property
    def has_launcher(self) -> bool:
        """Return whether the command names one of Hydra's launcher plugins, such as submitit."""
        return not self.composed.hydra.launcher._target_.endswith(".BasicLauncher")

    @property
    def typed_keys(self) -> frozenset[str]:
        """Return the keys and groups that a trial's overrides set."""
        return frozenset(line.partition("=")[0].lstrip("+~") for line in [*self.fixed, *self.space])

    def config_of(self, trial: Trial) -> Config:
        """Return a trial's checked config, as `train` would compose it from the trial's overrides.

        Composing is slow, so trials that differ only in numbers share one composition. A number names no config file.
        """
        numbers = {key: value for key, value in trial.values.items() if type(value) in (int, float)}
        others = tuple(line for key, line in zip(trial.values, trial.overrides, strict=True) if key not in numbers)
        if others not in self._compositions:
            self._compositions[others] = self.composer.compose([*self.fixed, *trial.overrides])
        composed = copy.deepcopy(self._compositions[others])
        for key, value in numbers.items():
            OmegaConf.update(composed, key, value)
        config = validate(resolve(composed))
        _require_searchable(config)
        return config


def read(composer: Composer, overrides: Sequence[str]) -> Request:
    """Return the request that prepared overrides make, or raise `InputError` if they make no search."""
    if saved_runs.has_other_ranks():
        raise InputError("A search cannot run under torchrun. Start it alone, with search.jobs for several GPUs.")
    own = [line for line in overrides if line.lstrip("+").startswith("search.")]
    options = _options(own)
    parsed_overrides = compose.parse([line for line in overrides if line not in own])
    unswept = [parsed for parsed in parsed_overrides if not parsed.is_sweep_override()]
    composed = composer.compose([str(parsed.input_line) for parsed in unswept], RunMode.MULTIRUN)
    if not composed.hydra.sweeper._target_.endswith(".BasicSweeper"):
        raise InputError("A search draws its own trials. Drop hydra/sweeper=, or use that sweeper with train -m.")

    # As in `train -m`, a config file may give the space, and the command line has the last word.
    lines = {key: f"{key}={value}" for key, value in (composed.hydra.sweeper.params or {}).items()}
    typed = [str(parsed.input_line) for parsed in parsed_overrides if not parsed.is_hydra_override()]
    with composer.hydra() as hydra:
        parser = OverridesParser.create(hydra.config_loader)  # with it, glob(*) can list a group's options
        all_parsed = parser.parse_overrides([*compose.prepare_overrides(list(lines.values())), *typed])
        by_key = {parsed.key_or_group: parsed for parsed in all_parsed}
        swept = [parsed for parsed in by_key.values() if parsed.is_sweep_override()]
        swept += [parsed for parsed in parsed_overrides if parsed.is_hydra_override() and parsed.is_sweep_override()]
        _require_space(swept)
        search_space = space.of(swept)
    fixed = [str(parsed.input_line) for parsed in by_key.values() if not parsed.is_sweep_override()]
    request = Request(composer, options, search_space, fixed, composed)
    if request.has_launcher and options.jobs:
        raise InputError(
            "The launcher decides how many trials train at once. Drop search.jobs, and set "
            "hydra.launcher.array_parallelism for Slurm or hydra.launcher.n_jobs for joblib."
        )
    return request


def _options(lines: Sequence[str]) -> Options:
    """Read the `search.*` overrides."""
    given = {}
    for line in lines:
        key, _, text = line.lstrip("+").partition("=")
        if key not in _OPTIONS:
            raise InputError(unknown_key(key, _OPTIONS))
        given[key] = text
    return Options(_count(given, "search.trials"), _keep(given.get("search.keep")), _count(given, "search.jobs"))


def _count(given: dict[str, str], key: str) -> int | None:
    text = given.get(key)
    if text is None:
        return None
    if not (text.isascii() and text.isdigit() and len(text) < 10 and 1 <= int(text) <= MOST_TRIALS):
        raise InputError(f"{key} must be a whole number from 1 to {MOST_TRIALS:,}, not {text or 'empty'}.")
    return int(text)


def _keep(text: str | None) -> Fraction | None:
    if text is None:
        return None
    try:
        keep = Fraction(text if "/" in text else float(text)).limit_denominator(1000)
    except (ValueError, OverflowError, ZeroDivisionError):
        keep = Fraction(0)
    if not (0 < keep <= HIGHEST_KEEP or keep == 1):
        raise InputError(
            f"search.keep must be above 0 and at most {float(HIGHEST_KEEP)}, such as 1/3 or 0.5, "
            f"or 1 to prune nothing. It cannot be {text or 'empty'}."
        )
    return keep


def _require_space(swept: Sequence[Override]) -> None:
    """Refuse an empty space, and one with a key that all trials must share or that changes no score."""
    if not swept:
        raise InputError(
            "A search needs a setting to vary. Add one, such as 'optimizer.lr=tag(log,interval(1e-4,1e-1))' "
            "or 'data.batch_size=choice(64,128)'."
        )
    for parsed in swept:
        key = parsed.key_or_group
        if parsed.is_hydra_override() or key in _COMMON_TO_ALL_TRIALS or class_of(key) == schema.OPERATIONS:
            raise InputError(f"{key} is the same for all trials of a search. Give it one value.")


def _require_searchable(config: Config) -> None:
    """Refuse the settings that would take a trial's folder or its pauses out of the search's hands."""
    taken_over: dict[str, Any] = {
        "run.dir": config.run.dir,
        "resume": saved_runs.named_run(config.resume),
        "trainer.stop_at": config.trainer.stop_at,
        "trainer.max_time": config.trainer.max_time,
    }
    for key, value in taken_over.items():
        if value is not None:
            raise InputError(
                f"A search places, pauses and continues its trials by itself, in <run.root>/<name>. Drop {key}."
            )
    if not config.recovery.enabled:
        raise InputError("A search supervises each trial. Drop recovery.enabled=false, or debug one trial with train.")
