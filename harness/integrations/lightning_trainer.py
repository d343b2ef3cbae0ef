"""This module hosts a run inside Lightning's `Trainer.fit`, under either of Lightning's import names.

A step is one training batch, along with the validation and the end of the epoch that may follow it.
"""

import contextlib
import functools
import importlib
import inspect
import math
import os
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader

from harness.integrations import lightning_rows, lightning_state, lightning_support
from harness.integrations.attached_run import AttachedRun
from harness.integrations.lightning_files import CheckpointFiles
from harness.integrations.lightning_loader import TrainingLoader
from harness.integrations.lightning_private import Loops, Proceed
from harness.integrations.lightning_state import TrainerState
from harness.integrations.replacing import muted, replaced, wrapped
from harness.record.ending import Paused
from harness.run.stop import Stop, obey
from harness.runtime import console, seeding, signals
from harness.runtime.errors import InputError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import SLOW
from harness.script.opening import Plan


def default_seed(trainer: Any) -> int:
    """Return the seed that was given to `seed_everything`, or 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0))


def attach(trainer: Any, plan: Plan) -> None:
    """Make each call of the trainer's `fit` start or continue the planned run."""
    lightning = _package_of(trainer)
    lightning_support.check_trainer(trainer, lightning)
    plain_fit = trainer.fit

    @functools.wraps(plain_fit)
    def fit(*arguments: Any, **options: Any) -> Any:
        given = inspect.signature(plain_fit).bind(*arguments, **options).arguments
        lightning_support.check_no_checkpoint(given.get("ckpt_path") or options.get("ckpt_path"))
        with _Fit(trainer, lightning, plan).hooked():
            return plain_fit(*arguments, **options)

    trainer.fit = fit


def _package_of(trainer: Any) -> ModuleType:
    """Return `lightning.pytorch` or `pytorch_lightning`. The two have the same code, in distinct classes."""
    is_standalone = any(cls.__module__.startswith("pytorch_lightning.") for cls in type(trainer).__mro__)
    return importlib.import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")


