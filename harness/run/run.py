"""`harness.Run`: exact resume for a training loop that the user wrote."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from harness.config import schema
from harness.config.settings import compare_flat, flatten, is_own_loop
from harness.config.validate import section
from harness.data import sources
from harness.data.order import Batching, Position
from harness.metrics import rows as metrics
from harness.run import arguments, loop_state
from harness.run.attempt import Attempt
from harness.run.folder import RunFolder
from harness.run.loop import Loop
from harness.run.options import RunOptions
from harness.runtime import console, devices, seeding, signals
from harness.runtime.errors import InputError


class _Batches:
    def __init__(self, start: Callable[[], Iterator[Any]], count: int) -> None:
        self._start, self._count = start, count

    def __iter__(self) -> Iterator[Any]:
        return self._start()

    def __len__(self) -> int:
        """That of a whole epoch."""
        return self._count


class Run:
    """A run in the folder `path`. It starts if the folder is new, and continues if not.

    `recipe` holds what must stay the same throughout, such as the rate. The other options are the
    trainer's `checkpoint.*`, `eval.*`, `log.*` and `trainer.deterministic`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        seed: int = 0,
        recipe: Mapping[str, Any] | None = None,
        every_steps: int | None = None,
        every_seconds: float | None = 120,
        keep_last: int = 3,
        keep_every: int | None = None,
        keep_best: int = 1,
        monitor: str | None = None,
        mode: str | None = None,
        progress: bool = True,
        tensorboard: bool = True,
        deterministic: bool = True,
    ) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise InputError("Run is for one process. Under torchrun, use: -m harness train strategy=ddp")
        folder = RunFolder(Path(path).expanduser())
        saving = {"every_steps": every_steps, "every_seconds": every_seconds, "keep_last": keep_last}
        checkpoint = section(schema.CheckpointConfig, {**saving, "keep_every": keep_every, "keep_best": keep_best}, "")
        log = section(schema.LogConfig, {"progress": progress, "tensorboard": tensorboard}, "")
        scoring = section(schema.EvalConfig, {"monitor": monitor, "mode": mode, "test": True}, "")
        settings = {"name": folder.path.absolute().name, "seed": int(seed), "recipe": arguments.plain(recipe or {})}
        settings.update(checkpoint=vars(checkpoint), eval={"monitor": monitor, "mode": mode}, log=vars(log))
        how = "run the script again"
        self._terms = RunOptions(folder, settings, int(seed), checkpoint, log, scoring.monitor, scoring.mode, how)
        self._deterministic = deterministic
        self._entered: Attempt | None = None
        self._loop: Loop | None = None
        self._epochs = 0
        self._batched: int | None = None  # the last epoch whose batches were asked for
        self._iterator: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._over = self._logged = False

    def __enter__(self) -> "Run":
        folder = self._terms.folder
        if not (folder.is_run() or folder.is_vacant()):
            raise InputError(f"{folder} holds other files. Give the run a new or empty folder.")
        with contextlib.ExitStack() as stack:
            stack.enter_context(folder.locked())
            if folder.is_run():
                self._require_same_recipe()
            else:
                folder.create(self._terms.settings)
            stack.enter_context(console.copied_to(folder.log))
            stack.enter_context(devices.numerics(self._deterministic, torch.get_num_threads()))
            self._entered = Attempt(self._terms)
            stack.push(lambda kind, error, traceback: self._attempt.close(None if self._over else error))
            self._stack = stack.pop_all()
        present = devices.seeders([devices.resolve("auto")])
        seeding.Seeder(self._terms.seed, "setup", devices=present).reseed()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            if self._loop and not self._over:
                self._leave_early()

    def _require_same_recipe(self) -> None:
        folder, new = self._terms.folder, self._terms.settings
        if not is_own_loop(old := folder.settings()):
            raise InputError(f"{folder} is the trainer's. Continue it with: {folder.resume_command()}")
        pair = ({"seed": one.get("seed"), **flatten(one["recipe"] or {})} for one in (old, new))
        if changed := compare_flat(*pair):
            raise InputError(
                f"The recipe of {folder} has changed: {'; '.join(map(str, changed))}. "
                "Put it back, or give the new run a folder of its own."
            )

    @property
    def _attempt(self) -> Attempt:
        if self._entered is None:
            raise InputError("A Run works inside its with-block: with Run(path) as run: ...")
        return self._entered

    @property
    def step(self) -> int:
        """The number of updates that are complete."""
        return self._attempt.step

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 0."""
        return self._attempt.epoch

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        self._attempt.track(**objects)

    def epochs(self, count: int) -> Iterator[int]:
        """The numbers of the epochs that are left, of `count` in all."""
        attempt = self._attempt
        if self._loop:
            raise InputError("A run has one loop over run.epochs. Choose a phase inside it, by the epoch.")
        if not attempt.state.objects:
            raise InputError("Nothing is tracked. Call run.track(model=model, optimizer=optimizer) first.")
        used = [parameter.device for _, parameter in attempt.state.named_parameters()] or [devices.CPU]
        console.say(f"Run {self._terms.folder} on {used[0]}, from step {self.step}")
        self._leftovers = loop_state.LoopState(attempt.state)
        self._stack.callback(self._leftovers.close)
        attempt.track(**{loop_state.NAME: self._leftovers})
        attempt.begin(used[0])
        self._loop, self._epochs = Loop(attempt, used), count
        if count <= attempt.notes.get("left_early", -1):
            console.say(f"The script left its loop at step {self.step}. Ask for more epochs to go on.")
        else:
            attempt.notes.pop("left_early", None)
            for epoch in self._loop.epochs(count):
                yield epoch
                self._close_batches()
                if self._batched != epoch:
                    raise InputError(f"Epoch {epoch} took no batch from run.batches. Use that for the DataLoader.")
        self._finish()

    def _close_batches(self) -> None:
        """Count a step that was left by `break`, even if the script still holds the iterator."""
        if unfinished := self._iterator():
            unfinished.close()

    def _leave_early(self) -> None:
        assert self._loop
        self._close_batches()
        self._attempt.notes["left_early"] = self._epochs
        self._loop.record(last=True)
        if self._batched == self.epoch and self._loop.used_up:
            self._attempt.end_epoch()
        self._finish()

    def _finish(self) -> None:
        assert self._loop
        late = self._attempt.finish()
        self._over = True
        self._amend(self._loop.values)
        if late:
            raise signals.Stopped(late)

    def batches(
        self,
        dataset: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> "_Batches":
        """Like a DataLoader, but it gives only the batches that are left in the epoch. Each is one step."""
        if batch_size < 1:
            raise InputError(f"batch_size must be a whole number from 1, not {batch_size}.")

        def source() -> sources.BatchSource:  # anew for each epoch, so that workers see the dataset as it is now
            return sources.of_dataset(dataset, self._terms.seed, num_workers, collate_fn)

        def start() -> Iterator[Any]:
            iterator = self._steps(fresh := source(), Batching(len(fresh), batch_size, drop_last, shuffle))
            self._iterator = weakref.ref(iterator)
            return iterator

        return _Batches(start, Batching(len(source()), batch_size, drop_last).count())

    def _steps(self, source: sources.BatchSource, batching: Batching) -> Generator[Any, None, None]:
        attempt, loop = self._attempt, self._loop
        if loop is None or self._over or self._batched == self.epoch:
            raise InputError("Go through run.batches once in each of run.epochs. To validate, use a DataLoader.")
        if changed := compare_flat(attempt.notes.setdefault("data", vars(batching)), vars(batching)):
            raise InputError(
                f"The batches of {self._terms.folder} have changed: {'; '.join(map(str, changed))}. "
                "They must be the same throughout a run. Put them back, or start another run."
            )
        if self._batched is None:
            attempt.expect(batching.steps_by(self._epochs, Position(self.step, self.epoch, attempt.offset)))
            self._undo_start_of_epoch(loop)
        self._batched = self.epoch
        optimizer = next(iter(attempt.state.of_kind("optimizer").values()), None)
        steps = loop.steps(batching, source.batches)
        for batch in steps:
            self._logged = False
            before, self._leftovers.stepped = self._leftovers.stepped, set()
            if optimizer and "lr" in optimizer.param_groups[0]:
                loop.values[metrics.RATE] = float(optimizer.param_groups[0]["lr"])
            try:
                yield batch
            except GeneratorExit:  # a break. If the step got as far as an update or a log, it took place
                steps.close()
                if self._logged or self._leftovers.stepped:
                    loop.count_step()
                else:
                    self._leftovers.stepped = before
                    loop.values.pop(metrics.RATE, None)
                raise

    def _undo_start_of_epoch(self, loop: Loop) -> None:
        """The code above the batches has now run twice in this epoch, and must count once."""
        attempt = self._attempt
        if attempt.restored and attempt.offset:
            loop.values.clear()
            attempt.scores.clear()
            if attempt.state.differences(attempt.restored):
                attempt.restore(list(attempt.state.objects))

    def log(self, **values: Any) -> None:
        """Add numbers to the current step's row. Outside a step, that is the row of the one before."""
        if self._loop is None:
            raise InputError("There is no step to log yet. Call run.log inside run.epochs, or after it.")
        named = {
            arguments.key(name, self._loop.in_step): arguments.scalar(name, value) for name, value in values.items()
        }
        if self._over:
            self._amend(named)
        else:
            self._logged = True
            self._loop.log(named)

    def _amend(self, values: dict[str, Any]) -> None:
        if values and self._attempt.recorder:
            self._attempt.recorder.amend(self.step, values)
