"""This module implements `fork=` and `init_from=`, which start a new run from a checkpoint that is not its own."""

import abc
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.checkpoint import manifest, optimizers, store
from harness.checkpoint.foreign import layouts
from harness.checkpoint.foreign.layouts import Foreign
from harness.checkpoint.notes import Notes
from harness.checkpoint.reader import CheckpointReader
from harness.checkpoint.state import State
from harness.config.schema import Config
from harness.config.settings import kind_of, settings_of
from harness.data.order import Batching, Position
from harness.record import recipe
from harness.record.folder import RunFolder
from harness.runtime import console, urls
from harness.runtime.errors import InputError
from harness.training.ema import FP32_ENTRY
from harness.training.inputs.description import Inherited
from harness.training.inputs.samplers import SAMPLER_ENTRY
from harness.training.saved import choose, fork_optimizer, match_parameters
from harness.training.saved.weights import load_shared_keys, load_weights


class Parent(abc.ABC):
    """A parent is the checkpoint that a new run starts from. It restores that run's objects as each is built."""

    step = 0  # at which the new run starts
    keeps_schedule = False  # whether the scheduler takes the parent's state, in place of being stepped up to `step`

    def __init__(self, config: Config, path: str | Path, notes: Notes | None) -> None:
        self._config = config
        self._path = path
        # How the parent read its data, if it is one of the trainer's checkpoints.
        self.inherited = Inherited.of(notes, config, is_binding=bool(config.fork)) if notes else None
        self._restored: list[str] = []
        self._lacked: list[str] = []
        self._unused: list[str] = []

    def position(self, batching: Batching) -> Position:
        """Return the place in the data at which the new run starts."""
        return batching.position(self.step, Position())

    def hand_down(self, state: State, name: str) -> None:
        """Restore the tracked object of that name if the parent has state for it, and note the outcome for `report`."""
        if name == FP32_ENTRY:  # it starts as a copy of the EMA, of which the parent may have more digits
            load_shared_keys(state.objects[name], self._most_precise_ema())
            return
        if name == SAMPLER_ENTRY:  # with other data or another sampler, starting afresh is no lack to report
            if self._has(name):
                self._restore(state, name)
            return
        if name == "ema" and not self._has(name):
            state.objects[name].load_state_dict(state.objects["model"].state_dict())
        if self._restore(state, name):
            self._restored.append(name)
        elif self._config.fork and state.kinds[name] != "scheduler" and name != "plateau":
            self._lacked.append(name)

    @abc.abstractmethod
    def _has(self, name: str) -> bool:
        """Return whether the parent has state for the object of that name."""

    @abc.abstractmethod
    def _most_precise_ema(self) -> dict[str, Any]:
        """Return the parent's averaged weights as they were before any rounding to the model's dtype, or nothing."""

    @abc.abstractmethod
    def _restore(self, state: State, name: str) -> bool:
        """Restore one object if the parent has state that suits it, and return whether it did."""

    def report(self, state: State) -> dict[str, Any]:
        """Print what was restored, lacking and unused, and return the record of that for the new run's checkpoints."""
        lines = [f"From {self._path}: restored {', '.join(self._restored)}."]
        if self._lacked:
            lines.append(f"Starting afresh, because it lacks them: {', '.join(self._lacked)}.")
        if unused := [name for name in self._unused if name not in self._restored]:
            lines.append(f"Not used: {console.some(unused)}.")
        if self.step and not self.keeps_schedule:
            lines.append(f"The learning rate follows this run's schedule from step {self.step}.")
        console.say(" ".join(lines))
        taken = {path: leaf for path, leaf in state.leaves().items() if path.partition("/")[0] in self._restored}
        return {"step": self.step, "restored": self._restored, "digest": manifest.digest(taken)}

    @staticmethod
    def _restore_optimizer(state: State, name: str, saved: CheckpointReader) -> None:
        """Restore an optimizer's state but keep its settings, which the config has inherited or overridden."""
        groups = state.objects[name].param_groups
        wanted = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        state.restore(name, saved)
        for group, settings in zip(state.objects[name].param_groups, wanted, strict=True):
            for key in group.keys() - settings.keys() - {"params"}:
                del group[key]
            group.update(settings)