class _Fit:
    """A _Fit follows one call of `Trainer.fit`. Its methods are in the order in which Lightning reaches them.

    A resume restores the state twice. The first time lets the hooks that start the training and the epoch see where
    the run stands. The second time undoes whatever those hooks have now done once too often.
    """

    def __init__(self, trainer: Any, lightning: ModuleType, plan: Plan) -> None:
        self._trainer = trainer
        self._lightning = lightning
        self._loops = Loops(trainer, lightning.__name__)
        self._run = AttachedRun(plan, lambda: lightning_rows.loose_values(trainer))
        self._open_run = contextlib.ExitStack()
        self._loader: TrainingLoader | None = None
        self._row: dict[str, Any] = {}  # of the step in progress
        self._is_muted = False

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Follow the trainer inside the with-block, and leave it as it was."""
        trainer = self._trainer
        callback = self._callback()
        trainer.callbacks.insert(0, callback)
        try:
            with wrapped(trainer.strategy, "setup_environment", self._open), self._loops.hooked(self), self._open_run:
                yield
        except (signals.Stopped, Paused):
            is_started_by_lightning = trainer.local_rank > 0 and "TORCHELASTIC_RUN_ID" not in os.environ
            if is_started_by_lightning and _environment_is(trainer, "LightningEnvironment"):
                # Rank 0 reports the stop. If this rank seemed to fail, Lightning would kill rank 0 while it winds up.
                raise SystemExit(0) from None
            raise
        finally:
            trainer.callbacks.remove(callback)

    def _callback(self) -> Any:
        """Return a callback of the trainer's own Lightning, for the moments that have a public hook."""
        fit = self

        class Harness(self._lightning.Callback):  # type: ignore[name-defined]
            def on_fit_start(self, trainer: Any, module: Any) -> None:
                fit._restore_module()

            def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *batch: Any) -> None:
                fit._row.update(lightning_rows.of_output(trainer, outputs))

            def on_validation_start(self, trainer: Any, module: Any) -> None:
                # Making the loader's iterator has drawn a number, unless its workers were there from an earlier time.
                fit._seed("validation", fit._run.core.step)

        return Harness()

    def _seed(self, label: str, position: int) -> None:
        options = self._run.core.options
        seeders = devices.seeders([self._trainer.strategy.root_device])
        seeding.Seeder(options.seed, label, options.ranks.rank, devices=seeders).reseed(position)

    # Setting up

    def _open(self, set_up_environment: Proceed) -> None:
        """Open the run as soon as the ranks have met, and so before any `setup` hook draws a random number."""
        trainer = self._trainer
        lightning_support.check_trainer(trainer, self._lightning)  # the module may have brought callbacks
        lightning_support.check_module(trainer.lightning_module)
        lightning_support.check_no_checkpoint(trainer.ckpt_path if trainer.global_step == 0 else None)
        set_up_environment()
        core = self._open_run.enter_context(self._run).core
        if trainer.global_step and not core.resumed:
            raise InputError("This Trainer has trained before, and the run is new. Make a new Trainer for it.")
        if _environment_is(trainer, "SLURMEnvironment"):
            _warn_of_requeue(trainer.strategy.cluster_environment)
        savers = [each for each in trainer.callbacks if isinstance(each, self._lightning.callbacks.ModelCheckpoint)]
        self._files = CheckpointFiles(trainer, savers, core)
        self._open_run.enter_context(self._files.watched())
        if core.resumed:  # as at Lightning's own resume
            self._open_run.enter_context(replaced(trainer, "num_sanity_val_steps", 0))

    def _restore_module(self) -> None:
        """Restore the module and the callbacks, before their `on_fit_start`. Fine-tuning regroups parameters there."""
        trainer = self._trainer
        if not trainer.global_step:  # under Slurm, Lightning finds a checkpoint by itself
            lightning_support.check_no_checkpoint(trainer.ckpt_path)
        self._state = TrainerState(trainer, self._lightning, self._loops, self._files)
        self._run.track(model=trainer.lightning_module, **{lightning_state.NAME: self._state})

    def fit_loop(self, proceed: Proceed) -> None:
        """Restore the optimizers, train, and close the run before Lightning moves the module off its device."""
        with self._open_run:
            self._run.track(**_optimization_of(self._trainer))
            core = self._run.core
            if core.resumed and self._loops.training_is_over:
                self._loops.repeat_ending(in_epoch=core.cursor.offset > 0)
            else:
                proceed()
            if not core.begun:
                raise InputError("Trainer.fit has no batch to train on. Check the loader and the Trainer's limits.")
            self._run.finish()

    def load_training_data(self, proceed: Proceed) -> None:
        """Put the run's loader in place of the one that Lightning has prepared, with its DistributedSampler."""
        trainer = self._trainer
        self._loader = None

        def position(process: Callable[[Any], Any], loader: DataLoader) -> TrainingLoader:
            loader = process(loader)
            lightning_support.check_training_loader(loader, is_first=self._loader is None)
            self._loader = TrainingLoader(self._run.positioned(loader), self._run.core.cursor, self._loops)
            self._loader.fit_limits_to_drill(trainer)
            return self._loader

        with wrapped(trainer.strategy, "process_dataloader", position), self._seeded_for_loading("training data"):
            proceed()
        if self._loader is not None:
            self._loader.is_set_up = True

    def load_validation_data(self, proceed: Proceed) -> None:
        """Load the validation data with the same random numbers, whenever an attempt first needs it."""
        with self._seeded_for_loading("validation data"):
            proceed()

    @contextlib.contextmanager
    def _seeded_for_loading(self, label: str) -> Iterator[None]:
        trainer = self._trainer
        epoch = trainer.current_epoch if trainer.reload_dataloaders_every_n_epochs else 0
        with seeding.preserved():
            seeding.Seeder(self._run.core.options.seed, label).reseed(epoch)  # every rank must get the same data
            yield

    # Training

    def start_training(self, proceed: Proceed) -> None:
        """Begin the attempt after the `on_train_start` hooks, unless it is to go on in the middle of an epoch."""
        self._seed("train start", 0)
        proceed()
        if not self._run.core.cursor.offset:
            self._begin()

    def start_epoch(self, proceed: Proceed) -> None:
        """Seed the `on_train_epoch_start` hooks by the epoch, since a resume inside the epoch calls them again."""
        self._seed("epoch", self._run.core.cursor.epoch)
        proceed()

    def start_batches(self, proceed: Proceed) -> None:
        """Point Lightning at the batches that are left in the epoch, and seed the first of their steps."""
        core = self._run.core
        if not core.begun:
            self._begin()
        assert self._loader is not None
        with self._loader.from_position():
            proceed()
        if not core.finished:
            core.seed_next_step()

    def _begin(self) -> None:
        core = self._run.core
        core.state.restore_all(core.state.objects)
        is_over = self._loops.training_is_over
        stop = self._run.begin()
        self._state.restore_own_buffers()
        core.expect(core.step if is_over else _expected_steps(self._trainer, core.step))
        self._after_boundary(stop, is_over)

    def validate(self, proceed: Proceed) -> Any:
        """Add a validation's metrics to the row of the step that it follows."""
        if self._trainer.sanity_checking:
            return proceed()
        self._run.core.options.heartbeat.patience = SLOW
        results = proceed()
        self._row.update(lightning_rows.of_validation(results))
        return results

    def end_batch(self, proceed: Proceed) -> None:
        """End the step, unless its batch is the epoch's last. Then the hooks at the epoch's end belong to it too."""
        self._row.update(lightning_rows.of_step(self._loops.step_values()))
        proceed()
        if not (self._loops.epoch_has_no_more_batches or self._run.core.cursor.ends_epoch):
            self._end_step()

    def end_epoch(self, proceed: Proceed) -> None:
        """End the epoch's last step. If the run has ended inside the epoch, only add the means to its last row."""
        core = self._run.core
        core.options.heartbeat.patience = SLOW
        proceed()
        means = lightning_rows.of_epoch(self._loops.epoch_values)
        if core.finished:
            core.amend(means)
            return
        if not core.cursor.used:
            raise InputError(
                f"Epoch {core.cursor.epoch} has no batch left to train on. "
                "The training data and limit_train_batches must be the same throughout a run."
            )
        self._row.update(means)
        core.cursor.ends_epoch = True
        self._end_step()

    def _end_step(self) -> None:
        row = self._row
        self._row = {}
        is_last = self._loops.training_is_over
        self._run.core.options.heartbeat.patience = 0
        # Lightning clears the gradients before it needs them again. The user's own optimization might not.
        is_manual = not self._trainer.lightning_module.automatic_optimization
        self._after_boundary(self._run.end_step(row, last=is_last, all_gradients=is_manual), is_last)

    def _after_boundary(self, stop: Stop | None, is_last: bool) -> None:
        """Leave the loop at a stop, or finish the run before the hooks at the end can change the model."""
        obey(stop)
        if is_last:
            self._run.finish()
        elif self._run.core.overlapping and not self._is_muted:
            self._mute_overlap()

    def _mute_overlap(self) -> None:
        """Keep the steps past a stop, which will be undone, from leaving a trace in Lightning's files or loggers."""
        self._is_muted = True
        self._open_run.enter_context(self._files.paused())
        for logger in self._trainer.loggers:
            self._open_run.enter_context(muted(logger, "log_metrics"))


