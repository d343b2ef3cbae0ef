"""This module holds every use of Lightning's private API. A test fails when the code that it relies on changes.

Lightning has no hook at which its state is whole: `on_train_batch_end` comes before the counters, the validation and
the plateau schedulers. Its own restart logic guesses at what was left undone, and loses some of it. So the host saves
only where an iteration of one of its two loops ends, and puts the counters back without telling it of a restart.
"""

import contextlib
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import torch

from harness.checkpoint.tree import Uncompared
from harness.integrations.replacing import muted, wrapped
from harness.record.comparison import is_measurement

# The arguments of `self.log` that Lightning keeps for each name, and that a checkpoint can hold as they are.
_LOG_OPTIONS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)
# What a ModelCheckpoint decides by, and its `state_dict` leaves out.
_CHECKPOINT_ATTRIBUTES = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")

Proceed = Callable[[], Any]


class LoopHooks(Protocol):
    """LoopHooks are called in place of parts of Lightning's loops. `proceed` runs the part itself."""

    def fit_loop(self, proceed: Proceed) -> None:
        """Run all of the training, from `on_train_start` to `on_train_end`."""

    def load_training_data(self, proceed: Proceed) -> None:
        """Ask the user's code for the training loader."""

    def load_validation_data(self, proceed: Proceed) -> None:
        """Ask the user's code for the validation loaders, unless they are there."""

    def start_training(self, proceed: Proceed) -> None:
        """Call the `on_train_start` hooks."""

    def start_epoch(self, proceed: Proceed) -> None:
        """Call the `on_train_epoch_start` hooks."""

    def start_batches(self, proceed: Proceed) -> None:
        """Make the iterator over the epoch's batches."""

    def validate(self, proceed: Proceed) -> Any:
        """Run a validation. `proceed` returns what it has logged, as a dict for each loader."""

    def end_batch(self, proceed: Proceed) -> None:
        """Do what follows `on_train_batch_end`: any validation that is due, and the plateau schedulers."""

    def end_epoch(self, proceed: Proceed) -> None:
        """Call the `on_train_epoch_end` hooks, step the plateau schedulers, and log the epoch's means."""


