"""`AttachedRun` is what the hosts for Lightning and transformers share. A host drives it in this order:

with AttachedRun(plan) as run:          # around the trainer's fit or train
    batches = run.positioned(loader)    # in place of the training loader
    run.track(model=model, ...)         # restore the objects, once the trainer has built them all
    obey(run.begin(total))              # verify them, and take the run over
    obey(run.end_step(row))             # after each step, at a moment when the state is whole
    run.finish()                        # after the last step, before the trainer changes the model again
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

from torch.utils.data import DataLoader

from harness.integrations.positioned_loader import PositionedLoader
from harness.run.core import RunCore
from harness.run.seam import MODEL_DIGEST
from harness.run.stop import Stop, obey
from harness.runtime.errors import NonFinite
from harness.runtime.hardware import devices
from harness.runtime.seeding import Seeder
from harness.script import advice, loop_state, opening
from harness.script.batches import Source
from harness.script.feed import Feed
from harness.script.loop_state import LoopState
from harness.script.state_recorder import StateRecorder
from harness.script.step_marks import StepMarks


class AttachedRun:
    """An AttachedRun opens a run for one call of a trainer's `fit` or `train`. `core` is its `RunCore`."""

    def __init__(self, plan: opening.Plan, variables: Callable[[], Mapping[str, Any]] = dict) -> None:
        """`variables` returns the untracked values, by name, that a drill should watch for hidden state."""
        self._plan = plan
        self._variables = variables

    def __enter__(self) -> "AttachedRun":
        """Lock the folder, find the checkpoint to go on from, and seed the global generators for the set-up.

        With several ranks, their process group must exist by now.
        """
        with contextlib.ExitStack() as cleanup:
            options, directions = cleanup.enter_context(opening.opened(self._plan))
            core = RunCore(options)
            cleanup.callback(lambda: core.ending and directions.on_end(core.ending))
            cleanup.push(self._add_remedy)
            self.core = cleanup.enter_context(core)
            self.cleanup = cleanup.pop_all()
        self._ends_script = directions.ends_script
        self._recorder = None if directions.watch is None else StateRecorder(**directions.watch)
        self.loop_state = LoopState(core.state)
        self._feed = Feed(core, self.loop_state)
        self._feed.epoch_batches = self._recorder.epoch_batches if self._recorder else None
        Seeder(options.seed, "setup", devices=devices.seeders([devices.resolve("auto")])).reseed()
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        """Finish the run, or record why the attempt ended."""
        self.cleanup.__exit__(kind, error, traceback)

    def _add_remedy(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if hasattr(self, "core"):
            advice.explain_refusal(error, self.core)
        if isinstance(error, NonFinite):
            error.text += f" {advice.after_nan(error, self.core.options.folder)}"

    def positioned(self, loader: DataLoader, source: Source | None = None) -> PositionedLoader:
        """Return the stand-in for the training loader. Call it before `begin`, so that its sampler is restored."""
        self.loop_state.sampler_state(loader, "batches")
        return PositionedLoader(loader, self._feed, source)

    def track(self, **objects: Any) -> None:
        """Save these objects in each checkpoint, and restore them now if there is one."""
        core = self.core
        names = core.add(objects)
        for name in names:
            if core.state.kinds[name] == "optimizer":
                advice.compare_constructor(core, name)
        self.loop_state.watch(names, self.cleanup)
        core.state.restore_all(names)

    def begin(self, total: int | None = None) -> Stop | None:
        """Restore gradients, modes and samplers, verify the whole state, take the run over and seed the first step."""
        core = self.core
        core.track(**{loop_state.NAME: self.loop_state})
        core.prepare()
        self._marks = StepMarks(list(self.loop_state.modules().values()))
        advice.announce(core)
        stop = core.begin(total)
        if core.resumed:
            self._record(resumed=True)
        return stop

    def end_step(
        self, row: dict[str, Any], *, last: bool = False, save: bool = False, all_gradients: bool = False
    ) -> Stop | None:
        """Count a step and log its row, save if that is due, and seed the next step.

        The row gains the learning rate that the step used. Set `core.cursor.ends_epoch` first if the trainer ends the
        epoch before its loader does. `all_gradients` has the gradients saved even where their optimizer has stepped.
        """
        core = self.core
        row = {**self.loop_state.end_step(), **row}
        mid_update = self.loop_state.accumulating
        if all_gradients:
            self.loop_state.stepped = set()
        if core.saved_step == core.step and core.options.ranks.leads:  # so this step is the first that a resume repeats
            digest = self._marks.model_digest()
            row = row if digest is None else {**row, MODEL_DIGEST: digest}
        stop = core.end_step(row, last=last, mid_update=mid_update, save=save)
        if not stop:
            self._record()
        return stop

    def _record(self, resumed: bool = False) -> None:
        if self._recorder and not self.core.overlapping:
            self._recorder.of_variables(self.core, self._variables(), resumed)

    def finish(self) -> None:
        """Save the last step.

        Raise a stop if a signal came meanwhile, or if this is a scratch rerun, whose model the script must not use.
        """
        obey(self.core.finish())
        if self._ends_script:  # the code after the training must not take a scratch model for the trained one
            obey(Stop(cause="the end"))