def _optimization_of(trainer: Any) -> dict[str, Any]:
    """Return the trainer's optimizers, schedulers and gradient scaler, by the names under which they are tracked."""
    # If configure_optimizers returns nothing, Lightning makes a stand-in without parameters.
    optimizers = [each for each in trainer.optimizers if any(group["params"] for group in each.param_groups)]
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    objects = {**_numbered("optimizer", optimizers), **_numbered("scheduler", schedulers)}
    if trainer.scaler is not None:
        objects["scaler"] = trainer.scaler
    return objects


def _numbered(name: str, objects: list[Any]) -> Mapping[str, Any]:
    return {f"{name}_{index}" if index else name: value for index, value in enumerate(objects)}


def _expected_steps(trainer: Any, step: int) -> int | None:
    """Return the number of batches in the whole run, if the Trainer's limits tell. It is only for showing progress."""
    batches = trainer.num_training_batches
    limits = []
    if trainer.max_epochs >= 0:
        limits.append(trainer.max_epochs * batches)
    if trainer.max_steps >= 0 and trainer.lightning_module.automatic_optimization:
        accumulated = trainer.accumulate_grad_batches
        if math.isinf(batches):
            limits.append(trainer.max_steps * accumulated)
        else:
            epochs, updates = divmod(trainer.max_steps, math.ceil(batches / accumulated))
            limits.append(epochs * batches + updates * accumulated)
    total = min(limits, default=math.inf)
    return int(total) if step < total < math.inf else None


def _environment_is(trainer: Any, name: str) -> bool:
    environment = getattr(trainer.strategy, "cluster_environment", None)
    return any(cls.__name__ == name for cls in type(environment).__mro__)


def _warn_of_requeue(environment: Any) -> None:
    if environment.auto_requeue:
        console.warn(
            "Lightning's auto_requeue is off while a run is attached. At Slurm's signal the run saves and exits, so "
            "requeue it from the batch script. SLURMEnvironment(auto_requeue=False) turns this warning off."
        )
