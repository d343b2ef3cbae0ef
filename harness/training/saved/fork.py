"""`fork=` and `init_from=`: a new run's state, from a checkpoint that is not its own."""

import abc
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from harness.checkpoint import manifest, optimizers, store
from harness.checkpoint.foreign.layouts import Foreign
from harness.checkpoint.reader import CheckpointReader
from harness.checkpoint.state import State
from harness.config.schema import Config
from harness.config.settings import kind_of
from harness.data.order import Batching, Position
from harness.record.folder import RunFolder
from harness.runtime import console, urls
from harness.runtime.errors import InputError
from harness.training.saved import fork_optimizer
from harness.training.saved.weights import load_weights


class Parent(abc.ABC):
    """Hands its state down to the objects of a new run, one by one as they are built."""

    step = 0
    keeps_schedule = False

    def __init__(self, config: Config, path: str | Path) -> None:
        self._config, self._path = config, path
        self._restored: list[str] = []
        self._lacked: list[str] = []
        self._unused: list[str] = []

    def position(self, batching: Batching) -> Position:
        return batching.position(self.step, Position())

    def hand_down(self, state: State, name: str) -> None:
        if name == "ema" and not self._has(name):
            state.objects[name].load_state_dict(state.objects["model"].state_dict())
        if self._restore(state, name):
            self._restored.append(name)
        elif self._config.fork and state.kinds[name] != "scheduler" and name != "plateau":
            self._lacked.append(name)

    def _has(self, name: str) -> bool:
        return False

    @abc.abstractmethod
    def _restore(self, state: State, name: str) -> bool:
        """Restore one object, if there is something for it."""

    def report(self, state: State) -> dict[str, Any]:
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
        """The state is the parent's. The settings are the config's, which has inherited the parent's."""
        groups = state.objects[name].param_groups
        wanted = [{key: value for key, value in group.items() if key != "params"} for group in groups]
        state.restore(name, saved)
        for group, settings in zip(state.objects[name].param_groups, wanted, strict=True):
            for key in group.keys() - settings.keys() - {"params"}:
                del group[key]
            group.update(settings)


class _Checkpoint(Parent):
    """A fork of the trainer's own checkpoint."""

    def __init__(self, config: Config, saved: CheckpointReader) -> None:
        local = not urls.is_url(config.fork) and config.fork_step is None
        super().__init__(
            config, saved.folder if saved.folder and local else f"{config.fork} at step {saved.manifest.step}"
        )
        self._found, self._saved = (found := saved.manifest), saved
        self.step, self._unused = found.step, [name for name in found.kinds if name[0] != "_"]
        if config.data["val_fraction"] and found.notes.seed != config.seed:
            console.warn("Another seed holds out other samples, and the parent has trained on some of them.")
        before = found.notes.optimizer
        self._same_optimizer = fork_optimizer.family(before) == fork_optimizer.family(config.optimizer)
        # The other schedules are functions of the step, and need no state.
        self.keeps_schedule = (
            kind_of(config.scheduler) in ("plateau", "custom")
            and self._same_optimizer
            and (found.notes.scheduler, before.get("lr")) == (config.scheduler, config.optimizer.get("lr"))
        )
        self._changed = [key for key, value in config.optimizer.items() if before.get(key) != value]

    def position(self, batching: Batching) -> Position:
        return batching.position(self.step, Position(self.step, self._found.epoch, self._found.offset))

    def _has(self, name: str) -> bool:
        return name in self._found.kinds

    def _restore(self, state: State, name: str) -> bool:
        kind = state.kinds[name]
        if not self._has(name) or (kind == "optimizer" and not self._same_optimizer):
            return False
        if (kind == "scheduler" or name == "plateau") and not self.keeps_schedule:
            return False
        if kind == "optimizer":
            self._restore_optimizer(state, name, self._saved)
        elif kind == "scheduler":
            groups = state.objects[name].optimizer.param_groups
            changed = [{key: group[key] for key in self._changed if key in group} for group in groups]
            state.restore(name, self._saved)
            optimizers.put_settings(state.objects[name].optimizer, changed)
        else:
            state.restore(name, self._saved)
        return True