class _Checkpoint(Parent):
    """This parent is one of the trainer's own checkpoints, from which a fork can take everything."""

    def __init__(self, config: Config, saved: CheckpointReader) -> None:
        self._saved = saved
        self._manifest = saved.manifest
        self.step = self._manifest.step
        is_local = saved.folder and not urls.is_url(config.fork) and config.fork_step is None
        super().__init__(
            config, str(saved.folder) if is_local else f"{config.fork} at step {self.step}", saved.manifest.notes
        )
        self._unused = [name for name in self._manifest.kinds if not name.startswith("_") and name != FP32_ENTRY]
        notes = self._manifest.notes
        if config.data["val_fraction"] and notes.seed != config.seed:
            console.warn("Another seed holds out other samples, and the parent has trained on some of them.")
        self._same_optimizer = fork_optimizer.family(notes.optimizer) == fork_optimizer.family(config.optimizer)
        # The other schedules are functions of the step, and need no state.
        self.keeps_schedule = (
            kind_of(config.scheduler) in ("plateau", "custom")
            and self._same_optimizer
            and notes.scheduler == config.scheduler
            and notes.optimizer.get("lr") == config.optimizer.get("lr")
        )
        self._changed_settings = [key for key, value in config.optimizer.items() if notes.optimizer.get(key) != value]

    def position(self, batching: Batching) -> Position:
        return batching.position(self.step, Position(self.step, self._manifest.epoch, self._manifest.offset))

    def _has(self, name: str) -> bool:
        if name == SAMPLER_ENTRY and not self._samples_alike():
            return False
        return name in self._manifest.kinds

    def _samples_alike(self) -> bool:
        """Return whether the fork has its parent's sampler and training data, and so can use that sampler's state."""
        changes = recipe.changes(self._manifest, settings_of(self._config))
        deciding = ("data.sampler", "data.train", "data.val_fraction", "data.fold", "data.path")
        return not any(change.key == "data" or change.key.startswith(deciding) for change in changes)

    def _most_precise_ema(self) -> dict[str, Any]:
        return self._saved.value(FP32_ENTRY) if self._has(FP32_ENTRY) else {}

    def _restore(self, state: State, name: str) -> bool:
        kind = state.kinds[name]
        if not self._has(name) or (kind == "optimizer" and not self._same_optimizer):
            return False
        if (kind == "scheduler" or name == "plateau") and not self.keeps_schedule:
            return False
        if kind == "optimizer":
            self._restore_optimizer(state, name, self._saved)
        elif kind == "scheduler":  # restoring it puts back all the optimizer's saved settings, also the overridden ones
            groups = state.objects[name].optimizer.param_groups
            changed = [{key: group[key] for key in self._changed_settings if key in group} for group in groups]
            state.restore(name, self._saved)
            optimizers.put_settings(state.objects[name].optimizer, changed)
        else:
            state.restore(name, self._saved)
        return True


