"""This module is the host for the Trainer of transformers: it makes `trainer.train()` start or continue a run.

A step is one update of the optimizer. It ends only after the log, the evaluation and the save that follow the update,
and after the end of the epoch if it is the last one in it. So a checkpoint leaves none of those to be made up for.
"""

import contextlib
import functools
import numbers
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer  # type: ignore[import-untyped]

from harness.integrations import transformers_best, transformers_private, transformers_settings, transformers_state
from harness.integrations.attached_run import AttachedRun
from harness.integrations.replacing import replaced, wrapped
from harness.integrations.transformers_data import TrainLoader
from harness.record import comparison
from harness.run.stop import obey
from harness.runtime import console, seeding
from harness.runtime.errors import InputError
from harness.script import logged_values, opening

Method = Callable[..., Any]

_IN_EVERY_ROW = ("loss", "learning_rate", "epoch")  # the trainer logs these too, but not at each step
_FINAL_SPEEDS = ("train_samples_per_second", "train_steps_per_second")
_REPORTING_MODULES = ("transformers.integrations", "transformers.utils.notebook")
_PRINTERS = (transformers.ProgressCallback, transformers.PrinterCallback)


def default_seed(trainer: Any) -> int:
    """Return the seed in the trainer's arguments."""
    return trainer.args.seed


def attach(trainer: Any, plan: opening.Plan) -> None:
    """Replace the trainer's `train` with one that trains inside the planned run."""
    transformers_settings.require_supported(trainer)
    plain_train = trainer.train

    @functools.wraps(plain_train)
    def train(resume_from_checkpoint: Any = None, trial: Any = None, *arguments: Any, **options: Any) -> Any:
        if resume_from_checkpoint:
            raise InputError(
                "An attached Trainer continues its run by itself, so remove resume_from_checkpoint. To start a new run "
                "from a checkpoint's weights, load the model from it."
            )
        if trial is not None:
            raise InputError("harness.attach does not support hyperparameter_search. Attach one Trainer to each trial.")
        transformers_settings.require_supported(trainer)  # the arguments may have been changed since
        full_plan = transformers_settings.with_arguments(plan, trainer.args)
        if arguments:
            arguments = (None, None, *arguments)
        watched = functools.partial(transformers_state.untracked_values, trainer)
        with AttachedRun(full_plan, watched) as run, Training(trainer, run).hooked():
            return plain_train(*arguments, **options)

    trainer.train = train


