"""This module trains a config, a script or a recorded run again in a scratch folder, so that it can be compared.

It also recomputes the state of a step that has no checkpoint. The two need each other, because a fork's rerun begins
with its parent's state at some step.
"""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from harness.checkpoint import manifest, rehash, store
from harness.config.schema import Config
from harness.config.settings import is_own_loop, settings_of
from harness.config.validate import validate
from harness.launch import scratch, segments
from harness.launch.saved_runs import trainer_settings
from harness.launch.scratch import AfterStep
from harness.launch.segments import Segment
from harness.launch.supervision.trainer_attempts import attempt as train_in_this_process
from harness.metrics import keys, rows
from harness.record import comparison, recipe
from harness.record.folder import RunFolder
from harness.record.history import AttemptRecord
from harness.remote.locate import locate
from harness.remote.mirrored import Wanted
from harness.runtime import command_secrets, console, urls
from harness.runtime.errors import InputError, RunError
from harness.runtime.hardware import devices
from harness.runtime.heartbeat import Heartbeat
from harness.runtime.ranks import Ranks
from harness.script.control import ScratchRun
from harness.script.isolation import sandbox
from harness.script.wanted_run import WantedRun, copy_checkpoint

_SANDBOX_HINT = (
    "The script was kept from changing your files. If it failed for that reason, --allow-writes lets it change them."
)


@contextlib.contextmanager
def workspace() -> Iterator[Path]:
    """Make a temporary folder for one `Rerun`, and delete it afterwards."""
    with tempfile.TemporaryDirectory(prefix="harness-", ignore_cleanup_errors=True) as path:
        yield Path(path)


@dataclasses.dataclass(frozen=True)
class Script:
    """A Script is a command to run again, and says which of its `Run`s is wanted."""

    argv: Sequence[str]  # what follows `python`
    wanted: WantedRun = dataclasses.field(default_factory=WantedRun)
    code: Path | None = None  # the index of recorded code, to run in place of the files on disk
    allow_writes: bool = False  # whether it may change the user's files


