"""`harness.Run` gives a user's own loop checkpoints, an exact resume and the evidence of it."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook

from harness.run.core import RunCore
from harness.run.stop import Stop, obey
from harness.runtime.errors import InputError, NonFinite
from harness.runtime.hardware import devices
from harness.runtime.seeding import Seeder
from harness.script import advice, opening
from harness.script.batches import Batches, BatchOptions, Request, source_for
from harness.script.call_site import CallSite
from harness.script.loop import ScriptLoop

# Earlier releases let a script reach these members of the core. They are not documented, and still answer.
_OF_CORE = (
    *("resumed", "state", "notes", "best", "cursor", "origin", "options", "begun", "finished", "faults", "total"),
    *("save_seconds", "amend", "expect", "start_from"),
)


class Run:
    """A Run is a training run in the folder `path`. It starts if the folder is new, and continues if not.

    `recipe` holds what must stay the same throughout, such as the learning rate. The other options are the trainer's
    `checkpoint.*`, `eval.monitor`, `eval.mode`, `log.*`, `run.mirror` and `trainer.deterministic`.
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
        overlap: int = 1,
        monitor: str | None = None,
        mode: str | None = None,
        progress: bool = True,
        tensorboard: bool = True,
        deterministic: bool = True,
        mirror: str | None = None,
        mlflow: str | None = None,
        wandb: str | None = None,
    ) -> None:
        self._plan = opening.plan(
            path,
            seed,
            recipe,
            checkpoint={
                "every_steps": every_steps,
                "every_seconds": every_seconds,
                "keep_last": keep_last,
                "keep_every": keep_every,
                "keep_best": keep_best,
                "overlap": overlap,
            },
            best={"monitor": monitor, "mode": mode},
            log={"progress": progress, "tensorboard": tensorboard, "mlflow": mlflow, "wandb": wandb},
            deterministic=deterministic,
            mirror=mirror,
        )
        self._entered: tuple[RunCore, ScriptLoop] | None = None

    def __enter__(self) -> "Run":
        """Lock the folder, find the checkpoint to go on from, and seed the global generators for the set-up."""
        call_site = CallSite()
        with contextlib.ExitStack() as cleanup:
            options, directions = cleanup.enter_context(opening.opened(self._plan, needs_shared_disk=False))
            core = RunCore(options)
            cleanup.callback(lambda: core.ending and directions.on_end(core.ending))
            cleanup.push(self._add_remedy)
            cleanup.enter_context(core)
            loop = ScriptLoop(core, call_site, directions)
            cleanup.enter_context(register_optimizer_step_post_hook(loop.see_update))
            cleanup.push(self._leave_loop)
            self._entered = core, loop
            self._cleanup = cleanup.pop_all()
        Seeder(options.seed, "setup", devices=devices.seeders([devices.resolve("auto")])).reseed()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Finish the run, or record why it ended. `sys.exit(0)` finishes it too."""
        if type(error) is SystemExit and not error.code:
            self._cleanup.close()
        else:
            self._cleanup.__exit__(kind, error, traceback)

    def _leave_loop(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if error is None:
            self._loop.leave()

    def _add_remedy(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._entered:
            advice.explain_refusal(error, self._core)
        if isinstance(error, NonFinite):
            error.text += f" {advice.after_nan(error, self._core.options.folder)}"

    def _parts(self) -> tuple[RunCore, ScriptLoop]:
        if not self._entered:
            raise InputError("A Run works inside its with-block: with Run(path) as run: ...")
        return self._entered

    @property
    def _core(self) -> RunCore:
        return self._parts()[0]

    @property
    def _loop(self) -> ScriptLoop:
        return self._parts()[1]

    def __getattr__(self, name: str) -> Any:
        if name in _OF_CORE:
            return getattr(self._core, name)
        if name == "describe_batch":
            return self._core.cursor.describe_batch
        if name == "between_steps":
            return lambda must_save=False: obey(self._core.between_steps(save=must_save))
        if name == "finish":
            return self._loop.leave
        raise AttributeError(f"'Run' object has no attribute {name!r}")

    @property
    def step(self) -> int:
        """Return the number of steps that are complete."""
        return self._loop.step()

    @property
    def epoch(self) -> int:
        """Return the current epoch, counted from 0."""
        return self._core.cursor.epoch

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        core = self._core
        names = core.add(objects)
        for name in names:
            if core.state.kinds[name] == "optimizer":
                advice.compare_constructor(core, name)
        self._loop.loop_state.watch(names, self._cleanup)
        core.state.restore_all(names)

    def begin(self, total: int | None = None) -> None:
        """Seed the first step of a loop that calls `end_step`. `total` is the run's length in steps."""
        self._loop.begin(total)

    def epochs(self, count: int) -> Iterator[int]:
        """Yield the numbers of the epochs that are left, of `count` in all."""
        return self._loop.epochs(count)

    def batches(
        self,
        dataset: Any,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        drop_last: bool = False,
        num_workers: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        shuffle_window: int | None = None,
        name: str | None = None,
        endless: bool = False,
    ) -> Batches:
        """Return the batches that are left in the epoch, of a DataLoader, a dataset or a stream.

        With a `name`, this is a further loader beside the first, with a position of its own. An `endless` one starts
        its next pass by itself.
        """
        if name is not None and not (isinstance(name, str) and name):
            raise InputError(f"A loader's name must be some text, not {name!r}.")
        options = BatchOptions(batch_size, shuffle, drop_last, num_workers, collate_fn, shuffle_window)
        request = Request(source_for(dataset, options), name, endless)
        return Batches(dataset, request, lambda asked: self._loop.iterate(asked))

    def log(self, /, **values: Any) -> None:
        """Log numbers, or an `Image`, `Text` or `Histogram`, for the current step, or between steps for the last."""
        self._loop.log(values)

    def end_step(self, /, **values: Any) -> None:
        """Count a step and log it. The state is whole here, so the run is saved if due, and stopped if asked."""
        self._loop.end_step(values)

    def save(self) -> None:
        """Ask for a checkpoint at the next boundary between steps. Just after `end_step`, that is now."""
        self._loop.save()

    def flush(self) -> None:
        """Wait until the rows of the finished steps, and any checkpoint that is being written, are in their files."""
        if self._core.begun:
            self._core.flush()

    def pause(self, signal: int = 0, cause: str = "run.pause") -> None:
        """Save at the next boundary between steps, and leave the script there with exit status 0.

        With the number of a `signal`, the status is that of a stop by this signal. `cause` goes on record.
        """
        self._loop.pause(Stop(signal, cause))