class Training:
    """A Training follows one call of `trainer.train`, and tells the run where its steps and epochs end."""

    def __init__(self, trainer: Any, run: AttachedRun) -> None:
        self._trainer = trainer
        self._run = run
        self._core = run.core
        self._loss: torch.Tensor | None = None  # the sum over the micro-batches of the step in progress
        self._logged: dict[str, Any] = {}  # what the trainer has logged since the last step ended
        self._batches = 0  # how many the step in progress has trained on
        self._undo = contextlib.ExitStack()
        self._until_begun = self._undo.enter_context(contextlib.ExitStack())

    @contextlib.contextmanager
    def hooked(self) -> Iterator[None]:
        """Wrap the methods of the trainer and of its callback handler, and put them back afterwards.

        The handler is wrapped, rather than given a callback, in order to act both before and after all callbacks.
        """
        trainer = self._trainer
        of_trainer: dict[str, Method] = {
            "get_train_dataloader": self._get_train_dataloader,
            "get_resumed_dataloader": lambda original, loader, skipped: loader,  # it is at its position already
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            **transformers_private.hooks(self),
        }
        of_handler: dict[str, Method] = {
            "on_train_begin": self._on_train_begin,
            "on_epoch_begin": self._on_epoch_begin,
            "on_log": self._on_log,
            "on_prediction_step": self._on_prediction_step,
        }
        with self._undo:
            for owner, wrappers in ((trainer, of_trainer), (trainer.callback_handler, of_handler)):
                for name, wrapper in wrappers.items():
                    self._undo.enter_context(wrapped(owner, name, wrapper))
            self._undo.callback(setattr, trainer, "is_in_train", False)  # a stop leaves by an exception
            yield
        if not self._core.finished:
            raise InputError(
                f"harness.attach does not support {type(trainer).__name__}, whose train does not run the loop of "
                "transformers. Nothing was saved. Use harness.Run in its loop."
            )

    # Starting

    def _get_train_dataloader(self, original: Method) -> Any:
        if self._core.begun:  # a callback wants a loader of its own, which must not move the run's position
            return original()
        with seeding.preserved():
            torch.manual_seed(self._core.options.seed)  # accelerate's sampler takes this seed, as in a plain run
            prepared = original()
        return TrainLoader(prepared, self._run, self._trainer.accelerator)

    def find_start(self) -> tuple[int, int]:
        """Restore the trainer's progress. Return the epoch to begin with, and how many of its batches are used."""
        state = self._trainer.state
        progress = self._progress = transformers_state.Progress(self._trainer)
        self._run.track(trainer=progress)
        self._first_step = state.global_step
        if progress.stopped_early:
            console.say(f"A callback has ended this run at step {state.global_step}, so nothing is left to train.")
        elif progress.max_steps != state.max_steps:
            console.warn(
                f"The run's length was {progress.max_steps} steps, and is now {state.max_steps}. A schedule that "
                "depends on the length will not be that of a run which was this long from the start."
            )
        if progress.stopped_early or state.global_step >= state.max_steps:
            return state.num_train_epochs, 0
        return self._core.cursor.epoch, progress.batches_in_epoch

    def _on_train_begin(self, original: Method, args: Any, *arguments: Any, **options: Any) -> Any:
        """Let the callbacks set themselves and the model up, and then restore everything over that."""
        control = original(args, *arguments, **options)
        trainer = self._trainer
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        scaler = trainer.accelerator.scaler
        self._run.track(
            model=trainer.model,
            optimizer=optimizer,
            scheduler=trainer.lr_scheduler,
            callbacks=transformers_state.Callbacks(trainer.callback_handler.callbacks),
            **({} if scaler is None else {"scaler": scaler}),
        )
        self._core.state.restore_all(["trainer"])  # the trainer has set its running sums to zero since `find_start`
        if self._core.resumed and args.eval_on_start:  # that evaluation is in the checkpoint
            self._until_begun.enter_context(replaced(args, "eval_on_start", False))
        return control

    def _on_epoch_begin(self, original: Method, *arguments: Any, **options: Any) -> Any:
        if not self._progress.batches_in_epoch:  # a checkpoint between epochs is from before this event
            self._begin()
        return original(*arguments, **options)

    def before_epoch(self) -> None:
        """Begin a run that resumes in mid-epoch, once the callbacks have seen that epoch begin."""
        if self._core.begun:
            return
        plain = transformers.TrainerCallback.on_epoch_begin
        callbacks = self._trainer.callback_handler.callbacks
        if any(getattr(type(callback), "on_epoch_begin", None) is not plain for callback in callbacks):
            self._core.state.restore_all(self._core.state.objects)  # what they did is in the checkpoint already
        self._begin()

    def _begin(self) -> None:
        if self._core.begun:
            return
        trainer = self._trainer
        self._until_begun.close()
        self._logged = {}  # an evaluation before the first step has no row
        self._core.options.numerics.recorded.update(transformers_settings.numerics(trainer))
        obey(self._run.begin(trainer.state.max_steps))
        self._progress.max_steps = trainer.state.max_steps
        self._mute_if_overlapping()

    # Stepping

    def _get_batch_samples(self, original: Method, *arguments: Any, **options: Any) -> Any:
        """End the step before, whose evaluation is over by now, and then draw the next one's batches."""
        if self._has_updated and not self._core.cursor.ends_epoch:
            self._progress.batches_in_epoch += self._batches
            self._end_step()
        return original(*arguments, **options)

    @property
    def _has_updated(self) -> bool:
        """Return whether the trainer has made an update that the run has not counted yet."""
        return self._trainer.state.global_step > self._core.step

    def _training_step(self, original: Method, *arguments: Any, **options: Any) -> torch.Tensor:
        loss = original(*arguments, **options)
        self._loss = loss if self._loss is None else self._loss + loss
        self._batches += 1
        return loss

    def _on_log(self, original: Method, args: Any, state: Any, control: Any, logs: Any, **options: Any) -> Any:
        if self._core.finished:
            self._correct_final_speeds(logs)
        else:
            self._logged.update(_row_of(logs))
        return original(args, state, control, logs, **options)

    def _on_prediction_step(self, original: Method, *arguments: Any, **options: Any) -> Any:
        self._core.options.heartbeat.beats += 1  # a long evaluation is no hang
        return original(*arguments, **options)

    def after_epoch(self, epoch: int) -> None:
        """End the epoch's last step, which may be the last one of the run."""
        state = self._trainer.state
        cursor = self._core.cursor
        progress = self._progress
        is_stopping = self._trainer.control.should_training_stop
        if not self._has_updated:  # the epoch was empty, or a callback broke it off between two micro-batches
            cursor.start_next_epoch()
            progress.batches_in_epoch = 0
            return
        progress.stopped_early = is_stopping and state.global_step < state.max_steps
        cursor.ends_epoch = cursor.ends_epoch or not is_stopping
        progress.batches_in_epoch = 0 if cursor.ends_epoch else progress.batches_in_epoch + self._batches
        self._end_step(last=is_stopping or epoch + 1 >= state.num_train_epochs)

    def _end_step(self, last: bool = False) -> None:
        row = {**self._logged, **logged_values.by_key({"loss": self._loss}, in_step=True)}
        self._logged = {}
        self._loss = None
        self._batches = 0
        obey(self._run.end_step(row, last=last))
        self._mute_if_overlapping()

    def _mute_if_overlapping(self) -> None:
        """Keep the steps past a stop from the library's loggers, which get them when the resume repeats them."""
        if self._core.overlapping:
            handler = self._trainer.callback_handler
            acting = [callback for callback in handler.callbacks if not _only_reports(callback)]
            self._undo.enter_context(replaced(handler, "callbacks", acting))

    # Ending

    def after_loop(self) -> None:
        """Finish the run, before the trainer puts its best model in place of the last one."""
        self._begin()  # a run that was finished already has had no epoch to begin in
        self._run.finish()
        transformers_best.forget_lost_folder(self._trainer)

    def load_best_model(self, from_output_dir: Callable[[], None]) -> None:
        """Load the model of the trainer's best checkpoint."""
        transformers_best.load_best_model(self._trainer, self._core, from_output_dir)

    def _correct_final_speeds(self, logs: dict[str, Any]) -> None:
        """Count only this attempt's steps in the final speeds, since the trainer divides by this attempt's time."""
        state = self._trainer.state
        for name in _FINAL_SPEEDS:
            if name in logs and self._first_step:
                logs[name] = round(logs[name] * (1 - self._first_step / state.global_step), 3)
                state.log_history[-1][name] = logs[name]


def _row_of(logs: Mapping[str, Any]) -> dict[str, float]:
    """Return the numbers that the trainer logs under the keys of a row, such as val/loss for eval_loss."""
    row = {}
    for name, value in logs.items():
        if name in _IN_EVERY_ROW or comparison.is_measurement(name) or not isinstance(value, numbers.Real):
            continue
        prefix, _, metric = name.partition("_")
        split = {"eval": "val", "test": "test"}.get(prefix)
        row[f"{split}/{metric}" if split else f"train/{name}"] = float(value)
    return row


def _only_reports(callback: Any) -> bool:
    """Return whether a callback is one of the library's own loggers or progress displays."""
    return type(callback) in _PRINTERS or type(callback).__module__.startswith(_REPORTING_MODULES)