class _File(Parent):
    """Another program's checkpoint, or the weights alone of any."""

    def __init__(self, config: Config, path: str, content: Foreign) -> None:
        super().__init__(config, path)
        self._content = content
        self._rename: Callable[[str], str] = str
        self._optimizers = dict(content.optimizers) if config.fork else {}
        if config.fork:
            self.step, self._unused = content.step or 0, [*content.optimizers, *content.schedulers, *content.unused]
            self._unused += [name for name in ("ema", "scaler") if getattr(content, name)]
            if content.step is None:
                self._lacked.append("a step count")

    def _has(self, name: str) -> bool:
        return name == "ema" and bool(self._config.fork and self._content.ema)

    def _restore(self, state: State, name: str) -> bool:
        if name == "model":
            self._rename = load_weights(state.objects[name], self._content.weights, self._config.init_skip)
            return True
        if not self._config.fork:
            return False
        if name == "ema" and self._content.ema:
            # torch's AveragedModel has a count among its weights.
            load_weights(state.objects[name], {k: v for k, v in self._content.ema.items() if k != "n_averaged"}, [])
            return True
        if name == "scaler" and self._content.scaler:
            state.objects[name].load_state_dict(self._content.scaler)
            return True
        if name.startswith("scheduler"):
            return self._restore_scheduler(state.objects[name])
        if state.kinds[name] != "optimizer":
            return False
        live, wanted = state.objects[name], fork_optimizer.family(self._config.optimizer)
        fitting = {key: one for key, one in self._optimizers.items() if fork_optimizer.is_of(one, wanted, live)}
        for key, one in fitting.items():
            if (by_name := self._by_name(one, state, name)) is not None:
                groups = optimizers.capture(live, state.names_in(name))["param_groups"]
                saved = CheckpointReader.of({name: {"state": by_name, "param_groups": groups}}, {name: "optimizer"})
                self._restore_optimizer(state, name, saved)
                fork_optimizer.pass_on_groups(self._config, one["param_groups"], live)
                del self._optimizers[key]
                self._unused.remove(key)
                return True
        for key, one in fitting.items():
            sizes = [[len(group["params"]) for group in groups] for groups in (one["param_groups"], live.param_groups)]
            raise InputError(
                f"Cannot tell which parameters {key} in {self._path} belongs to: its groups hold {sizes[0]} of them, "
                f"and this run's {sizes[1]}. To take the weights alone, use init_from= instead of fork=."
            )
        return False

    def _restore_scheduler(self, live: Any) -> bool:
        """The built-in schedules are functions of the step. Another takes the state of one of its own class."""
        own = {key for key in live.state_dict() if key[0] != "_" and key != "verbose"}
        for key, saved in self._content.schedulers.items():
            theirs = {name for name in saved if name[0] != "_" and name != "verbose"}
            if key in self._unused and own == theirs and kind_of(self._config.scheduler) in ("plateau", "custom"):
                live.load_state_dict(saved)
                for group, lr in zip(live.optimizer.param_groups, saved.get("_last_lr", ()), strict=False):
                    group["lr"] = lr
                self._unused.remove(key)
                self.keeps_schedule = True
                return True
        return False

    def _by_name(self, saved: Mapping[str, Any], state: State, name: str) -> dict[str, Any] | None:
        """An optimizer's state, which most files key by position, as the harness keys it."""
        optimizer, names = state.objects[name], state.names_in(name)
        live = dict(zip(names, optimizers.parameters(optimizer), strict=True))
        groups, values = saved["param_groups"], saved.get("state", {})
        values = dict(enumerate(values)) if isinstance(values, list) else values
        keys = [key for group in groups for key in group["params"]]
        labels = [label for group in groups for label in group.get("param_names", group["params"])]
        if all(isinstance(label, str) for label in labels):
            theirs = [f"model.{self._rename(label)}" for label in labels]
        elif len(groups) == 1:  # the positions are those of the file's own model, whose layers may be reordered
            theirs = [one for key in self._content.weights if (one := f"model.{self._rename(key)}") in live]
            theirs = [one for one in theirs if len(keys) == len(live) or live[one].requires_grad]
        else:
            alike = [len(one["params"]) for one in groups] == [len(one["params"]) for one in optimizer.param_groups]
            theirs = names if alike else _split_by_decay(live, groups, values)
        if len(theirs) != len(keys) or not live.keys() >= set(theirs):
            return None
        found = {one: values.get(key) or values.get(str(key)) for one, key in zip(theirs, keys, strict=True)}
        kept = {one: fork_optimizer.modernised(held) for one, held in found.items() if held}
        moments = [
            (held[key], live[one]) for one, held in kept.items() for key in fork_optimizer.MOMENTS if key in held
        ]
        return kept if all(moment.shape == parameter.shape for moment, parameter in moments) else None


def _split_by_decay(live: Mapping[str, Any], groups: list[Any], values: Mapping[Any, Any]) -> list[str]:
    """The names in the order of transformers' and timm's two groups: matrices in one, the rest in the other."""
    trained = {name: one for name, one in live.items() if one.requires_grad}
    matrices, rest = ([name for name, one in trained.items() if (one.dim() > 1) == wanted] for wanted in (True, False))
    for first, second in ((matrices, rest), (rest, matrices)):
        if [len(group["params"]) for group in groups] == [len(first), len(second)]:
            moment = next(iter(one for one in values.get(0, {}).values() if getattr(one, "ndim", 0)), None)
            if moment is None or not first or moment.shape == live[first[0]].shape:
                return first + second
    return []


def open_parent(config: Config, folder: RunFolder) -> Parent | None:
    if not (given := config.fork or config.init_from):
        return None
    if config.fork_step is not None:  # the launcher has found or recomputed that step
        given = str(store.path_of(RunFolder(folder.fork_source).checkpoints, config.fork_step))
    source = fork_optimizer.read(given, weights_only=not config.fork)
    if isinstance(source, Foreign):
        return _File(config, given, source)
    return _Checkpoint(config, source)