class Loops:
    """Loops gives access to the loops of one trainer: their boundaries, their counters and what they have logged."""

    def __init__(self, trainer: Any, package: str) -> None:
        """`package` is the name under which the trainer's Lightning was imported."""
        self._trainer = trainer
        self._fit = trainer.fit_loop
        self._epoch = self._fit.epoch_loop
        self._validation = self._epoch.val_loop
        self._connector = trainer._logger_connector
        self._result_module = importlib.import_module(f"{package}.trainer.connectors.logger_connector.result")
        self.epoch_values: dict[str, Any] = {}  # what the last epoch has sent to the loggers at its end

    # Boundaries

    @contextlib.contextmanager
    def hooked(self, hooks: LoopHooks) -> Iterator[None]:
        """Call the hooks from the loops, and keep Lightning from installing its signal handlers."""

        def around(hook: Callable[[Proceed], Any]) -> Callable[..., Any]:
            return lambda method, *arguments: hook(lambda: method(*arguments))

        def set_up_data(method: Proceed) -> None:
            if self._fit._combined_loader is None or self._fit._should_reload_train_dl:
                hooks.load_training_data(method)

        def start_batches(method: Callable[[Any], None], fetcher: Any) -> None:
            def proceed() -> None:
                fetcher.prefetch_batches = 0  # a batch that is fetched early would count as used
                iter(fetcher)  # for its first epoch, Lightning would use the iterator that it made while setting up
                method(fetcher)

            hooks.start_batches(proceed)

        def log_epoch(method: Proceed) -> None:
            self.epoch_values = dict(self._connector.metrics["log"])
            method()

        with (
            wrapped(self._fit, "run", around(hooks.fit_loop)),
            wrapped(self._fit, "setup_data", set_up_data),
            wrapped(self._fit, "on_run_start", around(hooks.start_training)),
            wrapped(self._fit, "on_advance_start", around(hooks.start_epoch)),
            wrapped(self._fit, "on_advance_end", around(hooks.end_epoch)),
            wrapped(self._epoch, "on_run_start", start_batches),
            wrapped(self._epoch, "on_advance_end", around(hooks.end_batch)),
            wrapped(self._validation, "setup_data", around(hooks.load_validation_data)),
            wrapped(self._validation, "run", around(hooks.validate)),
            wrapped(self._connector, "update_train_epoch_metrics", log_epoch),
            muted(self._trainer._signal_connector, "register_signal_handlers"),
        ):
            yield

    @property
    def epoch_has_no_more_batches(self) -> bool:
        """Return whether the batch that has just been trained on was the last of its epoch."""
        return self._epoch._num_ready_batches_reached()

    @property
    def training_is_over(self) -> bool:
        """Return whether Lightning will train on no further batch. Its own `done` prints a message each time."""
        trainer = self._trainer
        has_all_steps = 0 <= trainer.max_steps <= trainer.global_step
        has_all_epochs = 0 <= trainer.max_epochs <= trainer.current_epoch
        return has_all_steps or has_all_epochs or (trainer.should_stop and self._fit._can_stop_early)

    def mark_last_batch(self) -> None:
        """Say that the batch that is being fetched is the last. Without a length, Lightning would prefetch to know."""
        self._fit._data_fetcher.done = True

    def repeat_ending(self, in_epoch: bool) -> None:
        """Call the hooks around the batches of a run that has none left. Lightning would skip them all."""
        self._fit.setup_data()
        self._fit.reset()
        self._fit.on_run_start()
        if in_epoch:
            self._fit.on_advance_start()
            self._fit.advance()
            self._fit.on_advance_end()
        self._fit.on_run_end()

    def step_values(self) -> dict[str, Any]:
        """Return the latest value of each name that is logged with `on_step=True`."""
        return {
            entry.meta.name: entry._forward_cache
            for entry in self._epoch._results.values()
            if entry.meta.on_step and not entry.has_reset and isinstance(entry._forward_cache, torch.Tensor)
        }

    # State

    def state_dict(self) -> dict[str, Any]:
        """Return the loops' counters, and what has been logged: the latest values, and the sums behind the means."""
        connector = self._connector
        return {
            "progress": self._fit.state_dict(),
            "should_stop": bool(self._trainer.should_stop),
            "training_log": self._log_state(self._epoch._results),
            "validation_log": self._log_state(self._validation._results),
            "first_iteration": connector._first_loop_iter,
            "logging_hook": connector._current_fx,
            "callback_metrics": {name: _marked(name, value) for name, value in connector._callback_metrics.items()},
            # These depend on the loggers and on the progress bar, which may change from one attempt to the next.
            "logged_metrics": Uncompared(connector._logged_metrics),
            "progress_bar_metrics": Uncompared(connector._progress_bar_metrics),
            "validation_batches": Uncompared(dict(self._validation._seen_batches_per_dataloader)),
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Put the loops where they were, as if they had never been left."""
        self._fit.load_state_dict(saved["progress"])
        epoch = self._epoch
        for loop in (self._fit, epoch, self._validation, epoch.automatic_optimization, epoch.manual_optimization):
            loop.on_iteration_done()  # this clears the flags by which Lightning knows of a restart
        self._trainer.should_stop = saved["should_stop"]
        self._load_log(epoch._results, saved["training_log"])
        self._load_log(self._validation._results, saved["validation_log"])
        connector = self._connector
        connector._first_loop_iter = saved["first_iteration"]
        connector._current_fx = saved["logging_hook"]
        connector._callback_metrics = dict(saved["callback_metrics"])
        connector._logged_metrics = dict(saved["logged_metrics"])
        connector._progress_bar_metrics = dict(saved["progress_bar_metrics"])
        self._validation._seen_batches_per_dataloader.update(saved["validation_batches"])

    def _log_state(self, results: Any) -> dict[str, Any]:
        """Return the state of each name that has been logged. A torchmetrics object goes by its path."""
        paths = {id(module): path for path, module in self._trainer.lightning_module.named_modules()}
        state = {}
        for key, entry in results.items():
            meta = entry.meta
            values = {"latest": entry._forward_cache if meta.on_step and not entry.has_reset else None}
            if entry.is_tensor:
                values["sums"] = dict(entry.metric_state)
            elif id(entry.value) in paths:
                values["metric"] = paths[id(entry.value)]
            else:  # a metric outside the module is for its owner to save
                continue
            state[key] = {
                "options": {name: getattr(meta, name) for name in _LOG_OPTIONS},
                "reduction": meta.reduce_fx.__name__,
                "sync_dist": meta.sync.should,
                "rank_zero_only": meta.sync.rank_zero_only,
                "has_reset": entry.has_reset,
                "updates": entry._update_count,
                "values": _marked(meta.name, values),
            }
        return state

    def _load_log(self, results: Any, saved: Mapping[str, Any]) -> None:
        """Make the entries that `self.log` would have made, and fill them with their saved values."""
        classes = self._result_module
        results.clear()
        for key, state in saved.items():
            values = state["values"]
            meta = classes._Metadata(**state["options"], reduce_fx=state["reduction"])
            meta.sync = classes._Sync(self._trainer.strategy.reduce, state["sync_dist"], state["rank_zero_only"])
            entry = classes._ResultMetric(meta, is_tensor="sums" in values)
            if entry.is_tensor:
                for name, value in values["sums"].items():
                    setattr(entry, name, value)
            else:
                entry.value = self._trainer.lightning_module.get_submodule(values["metric"])
                entry.value._computed = None  # it may hold a result from before the restore
            entry._forward_cache = values["latest"]
            entry._update_count = state["updates"]
            entry.has_reset = state["has_reset"]
            results[key] = _adopting_options(entry)


def _adopting_options(entry: Any) -> Any:
    """Let a restored entry pass Lightning's check that `self.log` is always called with the same arguments.

    A checkpoint cannot hold a process group, nor tell Python's `max` from torch's. So the entry takes the arguments of
    the first call that it is compared with.
    """
    restored = entry.meta

    class Adopting(type(restored)):  # type: ignore[misc]
        def __eq__(self, given: object) -> bool:
            entry.meta = given
            return True

    restored.__class__ = Adopting
    return entry


def _marked(name: str, value: Any) -> Any:
    """Keep a logged time or speed out of comparisons, since no two runs share it."""
    return Uncompared(value) if is_measurement(name) else value


def checkpoint_attributes(callback: Any) -> dict[str, Any]:
    """Return what a ModelCheckpoint knows of its last save, beyond its `state_dict`."""
    return {name: getattr(callback, name) for name in _CHECKPOINT_ATTRIBUTES}


def starts_its_own_interpreters(strategy: Any) -> bool:
    """Return whether a DDP strategy runs the script again for each rank, rather than spawning or forking."""
    return strategy._start_method == "popen"


def validates_by_the_clock(trainer: Any) -> bool:
    """Return whether `val_check_interval` is a duration."""
    return trainer._val_check_time_interval is not None