class _File(Parent):
    """This parent is another program's checkpoint, or the weights alone of any checkpoint."""

    def __init__(self, config: Config, path: str, content: Foreign, notes: Notes | None) -> None:
        super().__init__(config, path, notes)
        self._content = content
        self._rename: Callable[[str], str] = str  # from the file's keys to the model's, once the model is loaded
        self._optimizers = dict(content.optimizers) if config.fork else {}  # those that are not taken yet
        if config.fork:
            self.step = content.step or 0
            self._unused = [*content.optimizers, *content.schedulers, *content.unused]
            self._unused += [name for name in ("ema", "scaler") if getattr(content, name)]
            if content.step is None:
                self._lacked.append("a step count")

    def _has(self, name: str) -> bool:
        return name == "ema" and bool(self._config.fork and self._content.ema)

    def _most_precise_ema(self) -> dict[str, Any]:
        if not self._config.fork or not self._content.ema:
            return {}
        # torch's AveragedModel has a count among its weights.
        return {key: value for key, value in self._content.ema.items() if key != "n_averaged"}

    def _restore(self, state: State, name: str) -> bool:
        if name == "model":
            self._rename = load_weights(state.objects[name], self._content.weights, self._config.init_skip)
            return True
        if not self._config.fork:
            return False
        if name == "ema" and self._content.ema:
            load_weights(state.objects[name], self._most_precise_ema(), [])
            return True
        if name == "scaler" and self._content.scaler:
            state.objects[name].load_state_dict(self._content.scaler)
            return True
        if name.startswith("scheduler"):
            return self._restore_scheduler(state.objects[name])
        return state.kinds[name] == "optimizer" and self._take_optimizer(state, name)

    def _take_optimizer(self, state: State, name: str) -> bool:
        """Restore an optimizer from the file's first one of the same family whose parameters fit it.

        Return False if the file has none of that family. If it has some and none fits, that is an error.
        """
        live = state.objects[name]
        family = fork_optimizer.family(self._config.optimizer)
        names = state.names_in(name)
        trained = set(names)
        parameters = {key: parameter for key, parameter in state.named_parameters() if key in trained}
        mismatches = {}
        for key, saved in self._optimizers.items():
            if not fork_optimizer.is_of(saved, family, live):
                continue
            try:
                match = match_parameters.match(saved, live, parameters, self._content.weights, self._tracked_name)
            except match_parameters.Mismatch as mismatch:
                mismatches[key] = mismatch
                continue
            by_name = {"state": match.state, "param_groups": optimizers.capture(live, names)["param_groups"]}
            self._restore_optimizer(state, name, CheckpointReader.of({name: by_name}, {name: "optimizer"}))
            fork_optimizer.pass_on_groups(self._config, saved["param_groups"], live)
            _say_how_matched(key, match)
            del self._optimizers[key]
            self._unused.remove(key)
            return True
        if mismatches:
            key, cause = next(iter(mismatches.items()))
            raise InputError(
                f"Cannot tell which parameters {key} in {self._path} belongs to: {cause}. "
                "To take the weights alone, use init_from= instead of fork=."
            )
        return False

    def _tracked_name(self, key_in_file: str) -> str:
        """Return the name by which the run knows one of the file's weights."""
        return f"model.{self._rename(key_in_file)}"

    def _restore_scheduler(self, live: Any) -> bool:
        """Give a plateau or custom scheduler the state of a saved one that has the same fields, if there is one."""
        if kind_of(self._config.scheduler) not in ("plateau", "custom"):
            return False  # the other schedules are functions of the step
        for key, saved in self._content.schedulers.items():
            if key in self._unused and _public_fields(saved) == _public_fields(live.state_dict()):
                live.load_state_dict(saved)
                for group, lr in zip(live.optimizer.param_groups, saved.get("_last_lr", ()), strict=False):
                    group["lr"] = lr
                self._unused.remove(key)
                self.keeps_schedule = True
                return True
        return False


def _public_fields(scheduler_state: dict[str, Any]) -> set[str]:
    """Return the keys of a scheduler's state that show its class, whichever version of PyTorch saved it."""
    return {key for key in scheduler_state if not key.startswith("_") and key != "verbose"}


def _say_how_matched(key: str, match: match_parameters.Match) -> None:
    """Tell the user if an optimizer's state was matched by position, and warn where shapes could not confirm it."""
    if not match.by_position or not match.state:
        return
    agreeing = "counts and shapes agree in order" if match.shapes_compared else "the counts agree"
    console.say(f"The file names no parameters for {key}, so its state was matched by position: {agreeing}.")
    if match.look_alikes:
        console.warn(
            f"Only their position tells these apart, since others have the same shape: "
            f"{console.some(match.look_alikes)}. If the program that saved {key} had its layers in another order, "
            "their state is swapped. In that case use init_from= instead of fork=."
        )


def open_parent(config: Config, folder: RunFolder) -> Parent | None:
    """Open the checkpoint that `fork` or `init_from` names, or return None if the config has neither."""
    path = config.fork or config.init_from
    if not path:
        return None
    if config.fork_step is not None:  # the launcher has found or recomputed that step
        path = str(store.path_of(RunFolder(folder.fork_source).checkpoints, config.fork_step))
    checkpoint = choose.checkpoint_at(path, in_part=config.strategy != "single")
    if checkpoint is None:
        return _File(config, path, layouts.read(Path(path).expanduser()), None)
    notes = checkpoint.manifest.notes
    if config.fork and notes.optimizer:  # only the trainer notes these settings
        return _Checkpoint(config, checkpoint)
    return _File(config, path, layouts.of_checkpoint(checkpoint, not config.fork), notes)