class Rerun:
    """A Rerun trains a config or a script in a scratch folder. Each call goes on from where the last one stopped."""

    def __init__(self, path: Path, subject: Config | Script) -> None:
        """Keep the scratch run, and whatever a script writes, in the folder `path`."""
        self.subject = subject
        self.folder = RunFolder(path.absolute() / "run")

    def train_to(
        self,
        step: int | None,
        *,
        every_steps: int | None = None,
        after_step: AfterStep | None = None,
        watch: dict[str, Any] | None = None,
        fresh: bool = False,
        ranks: int = 1,
    ) -> None:
        """Train in other processes, restarting them after each kill, and pause at `step`. None means the run's end.

        The trainer calls `after_step`, and a script a state recorder that is made with the arguments `watch`. Either
        may kill its process. With `fresh`, the trainer is not forked from this process.
        """
        if isinstance(self.subject, Script):
            self._run_script(self.subject, ScratchRun(str(self.folder.path), step, every_steps, watch))
            return
        config = self.prepare(step, every_steps)
        if config.strategy != "single":
            scratch.train_on_ranks(config, self.folder, ranks)
            return
        with contextlib.ExitStack() as stack:
            with console.showing(logging.ERROR):
                stack.enter_context(parent_at_step(config, self.folder))
            scratch.train(config, self.folder, after_step, fresh)

    def own_compile_cache(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which training has a compile cache that belongs to this rerun, and is empty at first."""
        cache = self.folder.path.parent / "compile-cache"
        variables = {"TORCHINDUCTOR_CACHE_DIR": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        return segments.environment(variables)

    def attempt_here(
        self,
        heartbeat: Heartbeat,
        step: int | None,
        every_steps: int | None,
        after_step: AfterStep | None,
        ranks: Ranks | None = None,
    ) -> None:
        """Make one attempt of a config in this process, without a supervisor, and pause at `step`."""
        config = self.prepare(step, every_steps)
        train_in_this_process(self.folder, config, heartbeat, after_step, quiet=True, ranks=ranks)

    def prepare(self, step: int | None, every_steps: int | None) -> Config:
        """Create the scratch run if it is new, and return the config to train it with."""
        assert isinstance(self.subject, Config)
        config = scratch.quiet(self.subject, step, every_steps)
        if not self.folder.is_run():
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.create(settings_of(config))
        return config

    def _run_script(self, script: Script, scratch_run: ScratchRun) -> None:
        scratch_run = dataclasses.replace(scratch_run, wanted=vars(script.wanted))
        variables = {} if script.allow_writes else sandbox.environment_for(self.folder.path.parent)
        with segments.environment(variables):
            scratch.run_script(script.argv, scratch_run, script.code, "" if script.allow_writes else _SANDBOX_HINT)


class RecordedRerun:
    """A RecordedRerun drives a `Rerun` from a run's record, giving each segment the code and numerics that it had."""

    def __init__(
        self,
        original: RunFolder,
        path: Path,
        start: int | None = None,
        *,
        config: Config | None = None,
        plan: list[Segment] | None = None,
        allow_writes: bool = False,
    ) -> None:
        """Begin at the checkpoint of step `start`, or else at the run's beginning.

        `config` stands in for the run's own config, and `plan` for its own segments.
        """
        settings = recipe.settings_of(original)
        self.original = original
        self.segments = segments.segments_of(original)
        self.start = original.history()[0].start_step if start is None else start
        self.step = self.start
        self.folder = RunFolder(path.absolute() / "run")
        self._plan = plan or self.segments
        self._config = None if is_own_loop(settings) else config or validate(trainer_settings(original))
        self._allow_writes = allow_writes
        newest = original.newest_manifest()
        self._parent = newest.notes.parent if newest and start is None else None
        self.folder.path.mkdir()
        self.folder.create(settings)
        if start is not None:
            copy_checkpoint(original, start, self.folder)

    def train_to(self, step: int) -> None:
        """Train on to `step`, and save a checkpoint there."""
        for segment in self._plan:
            stop = min(step, segment.end)
            if self.step < stop or not store.steps(self.folder.checkpoints):
                attempt = segment.attempt
                code = self.original.code.absolute() / attempt.code if attempt.code else None
                if self._config:
                    self._train(self._config, attempt, code, stop)
                else:
                    self._run_script(attempt, code, stop)
                self.step = stop

    def reasons_bits_may_differ(self, step: int) -> list[str]:
        """List why the steps up to `step` need not equal the record. An empty list means that they must."""
        reasons: list[str] = []
        for segment in self.segments:
            last = min(segment.end, step)
            if last <= self.start or segment.attempt.start_step >= step:
                continue
            repeats = [attempt for attempt in self.folder.history() if attempt.start_step < last]
            if repeats:
                reasons += comparison.reasons_bits_may_differ([segment.attempt.numerics], repeats[-1].numerics)
            planned = next(planned for planned in self._plan if planned.end >= last)
            if segments.script_arguments(planned.attempt) != segments.script_arguments(segment.attempt):
                reasons.append("the script's arguments changed")
        return list(dict.fromkeys(reasons))

    def _train(self, config: Config, attempt: AttemptRecord, code: Path | None, stop: int) -> None:
        with segments.surroundings_of(attempt, code):
            config = segments.with_numerics(config, attempt.numerics)
            source = str(config.fork or config.init_from)
            parent_is_lost = InputError(
                f"{self.original} began from {source}, which is gone or has changed since. Put it back as it was."
            )
            if self._parent and not (urls.is_url(source) or Path(source).expanduser().exists()):
                raise parent_is_lost
            # A run that is named as the parent stands for its newest checkpoint, and may have gone on since.
            if self._parent and config.fork and (urls.is_url(source) or RunFolder(Path(source).expanduser()).is_run()):
                config = dataclasses.replace(config, fork_step=self._parent["step"])
            rerun = Rerun(self.folder.path.parent, config)
            rerun.train_to(stop, fresh=torch.distributed.is_initialized(), ranks=attempt.numerics.get("ranks", 1))
        if self._parent and self._parent.get("digest"):
            saved = self.folder.newest_manifest()
            if self._parent["digest"] != ((saved and saved.notes.parent) or {}).get("digest"):
                raise parent_is_lost

    def _run_script(self, attempt: AttemptRecord, code: Path | None, stop: int) -> None:
        if not attempt.script or attempt.numerics.get("ranks", 1) > 1:
            raise InputError(f"{self.original} was not made by a script in one process, which alone can be run again.")
        wanted = WantedRun.recorded_in(self.original, attempt.script)
        script = Script(command_secrets.to_run_again(attempt.script), wanted, code, self._allow_writes)
        threads = attempt.numerics.get("trainer.threads") or devices.cores()
        with segments.surroundings_of(attempt, None), segments.environment({"OMP_NUM_THREADS": str(threads)}):
            if self._opens_wanted_run(script, stop):
                return
            # Older releases did not record which of a script's Runs a run was. If there is only one, it is that one.
            others = list(ScratchRun(str(self.folder.path)).other_runs.glob("*"))
            first_run = dataclasses.replace(script, wanted=WantedRun())
            if wanted.number is None and len(others) == 1 and self._opens_wanted_run(first_run, stop):
                return
        raise InputError(
            f"The script ended without training {self.original}, so nothing could be compared. If it skips a run that "
            "is done, or the run has been moved or renamed, undo that and try again."
        )

    def _opens_wanted_run(self, script: Script, stop: int) -> bool:
        """Run the script, and return whether it made an attempt in the scratch folder."""
        attempts_before = len(self.folder.history())
        Rerun(self.folder.path.parent, script).train_to(stop)
        return len(self.folder.history()) > attempts_before


@contextlib.contextmanager
def parent_at_step(config: Config, folder: RunFolder) -> Iterator[None]:
    """Keep the parent's checkpoint of `fork_step` inside a new fork's folder for as long as the block lasts."""
    if config.fork and config.fork_step is not None and not store.steps(folder.checkpoints):
        put_step(config.fork, config.fork_step, RunFolder(folder.fork_source))
    try:
        yield
    finally:
        shutil.rmtree(folder.fork_source, ignore_errors=True)


def put_step(name: str, step: int, target: RunFolder, allow_writes: bool = False) -> None:
    """Make `target` a folder that has the named run's checkpoint of `step`, recomputing it if none is kept."""
    original = locate(name, Wanted(logs=True, checkpoints="newest", up_to=step))
    attempts = original.history()
    first = attempts[0].start_step if attempts else 0
    last = max([first, *(segment.end for segment in segments.segments_of(original))])
    if not attempts or not first <= step <= last:
        raise InputError(f"{original} has steps {first} to {last}, and no step {step}. Choose one of those.")
    shutil.rmtree(target.path, ignore_errors=True)
    newest = original.newest_good(step)
    newest.warn()
    if newest.step == step:
        copy_checkpoint(original, step, target)
        return
    console.say(f"Recomputing step {step} of {original}, from step {first if newest.step is None else newest.step}.")
    with workspace() as path:
        rerun = RecordedRerun(original, path, newest.step, allow_writes=allow_writes)
        rerun.train_to(step)
        if step not in store.steps(rerun.folder.checkpoints):
            raise RunError(f"Trained again, {original} ends before step {step}. Name a kept checkpoint.")
        copy_checkpoint(rerun.folder, step, target)
        _require_same_run(rerun, last)


def _require_same_run(rerun: RecordedRerun, last: int) -> None:
    """Check a recomputed step against the record. If no result was logged on the way to it, train on until one was."""
    original = rerun.original
    step = rerun.step
    later_checkpoints = {at: saved for at, saved in store.readable(original.checkpoints).items() if at > step}
    for stop in sorted({step, min(step + 1, last), min(later_checkpoints, default=last)}):
        rerun.train_to(stop)
        result = _compare_training(rerun)
        if difference := result.difference:
            values = f"is now {difference.second!r}, and was {difference.first!r}"
            fault = f"At step {difference.step}, {difference.key} {values}"
            _reject_or_warn(fault, rerun.reasons_bits_may_differ(difference.step))
            return
        if comparison.includes_a_result(result.compared):
            coverage = comparison.describe_coverage(result.compared, result.left_out)
            console.say(f"The curve equals the record up to step {stop}. {coverage}")
            return
        recomputed = store.readable(rerun.folder.checkpoints).get(stop)
        if recomputed and stop in later_checkpoints:
            on_record = later_checkpoints[stop]
            before = rehash.leaves_beside(store.path_of(original.checkpoints, stop), on_record, recomputed.format)
            now = rehash.leaves_beside(store.path_of(rerun.folder.checkpoints, stop), recomputed, on_record.format)
            if before is None or now is None:
                break
            if pieces := manifest.differing_leaves(before, now):
                fault = f"At step {stop}, the state now differs in {console.some(pieces, 3)}"
                _reject_or_warn(fault, rerun.reasons_bits_may_differ(stop))
            else:
                console.say(f"No result was logged on the way, but the whole state equals the record at step {stop}.")
            return
    raise RunError(
        f"{original} has no logged value or later checkpoint to check step {step} by. Name a kept checkpoint."
    )


def _compare_training(rerun: RecordedRerun) -> comparison.RowComparison:
    """Compare the two curves. An evaluation that alone differs gets a warning, since it does not change the weights."""
    result = comparison.compare_rows(rows.shared(rerun.original.metrics, rerun.folder.metrics))
    if not (result.difference and keys.is_evaluation(result.difference.key)):
        return result
    pairs = rows.shared(rerun.original.metrics, rerun.folder.metrics)
    training = comparison.compare_rows(
        ({key: value for key, value in old.items() if not keys.is_evaluation(key)}, new) for old, new in pairs
    )
    if training.difference or not comparison.includes_a_result(training.compared):
        return result
    console.warn(
        f"At step {result.difference.step}, {result.difference.key} is not as recorded. The training values are."
    )
    return training


def _reject_or_warn(fault: str, reasons: list[str]) -> None:
    if not reasons:
        raise RunError(f"{fault}, so this is not the run's state. Name a kept checkpoint, or try a drill.")
    console.warn(f"{fault}. So this is not the run's state bit for bit: {'; '.join(reasons)}.")
